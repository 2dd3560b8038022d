"""A decoding step as a CUDA graph, so that a token costs one launch and not a thousand."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.core.errors import summarize
from regraft.core.progress import log
from regraft.engine.devices import to_device
from regraft.generation.kv_cache import Cache

Step = Callable[[Tensor, Tensor, int], Tensor]  # From ids and positions, [rows], and the columns to read, to logits.
COLUMNS_AT_A_TIME = 256


class Captured(NamedTuple):
    graph: Any
    inputs: Tensor  # [2, rows]: ids and positions.
    logits: Tensor


class Graphs:
    """Rounds a step up to one of a few shapes. The rows that this adds write into slots that no row has."""

    def __init__(self, step: Step, cache: Cache) -> None:
        self._step, self._cache, self._made_for = step, cache, 0
        self._captured: dict[tuple[int, int], Captured] = {}
        self.has_failed = False

    def __call__(self, ids: Sequence[int], positions: Sequence[int]) -> Tensor:
        """[rows, vocabulary], valid until the next call."""
        cache, count = self._cache, len(ids)
        if self._made_for != cache.reallocations:  # A graph holds addresses.
            self._captured, self._made_for = {}, cache.reallocations
        rows = min(1 << (count - 1).bit_length(), cache.slots)
        columns = min((max(positions) // COLUMNS_AT_A_TIME + 1) * COLUMNS_AT_A_TIME, cache.columns)
        inputs = to_device(np.pad([ids, positions], ((0, 0), (0, rows - count))), cache.device)
        if (captured := self._captured.get((rows, columns))) is None:
            return self._capture(inputs, columns)[:count]
        captured.inputs.copy_(inputs)
        captured.graph.replay()
        return captured.logits[:count]

    def _capture(self, inputs: Tensor, columns: int) -> Tensor:
        """A step may be made again, since it writes the same keys to the same places."""
        expected = self._step(inputs[0], inputs[1], columns)  # Libraries set themselves up at a first call.
        try:
            # A capture that fails leaves torch's generator unusable, so what would fail it is looked for first.
            with _refusing_syncs():
                self._step(inputs[0], inputs[1], columns)
            graph, earlier = torch.cuda.CUDAGraph(), next(iter(self._captured.values()), None)
            with torch.cuda.graph(graph, earlier and earlier.graph.pool(), capture_error_mode="thread_local"):
                logits = self._step(inputs[0], inputs[1], columns)
            graph.replay()
            if not torch.allclose(logits.log_softmax(1), expected.log_softmax(1), rtol=0.05, atol=0.05):
                raise RuntimeError("its replay gives other logits")
            self._captured[inputs.shape[1], columns] = Captured(graph, inputs, logits)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            log.warning("This model's decoding step cannot be a CUDA graph, so it is slower: %s", summarize(error))
            self.has_failed = True
            return self._step(inputs[0], inputs[1], columns)
        return expected


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
