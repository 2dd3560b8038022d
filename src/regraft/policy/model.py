"""A causal language model: a prompt in, a completion out."""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
import xxhash
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator
from torch import Tensor

from regraft.backbone.backbone import Backbone, NetworkSpec, Placement
from regraft.backbone.model import Floats, recorded_settings
from regraft.backbone.network import load_config, refuse_missing
from regraft.backbone.settings import ModelSettings
from regraft.backbone.sharing import share_equal_weights, twin
from regraft.backbone.source import Source
from regraft.backbone.text.encoder import TextEncoder
from regraft.backbone.text_model import TextModel
from regraft.engine.logprobs import LanguageHead
from regraft.engine.sampler import LocalSampler
from regraft.engine.sampling import Request, Rules, Sample, Sampler
from regraft.errors import DataError, ModelError
from regraft.policy.encoder import PolicyEncoder
from regraft.settings import Settings
from regraft.tokens import Dialogue, Tokens, is_dialogue


class Decoding(Settings):
    max_new_tokens: PositiveInt = Field(256, description="The longest completion.")
    temperature: NonNegativeFloat = Field(0.0, description="0 is greedy.")
    top_p: float = Field(1.0, gt=0, le=1, description="Sample among the likeliest tokens that hold this share.")
    stop: list[str] | str = Field([], description="Texts that end a completion, besides the model's end tokens.")

    @field_validator("stop")
    @classmethod
    def _as_list(cls, stop: list[str] | str) -> list[str]:
        return [text for text in ([stop] if isinstance(stop, str) else stop) if text]


class SeededDecoding(Decoding):
    seed: NonNegativeInt = Field(0, description="For sampling.")


class Completion(NamedTuple):
    prompt: Tokens
    sample: Sample
    text: str  # Without its end token or stop text.


