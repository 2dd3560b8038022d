"""The processes of a command. With one process, every operation here is the identity.

All of them run the same code on the same batch. Only the engine splits a batch, and it gives every process all
the results, so tasks and commands know nothing of processes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

from regraft.core.errors import RegraftError

T = TypeVar("T")
BUCKET_SIZE = 1 << 23  # Elements in one all-reduce.


class _Aborted(NamedTuple):
    error: Exception


@dataclass(frozen=True, eq=False)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    tp_size: int = 1  # How many neighbouring ranks get the same rows, for tensor or sequence parallelism.
    fsdp: bool = False
    mesh: Any = None  # A DeviceMesh of "data" by "tensor".
    sequence_parallel: bool = False  # Those ranks split each row instead of each layer's matrices.

    def __deepcopy__(self, memo: object) -> "World":
        return self

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def dp_size(self) -> int:
        """Data parallelism: how many parts a batch is split into."""
        return self.size // self.tp_size

    @property
    def dp_rank(self) -> int:
        return self.rank // self.tp_size

    @property
    def tensor_parallel(self) -> bool:
        return self.tp_size > 1 and not self.sequence_parallel

    @property
    def sharded(self) -> bool:
        return self.fsdp or self.tp_size > 1

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value. Each collective begins with this, if only with None, so that `abort` can reach it."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        for other in values:
            if isinstance(other, _Aborted):
                vars(other.error)["known_to_all"] = True
                raise other.error
        return values

    def all_gather_dp(self, value: T) -> list[T]:
        return self.all_gather(value)[:: self.tp_size]

    def abort(self, error: Exception) -> None:
        """Call this instead of the next `all_gather`, to make that raise `error` in the other ranks."""
        if self.size > 1 and not hasattr(error, "known_to_all"):
            distributed.all_gather_object([None] * self.size, _Aborted(error))

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone. All ranks get its result, or its error."""
        try:
            outcome: Any = action() if self.is_main else None
        except RegraftError as error:
            outcome = error
        outcome = self.all_gather(outcome)[0]
        if isinstance(outcome, RegraftError):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    def gather(self, rows: Tensor | None, positions: Sequence[int], count: int) -> Tensor:
        """Gather the full tensor, [count, ...], of which this process computed the `rows` (if any) at `positions`.

        Every process must take the same loss of the result. `average_gradients` then gives that loss's gradient.
        """
        indices = torch.tensor(positions, dtype=torch.long).to(self.device, non_blocking=self.device.type == "cuda")
        if self.dp_size == 1:
            assert rows is not None
            return rows.index_select(0, indices.argsort())
        shape = next(shape for shape in self.all_gather(None if rows is None else rows.shape[1:]) if shape is not None)
        rows = torch.empty(0, *shape, device=self.device) if rows is None else rows
        full = rows.new_zeros(count, *shape).index_copy_(0, indices, rows.detach())
        self.all_gather(None)
        distributed.all_reduce(full, group=self.mesh.get_group("data"))
        # Each copy of the loss would send these rows the same gradient, so multiply instead of communicating.
        return full.index_add(0, indices, (rows - rows.detach()) * self.dp_size)

    def average_gradients(self, weights: Sequence[Tensor]) -> None:
        """Average each gradient over the ranks that hold replicas of its weight. FSDP does so for its own shards.

        That includes ranks of one `dp_rank`, whose replicas would otherwise drift apart by a GPU's rounding.
        """
        if self.size == 1:
            return
        # A weight that no rank used keeps no gradient, so that the optimizer skips it as it would in one process.
        has_grad = zip(*self.all_gather([weight.grad is not None for weight in weights]), strict=True)
        used = [weight for weight, by_rank in zip(weights, has_grad, strict=True) if any(by_rank)]
        for weight in used:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        self.all_gather(None)
        for axis, ranks in (("data", self.dp_size), ("tensor", self.tp_size)):
            gradients = [local_shard(w.grad) for w in used if ranks > 1 and axis not in sharded_axes(w)]
            for bucket in make_buckets(gradients):
                flat = torch.cat([gradient.flatten() for gradient in bucket]) if len(bucket) > 1 else bucket[0]
                distributed.all_reduce(flat.div_(ranks), group=self.mesh.get_group(axis))
                if len(bucket) > 1:
                    for gradient, mean in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
                        gradient.copy_(mean.view_as(gradient))

    def local_rows(self, full: Tensor) -> Tensor:
        """A view of this rank's share of the rows of a replicated tensor."""
        return self._rows_by_rank(full.detach())[self.dp_rank]

    def shard_rows(self, full: Tensor) -> Tensor:
        """`local_rows` as a DTensor."""
        from torch.distributed.tensor import DTensor, Shard

        layout = self.mesh["data"], [Shard(0)]
        return DTensor.from_local(self.local_rows(full), *layout, shape=full.shape, stride=full.stride())

    def broadcast_rows(self, weight: Tensor) -> None:
        """Send every rank what each has written to its `local_rows`."""
        for rank, rows in enumerate(self._rows_by_rank(weight.detach())):
            distributed.broadcast(rows, group=self.mesh.get_group("data"), group_src=rank)

    def _rows_by_rank(self, full: Tensor) -> list[Tensor]:
        count = -(-len(full) // self.dp_size)
        return [full[rank * count : (rank + 1) * count] for rank in range(self.dp_size)]

    def num_replicas(self, weight: Tensor) -> int:
        """How many ranks hold each element of this weight."""
        axes = sharded_axes(weight)
        return (1 if "data" in axes else self.dp_size) * (1 if "tensor" in axes else self.tp_size)

    def full_tensor(self, weight: Any) -> Tensor:
        """A sharded weight, gathered on rank 0's CPU. Every rank must call this."""
        full: Tensor = weight.detach().full_tensor()
        return full.cpu() if self.is_main else torch.empty(0)


def make_buckets(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Group small tensors, since each all-reduce has a fixed cost. A large one goes alone, so it is not copied."""
    buckets: list[list[Tensor]] = []
    size = 0
    for tensor in tensors:
        if not buckets or size + tensor.numel() > BUCKET_SIZE:
            buckets.append([])
            size = 0
        buckets[-1].append(tensor)
        size += tensor.numel()
    return buckets


def is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "to_local")


def local_shard(weight: Any) -> Tensor:
    return torch.as_tensor(weight.to_local() if is_sharded(weight) else weight)


def shard_like(weight: Any, full: Tensor) -> Tensor:
    """This rank's shard of `full`, laid out as `weight` is and on its device. `full` may be a DTensor already."""
    if is_sharded(full):
        return local_shard(full)
    if is_sharded(weight):
        from torch.distributed.tensor import distribute_tensor

        full = distribute_tensor(full, weight.device_mesh, weight.placements, src_data_rank=None).to_local()
    return full.to(weight.device, copy=True)


def wrap_shard(weight: Any, shard: Tensor) -> Tensor:
    """This rank's `shard` as a DTensor with the layout of `weight`, if that is sharded."""
    if not is_sharded(weight):
        return shard
    layout = weight.device_mesh, weight.placements
    return torch.as_tensor(type(weight.detach()).from_local(shard, *layout, shape=weight.shape, stride=weight.stride()))


def sharded_axes(weight: Any) -> set[str]:
    pairs = zip(weight.device_mesh.mesh_dim_names, weight.placements, strict=True) if is_sharded(weight) else ()
    return {name for name, placement in pairs if not placement.is_replicate()}
