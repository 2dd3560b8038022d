"""LoRA with the low-rank matmul added in place to the base layer's output, and to its input gradient.

PEFT allocates three more tensors of that size in each direction, which on a CPU costs a good part of the matmul.
"""

from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor, nn

from regraft.engine.cpu.linear import plain_weight
from regraft.engine.cpu.matmul import matmul, weight_gradient
from regraft.engine.fast_paths import is_plain
from regraft.engine.patching import replace_layer


class _FusedLora(torch.autograd.Function):
    """A linear layer with LoRA. inputs: [tokens, inputs]; frozen weight: [outputs, inputs]; down, up: A and B."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Any, down: Tensor, up: Tensor, scale: float) -> Tensor:
        hidden = matmul(inputs, down).mul_(scale)
        ctx.scale = scale
        ctx.save_for_backward(inputs, weight, down, up, hidden)
        return matmul(inputs, weight, bias).addmm_(hidden, up.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, down, up, hidden = ctx.saved_tensors
        grad_hidden = matmul(gradient, up.T).mul_(ctx.scale)
        grad_inputs = matmul(gradient, weight.T).addmm_(grad_hidden, down) if ctx.needs_input_grad[0] else None
        return grad_inputs, None, None, weight_gradient(grad_hidden, inputs), weight_gradient(gradient, hidden), None


class QuickLora(Linear):  # type: ignore[misc]
    @property
    def is_vanilla(self) -> bool:
        """Whether the layer now computes just `base(x) + scale * B(A(x))`."""
        has_dropout = self.training and getattr(self.lora_dropout["default"], "p", 0)
        is_inactive = self.disable_adapters or self.merged
        return not (is_inactive or self.lora_variant or self.lora_bias["default"] or has_dropout)

    def merged_weight(self, weight: Tensor) -> Tensor:
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        return torch.addmm(weight, up, down, alpha=self.scaling["default"])

    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        weight, bias = plain_weight(self.base_layer), self.base_layer.bias
        frozen = weight is not None and not (weight.requires_grad or (bias is not None and bias.requires_grad))
        if not (frozen and self.is_vanilla) or args or kwargs or torch.is_autocast_enabled(inputs.device.type):
            return super().forward(inputs, *args, **kwargs)
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        output = _FusedLora.apply(inputs.flatten(0, -2), weight, bias, down, up, self.scaling["default"])  # type: ignore[no-untyped-call]
        return output.unflatten(0, inputs.shape[:-1])


def use_quick_lora(network: nn.Module) -> None:
    for layer in network.modules():
        if type(layer) is Linear and not is_plain():
            replace_layer(layer, QuickLora)