class Policy(TextModel):
    """Get one from `regraft.load` or `regraft.train`."""

    kind = "policy"
    card = "A language model", "text-generation", 'model.generate(["a prompt"], max_new_tokens=32)'
    settings_type = ModelSettings
    check_inputs: Sequence[Any] = (
        ["How do I boil an egg?", " Lower it into simmering water for seven minutes."],
        ["How do I boil an egg?", " No idea."],
        ["Thanks", " a lot!"],
    )

    def __init__(self, source: Source, settings: ModelSettings, placement: Placement) -> None:
        super().__init__(source, settings, placement)
        config = load_config(source, settings)
        refusal = ModelError(
            f"A policy must be a causal language model, and {source.name} ({config.model_type}) is not."
        )
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            raise refusal
        self.backbone = Backbone(
            source, settings, placement, NetworkSpec(self.kind, config, transformers.AutoModelForCausalLM)
        )
        if not self.engine.causal:
            raise refusal
        refuse_missing(source, self.backbone.untrained_head)
        recorded = recorded_settings(source, self.kind).get("max_length")
        self.settings = self._resolved(settings, max_length=self.backbone.max_length(settings.max_length, recorded))
        self.encoder = TextEncoder(self.backbone.tokenizer, self.max_length, add_eos=False)
        self.encoder.measure("", "aa")  # Refuses a limit that leaves no room for a prompt and a completion.
        self.dialogues = PolicyEncoder(self.encoder)
        self.head = LanguageHead(self.backbone.network, self.engine)
        self.sampler: Sampler = LocalSampler(self.head)
        self.prompting: dict[str, Any] = source.manifest.get("prompting", {})  # The `data.*` keys of its template.
        self.eval()

    def generate(self, prompts: Iterable[Dialogue], **settings: Any) -> list[str]:
        """A completion for each string or chat.

        `settings` are `max_new_tokens` (256), `temperature` (0, which is greedy), `top_p`, `stop` and `seed`.
        """
        decoding, items, cut_before = SeededDecoding.parse(settings), list(prompts), self.texts_cut
        if isinstance(prompts, str) or not all(map(is_dialogue, items)):
            raise DataError("generate takes a list, each item a string or a list of {role, content} messages.")
        completions = self.complete(items, decoding, own_seeds(items, decoding.seed))
        self.report_cut(cut_before)
        self.texts_cut = cut_before  # Reported already.
        return [completion.text for completion in completions]

    def complete(
        self, prompts: Sequence[Dialogue], decoding: Decoding, seeds: Sequence[tuple[int, ...]]
    ) -> list[Completion]:
        tokenizer, sequences = (
            self.backbone.tokenizer,
            self.counted(self.dialogues.prompts(prompts, decoding.max_new_tokens)),
        )
        ends, tail = self.end_tokens, 1 + max((len(text.encode()) for text in decoding.stop), default=0)

        def has_ended(ids: list[int]) -> bool:
            return ids[-1] in ends or any(text in tokenizer.decode(ids[-tail:]) for text in decoding.stop)

        def text_of(prompt: Tokens, ids: list[int]) -> str:
            # Decoded after the prompt's last token, or SentencePiece would drop a leading space.
            decode = partial(tokenizer.decode, skip_special_tokens=True)
            before, own = decode(prompt.ids[-1:]), ids[:-1] if ids[-1] in ends else ids
            joined = str(decode([*prompt.ids[-1:], *own]))
            text = joined.removeprefix(before) if joined.startswith(before) else str(decode(own))
            return text[: min((text.find(stop) for stop in decoding.stop if stop in text), default=None)]

        requests = [
            Request(prompt.ids, min(decoding.max_new_tokens, self.max_length - len(prompt)), seed)
            for prompt, seed in zip(sequences, seeds, strict=True)
        ]
        with self.inference():
            samples = self.sampler.sample(requests, Rules(decoding.temperature, decoding.top_p, has_ended))
        # A template may write a space before each reply, which is no part of the reply.
        return [
            Completion(tokens, sample, text_of(tokens, sample.ids).removeprefix(" " * isinstance(prompt, list)))
            for prompt, tokens, sample in zip(prompts, sequences, samples, strict=True)
        ]

    def forward(self, sequences: Sequence[Tokens], temperature: float = 1.0) -> Tensor:
        """[sequences, most labels]: the log-probability of each label, and zeros past a sequence's own."""
        return self.head.log_probabilities(sequences, temperature)[..., 0]

    def twin(self) -> "Policy":
        """This policy, before its first step, with trained weights of its own. It shares the frozen ones."""
        if not self.backbone.placement.world.sharded:
            return twin(self, self.backbone)
        # Sharded modules cannot be copied, so the checkpoint is loaded again.
        with torch.random.fork_rng([]), torch.no_grad():
            other = Policy(self.source, self.settings, self.backbone.placement)
            other.prepare_for_training(*self.backbone.prepared_with)
            for weight, own in zip(other.parameters(), self.parameters(), strict=True):
                if weight.requires_grad_(own.requires_grad).requires_grad:
                    weight.copy_(own)
        share_equal_weights(other, self)
        return other

    def reference(self) -> "Policy":
        frozen = self.twin().requires_grad_(False).eval()
        frozen.backbone.drop_idle_adapter()
        return frozen

    @property
    def end_tokens(self) -> set[int]:
        """The tokenizer's, the configs', and the one that ends a turn in the chat template."""
        network = self.backbone.network
        named = [self.encoder.end, network.generation_config.eos_token_id]
        named += [self.dialogues.turn_end] if self.backbone.tokenizer.chat_template else []
        return {token for item in named for token in (item if isinstance(item, list) else [item]) if token is not None}

    def check_outputs(self, inputs: Sequence[Any]) -> Floats:
        with self.inference():
            sequences = [self.dialogues.answer(*item) for item in inputs]
            means: Floats = (self(sequences).sum(1).cpu() / torch.tensor([len(s.labels) for s in sequences])).numpy()
        return means

    def _write_parts(self, folder: Path) -> dict[str, Any]:
        # So that other libraries stop where we do.
        own = self.backbone.network.generation_config
        generation = copy.deepcopy(own)
        generation.eos_token_id = sorted(self.end_tokens)
        generation.to_json_file(folder / "generation_config.json")
        return {"prompting": self.prompting}


def own_seeds(prompts: Iterable[Any], seed: int) -> list[tuple[int, ...]]:
    """A seed for each prompt from its content, so that its sample does not depend on the others. Repeats differ."""
    seen: Counter[int] = Counter()
    seeds: list[tuple[int, ...]] = []
    for key in (xxhash.xxh3_64_intdigest(ascii(prompt).encode()) for prompt in prompts):
        seeds.append((seed, key, seen[key]))
        seen[key] += 1
    return seeds
