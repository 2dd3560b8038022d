"""LoRA's low-rank product, added straight into the base layer's output and into its gradient.

PEFT makes three more tensors of that size in each direction, which on a CPU costs a good part of the product itself.
"""

from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor, nn

from regraft.engine.cpu.linear import plain_weight
from regraft.engine.cpu.matmul import product, weight_gradient
from regraft.engine.fast_paths import is_plain


class _Adapted(torch.autograd.Function):
    """inputs: [tokens, inputs]; weight, which is frozen: [outputs, inputs]; down and up: LoRA's A and B."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weight: Tensor, bias: Any, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        narrow = product(inputs, down).mul_(scale)
        context.scale = scale
        context.save_for_backward(inputs, weight, down, up, narrow)
        return product(inputs, weight, bias).addmm_(narrow, up.T)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, down, up, narrow = context.saved_tensors
        of_narrow = product(gradient, up.T).mul_(context.scale)
        of_inputs = product(gradient, weight.T).addmm_(of_narrow, down) if context.needs_input_grad[0] else None
        return of_inputs, None, None, weight_gradient(of_narrow, inputs), weight_gradient(gradient, narrow), None


class QuickLora(Linear):  # type: ignore[misc]
    @property
    def is_vanilla(self) -> bool:
        dropping = self.training and getattr(self.lora_dropout["default"], "p", 0)
        return not (self.disable_adapters or self.merged or self.lora_variant or self.lora_bias["default"] or dropping)

    def merged_weight(self, weight: Tensor) -> Tensor:
        return torch.addmm(
            weight, self.lora_B["default"].weight, self.lora_A["default"].weight, alpha=self.scaling["default"]
        )

    def forward(self, inputs: Tensor, *others: Any, **options: Any) -> Tensor:
        weight, bias = plain_weight(self.base_layer), self.base_layer.bias
        frozen = weight is not None and not (weight.requires_grad or (bias is not None and bias.requires_grad))
        if not (frozen and self.is_vanilla) or others or options or torch.is_autocast_enabled(inputs.device.type):
            return torch.as_tensor(super().forward(inputs, *others, **options))
        matrices = self.lora_A["default"].weight, self.lora_B["default"].weight
        output = _Adapted.apply(inputs.flatten(0, -2), weight, bias, *matrices, self.scaling["default"])  # type: ignore[no-untyped-call]
        return torch.unflatten(output, 0, inputs.shape[:-1])


def use_quick_lora(network: nn.Module) -> None:
    for layer in () if is_plain() else network.modules():
        if type(layer) is Linear:
            layer.__class__ = QuickLora
