"""Sequence parallelism as in DeepSpeed-Ulysses (Jacobs et al., 2023), for rows too long for one device.

Each rank takes a slice of the packed row through every layer. For attention, an all-to-all gives it the whole row
for some of the heads.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn

from regraft.engine.attention import PackedMask, PackedRow, mask_carrying
from regraft.engine.eager_attention import AttentionOptions
from regraft.engine.layout import RowLayout
from regraft.engine.parallel.world import World
from regraft.engine.passes import ForwardCall


def run_sequence_parallel(run: Callable[[ForwardCall], Tensor], call: ForwardCall, world: World) -> Tensor:
    """Run this rank's slice of the row, and all-gather the hidden states: [tokens, ...] on every rank."""
    ranks, rank, tokens = world.tp_size, world.rank % world.tp_size, call.size
    slice_size, group = -(-tokens // ranks), world.mesh.get_group("tensor")
    # The last slice is padded with the row's last token, which nothing attends to or reads.
    columns = torch.arange(rank * slice_size, (rank + 1) * slice_size, device=world.device).clamp(max=tokens - 1)
    arguments = {
        name: value[:, columns] if isinstance(value, Tensor) else value for name, value in call.arguments.items()
    }
    arguments["attention_mask"] = mask_carrying(_ShardedRow(call.layout.layout, world.device, group), slice_size)
    media = call.media and replace(call.media, computed=columns.cpu().numpy())
    states = run(ForwardCall(arguments, [], media=media))
    shards = [torch.empty_like(states) for _ in range(ranks)]
    distributed.all_gather(shards, states.detach().contiguous(), group)
    # Same values, gradient times `ranks`: every rank computes the same loss, and gradients are later averaged.
    shards[rank] = states.detach() + (states - states.detach()) * ranks
    return torch.cat(shards)[:tokens]


class _ShardedRow(PackedRow):
    def __init__(self, layout: RowLayout, device: torch.device, group: Any) -> None:
        super().__init__(layout, device)
        self._group = group

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: PackedMask, options: AttentionOptions) -> Tensor:
        """Attend over the whole row by all-to-all. Inputs and result: [this rank's tokens, heads, head_dim]."""
        ranks, tokens = self._group.size(), len(self.layout.ids)
        if key.shape[1] % ranks:
            key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))

        def gather_tokens(states: Tensor) -> Tensor:
            return self._all_to_all(states.unflatten(1, (ranks, -1)).transpose(0, 1)).flatten(0, 1)[:tokens]

        if options.sinks is not None:
            options = options._replace(sinks=options.sinks.chunk(ranks)[self._group.rank()])
        result = super().attend(gather_tokens(query), gather_tokens(key), gather_tokens(value), mask, options)
        result = nn.functional.pad(result, (0, 0, 0, 0, 0, ranks * len(query) - tokens))
        return self._all_to_all(result.unflatten(0, (ranks, -1))).transpose(0, 1).flatten(1, 2)

    def _all_to_all(self, shards: Tensor) -> Tensor:
        return torch.as_tensor(_AllToAll.apply(shards, self._group))  # type: ignore[no-untyped-call]


class _AllToAll(torch.autograd.Function):
    """Sends shard i of [ranks, ...] to rank i, and replaces it with the one that rank i sends here."""

    @staticmethod
    def forward(ctx: Any, shards: Tensor, group: Any) -> Tensor:
        ctx.group, shards = group, shards.contiguous()
        received = torch.empty_like(shards)
        distributed.all_to_all_single(received, shards, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None  # type: ignore[no-untyped-call]
