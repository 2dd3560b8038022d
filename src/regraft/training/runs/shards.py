"""A sharded run's state, through `torch.distributed.checkpoint`: each process writes and reads only its shard.

The files are safetensors. That library's own format would have a pickle.
"""

from collections.abc import Callable, Mapping
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from regraft.core.errors import RunError, os_error_message, summarize

# A file is made in memory before it is written, so each process writes several.
FILES, SMALLEST_FILE = 32, 1 << 24
Allocate = Callable[[str, torch.Size, torch.dtype], Tensor]  # Makes an empty tensor to read the named one into.


def save_shards(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Every process must call this."""
    from torch.distributed import checkpoint

    ends = list(accumulate(tensor.numel() * tensor.element_size() for tensor in tensors.values()))
    files = {name: 1 + end // max(ends[-1] // FILES, SMALLEST_FILE) for name, end in zip(tensors, ends, strict=True)}
    try:
        checkpoint.save(
            dict(tensors), storage_writer=checkpoint.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
        )
    except checkpoint.CheckpointException as failure:
        error = next(iter(failure.failures.values()))[0]
        raise RunError(f"Cannot write {folder}: {os_error_message(error) or summarize(error)}.") from None


def load_shards(folder: Path, allocate: Allocate) -> dict[str, Tensor]:
    """On any layout, a single process included."""
    from torch.distributed import checkpoint

    reader = checkpoint.HuggingFaceStorageReader(str(folder))
    stored: Mapping[str, checkpoint.TensorStorageMetadata] = reader.read_metadata().state_dict_metadata  # type: ignore[assignment]
    tensors = {name: allocate(name, metadata.size, metadata.properties.dtype) for name, metadata in stored.items()}
    checkpoint.load(tensors, storage_reader=reader, no_dist=True)
    return tensors
