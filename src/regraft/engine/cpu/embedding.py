"""Sparse embedding gradients: a micro-batch adds only the rows that it looked up, instead of a whole new table."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from regraft.engine.engine import Engine
from regraft.engine.fast_paths import is_plain


@contextmanager
def sparse_lookups(engines: Iterable[Engine]) -> Iterator[None]:
    """Use sparse embedding gradients in this block's passes. The gradients left on the weights are dense."""
    with ExitStack() as undo:
        for engine in engines:
            if engine.trunk.device.type != "cpu" or engine.world.sharded or is_plain():
                continue
            for table in engine.trunk.network.modules():
                if isinstance(table, nn.Embedding) and table.weight.requires_grad and not table.sparse:
                    undo.enter_context(table.weight.register_post_accumulate_grad_hook(_make_dense))
                    undo.callback(setattr, table, "sparse", False)
                    table.sparse = True
        yield


def _make_dense(weight: Tensor) -> None:
    if weight.grad is not None and weight.grad.is_sparse:
        weight.grad = weight.grad.to_dense()
