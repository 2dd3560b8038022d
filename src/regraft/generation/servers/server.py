"""One rollout server. It samples only once it has been given the policy's weights, and has been seen to use them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regraft.core.errors import ServerError
from regraft.generation.http_client import RequestFailed
from regraft.generation.sampling import Sample
from regraft.generation.servers.api import SglangApi, VllmApi, Weights
from regraft.generation.servers.check import WeightCheck

NAME_PREFIX = "regraft-"  # Weights are named with this, the run's id, a dash and a number.
# Sent every time, or the server would take them from the checkpoint's generation config.
NEUTRAL = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "skip_special_tokens": False}
GREEDY_TOKEN = NEUTRAL | {"max_tokens": 1, "temperature": 0, "top_p": 1, "top_k": -1, "min_p": 0, "logprobs": 0}
GRAMMAR_HINT = (
    "Start vLLM with --structured-outputs-config.backend guidance, or SGLang with --grammar-backend llguidance."
)
ALREADY_LOADED = ("already been loaded", "already loaded", "already exists")  # By a request whose answer was lost.


class WeightsLost(RequestFailed):
    """The server no longer has what it was given, as after a restart."""


class Served(NamedTuple):
    """Weights that a server has, and how its responses show them."""

    weights: Weights
    model: str  # The name to ask for.
    versions: set[str]  # The label that a response must have. That of the base, under an adapter.
    context: int | None


class RolloutServer:
    def __init__(self, url: str, timeout: float, check: WeightCheck) -> None:
        self.url, self._timeout, self._check = url.rstrip("/").removesuffix("/v1"), timeout, check
        self.is_down = False
        self._api = VllmApi(self.url, timeout)
        self._load_lock = threading.Lock()
        self._load_error: Exception | None = None  # The error of the latest failed load.
        self._served: Served | None = None
        self._adapter: str | None = None  # The one of ours that it may have.
        self._noise: float | None = None  # The gap of its logprobs when it was first found right.
        self._has_sampled = False  # Since it was last checked.

    def complete(self, weights: Weights, body: dict[str, Any]) -> Sample:
        served = self.load(weights)
        try:
            return self._complete(served, body)
        except WeightsLost:
            return self._complete(self.load(weights, lost=served), body)

    def load(self, weights: Weights, lost: Served | None = None) -> Served:
        """Load and check the weights, unless the server has them, or another thread did so after they were `lost`."""
        earlier_error = self._load_error
        with self._load_lock:
            # Threads that waited for the lock share a failure, or each would sit through a timeout in turn.
            if self._load_error and (self._load_error is not earlier_error or isinstance(earlier_error, ServerError)):
                raise self._load_error
            if self._served is None or self._served is lost or self._served.weights is not weights:
                self._served = None
                try:
                    self._served, self._load_error = self._load(weights), None
                except Exception as error:
                    self._load_error = error
                    raise
            return self._served

    def check_again(self) -> None:
        """Find weights that were replaced with no new label. If it has restarted, its samples were labelled right."""
        if (served := self._served) and self._has_sampled and not self.is_down:
            with suppress(RequestFailed):
                logprobs, versions = self._top_logprobs(served.model)
                if versions == served.versions and (problem := self._check.problem(logprobs, self._noise)):
                    raise self._error(f"had its weights replaced while it sampled: {problem}.")
        self._has_sampled = False

    def close(self) -> None:
        self._api.resume()
        self._unload_adapter()

    def _complete(self, served: Served, body: dict[str, Any]) -> Sample:
        if served.context:  # SGLang refuses a limit that might not fit.
            body = body | {"max_tokens": max(min(body["max_tokens"], served.context - len(body["prompt"])), 1)}
        response = self._request(body | {"model": served.model})
        with self._reading(response):
            [choice] = response["choices"]
            if choice.get("finish_reason") not in ("stop", "length") or choice["token_ids"] == []:
                raise RequestFailed(f"it broke a reply off, with finish_reason {choice.get('finish_reason')!r:.40}")
            if (versions := self._api.versions(response)) != served.versions:
                raise self._other_weights(served.weights, versions)
            if (read := (response.get("usage") or {}).get("prompt_tokens")) not in (None, len(body["prompt"])):
                raise self._error(f"read {read} of a prompt's {len(body['prompt'])} tokens. Give it a longer context.")
            ids, logprobs = choice["token_ids"], list(map(float, choice["logprobs"]["token_logprobs"]))
            if len(ids) != len(logprobs):
                raise ValueError
        self.is_down, self._has_sampled = False, True
        return Sample(ids, logprobs, ended=choice["finish_reason"] == "stop")

    def _load(self, weights: Weights) -> Served:
        base, *adapters = self._models()
        if weights.may_be_served:
            try:
                return self._find(weights, base, adapters)
            except ServerError:
                if weights.folder is None:
                    raise
        self._send(weights, is_regraft=base.get("owned_by") == "regraft")
        if weights.is_whole:
            base = self._models()[0]  # SGLang takes the folder's name.
        model = self._api.model_name(base["id"], None if weights.is_whole else weights.name)
        logprobs, versions = self._top_logprobs(model)
        if weights.is_whole and versions != {weights.name}:
            raise self._other_weights(weights, versions)
        if problem := self._check.problem(logprobs, self._noise):
            raise self._error(f"does not hold {self._check.name}: {problem}.")
        if self._noise is None:
            self._noise = self._check.gap(logprobs)
        return Served(weights, model, versions, base.get("max_model_len"))

    def _find(self, weights: Weights, base: dict[str, Any], adapters: list[dict[str, Any]]) -> Served:
        """The model of the server's that has these weights already."""
        models = [self._api.model_name(base["id"], name) for name in (None, *(card["id"] for card in adapters))]
        answers = {model: self._top_logprobs(model) for model in models}
        model = min(models, key=lambda model: self._check.gap(answers[model][0]))
        logprobs, versions = answers[model]
        names = (base["id"], base.get("root")) if model == base["id"] else ()
        if problem := self._check.problem_as_found(logprobs, self._noise, names, base.get("precision")):
            raise self._error(f"does not hold {self._check.name}: {problem}. Start it with that model.")
        self._noise = self._check.gap(logprobs)
        return Served(weights, model, versions, base.get("max_model_len"))

    def _models(self) -> list[dict[str, Any]]:
        """Ask what it serves, which also tells what kind of server it is."""
        try:
            cards = self._api.models()
        except RequestFailed as error:
            raise error if error.can_retry else self._error(f"does not list its models: {error}") from None
        if type(self._api) is not (kind := SglangApi if cards[0].get("owned_by") == "sglang" else VllmApi):
            self._api = kind(self.url, self._timeout)
        return cards

    def _send(self, weights: Weights, is_regraft: bool) -> None:
        try:
            if weights.is_whole:
                self._api.load_whole(weights)
            else:
                if self._adapter != weights.name:
                    self._unload_adapter()
                self._adapter = weights.name
                self._api.load_adapter(weights)
        except RequestFailed as error:
            if error.can_retry and error.status != 500:  # vLLM answers 500 for weights that it cannot use.
                raise
            if not any(words in str(error) for words in ALREADY_LOADED):
                noun, hint = "weights" if weights.is_whole else "adapter", self._api.loading_hint(weights, is_regraft)
                raise self._error(f"cannot load our {noun}: {error} {hint}") from None

    def _unload_adapter(self) -> None:
        if self._adapter:
            with suppress(RequestFailed):  # A server that is down has forgotten it anyway.
                self._api.unload_adapter(self._adapter)
        self._adapter = None

    def _top_logprobs(self, model: str) -> tuple[Tensor, set[str]]:
        """Its side of the check, and the labels of the weights that gave it."""
        response = self._request(GREEDY_TOKEN | {"model": model, "prompt": self._check.prompts})
        with self._reading(response):
            choices = {choice["index"]: choice for choice in response["choices"]}
            if any(choice.get("finish_reason") == "abort" for choice in choices.values()):
                raise RequestFailed("it broke a reply off, with finish_reason 'abort'")
            logprobs = [choices[index]["logprobs"]["token_logprobs"][0] for index in range(len(self._check.prompts))]
            return torch.tensor(logprobs), self._api.versions(response)

    def _request(self, body: dict[str, Any]) -> Any:
        try:
            response = self._api.complete(body)
        except RequestFailed as error:
            if self._api.lacks_model(error) or (error.status == 503 and self._api.may_be_paused):
                raise WeightsLost(str(error)) from None
            hint = f" {GRAMMAR_HINT}" if "structured_outputs" in body else ""
            raise error if error.can_retry else self._error(f"refuses a request: {error}{hint}") from None
        with self._reading(response):
            # Only under an adapter does the name matter. A server may know its base by several.
            if self._adapter and body["model"].endswith(self._adapter) and response["model"] != body["model"]:
                raise self._error(f"answers as {response['model']!r:.80}, without our adapter.")
        return response

    @contextmanager
    def _reading(self, response: Any) -> Iterator[None]:
        try:
            yield
        except (AttributeError, KeyError, IndexError, TypeError, ValueError):
            raise self._error(f"gives no token ids with their log-probabilities: {response!r:.200}") from None

    def _other_weights(self, weights: Weights, versions: set[str]) -> Exception:
        """Lost weights are loaded again, but two runs would take a server from each other for ever."""
        this_run = weights.name.rpartition("-")[0]
        if weights.is_whole and any(v.startswith(NAME_PREFIX) and not v.startswith(this_run) for v in versions):
            return self._error("has been given the weights of another run. Whole weights need a server for each run.")
        if weights.is_whole and not versions:
            return self._error("does not say which weights made a sample. It needs a newer version.")
        return WeightsLost(f"it samples from the weights {', '.join(sorted(versions))!r:.80}, and not from ours")

    def _error(self, problem: str) -> ServerError:
        return ServerError(f"The rollout server {self.url} {problem}")
