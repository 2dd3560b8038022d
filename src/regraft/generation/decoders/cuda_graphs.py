"""A decoding step as a CUDA graph, so that a token costs one kernel launch and not a thousand."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.errors import summarize
from regraft.core.progress import log
from regraft.engine.devices import to_device
from regraft.engine.layout import Indices
from regraft.generation.decoders.kv_cache import KVCache

WIDTH_MULTIPLE = 256
UNCAPTURABLE = WeakSet[nn.Module]()  # The networks whose capture has failed. They are not tried again.


class CapturedGraph(NamedTuple):
    graph: Any
    inputs: Tensor  # As `decode` takes them.
    logits: Tensor


class CudaGraphs:
    """Pads a step to one of a few shapes. The padding rows write into unused slots of the cache."""

    def __init__(self, network: nn.Module, decode: Callable[[Tensor, int], Tensor], cache: KVCache) -> None:
        """`decode` is `PackedDecoder`'s: from its inputs, and the width of the cache to read, to logits."""
        self._network, self._decode, self._cache, self._reallocations = network, decode, cache, 0
        self._graphs: dict[tuple[int, int], CapturedGraph] = {}

    def __call__(self, step_inputs: Indices) -> Tensor:
        """The logits, [rows, vocabulary]. The next call overwrites them."""
        cache, rows = self._cache, step_inputs.shape[1]
        if self._reallocations != cache.reallocations:  # The graphs hold the old cache's addresses.
            self._graphs, self._reallocations = {}, cache.reallocations
        padded_rows = min(1 << (rows - 1).bit_length(), cache.slots)
        width = min((int(step_inputs[1].max()) // WIDTH_MULTIPLE + 1) * WIDTH_MULTIPLE, cache.width)
        inputs = to_device(np.pad(step_inputs, ((0, 0), (0, padded_rows - rows))), cache.device)
        if (captured := self._graphs.get((padded_rows, width))) is None:
            return self._capture(inputs, width)[:rows]
        captured.inputs.copy_(inputs)
        captured.graph.replay()
        return captured.logits[:rows]

    def _capture(self, inputs: Tensor, width: int) -> Tensor:
        """Capture the graph. This runs the step several times: each writes the same KV entries."""
        rewind = self._cache.snapshot_states()
        expected = self._decode(inputs, width)  # A warm-up, in which libraries initialise themselves.
        try:
            # A failed capture leaves torch's generator unusable, so look first for the syncs that would fail it.
            with ExitStack() as undo:
                undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
                torch.cuda.set_sync_debug_mode("error")
                self._decode(inputs, width)
            graph = torch.cuda.CUDAGraph()
            pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                logits = self._decode(inputs, width)
            rewind()
            graph.replay()
            if not torch.allclose(logits.log_softmax(1), expected.log_softmax(1), rtol=0.05, atol=0.05):
                raise RuntimeError("its replay gives other logits")
            self._graphs[inputs.shape[1], width] = CapturedGraph(graph, inputs, logits)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            log.warning("This model's decoding step cannot be a CUDA graph, so it is slower: %s", summarize(error))
            UNCAPTURABLE.add(self._network)
            rewind()
            return self._decode(inputs, width)
        return expected
