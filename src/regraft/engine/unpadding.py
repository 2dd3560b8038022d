"""The unpadded path: the model runs on a padded batch, and the layers that treat each token alone get each one once.

Those are linear layers, feed-forward blocks and experts. Hooks gather their inputs and scatter their outputs.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from regraft.engine.devices import to_device
from regraft.engine.layout import Indices
from regraft.engine.patching import current_layout


class TokenMap:
    """Between the positions of a padded batch and its distinct tokens."""

    def __init__(self, paths: Sequence[Indices], device: torch.device) -> None:
        """`paths` has the numbers of each row's tokens. Equal numbers have equal states, in every layer."""
        lengths = np.array([len(path) for path in paths])
        self.shape = len(paths), int(lengths.max())
        positions = np.flatnonzero(np.arange(lengths.max()) < lengths[:, None])
        _, first, tokens = np.unique(np.concatenate(paths), return_index=True, return_inverse=True)
        token_at = np.zeros(np.prod(self.shape), np.int64)  # Padding takes the first token's outputs.
        token_at[positions] = tokens
        self.num_tokens, self.saves_tokens = len(first), len(first) < len(token_at)
        self._positions, self._token_at = to_device(positions[first], device), to_device(token_at, device)

    def fits(self, tensor: Tensor, is_flat: bool) -> bool:
        """Whether it is [batch, length, ...], or if `is_flat` [batch * length, width]."""
        if is_flat:
            return tensor.ndim == 2 and len(tensor) == len(self._token_at)
        return tensor.ndim > 2 and tensor.shape[:2] == self.shape

    def gather(self, tensor: Tensor, is_flat: bool) -> Tensor:
        if is_flat:
            return tensor.index_select(0, self._positions)
        return tensor.flatten(0, 1).index_select(0, self._positions)[None]

    def scatter(self, output: Any) -> Any:
        """Undo `gather`, for an output that is [tokens, ...] or [1, tokens, ...], or a tuple of such."""
        if not isinstance(output, Tensor):
            return tuple(map(self.scatter, output)) if isinstance(output, tuple) else output
        if output.ndim > 2 and output.shape[:2] == (1, self.num_tokens):
            return output.squeeze(0).index_select(0, self._token_at).unflatten(0, self.shape)
        return output.index_select(0, self._token_at)


