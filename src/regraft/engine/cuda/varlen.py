"""torch's variable-length attention kernel, which takes a packed row as it is."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from regraft.engine.fast_paths import works

# cuDNN builds a plan for each shape, and the shapes of packed rows seldom repeat.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def fits(query: Tensor, value: Tensor) -> bool:
    """Whether the kernel takes these heads here. Some GPUs have its backward pass for fewer sizes than its forward."""
    size = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype in (torch.float16, torch.bfloat16)
        and size == value.shape[-1] <= 256
        and size % 8 == 0
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
        and works(_try_varlen, query.device, query.dtype, size)
        and (not torch.is_grad_enabled() or works(_try_varlen_backward, query.device, query.dtype, size))
    )


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    scale: float,
    window: tuple[int, int],
) -> Tensor:
    """query, key, value and the result: [tokens, heads, size]. A span's queries are aligned with its last keys.

    `bounds` and `longest` are pairs, for queries and for keys. `window` is (back, ahead), with -1 for no limit.
    """
    from torch.nn.attention.varlen import varlen_attn  # Imported here, so an older torch fails only the trial.

    inputs = query.contiguous(), key.contiguous(), value.contiguous()
    options: dict[str, Any] = {"scale": scale, "window_size": window}
    if "enable_gqa" in (varlen_attn.__kwdefaults__ or {}):  # torch 2.11 does GQA without this argument.
        options["enable_gqa"] = query.shape[1] != key.shape[1]
    with sdpa_kernel(WITHOUT_CUDNN):  # torch 2.16 may choose cuDNN for this kernel too.
        return cast(Tensor, varlen_attn(*inputs, *bounds, *longest, **options))


def _try_varlen(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    """With equal scores, two queries get the means of what they see, (0, 2) and (0, 2, 4)."""
    value = torch.arange(0, 6, 2, device=device, dtype=dtype).view(3, 1, 1).expand(3, 1, size)
    return _attend_evenly(value).float().mean((1, 2)).round(decimals=1).tolist() == [1, 2]


def _try_varlen_backward(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    """A value's gradient is its weight in the two heads of the two queries: 2/2 + 2/3, or 2/3 for the last."""
    value = torch.zeros(3, 1, size, device=device, dtype=dtype, requires_grad=True)
    # This may run inside a checkpointed layer, whose hooks would take these saved tensors for the layer's.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        [gradient] = torch.autograd.grad(_attend_evenly(value).sum(), value)
    return (3 * gradient.float()).mean((1, 2)).round(decimals=1).tolist() == [5, 5, 2]


def _attend_evenly(value: Tensor) -> Tensor:
    """Causal attention with equal scores, of two queries with two heads over three values with one."""
    query = value.new_zeros(2, 2, value.shape[-1])
    queries, keys = (torch.tensor([0, end], device=value.device, dtype=torch.int32) for end in (2, 3))
    return attend(query, value.detach(), value, (queries, keys), (2, 3), 1.0, (-1, 0))
