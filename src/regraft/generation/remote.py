"""Samples on inference servers, which are given the policy's adapter whenever it has changed."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator

from regraft.core.calling import Dispatcher
from regraft.core.errors import ServerError, SettingsError
from regraft.core.files import draft_path, file_hash, remove
from regraft.core.settings import Settings, comma_separated
from regraft.core.tokens import Tokens, sequence_for_targets
from regraft.engine.parallel import sharding
from regraft.generation.client import Adapter, Servers
from regraft.generation.policy import Decoding, Policy
from regraft.generation.sampling import NextTurns, Request, Sample

SECONDS_IN_A_ROUND = 0.05
# Half precision moves a sampled token's log-probability by hundredths, and even a sibling model by more than this.
MOST_GAP = 0.25
# Sent every time, or the server would take them from the checkpoint's own generation config.
NEUTRAL = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "skip_special_tokens": False}
Key = tuple[tuple[int, ...], tuple[int, ...]]  # A request's prompt and seed.


class ServerSettings(Settings):
    server: list[str] | str = Field([], description="The URL of vLLM or `regraft serve` to sample on, or several.")
    server_timeout: PositiveFloat = Field(600.0, description="Seconds for one completion there.")
    server_retries: NonNegativeInt = Field(12, description="With growing pauses, about four minutes in all.")
    ahead: bool = Field(False, description="The server samples the next step's first turns while this one trains.")

    @field_validator("server")
    @classmethod
    def _as_urls(cls, given: Any) -> list[str]:
        urls = list(comma_separated(given))
        if odd := [url for url in urls if not url.startswith(("http://", "https://"))]:
            raise ValueError(f"give a URL such as http://127.0.0.1:8000, and not {odd[0]!r}.")
        return urls


class RemoteSampler:
    """The first process talks to the servers. Every process must make the same calls."""

    def __init__(self, policy: Policy, settings: ServerSettings, decoding: Decoding, output: Path) -> None:
        _refuse_unservable(policy)
        self.policy, self.world, self.decoding, self._output = policy, policy.world, decoding, output.resolve()
        self._servers = Servers(settings.server, settings.server_timeout, settings.server_retries)
        self._dispatcher, self._held = Dispatcher(), ExitStack()
        self._adapters: list[Adapter] = []  # The newest last. The one before may still be in use, one step ahead.
        self._ahead: dict[Key, Future[dict[str, Any]]] = {}
        self._pending: dict[int, Future[dict[str, Any]]] = {}
        self._folder: Path | None = None
        self._is_checked = False

    def sample(self, requests: Sequence[Request], next_turns: NextTurns | None = None) -> list[Sample]:
        self.update_weights()
        latest, new, sampling = list(requests), set(range(len(requests))), set[int]()
        unfinished, self._pending = len(requests), {}
        while unfinished:
            sampling |= new
            choices = self.world.on_main(
                partial(self._round, {row: latest[row] for row in new}, requests, bool(next_turns))
            )
            done = {row: _filled(latest[row], choice) for row, choice in sorted(choices.items())}
            sampling, new = sampling - done.keys(), set()
            for row, request in (next_turns(done, not sampling) if next_turns else dict.fromkeys(done)).items():
                unfinished -= request is None
                if request is not None:
                    latest[row] = request
                    new.add(row)
        return [request.sample for request in latest]

    def start_early(self, requests: Sequence[Request]) -> None:
        """With the weights that sampled last. A later `sample` of the same prompts and seeds gets these."""
        if self.world.is_main and self._adapters:
            self._ahead = {(own.prompt, own.seed): self._start(own, own) for own in requests}

    def update_weights(self) -> None:
        joined = sharding.gather_full_weights(self.policy, self.world, frozen_too=False)
        self.world.on_main(partial(self._publish, joined))
        if not self._is_checked:
            for number in range(len(self._servers.urls)):
                self._check(number)
            self._is_checked = True

    def close(self) -> None:
        self._servers.closed.set()
        while self._adapters:
            self._servers.unload(self._adapters.pop())
        self._held.close()

    def _publish(self, joined: sharding.Weights) -> None:
        self._folder = self._folder or self._held.enter_context(draft_path(self._output / "adapters"))
        with draft_path(self._folder / "next") as draft, sharding.using_weights(joined):
            adapted: Any = self.policy.backbone.peft_model
            adapted.save_pretrained(draft, selected_adapters=["default"], save_embedding_layers=False)
            digest = xxhash.xxh3_64_hexdigest(
                f"{self._output} {file_hash(draft / 'adapter_model.safetensors')}".encode()
            )
            if (adapter := Adapter(f"regraft-{digest}", self._folder / digest)) in self._adapters:
                self._adapters.remove(adapter)
            else:
                draft.rename(adapter.folder)
        self._adapters.append(adapter)
        # Evaluation may publish between a step and the next, whose samples are under way.
        while len(self._adapters) > 1 + any(not own.done() for own in self._ahead.values()) * 2:
            self._servers.unload(old := self._adapters.pop(0))
            remove(old.folder)

    def _check(self, number: int) -> None:
        """A few of the server's samples must be as likely to our model as it says that they are."""
        policy, url = self.policy, self._servers.urls[number]
        plain = Decoding(max_new_tokens=12, temperature=self.decoding.temperature)
        prompts = policy.dialogues.prompts([text for text, _ in policy.check_inputs], plain.max_new_tokens, True)
        requests = policy.requests(prompts, plain, [(place,) for place in range(len(prompts))])

        def ask() -> list[dict[str, Any]]:
            return [self._servers.complete(self._body(own, ()), self._adapters[-1], number) for own in requests]

        choices, vocabulary = self.world.on_main(ask), policy.engine.trunk.vocab_size
        theirs = torch.tensor([value for own in choices for value in own["logprobs"]["token_logprobs"]])
        wholes = [(*prompt.ids, *own["token_ids"]) for prompt, own in zip(prompts, choices, strict=True)]
        sequences = [
            sequence_for_targets(ids, range(len(prompt), len(ids))) for prompt, ids in zip(prompts, wholes, strict=True)
        ]
        other = f"The rollout server {url} does not hold {policy.backbone.base.name}"
        if max(map(max, wholes)) >= vocabulary:
            raise ServerError(f"{other}: it writes tokens that this model lacks.")
        gap, limit = self._gap(sequences, theirs, plain.temperature), min(MOST_GAP, float(theirs.std()) / 3 + 0.01)
        if gap > limit and self._gap(sequences, theirs, 1) <= limit:
            mend = "Start vLLM with --logprobs-mode processed_logprobs."
            raise ServerError(f"The log-probabilities of the rollout server {url} ignore the temperature. {mend}")
        if gap > limit:
            raise ServerError(f"{other}: its log-probabilities are {gap:.2g} from ours, on average.")

    def _gap(self, sequences: list[Tokens], theirs: torch.Tensor, temperature: float) -> float:
        with self.policy.inference():
            rows = self.policy(sequences, temperature).cpu()
        return float(
            (torch.cat([row[: len(s.reads)] for row, s in zip(rows, sequences, strict=True)]) - theirs).abs().mean()
        )

    def _round(
        self, new: dict[int, Request], first: Sequence[Request], is_multi_turn: bool
    ) -> dict[int, dict[str, Any]]:
        """Start the `new` turns, and give those that have ended."""
        for row, request in new.items():
            key = request.prompt, request.seed
            self._pending[row] = self._ahead.pop(key) if key in self._ahead else self._start(request, first[row])
        self._dispatcher.wait(self._pending.values(), SECONDS_IN_A_ROUND if is_multi_turn else 1)
        return {
            row: self._pending.pop(row).result() for row in [row for row, own in self._pending.items() if own.done()]
        }

    def _start(self, request: Request, first: Request) -> Future[dict[str, Any]]:
        """All the samples and turns of one prompt go to one server, which has its beginning cached."""
        body = self._body(request, self.decoding.stop)
        return self._dispatcher.spawn(partial(self._servers.complete, body, self._adapters[-1], hash(first.prompt)))

    def _body(self, request: Request, stops: Sequence[str]) -> dict[str, Any]:
        rules = request.rules
        return NEUTRAL | {
            "prompt": list(request.prompt),
            "max_tokens": request.max_new_tokens,
            "seed": xxhash.xxh3_64_intdigest(repr(request.seed).encode()) >> 1,
            "temperature": rules.temperature,
            "top_p": rules.top_p,
            "top_k": rules.top_k or 0,
            "min_p": rules.min_p,
            "stop": list(stops),
            "stop_token_ids": sorted(self.policy.end_tokens),
            "logprobs": 0,
            "return_token_ids": True,
        }


def _filled(request: Request, choice: dict[str, Any]) -> Sample:
    """It ends where our own sampler would have ended it. A token's surprise estimates its distribution's entropy."""
    sample = request.sample
    for token, logprob in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True):
        if not request.is_done:
            for values, value in (
                (sample.logprobs, logprob),
                (sample.full_logprobs, logprob),
                (sample.entropies, -logprob),
            ):
                values.append(value)
            sample.ids.append(token)
            sample.ended = request.has_ended(sample)
    sample.ended |= choice.get("finish_reason") == "stop"
    return sample


def _refuse_unservable(policy: Policy) -> None:
    if policy.backbone.peft_model is None:
        raise SettingsError("rollout.server is given the policy as an adapter, so it needs adapter.rank.")
    config = policy.backbone.peft_model.peft_config["default"]
    lacking = {
        "DoRA": config.use_dora,
        "adapter.modules_to_save": config.modules_to_save,
        "trained rows of new or untrained tokens (see model.train_chat_tokens)": config.trainable_token_indices,
    }
    if found := next((name for name, is_used in lacking.items() if is_used), None):
        raise SettingsError(f"rollout.server takes plain LoRA only, and this adapter has {found}.")
