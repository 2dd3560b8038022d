"""Each pass adds only the rows that it looked up to an embedding's gradient, where torch fills a whole new table."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from regraft.engine.engine import Engine
from regraft.engine.fast_paths import is_plain


@contextmanager
def sparse_lookups(engines: Iterable[Engine]) -> Iterator[None]:
    """Around forward and backward passes. The gradients that they leave are dense, as ever."""
    with ExitStack() as undo:
        for engine in engines:
            suits = engine.trunk.device.type == "cpu" and not (engine.world.sharded or is_plain())
            for table in engine.trunk.network.modules() if suits else ():
                if isinstance(table, nn.Embedding) and table.weight.requires_grad and not table.sparse:
                    undo.enter_context(table.weight.register_post_accumulate_grad_hook(_make_dense))
                    undo.callback(setattr, table, "sparse", False)
                    table.sparse = True
        yield


def _make_dense(weight: Tensor) -> None:
    if weight.grad is not None and weight.grad.is_sparse:
        weight.grad = weight.grad.to_dense()
