"""Holds a model's first picture or sound, on the engine's path, against the model's own forward."""

import torch

from regraft.core.errors import ModelError, RegraftError, summarize
from regraft.core.media import NOUNS, MediaToken
from regraft.core.tokens import Tokens
from regraft.engine.media.towers import Towers, evaluating, find_run
from regraft.engine.passes import Trunk
from regraft.engine.probe import Verdict, agree, states_by_sequence


def check_media(trunk: Trunk, towers: Towers, token: MediaToken, verdict: Verdict, causal: bool) -> None:
    """Refuse a model that does more with its media than the engine does. Every rank must call this."""
    refusal = f"regraft cannot run the {NOUNS[token.media.kind]}s of a {trunk.network.config.model_type} model"
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]), evaluating(trunk.network):
            with trunk.plain_attention():
                ids, expected = towers.run_whole_model(token)
            start = find_run(ids, token) or 0
            whole = Tokens((*ids[:start], *token.run, *ids[start + len(token.ids) :]))
            # Without its last token it has the same states, unless the text after the media is attended both ways.
            sequences = [whole.with_ids(whole.ids[:-1]) if causal else whole, whole][0 if verdict.pads else 1 :]
            call = trunk.packed(sequences, False) if verdict.path == "packed" else trunk.padded(sequences)
            found = states_by_sequence(trunk, call)
    except (RegraftError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Any architecture may arrive here, and may fail in any way.
        raise ModelError(f"{refusal}: its own code fails on them ({summarize(error)}).") from error
    if not agree(trunk, [states[:, 0] for states in found], [expected[: len(states)] for states in found]):
        raise ModelError(f"{refusal}: it gets other states for them than the model's own forward does.")
