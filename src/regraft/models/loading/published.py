"""Checkpoints that are published quantized, in formats other than bitsandbytes': most are dequantized as they load."""

import copy
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import WeightRenaming
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

FP8_METHODS = ("fp8", "mxfp8", "fbgemm_fp8")
DEQUANTIZED_METHODS = (*FP8_METHODS, "mxfp4", "metal", "compressed-tensors")
HUB_KERNEL_METHODS = ("eetq", "nvfp4")  # transformers can neither dequantize these nor run them without the hub.
# They round activations and the KV cache, which a dequantized model does not.
ACTIVATION_SCALES = (".input_scale", ".input_scale_ub", "activation_scale", ".k_scale", ".v_scale", ".kv_scale")
OUR_FP8 = "regraft_fp8"


def quantization_config(config: Any) -> dict[str, Any]:
    """The checkpoint's, which a vision-language model may have in its text config. Empty if it is not quantized."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config(decoder=True)))
    return next(filter(None, found), {})


def dequantizing(config: Any) -> Any:
    """A copy of `config` with which transformers dequantizes each weight as it reads it, and needs no kernel."""
    quantization, config = quantization_config(config) | {"dequantize": True}, copy.deepcopy(config)
    if quantization["quant_method"] in FP8_METHODS:
        quantization["quant_method"] = OUR_FP8
    vars(config.get_text_config(decoder=True)).pop("quantization_config", None)  # Or it would be saved.
    config.quantization_config = quantization
    return config


def dequantize_tensors(tensors: dict[str, Tensor], config: dict[str, Any], dtype: torch.dtype) -> dict[str, Tensor]:
    """Dequantize the FP8 weights among tensors that transformers does not load. `config` is their config.json."""
    quantization = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    operation, plain = _Fp8Dequantize((quantization or {}).get("weight_block_size")), dict(tensors)
    for name, tensor in tensors.items():
        for scale in (f"{name}_scale_inv", f"{name}_scale"):
            if tensor.dtype == torch.float8_e4m3fn and scale in tensors:
                plain[name] = operation._dequantize_one(tensor, plain.pop(scale), dtype)
    return plain


class _Fp8Dequantize(Fp8Dequantize):  # type: ignore[misc]
    """transformers divides a weight evenly among its scales, which is wrong where the last block is a partial one."""

    def __init__(self, block_size: tuple[int, int] | None, hf_quantizer: Any = None) -> None:
        super().__init__(hf_quantizer)
        self.block_size = block_size or (128, 128)

    def _dequantize_one(self, quantized: Tensor, scales: Tensor, output_dtype: torch.dtype | None = None) -> Tensor:
        (rows, columns), (height, width) = quantized.shape[-2:], self.block_size
        padding = 0, -columns % width, 0, -rows % height
        grid = (rows + padding[3]) // height, (columns + padding[1]) // width
        if quantized.dtype != torch.float8_e4m3fn or scales.shape[-2:] != grid:  # It is scaled in some other way.
            return super()._dequantize_one(quantized, scales, output_dtype)  # type: ignore[no-any-return]
        whole_blocks = torch.nn.functional.pad(quantized.float(), padding)
        weight: Tensor = super()._dequantize_one(whole_blocks, scales, output_dtype)
        return weight[..., :rows, :columns].contiguous()


@register_quantizer(OUR_FP8)
class _Fp8Quantizer(FineGrainedFP8HfQuantizer):  # type: ignore[misc]
    """Reads FP8 with a scale for each block, row or tensor."""

    def get_load_operations(self) -> dict[str, Any]:
        return {"dequantize": partial(_Fp8Dequantize, self.quantization_config.weight_block_size)}

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> Any:
        other_name = WeightRenaming(r"\.weight_scale$", ".weight_scale_inv")
        return [other_name, *super().update_weight_conversions(weight_conversions, model)]


register_quantization_config(OUR_FP8)(transformers.FineGrainedFP8Config)
