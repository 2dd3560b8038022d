"""The sampler on inference servers, which are given the policy's adapter whenever it has changed."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator

from regraft.core.calling import spawn_thread
from regraft.core.errors import ServerError, SettingsError
from regraft.core.files import draft_path, file_hash, remove
from regraft.core.media import has_media
from regraft.core.settings import Names, Settings
from regraft.core.tokens import Tokens, sequence_for_targets
from regraft.engine.parallel import sharding
from regraft.generation.policy import Policy
from regraft.generation.sampler import Requests, Sampler, Until
from regraft.generation.sampling import Sample, SampleRequest, Seed
from regraft.generation.server_pool import ServerPool
from regraft.generation.settings import Decoding

SECONDS_PER_ROUND = 0.05
# Half precision moves a sampled token's logprob by hundredths. Even a closely related model moves it by more than this.
MAX_LOGPROB_GAP = 0.25
# Sent every time, or the server would take them from the checkpoint's generation config.
NEUTRAL = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "skip_special_tokens": False}
NO_MEDIA = "rollout.server is sent token ids, so it cannot sample for pictures or sounds. Leave it out to sample here."


class ServerSettings(Settings):
    server: Names = Field([], description="The URL of vLLM or `regraft serve` to sample on, or several.")
    server_timeout: PositiveFloat = Field(600.0, description="Seconds for one completion there.")
    server_retries: NonNegativeInt = Field(12, description="With growing pauses, about four minutes in all.")
    ahead: bool = Field(False, description="The server samples the next step's first turns while this one trains.")

    @field_validator("server")
    @classmethod
    def _check_urls(cls, urls: list[str]) -> list[str]:
        if invalid := [url for url in urls if not url.startswith(("http://", "https://"))]:
            raise ValueError(f"give a URL such as http://127.0.0.1:8000, and not {invalid[0]!r}.")
        return urls


class RemoteSampler(Sampler):
    """Samples on servers, which only the main process talks to. It lasts a run, and is entered for each batch."""

    def __init__(self, policy: Policy, settings: ServerSettings, decoding: Decoding, output: Path) -> None:
        super().__init__()
        _check_adapter_is_servable(policy)
        self.policy, self.world, self.decoding, self._output = policy, policy.world, decoding, output.resolve()
        self._pool = ServerPool(settings.server, settings.server_timeout, settings.server_retries)
        self._adapters: list[Path] = []  # The newest last. An older one may still serve `prefetch`.
        self._prefetched: dict[tuple[Tokens, Seed], Future[Sample]] = {}  # By prompt and seed.
        self._in_flight: dict[int, Future[Sample]] = {}  # By the requests' numbers. Only in the main process.
        self._preferred_servers: dict[int, int] = {}  # By conversation.
        self._folder: Path | None = None
        self._resources, self._servers_checked = ExitStack(), False

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._in_flight, self._preferred_servers = {}, {}

    def update_weights(self) -> None:
        weights = sharding.gather_full_weights(self.policy, self.world, frozen_too=False)
        self.world.on_main(partial(self._publish, weights))
        if not self._servers_checked:
            for index in range(len(self._pool.servers)):
                self._check_server(index)
            self._servers_checked = True

    def end_conversation(self, conversation: int) -> None:
        self._preferred_servers.pop(conversation, None)

    def prefetch(self, requests: Sequence[SampleRequest]) -> None:
        """Start the requests on the latest weights. A later `submit` of the same prompt and seed gets the result."""
        if self.world.is_main and self._adapters:
            self._prefetched = {(r.prompt, r.seed): self._send(r, hash(r.prompt.ids)) for r in requests}

    def close(self) -> None:
        self._pool.closed.set()
        while self._adapters:
            self._pool.unload(self._adapters.pop())
        self._resources.close()

    def _advance(self, submitted: Requests, until: Until) -> dict[int, Sample]:
        # The other processes wait in a collective, which must not last long, so even ALL_DONE returns each second.
        ended = self.world.on_main(partial(self._poll, submitted, 1 if until is Until.ALL_DONE else SECONDS_PER_ROUND))
        return {number: _replay(self._futures[number].request, sample) for number, sample in ended.items()}

    def _poll(self, submitted: Requests, seconds: float) -> dict[int, Sample]:
        for number, request in submitted.items():
            preferred = hash(request.prompt.ids)  # A prompt's samples and turns go to the server that has it cached.
            if request.conversation is not None:
                preferred = self._preferred_servers.setdefault(request.conversation, preferred)
            prefetched = self._prefetched.pop((request.prompt, request.seed), None)
            self._in_flight[number] = prefetched or self._send(request, preferred)
        done = wait(self._in_flight.values(), seconds).done
        ended = [number for number, future in self._in_flight.items() if future in done]
        return {number: self._in_flight.pop(number).result() for number in ended}

    def _send(self, request: SampleRequest, preferred: int) -> Future[Sample]:
        body = self._body(request, self.decoding.stop)
        return spawn_thread(partial(self._pool.complete, body, self._adapters[-1], preferred))

    def _body(self, request: SampleRequest, stops: Sequence[str]) -> dict[str, Any]:
        if has_media(request.prompt.ids):
            raise SettingsError(NO_MEDIA)
        return NEUTRAL | {
            "prompt": list(request.prompt.ids),
            "max_tokens": request.max_new_tokens,
            "seed": xxhash.xxh3_64_intdigest(repr(request.seed).encode()) >> 1,
            "temperature": request.params.temperature,
            "top_p": request.params.top_p,
            "top_k": request.params.top_k or 0,
            "min_p": request.params.min_p,
            "stop": list(stops),
            "stop_token_ids": sorted(self.policy.end_tokens),
            "logprobs": 0,
            "return_token_ids": True,
        }

    def _publish(self, weights: sharding.Weights) -> None:
        """Write the adapter where the servers can load it, and remove older ones."""
        self._folder = self._folder or self._resources.enter_context(draft_path(self._output / "adapters"))
        with draft_path(self._folder / "next") as draft, sharding.using_weights(weights):
            peft_model: Any = self.policy.backbone.peft_model
            peft_model.save_pretrained(draft, selected_adapters=["default"], save_embedding_layers=False)
            identity = f"{self._output} {file_hash(draft / 'adapter_model.safetensors')}"
            # Named by a hash of its weights, so that a server never has other weights under this name.
            adapter = self._folder / f"regraft-{xxhash.xxh3_64_hexdigest(identity.encode())}"
            if adapter in self._adapters:
                self._adapters.remove(adapter)
            else:
                draft.rename(adapter)
        self._adapters.append(adapter)
        # Prefetched samples still need their adapter, and an evaluation may have published another one since.
        adapters_to_keep = 1 if all(future.done() for future in self._prefetched.values()) else 3
        while len(self._adapters) > adapters_to_keep:
            self._pool.unload(oldest := self._adapters.pop(0))
            remove(oldest)

    def _check_server(self, index: int) -> None:
        """Check that our model gives a few of the server's samples the same logprobs as the server does."""
        policy, url = self.policy, self._pool.servers[index].url
        decoding = Decoding(max_new_tokens=12, temperature=self.decoding.temperature)
        prompts = policy.dialogues.prompts([text for text, _ in policy.check_inputs], decoding.max_new_tokens, True)
        bodies = [self._body(r, ()) for r in policy.requests(prompts, decoding, [(i,) for i in range(len(prompts))])]
        samples = self.world.on_main(lambda: [self._pool.complete(body, self._adapters[-1], index) for body in bodies])
        wrong_model = f"The rollout server {url} does not hold {policy.backbone.base.name}"
        if max(max(sample.ids) for sample in samples) >= policy.engine.trunk.vocab_size:
            raise ServerError(f"{wrong_model}: it writes tokens that this model lacks.")
        sequences = [
            sequence_for_targets((*prompt.ids, *sample.ids), range(len(prompt), len(prompt) + len(sample.ids)))
            for prompt, sample in zip(prompts, samples, strict=True)
        ]
        logprobs = torch.tensor([logprob for sample in samples for logprob in sample.logprobs])
        limit = min(MAX_LOGPROB_GAP, float(logprobs.std()) / 3 + 0.01)
        gap = (policy.label_logprobs(sequences, decoding.temperature) - logprobs).abs().mean()
        if gap > limit:
            if (policy.label_logprobs(sequences, 1) - logprobs).abs().mean() <= limit:
                hint = "Start vLLM with --logprobs-mode processed_logprobs."
                raise ServerError(f"The log-probabilities of the rollout server {url} ignore the temperature. {hint}")
            raise ServerError(f"{wrong_model}: its log-probabilities are {gap:.2g} from ours, on average.")


def _replay(request: SampleRequest, server_sample: Sample) -> Sample:
    """Add the server's tokens up to where the local sampler would have stopped. -logprob estimates the entropy."""
    for token, logprob in zip(server_sample.ids, server_sample.logprobs, strict=True):
        if not request.is_done:
            request.add_token(token, logprob, logprob, -logprob)
    request.sample.ended |= server_sample.ended
    return request.sample


def _check_adapter_is_servable(policy: Policy) -> None:
    if policy.backbone.peft_model is None:
        raise SettingsError("rollout.server is given the policy as an adapter, so it needs adapter.rank.")
    config = policy.backbone.peft_model.peft_config["default"]
    for feature, is_used in (
        ("DoRA", config.use_dora),
        ("adapter.modules_to_save", config.modules_to_save),
        ("trained rows of new or untrained tokens (see model.train_chat_tokens)", config.trainable_token_indices),
    ):
        if is_used:
            raise SettingsError(f"rollout.server takes plain LoRA only, and this adapter has {feature}.")
