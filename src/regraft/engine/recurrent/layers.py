"""Finds a model's recurrent layers, and has them run on a packed row with no knowledge of what they compute.

Such a layer takes transformers' `cache`, and keeps its state there. Its input and output projections run once on the
whole row. What lies between them runs on a shallow copy of the layer, for each call of the row's `ForkPlan`.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, LinearAttentionLayer

from regraft.engine.fast_paths import is_plain
from regraft.engine.patching import capture_input, current_layout, replace_layer, with_mixin
from regraft.engine.recurrent.cpu_kernels import CPU_KERNELS
from regraft.engine.recurrent.forks import State


class LayerSpec(NamedTuple):
    """What a trial call showed of a recurrent layer."""

    parameter_names: tuple[str, ...]  # Of its `forward`. The first is the hidden states.
    num_states: int
    input_projections: tuple[str, ...] = ()  # The children that all take one tensor, before any positions are mixed.
    scales_input: bool = False  # Whether that tensor is another one than the hidden states.
    output_projection: str | None = None  # The child whose output is the layer's.
    state_bytes: int = 0  # For one sequence.
    resumes: bool = False  # Whether several tokens can follow a state, and a gradient can pass through it.
    uses_cpu_kernels: bool = False  # Whether ours give what the layer's own functions do.


class _StateCache(LinearAttentionLayer):  # type: ignore[misc]
    """Holds new states as they are. transformers copies them in place, which autograd cannot follow."""

    def __init__(self, num_states: int, state: State) -> None:
        super().__init__(num_states)
        for (kind, index), tensor in state.items():
            getattr(self, kind)[index], self.has_previous_state[index] = tensor, True

    @property
    def state(self) -> State:
        slots = [(kind, index) for kind in ("conv_states", "recurrent_states") for index in getattr(self, kind)]
        return {(kind, index): tensor for kind, index in slots if (tensor := getattr(self, kind)[index]) is not None}

    def update_conv_state(
        self, conv_states: Tensor, state_idx: int = 0, conv_kernel_size: int | None = None, **kwargs: Any
    ) -> Tensor:
        window, previous = conv_kernel_size or conv_states.shape[-1], self.conv_states[state_idx]
        inputs = conv_states if previous is None else torch.cat([previous, conv_states], -1)
        self.conv_states[state_idx] = nn.functional.pad(inputs[..., -window:], (max(window - inputs.shape[-1], 0), 0))
        self.has_previous_state[state_idx] = True
        return inputs

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **kwargs: Any) -> Any:
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states


class _Stub:
    """Stands in for a projection, and gives `output`, or else its input. Its attributes are the projection's."""

    def __init__(self, projection: nn.Module, output: Tensor | None = None) -> None:
        self._projection, self._output = projection, output

    def __call__(self, inputs: Tensor) -> Tensor:
        return inputs if self._output is None else self._output

    def __getattr__(self, name: str) -> Any:
        return getattr(self._projection, name)


class _RecurrentLayer(nn.Module):
    recurrent_spec: LayerSpec

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        row, spec = current_layout(), self.recurrent_spec
        if not hasattr(row, "recur"):
            return super().forward(*args, **kwargs)
        arguments = dict(zip(spec.parameter_names, args, strict=False)) | kwargs
        hidden, masks = arguments[spec.parameter_names[0]], []
        if row.visible is not None:
            hidden, masks = hidden * row.visible[:, None], [row.visible]
        plain_forward, projections = super().forward, [self._modules[name] for name in spec.input_projections]
        source = hidden
        if spec.scales_input:
            source, _ = capture_input(projections[0], lambda: _call(plain_forward, spec, arguments, hidden, {})[0])

        def recurrence(inputs: Sequence[Tensor], state: State) -> tuple[Tensor, State]:
            core = _with_cpu_kernels(self) if spec.uses_cpu_kernels else copy.copy(self)
            stubs = dict(zip(spec.input_projections, map(_Stub, projections, inputs[1:]), strict=False))
            if spec.output_projection:
                stubs[spec.output_projection] = _Stub(self._modules[spec.output_projection])
            core._modules = self._modules | stubs
            mask = inputs[-1] if masks else None
            return _call(super(_RecurrentLayer, core).forward, spec, arguments, inputs[0], state, mask)

        def token_by_token(inputs: Sequence[Tensor], state: State) -> tuple[Tensor, State]:
            """For a later turn in a layer that reads its state only in a decoding step, as Mamba-1 does."""
            if not state:
                return recurrence(inputs, state)
            outputs = []
            for token in zip(*(tensor.split(1, 1) for tensor in inputs), strict=True):
                output, state = recurrence(token, state)
                outputs.append(output)
            return torch.cat(outputs, 1), state

        inputs = [hidden, *(projection(source) for projection in projections)]
        inputs = [tensor.squeeze(0) for tensor in inputs] + masks
        output = row.recur(recurrence if spec.resumes else token_by_token, inputs)[None]
        return self._modules[spec.output_projection](output) if spec.output_projection else output


def _with_cpu_kernels(layer: Any) -> Any:
    """A shallow copy of the layer. `_kernel_funcs` is where the `kernels` package looks up a layer's functions."""
    copied = copy.copy(layer)
    copied._kernel_funcs = layer._kernel_funcs | CPU_KERNELS
    return copied


