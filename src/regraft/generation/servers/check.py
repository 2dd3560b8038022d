"""Tells whether a server has the policy's weights, by the top log-probability after each beginning of a fixed text.

That is what one greedy token reports, so the check takes the path of every sample, prefix cache included.
"""

import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from regraft.core.tokens import sequence_for_targets
from regraft.engine.logits.logprobs import map_reads, vocab_logprobs
from regraft.engine.passes import text_part
from regraft.generation.policy import Policy

TEXT = (
    "Question: Mia had 17 apples, and gave 5 to her brother. How many are left?\nAnswer: She has 17 - 5 = 12.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\nThe film was not as good as you said it would be."
)
MAX_PROMPTS = 48
MAX_GAP = 0.25  # Half precision moves a logprob by hundredths, and a quantized base by more.
NOISE_FACTOR = 5  # A gap may grow to this many times the one that the server had when it was first found right.
NEARER_FACTOR = 4  # Rounding does not bring a server this much nearer to other weights than to its own.
# By whether the policy computes in fp32: the gap that is always allowed, and the least that tells two versions apart.
ALLOWED_GAP, TELLING_GAP = {True: 1e-3, False: 0.1}, {True: 1e-4, False: 0.05}
VERSIONS_KEPT = 1000
ADAPTER_OUTPUT = re.compile(r"\.lora_(embedding_)?B\.")  # With these at zero, LoRA changes nothing.
NO_EMBEDDINGS = "it ignores the adapter on the embeddings. vLLM needs --enable-lora-embedding-modules"


class WeightCheck:
    """Every process must call `measure` and `update`. `problem` needs no model, so any thread may call it."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._is_fp32 = policy, policy.backbone.precision == "fp32"
        self.name = (policy.backbone.base if policy.placement.training else policy.source).name
        # The model that these whole weights were trained from, which a server may hold in their place.
        self._parent = None if policy.source.adapter else policy.source.manifest.get("base", {}).get("name")
        ids = policy.backbone.tokenizer.encode(TEXT)[: min(MAX_PROMPTS, policy.dialogues.max_decoder_length // 2) + 1]
        self._sequence = sequence_for_targets(ids, range(1, len(ids)))
        self.prompts = [ids[:length] for length in range(1, len(ids))]
        self._versions: deque[Tensor] = deque(maxlen=VERSIONS_KEPT)  # The logprobs of each. The last is the current.
        self._without_embeddings: Tensor | None = None

    def measure(self) -> Tensor:
        """[prompts]: the top logprobs of the policy as it is now."""

        def top_logprobs(states: Tensor, _: Tensor) -> Tensor:
            return vocab_logprobs(self._policy.head.logits(states), 1.0).amax(-1, keepdim=True)

        with self._policy.inference():
            return map_reads(self._policy.engine, [self._sequence], top_logprobs)[0, :, 0].cpu()

    def update(self) -> None:
        """From now on, expect the policy's weights as they are now."""
        network = self._policy.backbone.network
        self._versions.append(self.measure())
        layers = network.get_input_embeddings(), network.get_output_embeddings()
        if weights := [w for layer in layers if isinstance(layer, LoraLayer) for w in _adapter_outputs(layer)]:
            with _scaled(weights, 0):
                self._without_embeddings = self.measure()

    def gap(self, logprobs: Tensor) -> float:
        return float((logprobs - self._versions[-1]).abs().mean())

    def problem(self, logprobs: Tensor, noise: float | None) -> str | None:
        """Why a server with these logprobs has other weights, if it has. `noise` is its gap when it is right."""
        if self.gap(logprobs) > TELLING_GAP[self._is_fp32] and (cause := self._nearer(logprobs, NEARER_FACTOR)):
            return cause
        if noise is None:
            return self._too_far(logprobs, float(self._versions[0].std()) / 3 + 0.01)
        return self._too_far(logprobs, max(NOISE_FACTOR * noise, ALLOWED_GAP[self._is_fp32]))

    def problem_as_found(
        self, logprobs: Tensor, noise: float | None, names: Collection[str | None], precision: str | None
    ) -> str | None:
        """As `problem`, for weights that we did not send. The server gives their `names`, and maybe its `precision`.

        A little training moves a model no more than half precision does, so here every other sign counts.
        """
        if self.gap(logprobs) <= TELLING_GAP[True]:
            return None
        is_exact = self._is_fp32 and precision == "fp32"
        if is_exact or (self._parent and self._parent in names):
            return self._too_far(logprobs, 0)
        return self._nearer(logprobs, 1) or self.problem(logprobs, noise)

    def _nearer(self, logprobs: Tensor, factor: float) -> str | None:
        """The cause, if they are `factor` times nearer to weights that a server may have by mistake."""
        others = [(version, "it still samples from other weights than these") for version in list(self._versions)[:-1]]
        others += [] if self._without_embeddings is None else [(self._without_embeddings, NO_EMBEDDINGS)]
        if not others:
            return None
        distances = (torch.stack([version for version, _ in others]) - logprobs).abs().mean(1)
        is_nearer = self.gap(logprobs) > factor * distances.min()
        return others[int(distances.argmin())][1] if is_nearer else None

    def _too_far(self, logprobs: Tensor, limit: float) -> str | None:
        gap = self.gap(logprobs)
        return None if gap <= min(limit, MAX_GAP) else f"its log-probabilities are {gap:.2g} from ours, on average"


@contextmanager
def altered(policy: Policy, as_adapter: bool) -> Iterator[None]:
    """For this block, switch the adapter off, or else halve the last norm's weight.

    One step of training may move the logprobs less than rounding does. These weights show whether a server follows.
    """
    if as_adapter:
        weights, factor = _adapter_outputs(policy.backbone.network), 0.0
    else:
        named = list(text_part(policy.engine.trunk.network).named_parameters())
        scales = [weight for name, weight in reversed(named) if name.endswith("weight") and "lora_" not in name]
        weights, factor = [min(scales, key=lambda weight: weight.ndim)], 0.5
    with _scaled(weights, factor):
        yield


def _adapter_outputs(module: torch.nn.Module) -> list[Tensor]:
    return [weight for name, weight in module.named_parameters() if ADAPTER_OUTPUT.search(f".{name}")]


@contextmanager
def _scaled(weights: Sequence[Tensor], factor: float) -> Iterator[None]:
    originals = [weight.detach().clone() for weight in weights]
    try:
        for weight in weights:
            weight.detach().mul_(factor)
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.detach().copy_(original)
