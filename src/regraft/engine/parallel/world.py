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
NUMBERS_IN_A_BUCKET = 1 << 23


class GaveUp(NamedTuple):
    error: Exception


@dataclass(frozen=True, eq=False)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    tp_size: int = 1  # How many neighbouring ranks have the same rows, and split each layer's matrices or the rows.
    fsdp: bool = False
    mesh: Any = None  # A DeviceMesh of "data" by "tensor".
    sequence_parallel: bool = False  # Sequence parallelism, in place of tensor parallelism.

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
        """Every process's value. Each collective of ours begins with this, so that `give_up` reaches the others."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        for other in values:
            if isinstance(other, GaveUp):
                vars(other.error)["known_to_all"] = True
                raise other.error
        return values

    def all_gather_dp(self, value: T) -> list[T]:
        return self.all_gather(value)[:: self.tp_size]

    def give_up(self, error: Exception) -> None:
        """Stand in for this process's next `all_gather`, which then raises `error` in the others."""
        if self.size > 1 and not hasattr(error, "known_to_all"):
            distributed.all_gather_object([None] * self.size, GaveUp(error))

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` in the first process alone. All get its result, or its error."""
        if self.size == 1:
            return action()
        outcome: Any = None
        try:
            outcome = action() if self.is_main else None
        except RegraftError as error:
            outcome = error
        outcome = self.all_gather(outcome)[0]
        if isinstance(outcome, RegraftError):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    def gather(self, rows: Tensor | None, places: Sequence[int], count: int) -> Tensor:
        """[count, ...], of which this process computed the `rows` at `places`. It may have none.

        Every process must take the same loss of the result. `average_gradients` then gives that loss's gradient.
        """
        indices = torch.tensor(places, dtype=torch.long).to(self.device, non_blocking=self.device.type == "cuda")
        if self.dp_size == 1:
            assert rows is not None
            return rows.index_select(0, indices.argsort())
        shape = next(shape for shape in self.all_gather(None if rows is None else rows.shape[1:]) if shape is not None)
        rows = torch.empty(0, *shape, device=self.device) if rows is None else rows
        whole = rows.new_zeros(count, *shape).index_copy_(0, indices, rows.detach())
        self.all_gather(None)
        distributed.all_reduce(whole, group=self.mesh.get_group("data"))
        # Each copy of the loss would send these rows the same gradient, so multiply instead of communicating.
        return whole.index_add(0, indices, (rows - rows.detach()) * self.dp_size)

    def average_gradients(self, weights: Sequence[Tensor]) -> None:
        """Once for an update, over the processes that hold the same numbers. FSDP has done so for those it shards.

        That includes processes of one `dp_rank`, whose copies would otherwise drift apart by a GPU's rounding.
        """
        if self.size == 1:
            return
        # A weight that no process used keeps no gradient, so that the optimizer passes it by as it would alone.
        users = zip(*self.all_gather([weight.grad is not None for weight in weights]), strict=True)
        used = [weight for weight, own in zip(weights, users, strict=True) if any(own)]
        for weight in used:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        self.all_gather(None)
        for axis, count in (("data", self.dp_size), ("tensor", self.tp_size)):
            parts = [local_shard(w.grad) for w in used if count > 1 and axis not in sharded_axes(w)]
            group = self.mesh.get_group(axis)
            for bucket in make_buckets(parts):
                flat = torch.cat([part.flatten() for part in bucket]) if bucket[1:] else bucket[0]
                distributed.all_reduce(flat.div_(count), group=group)
                for part, own in (
                    zip(bucket, flat.split([p.numel() for p in bucket]), strict=True) if bucket[1:] else ()
                ):
                    part.copy_(own.view_as(part))

    def own_rows(self, whole: Tensor) -> Tensor:
        """This process's stretch of a tensor that all hold whole. It is the same memory."""
        return self._rows_by_rank(whole.detach())[self.dp_rank]

    def split_by_rows(self, whole: Tensor) -> Tensor:
        """The same, as a tensor that knows of the others."""
        from torch.distributed.tensor import DTensor, Shard

        layout = self.mesh["data"], [Shard(0)]
        return DTensor.from_local(self.own_rows(whole), *layout, shape=whole.shape, stride=whole.stride())

    def share_rows(self, weight: Tensor) -> None:
        """Give every process what each has written to its `own_rows`."""
        for rank, rows in enumerate(self._rows_by_rank(weight.detach())):
            distributed.broadcast(rows, group=self.mesh.get_group("data"), group_src=rank)

    def _rows_by_rank(self, whole: Tensor) -> list[Tensor]:
        count = -(-len(whole) // self.dp_size)
        return [whole[rank * count : (rank + 1) * count] for rank in range(self.dp_size)]

    def copies(self, weight: Tensor) -> int:
        """How many processes hold each of this weight's numbers."""
        split = sharded_axes(weight)
        return (1 if "data" in split else self.dp_size) * (1 if "tensor" in split else self.tp_size)

    def full_tensor(self, weight: Any) -> Tensor:
        """A split weight, joined on the first process's CPU. All must call this."""
        joined: Tensor = weight.detach().full_tensor()
        return joined.cpu() if self.is_main else torch.empty(0)


def make_buckets(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Neighbours go together, since each call costs a round of messages. A large one goes alone, and is not copied."""
    buckets: list[list[Tensor]] = []
    size = 0
    for tensor in tensors:
        if not buckets or size + tensor.numel() > NUMBERS_IN_A_BUCKET:
            buckets, size = [*buckets, []], 0
        buckets[-1].append(tensor)
        size += tensor.numel()
    return buckets


def is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "to_local")


def local_shard(weight: Any) -> Tensor:
    return torch.as_tensor(weight.to_local() if is_sharded(weight) else weight)


def shard_like(weight: Any, whole: Tensor) -> Tensor:
    """This process's part of `whole`, which has the shape of `weight`, on its device. It may be split already."""
    if is_sharded(whole):
        return local_shard(whole)
    if is_sharded(weight):
        from torch.distributed.tensor import distribute_tensor

        whole = distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None).to_local()
    return whole.to(weight.device, copy=True)


def wrap_shard(weight: Any, part: Tensor) -> Tensor:
    """This process's `part` of a tensor that is split as `weight` is, as one that knows of the whole."""
    if not is_sharded(weight):
        return part
    layout = weight.device_mesh, weight.placements
    return torch.as_tensor(type(weight.detach()).from_local(part, *layout, shape=weight.shape, stride=weight.stride()))


def sharded_axes(weight: Any) -> set[str]:
    pairs = zip(weight.device_mesh.mesh_dim_names, weight.placements, strict=True) if is_sharded(weight) else ()
    return {name for name, placement in pairs if not placement.is_replicate()}
