"""Gives a replay the random state of its first pass. torch keeps that for a CPU and for CUDA, but not on MPS."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


class SameRandomState(AbstractContextManager[None]):
    """Within it, the state is the one that there was when it was made. It can be entered many times."""

    def __init__(self, device: torch.device) -> None:
        self._modules: list[Any] = [torch, *[torch.get_device_module(device)] * (device.type != "cpu")]
        self._first = [module.get_rng_state() for module in self._modules]

    def __enter__(self) -> None:
        self._outer = [module.get_rng_state() for module in self._modules]
        self._set(self._first)

    def __exit__(self, *error: object) -> None:
        self._set(self._outer)

    def _set(self, states: list[Tensor]) -> None:
        for module, state in zip(self._modules, states, strict=True):
            module.set_rng_state(state)


def run_with_replay(work: Callable[[Tensor], Tensor], device: torch.device) -> Tensor:
    """`work`, with no graph until the backward pass runs it again. It is given a tensor that wants a gradient."""
    again = SameRandomState(device)

    def run(anchor: Tensor) -> Tensor:
        with again if torch.is_grad_enabled() else nullcontext():
            return work(anchor)

    # The other kind's graphs, small as they are, pin the heap.
    anchor = torch.empty(0, device=device, requires_grad=True)
    return torch.as_tensor(checkpoint(run, anchor, use_reentrant=True, preserve_rng_state=False))


def autograd_nodes(loss: Tensor) -> set[Any]:
    """The nodes of its backward pass, without what is inside replays."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return seen


def is_replay(node: Any) -> bool:
    return bool(node.name() == "CheckpointFunctionBackward")


def checkpointing_options(device: torch.device) -> dict[str, Any]:
    """The arguments for a checkpoint of each layer."""

    def contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        return nullcontext(), SameRandomState(device)

    return {"use_reentrant": False, "preserve_rng_state": False, "context_fn": contexts}
