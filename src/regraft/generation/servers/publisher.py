"""Writes the policy's weights where servers can load them: as an adapter if they take it, and otherwise whole."""

import secrets
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import torch

from regraft.core.errors import SettingsError
from regraft.core.files import draft_path, remove, scratch_folder
from regraft.engine.parallel import sharding
from regraft.engine.parallel.world import local_shard
from regraft.generation.policy import Policy
from regraft.generation.servers.api import Weights
from regraft.generation.servers.server import NAME_PREFIX
from regraft.models.saving.merged import save_merged, why_not_mergeable


class Publisher:
    """With no `output` folder there is no run, and so no right to replace a server's whole weights."""

    def __init__(self, policy: Policy, output: Path | None) -> None:
        self._policy, self._output, backbone = policy, output and output.resolve(), policy.backbone
        config = backbone.peft_model and backbone.peft_model.peft_config["default"]
        feature = config and _beyond_plain_lora(config)
        self.adapter_config = None if feature else config
        if output and feature and (reason := why_not_mergeable(backbone)):
            raise SettingsError(f"rollout.server takes no adapter with {feature}, and this cannot be merged: {reason}.")
        self._names = (f"{NAME_PREFIX}{run}-{number}" for run in [secrets.token_hex(8)] for number in count())
        self._resources = ExitStack()
        self._folder: Path | None = None

    def checksums(self) -> list[list[int]]:
        """They change with the trained weights. Every process must call this."""
        shards = [local_shard(weight.detach()) for weight in self._policy.parameters() if weight.requires_grad]
        sums = [shard.contiguous().view(torch.int32 if shard.itemsize == 4 else torch.int16).sum() for shard in shards]
        return self._policy.world.all_gather(torch.stack(sums).tolist() if sums else [])

    def publish(self) -> Weights:
        """Write the weights as they are now, and remove the earlier ones. Every process must call this."""
        policy, name, source = self._policy, next(self._names), self._policy.source
        if not self._output:
            if not self.adapter_config:
                return Weights(name, None, may_be_served=True)
            if not policy.placement.training and source.adapter and Path(source.name).is_absolute():
                return Weights(name, Path(source.name), self.adapter_config, may_be_served=True)
        whole = sharding.gather_full_weights(policy, policy.world, frozen_too=not self.adapter_config)
        folder = policy.world.on_main(partial(self._write, name, whole))
        return Weights(name, folder, self.adapter_config, may_be_served=not self._output)

    def close(self) -> None:
        self._resources.close()

    def _write(self, name: str, whole: sharding.Weights) -> Path:
        if self._folder is None:
            scratch = draft_path(self._output / "weights") if self._output else scratch_folder()
            self._folder = self._resources.enter_context(scratch)
        with draft_path(self._folder / name) as draft, sharding.using_weights(whole):
            if self.adapter_config and (peft_model := self._policy.backbone.peft_model):
                peft_model.save_pretrained(draft, selected_adapters=["default"], save_embedding_layers=False)
            else:
                save_merged(self._policy.backbone, draft)
            for earlier in self._folder.glob(f"{NAME_PREFIX}*"):
                remove(earlier)
            return draft.rename(self._folder / name)


def _beyond_plain_lora(config: object) -> str | None:
    """What the adapter has that neither vLLM nor SGLang takes."""
    features = {
        "use_dora": "DoRA",
        "modules_to_save": "adapter.modules_to_save",
        "trainable_token_indices": "trained rows of new or untrained tokens (see model.train_chat_tokens)",
    }
    return next((feature for key, feature in features.items() if getattr(config, key)), None)
