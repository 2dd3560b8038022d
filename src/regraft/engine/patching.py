"""The one place that replaces a network's layers. Search for `replace_layer` to find every replacement.

Also what replaced layers need of the forward pass that they are in.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

_LAYOUT: ContextVar[Any] = ContextVar("layout", default=None)


def replace_layer(root: nn.Module, replacement: nn.Module | type | Callable[..., Any], name: str = "") -> ExitStack:
    """Replace the layer at the dotted `name` in `root`, or `root` itself. The replacement may be:

    - a module, which takes the layer's place in its parent;
    - a class, which becomes the layer's class, so that its weights, hooks and names stay;
    - a function, which becomes the `forward` of this one layer.

    The change is made at once. It is permanent, unless the result is used in a `with`, whose end undoes it.
    """
    layer, undo = root.get_submodule(name), ExitStack()
    if isinstance(replacement, nn.Module):
        root.set_submodule(name, replacement)
        undo.callback(root.set_submodule, name, layer)
    elif isinstance(replacement, type):
        undo.callback(setattr, layer, "__class__", type(layer))
        layer.__class__ = replacement
    else:
        if "forward" in vars(layer):
            undo.callback(setattr, layer, "forward", layer.forward)
        else:
            undo.callback(delattr, layer, "forward")
        layer.forward = replacement
    return undo


@cache
def with_mixin(mixin: type, layer_class: type) -> type:
    """A subclass in which `mixin` overrides `layer_class`. It keeps the name, by which transformers finds layers."""
    return type(layer_class.__name__, (mixin, layer_class), {"__module__": layer_class.__module__})


def current_layout() -> Any:
    """The packed row or unpadded batch of the running forward pass, if it has one."""
    return _LAYOUT.get()


@contextmanager
def using_layout(layout: Any) -> Iterator[None]:
    token = _LAYOUT.set(layout)
    try:
        yield
    finally:
        _LAYOUT.reset(token)


class LayerCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _StopForward(Exception):
    """Carries a layer's arguments out of a forward pass."""


def capture_call(layer: nn.Module, forward: Callable[[], Any]) -> LayerCall | None:
    """Run `forward` until it calls `layer`, and return that call's arguments. None if it never does."""
    caller = threading.get_ident()

    def stop(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() == caller:
            raise _StopForward(LayerCall(args, kwargs))

    with layer.register_forward_pre_hook(stop, prepend=True, with_kwargs=True):
        try:
            forward()
        except _StopForward as stopped:
            return cast(LayerCall, stopped.args[0])
    return None


def capture_input(layer: nn.Module, forward: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """Run `forward` until it calls `layer`, and return that layer's input and True. Else its own result and False."""
    results: list[Tensor] = []
    call = capture_call(layer, lambda: results.append(forward()))
    if call and call.args:
        return call.args[0], True
    return results[0] if results else forward(), False
