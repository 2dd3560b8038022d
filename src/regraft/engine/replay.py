"""Replays: a micro-batch runs without a graph, and runs again in the backward pass with the same RNG state.

torch's checkpoint restores the RNG state on a CPU and on CUDA, but not on MPS, so it is restored here.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from regraft.engine.patching import current_layout, using_layout


class SavedRngState(AbstractContextManager[None]):
    """Saves the RNG state when it is made. Each `with` runs from that state, and then restores the outer one."""

    def __init__(self, device: torch.device) -> None:
        self._modules: list[Any] = [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]
        self._saved = [module.get_rng_state() for module in self._modules]

    def __enter__(self) -> None:
        self._outer = [module.get_rng_state() for module in self._modules]
        self._set(self._saved)

    def __exit__(self, *error: object) -> None:
        self._set(self._outer)

    def _set(self, states: list[Tensor]) -> None:
        for module, state in zip(self._modules, states, strict=True):
            module.set_rng_state(state)


def run_with_replay(work: Callable[[], Tensor], device: torch.device) -> Tensor:
    """`work()`, with no graph until the backward pass runs it again."""
    rng_state = SavedRngState(device)

    def run(anchor: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return work()
        with rng_state:
            result = work()
        # A replay must have something to differentiate, even where all the weights are frozen.
        return result if result.requires_grad else result + anchor.sum()

    # Reentrant, because the small graphs that the other kind keeps stop the heap from shrinking.
    # This kind needs an input that requires a gradient, which is the anchor.
    anchor = torch.empty(0, device=device, requires_grad=True)
    return torch.as_tensor(checkpoint(run, anchor, use_reentrant=True, preserve_rng_state=False))


def autograd_nodes(loss: Tensor) -> set[Any]:
    """The nodes of the loss's backward pass, without those inside replays."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return seen


def is_replay(node: Any) -> bool:
    return bool(node.name() == "CheckpointFunctionBackward")


def checkpointing_options(device: torch.device) -> dict[str, Any]:
    """The `gradient_checkpointing_kwargs` for transformers."""
    options = {"use_reentrant": False, "preserve_rng_state": False}
    return options | {"context_fn": lambda: (nullcontext(), _Recomputation(device))}


class _Recomputation(SavedRngState):
    """A layer is recomputed after its forward pass has ended, so it is given that pass's layout again."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._layout, self._undo = current_layout(), ExitStack()

    def __enter__(self) -> None:
        super().__enter__()
        self._undo.enter_context(using_layout(self._layout))

    def __exit__(self, *error: object) -> None:
        self._undo.close()
        super().__exit__(*error)
