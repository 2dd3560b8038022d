"""The log-probabilities of prompts' own tokens, which evaluation harnesses ask for with `echo`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from regraft.core.errors import SettingsError
from regraft.core.tokens import Tokens, sequence_for_targets
from regraft.generation.policy import Policy
from regraft.generation.sampling import Sample


def score_prompts(model: Policy, prompts: Sequence[Tokens], top_logprobs: int) -> dict[Tokens, Sample]:
    """Each prompt from its second token on, as if that had been sampled at a temperature of 1."""
    if model.dialogues.has_sources:
        raise SettingsError("echo cannot give logprobs here: an encoder-decoder does not predict its prompt.")
    count = min(top_logprobs, model.engine.trunk.vocab_size)

    def compute(logits: Tensor, labels: Tensor) -> Tensor:
        logprobs = logits.log_softmax(-1)
        top = logprobs.topk(count)
        return torch.cat([logprobs.gather(1, labels[:, None]), top.values, top.indices.float()], 1)

    samples = {prompt: Sample(list(prompt.ids[1:])) for prompt in prompts}
    scored = [prompt for prompt in samples if len(prompt) > 1]
    sequences = [sequence_for_targets(prompt.ids, range(1, len(prompt))) for prompt in scored]
    with model.inference():
        values = model.head.map_logits(sequences, compute).cpu() if sequences else ()
    for prompt, rows in zip(scored, values, strict=True):
        for logprob, *top in rows[: len(prompt) - 1].tolist():
            samples[prompt].full_logprobs.append(logprob)
            if count:
                samples[prompt].top_logprobs.append(list(zip(map(int, top[count:]), top[:count], strict=True)))
    return samples
