"""Short trial runs that find out how a backbone behaves, where its config cannot be trusted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.errors import summarize
from regraft.core.tokens import Tokens
from regraft.engine import attention
from regraft.engine.passes import ForwardCall, Trunk


@dataclass(frozen=True)
class Verdict:
    """How the engine batches this model, and why."""

    path: Literal["packed", "padded"]
    reason: str
    pads: bool = True  # False if even masked padding changes results, so only equal lengths are batched.


def trial_sequences(trunk: Trunk) -> list[Tokens]:
    """Three sequences of different lengths, two of which begin alike."""
    end = min(trunk.vocab_size, 2000)
    candidates = [i for i in range(end // 4, end) if i != trunk.pad_id]
    first, second, ending = (np.random.default_rng(n).choice(candidates, n).tolist() for n in (11, 6, 4))
    return [Tokens(tuple(ids[: trunk.max_positions])) for ids in (first, second, first[:5] + ending)]


@torch.no_grad()
def is_causal(trunk: Trunk) -> bool:
    """Whether a token's state is untouched by the tokens after it."""
    first, second, _ = trial_sequences(trunk)
    changed = Tokens(first.ids[:2] + (second.ids * 2)[: len(first) - 2])
    before, after = (trunk.run(trunk.padded([sequence]))[:2] for sequence in (first, changed))
    return _relative_error([before], [after]) <= _tolerance(trunk)


@torch.no_grad()
def is_random(trunk: Trunk) -> bool:
    """Whether training mode adds noise, so that equal tokens must not share one computation."""
    if any(isinstance(module, nn.Dropout) and module.p for module in trunk.network.modules()):
        return True
    call = _make_call(trunk, trial_sequences(trunk))
    return not torch.equal(trunk.run(call), trunk.run(call))


@torch.no_grad()
def hidden_width(trunk: Trunk) -> int:
    """The size of a final state, which is not `hidden_size` in models that project it."""
    return trunk.run(_make_call(trunk, trial_sequences(trunk)[1:2])).shape[-1]


@torch.no_grad()
def can_stop_early(trunk: Trunk) -> bool:
    call = _make_call(trunk, trial_sequences(trunk)[:2])
    early, full = trunk.run_until(call, 1), trunk.run(call, [1])
    return early.shape == full.shape and _relative_error([early], [full]) <= _tolerance(trunk)


@torch.no_grad()
def choose_path(trunk: Trunk, causal: bool, force_padded: bool) -> Verdict:
    """Leave `trunk` set up for the packed path if that gives one-at-a-time results, else for the padded one."""
    sequences = trial_sequences(trunk)
    alone = [trunk.run(trunk.padded([sequence])) for sequence in sequences]
    try:
        if force_padded:
            raise attention.NotPackable("engine=padded asks for it")
        error = _try_packed(trunk, sequences, alone, causal)
        return Verdict("packed", f"packed and one-at-a-time states agree within {error:.0e}")
    except attention.NotPackable as refusal:
        reason = str(refusal)
    except Exception as failure:  # Any architecture may arrive here, and may fail in any way.
        reason = f"a packed row fails in the model's code ({summarize(failure)})"
    trunk.set_attention(trunk.default_attention)
    # Two calls that differ only in what the mask hides.
    first, second, _ = sequences
    call, other = trunk.padded([first, second]), trunk.padded([first, second])
    other.arguments["input_ids"][1, len(second) :] = first.ids[0]
    states = _states_by_sequence(trunk, call)
    leaks = _relative_error(states, _states_by_sequence(trunk, other)) > _tolerance(trunk)
    if leaks or not _is_rounding_error(trunk, _relative_error(states, alone[:2]), sequences, alone):
        return Verdict("padded", f"{reason}; padding changes its results, so only equal lengths are batched", False)
    return Verdict("padded", reason)


def _try_packed(trunk: Trunk, sequences: list[Tokens], alone: list[Tensor], causal: bool) -> float:
    if getattr(trunk.config, "attn_temperature_tuning", False):
        raise attention.NotPackable("it scales attention by a token's place in the row, not by its position")
    if hasattr(getattr(trunk.network, "embeddings", None), "position_embedding"):  # CLIP and its relatives.
        raise attention.NotPackable("it takes no row that is longer than its table of positions")
    trunk.set_attention(attention.NAME)
    if trunk.attention != attention.NAME:
        raise attention.NotPackable("the model does not use transformers' attention interface")
    # Same shapes, so rounding is the same too, and even a faint leak from the neighbour shows.
    first, second, _ = sequences
    with_neighbours = [
        _states_by_sequence(trunk, trunk.packed([Tokens(ids), second], False))[1]
        for ids in (first.ids, first.ids[::-1])
    ]
    if _relative_error(with_neighbours[:1], with_neighbours[1:]) > _tolerance(trunk):
        raise attention.NotPackable("layers other than attention carry one sequence into the next")
    error = _relative_error(_states_by_sequence(trunk, trunk.packed(sequences, causal)), alone)
    if not _is_rounding_error(trunk, error, sequences, alone):
        raise attention.NotPackable(f"packed states differ from one-at-a-time ones by {error:.0e}")
    return error


def _make_call(trunk: Trunk, sequences: Sequence[Tokens]) -> ForwardCall:
    return trunk.packed(sequences, False) if trunk.attention == attention.NAME else trunk.padded(sequences)


def _states_by_sequence(trunk: Trunk, call: ForwardCall) -> list[Tensor]:
    states = trunk.run(call)
    return [states[torch.from_numpy(path)] for path in call.paths]


def _relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest distance between two states of one token, relative to the state's length."""
    left, right = torch.cat(list(actual)), torch.cat(list(expected))
    return float(((left - right).norm(dim=-1) / right.norm(dim=-1).clamp(min=1e-12)).max())


def _tolerance(trunk: Trunk) -> float:
    """The error allowed between calls of one shape. It is not zero, because an MoE's experts see other batches."""
    return max(5e-6, torch.finfo(trunk.autocast or trunk.network.dtype).eps)


def _is_rounding_error(trunk: Trunk, error: float, sequences: Sequence[Tokens], alone: Sequence[Tensor]) -> bool:
    """Whether rounding explains `error` between calls of different shapes, which sum in different orders.

    In half precision that depends on the model, so the bound is twice the error of its own eager attention.
    """
    epsilon = torch.finfo(trunk.autocast or trunk.network.dtype).eps
    if error <= max(1e-3, 2 * epsilon):
        return True
    if not error <= 16 * epsilon:  # This catches NaN too.
        return False
    with trunk.plain_attention("eager"):
        return error <= 2 * _relative_error(_states_by_sequence(trunk, trunk.padded(sequences)), alone)
