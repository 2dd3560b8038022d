"""One base, many roles. Each role has modules of its own, so no adapter is ever switched, but weights are shared."""

import copy
from typing import TypeVar

import torch
from torch import nn

from regraft.engine.parallel.world import is_sharded
from regraft.models.backbone import Backbone

M = TypeVar("M", bound=nn.Module)


def shared_weight_copy(module: M, backbone: Backbone) -> M:
    """A copy with its own trainable weights, on the very same frozen ones. `backbone` is the one in `module`."""
    shared: list[object] = [weight for weight in module.parameters() if not weight.requires_grad]
    shared += [backbone.tokenizer, backbone.source, backbone.base]
    # bitsandbytes keeps a second reference to a layer's weights in these.
    shared += [
        getattr(part, name) for part in module.modules() for name in ("state", "quant_state") if hasattr(part, name)
    ]
    return copy.deepcopy(module, {id(item): item for item in shared})


def share_equal_weights(module: nn.Module, donor: nn.Module) -> None:
    """Free each frozen weight of `module` that equals a frozen one of `donor`."""

    def key(weight: torch.Tensor) -> tuple[object, ...]:
        return weight.shape, weight.dtype, *weight.data.flatten()[:8].tolist()

    offered = {key(weight): weight for weight in donor.parameters() if not (weight.requires_grad or is_sharded(weight))}
    for weight in module.parameters():
        same = None if weight.requires_grad or is_sharded(weight) else offered.get(key(weight))
        if same is not None and torch.equal(weight.data, same.data):
            weight.data = same.data
