"""Sequence parallelism as in DeepSpeed-Ulysses (Jacobs et al., 2023), for rows too long for one device.

Each process takes a stretch of the packed row through every layer. For attention they trade: each gets the whole row
for some of the heads.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn

from regraft.engine.attention import PackedMask, PackedRow, mask_carrying, row_carried_by
from regraft.engine.eager_attention import AttentionOptions
from regraft.engine.parallel.world import World
from regraft.engine.passes import ForwardCall


def run_split(run: Callable[[ForwardCall], Tensor], call: ForwardCall, world: World) -> Tensor:
    """`run(call)`, [tokens, ...], in every process of the group."""
    count, rank, tokens = world.tp_size, world.rank % world.tp_size, call.size
    size, group = -(-tokens // count), world.mesh.get_group("tensor")
    # The last stretch is filled up with the row's last token, which nothing attends to or reads.
    places = torch.arange(rank * size, (rank + 1) * size, device=world.device).clamp(max=tokens - 1)
    arguments = {name: own[:, places] if isinstance(own, Tensor) else own for name, own in call.arguments.items()}
    row = row_carried_by(call.arguments["attention_mask"]).row
    arguments["attention_mask"] = mask_carrying(_SplitRow(row, world.device, group), size)
    own = run(ForwardCall(arguments, []))
    parts = [torch.empty_like(own) for _ in range(count)]
    distributed.all_gather(parts, own.detach().contiguous(), group)
    # As in `World.gather`: all take the same loss, so this stretch's gradient is multiplied and later averaged.
    parts[rank] = own.detach() + (own - own.detach()) * count
    return torch.cat(parts)[:tokens]


class _SplitRow(PackedRow):
    def __init__(self, row: Any, device: torch.device, group: Any) -> None:
        super().__init__(row, device)
        self._group, self._count = group, group.size()

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: PackedMask, options: AttentionOptions
    ) -> Tensor:
        """query, key, value and the result: [this stretch's tokens, heads, size]."""
        count, tokens = self._count, len(self.row.ids)
        if key.shape[1] % count:
            key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
        whole = (
            self._traded(part.unflatten(1, (count, -1)).transpose(0, 1)).flatten(0, 1) for part in (query, key, value)
        )
        queries, keys, values = (part[:tokens] for part in whole)
        result = super().attend(module, queries, keys, values, mask, options)
        result = nn.functional.pad(result, (0, 0, 0, 0, 0, count * len(query) - tokens))
        return self._traded(result.unflatten(0, (count, -1))).transpose(0, 1).flatten(1, 2)

    def _traded(self, parts: Tensor) -> Tensor:
        return torch.as_tensor(_AllToAll.apply(parts, self._group))  # type: ignore[no-untyped-call]


class _AllToAll(torch.autograd.Function):
    """parts: [processes, ...]. Each is sent to the process at its place, and that one's for us comes in its stead."""

    @staticmethod
    def forward(context: Any, parts: Tensor, group: Any) -> Tensor:
        context.group, parts = group, parts.contiguous()
        received = torch.empty_like(parts)
        distributed.all_to_all_single(received, parts, group=group)
        return received

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, context.group), None  # type: ignore[no-untyped-call]