def _call(
    forward: Any, spec: LayerSpec, arguments: dict[str, Any], hidden: Tensor, state: State, mask: Tensor | None = None
) -> tuple[Tensor, State]:
    """Call a layer's bound `forward` on hidden states, [batch, length, width], which follow `state`."""
    layer_cache = _StateCache(spec.num_states, state)
    cache = Cache(layers=[layer_cache] * (forward.__self__.layer_idx + 1))
    masks = {"attention_mask": mask} if "attention_mask" in arguments else {}
    return forward(**arguments | masks | {spec.parameter_names[0]: hidden, "cache": cache}), layer_cache.state


def pack_recurrent_layers(network: nn.Module, config: Any, trial_pass: Callable[[], Any]) -> list[LayerSpec]:
    """Make the recurrent layers that `trial_pass` calls ready for packed rows. Any other call of them is unchanged."""
    if packed := [layer.recurrent_spec for layer in network.modules() if isinstance(layer, _RecurrentLayer)]:
        return packed
    try:
        layer_caches = dict(enumerate(DynamicCache(config=config).layers))
    except (AttributeError, KeyError, ValueError):  # It has no cache, or one of its own.
        return []
    if not any(isinstance(cache, LinearAttentionLayer) for cache in layer_caches.values()):
        return []
    with_cache = {layer for layer in network.modules() if "cache" in inspect.signature(layer.forward).parameters}
    specs: dict[Any, LayerSpec] = {}

    def examine(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = tuple(inspect.signature(layer.forward).parameters)
        spec = LayerSpec(names, layer_caches[layer.layer_idx].number_of_states)
        with suppress(AttributeError, TypeError):  # An attention layer, which asks for keys and values.
            specs[layer] = _examine(layer, spec, dict(zip(names, args, strict=False)) | kwargs)

    with ExitStack() as hooks:  # Layers are examined within a pass, where FSDP has fetched their weights.
        for layer in with_cache:
            is_innermost = len(with_cache.intersection(layer.modules())) == 1
            if is_innermost and isinstance(layer_caches.get(getattr(layer, "layer_idx", -1)), LinearAttentionLayer):
                hooks.enter_context(layer.register_forward_pre_hook(examine, with_kwargs=True))
        trial_pass()
    for layer, spec in specs.items():
        replace_layer(layer, with_mixin(_RecurrentLayer, layer.__class__))
        layer.recurrent_spec = spec
    return list(specs.values())


def _examine(layer: nn.Module, spec: LayerSpec, arguments: dict[str, Any]) -> LayerSpec:
    hidden = arguments[spec.parameter_names[0]].detach().requires_grad_()
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []  # Of its children, with their inputs and outputs.

    def record(child: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if len(args) == 1 and isinstance(output, Tensor) and output.shape[:2] == args[0].shape[:2] == hidden.shape[:2]:
            calls.append((child, args[0], output))

    names = {child: name for name, child in layer.named_children() if _is_projection(child)}
    with ExitStack() as hooks, torch.enable_grad():
        for child in names:
            hooks.enter_context(child.register_forward_hook(record))
        output, state = _call(layer.forward, spec, arguments, hidden, {})
    if not (state and isinstance(output, Tensor)):
        raise TypeError("It keeps no state, or gives several outputs.")
    last = next((child for child, _, result in calls if result is output), None)
    first = [(child, inputs) for child, inputs, _ in calls if inputs is calls[0][1] and child is not last]

    def reads(key: tuple[str, int]) -> bool:
        """Whether several tokens that follow the state depend on this part of it. A NaN shows the faintest use."""
        poisoned = {other: tensor.detach().clone() for other, tensor in state.items()}
        poisoned[key].fill_(torch.nan)
        return bool(_call(layer.forward, spec, arguments, hidden[:, :2], poisoned)[0].isnan().any())

    return spec._replace(
        input_projections=tuple(names[child] for child, _ in first),
        scales_input=any(inputs is not hidden for _, inputs in first),
        output_projection=None if last is None else names[last],
        state_bytes=sum(tensor[0].numel() * tensor.element_size() for tensor in state.values()),
        resumes=all(tensor.requires_grad and reads(key) for key, tensor in state.items()),
        uses_cpu_kernels=_cpu_kernels_agree(layer, spec, arguments),
    )


def _cpu_kernels_agree(layer: Any, spec: LayerSpec, arguments: dict[str, Any]) -> bool:
    """Compare them with the layer's own on a prefill and two decoding steps. `PathTrial` then checks their gradient."""
    hidden = arguments[spec.parameter_names[0]]
    if is_plain() or not hidden.is_cpu or CPU_KERNELS.keys().isdisjoint(getattr(layer, "_kernel_funcs", ())):
        return False

    def decode(core: nn.Module) -> list[Tensor]:
        state: State = {}
        for tokens in (hidden[:, :-2], hidden[:, -2:-1], hidden[:, -1:]):
            output, state = _call(core.forward, spec, arguments, tokens, state)
        return [output.float(), *(tensor.float() for tensor in state.values())]

    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else hidden.dtype
    tolerance = max(1e-3, 4 * torch.finfo(dtype).eps)
    with suppress(IndexError, RuntimeError, TypeError, ValueError):  # It calls them with other shapes than we know.
        pairs = zip(decode(_with_cpu_kernels(layer)), decode(layer), strict=True)
        return all((ours - theirs).norm() <= tolerance * theirs.norm() for ours, theirs in pairs)
    return False


def _is_projection(module: nn.Module) -> bool:
    """Whether it is a linear layer: plain, quantized or adapted."""
    return isinstance(getattr(module, "base_layer", module), nn.Linear)
