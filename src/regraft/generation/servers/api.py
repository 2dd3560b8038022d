"""The routes of vLLM and SGLang that sampling and loading weights need. `regraft serve` has vLLM's."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from regraft.generation.http_client import KEY_VARIABLE, RequestFailed, request

SECONDS_TO_CLEAN_UP = 5
VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # The values that --max-lora-rank takes.


class Weights(NamedTuple):
    """One version of the policy's weights, on disk."""

    name: str  # No other weights ever have it.
    folder: Path | None  # None if there is nothing that a server may be sent.
    adapter_config: Any = None  # PEFT's, if the folder holds an adapter.
    may_be_served: bool = False  # Whether a server that has them already is used as it is.

    @property
    def is_whole(self) -> bool:
        return self.folder is not None and self.adapter_config is None


class VllmApi:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._timeout, self._is_paused = url, timeout, False

    def models(self) -> list[dict[str, Any]]:
        """A card for the base, and then one for each adapter."""
        with suppress(KeyError, TypeError, ValueError):
            cards = json.loads(request(f"{self.url}/v1/models", None, self._timeout, KEY_VARIABLE))["data"]
            if [card["id"] for card in cards]:
                return list(cards)
        raise RequestFailed("/v1/models names no model.", can_retry=False)

    def model_name(self, base: str, adapter: str | None) -> str:
        return adapter or base

    def complete(self, body: dict[str, Any]) -> Any:
        return self._post("/v1/completions", body | {"return_weight_versions": True})

    def versions(self, response: Any) -> set[str]:
        """The labels of the whole weights that made a response's tokens. There are none if the server has no labels."""
        return {span["version"] for choice in response["choices"] for span in choice.get("weight_versions") or ()}

    def lacks_model(self, error: RequestFailed) -> bool:
        return error.status == 404

    def load_adapter(self, weights: Weights) -> None:
        body = {"lora_name": weights.name, "lora_path": str(weights.folder)}
        self._post(
            "/v1/load_lora_adapter", body | {"is_3d_lora_weight": bool(weights.adapter_config.target_parameters)}
        )

    def unload_adapter(self, name: str) -> None:
        self._post("/v1/unload_lora_adapter", {"lora_name": name}, SECONDS_TO_CLEAN_UP)

    def load_whole(self, weights: Weights) -> None:
        try:
            self._is_paused = True
            self._post("/pause?mode=wait", {})
            self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(weights.folder)}})
            if self._post("/reset_prefix_cache", {}) == {"success": False}:
                raise RequestFailed("its prefix cache is still in use")
            self._post("/update_weight_version", {"new_version": weights.name})
        finally:
            self.resume()

    def resume(self) -> None:
        """If this fails, the next request finds the server paused, and the weights are loaded again."""
        with suppress(RequestFailed):
            if self._is_paused:
                self._post("/resume", {}, SECONDS_TO_CLEAN_UP)
                self._is_paused = False

    @property
    def may_be_paused(self) -> bool:
        return self._is_paused

    def loading_hint(self, weights: Weights, is_regraft: bool) -> str:
        config = weights.adapter_config
        if is_regraft:
            return (
                f"Start it with serve.{'adapters' if config else 'weights'}=FOLDER, which must hold {weights.folder}."
            )
        if config is None:
            return f"Start vLLM with VLLM_SERVER_DEV_MODE=1. It must see {weights.folder}."
        rank = next((rank for rank in VLLM_RANKS if rank >= config.r), None)
        if rank is None:
            return f"vLLM takes no adapter.rank over {VLLM_RANKS[-1]}."
        flags = f"--enable-lora --max-lora-rank {rank}"
        flags += " --enable-mixed-moe-lora-format" if config.target_parameters else ""
        return f"Start vLLM with VLLM_ALLOW_RUNTIME_LORA_UPDATING=True and {flags}. It must see {weights.folder}."

    def _post(self, route: str, body: dict[str, Any], timeout: float | None = None) -> Any:
        content = request(self.url + route, body, min(self._timeout, timeout or self._timeout), KEY_VARIABLE)
        try:
            return json.loads(content)
        except ValueError:  # Some of vLLM's routes answer in plain text.
            return content


class SglangApi(VllmApi):
    def model_name(self, base: str, adapter: str | None) -> str:
        """Any name without a colon runs the base, and is echoed."""
        return f"{base}:{adapter}" if adapter else base

    def complete(self, body: dict[str, Any]) -> Any:
        if "structured_outputs" in body:
            body = dict(body)
            body["ebnf"] = body.pop("structured_outputs")["grammar"]
        return self._post("/v1/completions", body)

    def versions(self, response: Any) -> set[str]:
        metadata = response.get("metadata") or {}
        versions = [span["version"] for span in metadata.get("weight_versions") or ()]
        return {version for version in (metadata.get("weight_version"), *versions) if version}

    def lacks_model(self, error: RequestFailed) -> bool:
        return "has never been loaded" in str(error)

    def load_adapter(self, weights: Weights) -> None:
        self._post("/load_lora_adapter", {"lora_name": weights.name, "lora_path": str(weights.folder)})

    def unload_adapter(self, name: str) -> None:
        self._post("/unload_lora_adapter", {"lora_name": name}, SECONDS_TO_CLEAN_UP)

    def load_whole(self, weights: Weights) -> None:
        """It waits for running requests, and flushes the cache."""
        self._post("/update_weights_from_disk", {"model_path": str(weights.folder), "weight_version": weights.name})

    def loading_hint(self, weights: Weights, is_regraft: bool) -> str:
        hint = f"It must see {weights.folder}."
        if config := weights.adapter_config:
            return f"Start SGLang with --enable-lora --max-lora-rank {config.r} --lora-target-modules all. {hint}"
        return hint