@dataclass
class UnpaddedBatch:
    maps: list[TokenMap]  # First that of the sequences. An encoder-decoder has two more, for their sources.
    gathered_in: nn.Module | None = None  # The layer whose output is yet to be scattered.
    # Whether layers that take one tensor get one gathered copy of it, which a fused matmul needs to run only once.
    shares_inputs: bool = False
    _last_gathered: dict[TokenMap, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def gather(self, tokens: TokenMap, tensor: Tensor, is_flat: bool) -> Tensor:
        if not self.shares_inputs:
            return tokens.gather(tensor, is_flat)
        if tokens not in self._last_gathered or self._last_gathered[tokens][0] is not tensor:
            self._last_gathered[tokens] = tensor, tokens.gather(tensor, is_flat)
        return self._last_gathered[tokens][1]


class TokenAxes(NamedTuple):
    """How a layer's inputs hold their tokens."""

    map_index: int
    is_flat: bool


def unpad_layers(network: nn.Module, layers: dict[str, TokenAxes]) -> None:
    """Hook the layers of these names. Call it again once adapters have wrapped some of them."""
    for name, layer in network.named_modules():
        if name in layers and "token_axes" not in vars(layer):
            vars(layer)["token_axes"] = layers[name]
            layer.register_forward_pre_hook(_gather_inputs)
            # Always, since the recomputation of a checkpointed layer is ended early by an exception.
            layer.register_forward_hook(_scatter_output, prepend=True, always_call=True)


def _gather_inputs(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    batch = current_layout()
    if not isinstance(batch, UnpaddedBatch) or batch.gathered_in is not None:
        return None
    tokens, is_flat = batch.maps[layer.token_axes.map_index], layer.token_axes.is_flat
    # The shape may differ from the trial's: a model may pad further, or use a layer for other inputs too.
    if not (tokens.saves_tokens and _all_fit(tokens, args, is_flat)):
        return None
    batch.gathered_in = layer
    return tuple(batch.gather(tokens, arg, is_flat) if isinstance(arg, Tensor) else arg for arg in args)


def _scatter_output(layer: Any, args: tuple[Any, ...], output: Any) -> Any:
    batch = current_layout()
    if not isinstance(batch, UnpaddedBatch) or batch.gathered_in is not layer:
        return None
    batch.gathered_in = None
    return batch.maps[vars(layer)["token_axes"].map_index].scatter(output)


def _all_fit(tokens: TokenMap, args: Sequence[Any], is_flat: bool) -> bool:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    return bool(tensors) and tensors[0].is_floating_point() and all(tokens.fits(t, is_flat) for t in tensors)


def find_tokenwise_layers(
    network: nn.Module, maps: list[TokenMap], trial_pass: Callable[[], Any], tolerance: float
) -> dict[str, TokenAxes]:
    """The outermost layers with weight matrices that treat each token alone, as seen in one padded pass.

    `maps` are those of that pass. Their shapes, and their products, must differ from each other.
    """
    names = {layer: name for name, layer in network.named_modules() if _may_be_tokenwise(layer)}
    seen: dict[nn.Module, set[TokenAxes | None]] = {}
    verdicts: dict[tuple[type, ...], bool] = {}  # Layers that are built alike are tried once.
    is_trying = False

    def examine(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal is_trying
        if is_trying or (args and isinstance(args[0], Tensor) and args[0].ndim > 2 and len(args[0]) == 1):
            return  # A batch of one, such as DeBERTa's table of relative positions, is never taken for tokens.
        options = [TokenAxes(index, is_flat) for index in range(len(maps)) for is_flat in (False, True)]
        axes = next((axes for axes in options if _all_fit(maps[axes.map_index], args, axes.is_flat)), None)
        # One expert of several gets its own choice of tokens, which is all of them only by chance.
        if any(isinstance(value, Tensor) for value in kwargs.values()) or re.search(r"expert\w*[._]\d", names[layer]):
            axes = None
        if axes and (parts := tuple(map(type, layer.modules()))) not in verdicts:
            is_trying = True
            verdicts[parts] = _is_tokenwise(layer, args, kwargs, maps[axes.map_index].shape, axes.is_flat, tolerance)
            is_trying = False
        seen.setdefault(layer, set()).add(axes if axes and verdicts[parts] else None)

    with ExitStack() as hooks:  # Layers are examined within a pass, where FSDP has fetched their weights.
        for layer in names:
            hooks.enter_context(layer.register_forward_pre_hook(examine, with_kwargs=True))
        trial_pass()
    found = {layer: axes for layer, (axes, *others) in seen.items() if axes and not others}
    inner = {part for layer in found for part in layer.modules() if part is not layer}
    return {names[layer]: axes for layer, axes in found.items() if layer not in inner}


def _may_be_tokenwise(layer: nn.Module) -> bool:
    # Experts with a capacity drop tokens, but not in a trial as short as ours.
    has_capacity = any("capacity" in name for part in layer.modules() for name in vars(part))
    has_convolution = any(isinstance(part, nn.Conv1d) for part in layer.modules())
    return not (has_capacity or has_convolution) and any(weight.ndim > 1 for weight in layer.parameters())


def _is_tokenwise(
    layer: nn.Module,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    shape: tuple[int, int],
    is_flat: bool,
    tolerance: float,
) -> bool:
    """Whether a token's output stays as it is when all the others change, and when the batch becomes one row."""
    device = next(arg.device for arg in args if isinstance(arg, Tensor))
    tokens = TokenMap(list(np.arange(np.prod(shape))[::-1].reshape(shape)), device)

    def run(change: Callable[[Tensor], Tensor]) -> Any:
        return layer.forward(*(change(arg) if isinstance(arg, Tensor) else arg for arg in args), **kwargs)

    def first(output: Any) -> Tensor:
        return torch.as_tensor(output[0] if isinstance(output, tuple) else output).float()

    def poison_one(tensor: Tensor) -> Tensor:
        tensor = tokens.gather(tensor, is_flat)
        if tensor.is_floating_point() and not any("expert" in name for name, _ in layer.named_modules()):
            tensor.flatten(0, 0 if is_flat else 1)[tokens.num_tokens // 2] = torch.nan
        return tensor

    try:
        expected, reordered = first(run(torch.clone)), first(tokens.scatter(run(lambda t: tokens.gather(t, is_flat))))
        # A NaN shows the faintest leak between tokens. A router might choose no expert for one, so it gets none.
        poisoned = first(run(poison_one)).isnan().reshape(tokens.num_tokens, -1).any(1)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # A layer that mixes positions may fail in any way on tokens that are out of order.
        return False
    is_equal = expected.shape == reordered.shape and (expected - reordered).norm() <= tolerance * expected.norm()
    return bool(is_equal and poisoned.sum() <= 1)
