"""Sparse embedding gradients: a micro-batch adds only the rows that it looked up, instead of a whole new table."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from regraft.engine.engine import Engine
from regraft.engine.fast_paths import is_plain
from regraft.engine.parallel.world import World


def keeps_sparse_gradients(world: World) -> bool:
    """Whether the optimizer gets them sparse. Several processes can average only dense ones."""
    return world.device.type == "cpu" and world.size == 1 and not is_plain()


@contextmanager
def sparse_lookups(engines: Iterable[Engine]) -> Iterator[None]:
    """Use sparse embedding gradients in this block's passes."""
    with ExitStack() as undo:
        for engine in engines:
            if engine.trunk.device.type != "cpu" or engine.world.sharded or is_plain():
                continue
            hook = _coalesce if keeps_sparse_gradients(engine.world) else _make_dense
            for table in engine.trunk.network.modules():
                if isinstance(table, nn.Embedding) and table.weight.requires_grad and not table.sparse:
                    undo.enter_context(table.weight.register_post_accumulate_grad_hook(hook))
                    undo.callback(setattr, table, "sparse", False)
                    table.sparse = True
        yield


def _make_dense(weight: Tensor) -> None:
    if weight.grad is not None and weight.grad.is_sparse:
        weight.grad = weight.grad.to_dense()


def _coalesce(weight: Tensor) -> None:
    if weight.grad is not None and weight.grad.is_sparse:
        weight.grad = weight.grad.coalesce()
