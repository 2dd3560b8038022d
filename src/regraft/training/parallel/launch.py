"""Runs a command's work in the processes that its settings ask for."""

import os
from typing import cast

import torch

from regraft.core.errors import SettingsError
from regraft.core.progress import log
from regraft.engine.devices import choose_device
from regraft.engine.parallel.settings import ParallelSettings
from regraft.engine.parallel.world import World
from regraft.training.parallel.local import run_locally
from regraft.training.parallel.on_ray import run_on_ray
from regraft.training.parallel.worker import T, Work, WorkerJob, join


def launch(work: Work[T], settings: ParallelSettings, device_name: str) -> T:
    """Run `work` in each process, and return the first process's result."""
    torchrun_size = int(os.environ.get("WORLD_SIZE", 1))
    workers = settings.workers or torchrun_size
    if torchrun_size > 1 and (workers != torchrun_size or settings.launcher == "ray"):
        raise SettingsError(
            f"torchrun started {torchrun_size} processes. Leave parallel.workers and parallel.launcher unset."
        )
    if workers % settings.tp_size:
        key = "parallel.tensor" if settings.tensor > 1 else "parallel.sequence"
        raise SettingsError(f"{key}={settings.tp_size} needs a multiple of that many parallel.workers, not {workers}.")
    if settings.strategy == "fsdp" and workers == settings.tp_size:
        log.warning("parallel.strategy=fsdp has no processes to shard over. Raise parallel.workers for that.")
    if settings.launcher == "ray":
        return cast(T, run_on_ray(WorkerJob(work, settings, device_name), workers))
    device = choose_device(device_name)
    if workers == 1:
        return work(World(device))
    if device.type == "mps":
        raise SettingsError("torch cannot spread work over processes on MPS. Use one worker, or device=cpu.")
    if torchrun_size > 1:
        return join(work, settings, device_name)
    if device.type == "cuda" and workers > torch.cuda.device_count():
        raise SettingsError(
            f"parallel.workers={workers} needs a GPU for each, and there are {torch.cuda.device_count()}."
        )
    return cast(T, run_locally(WorkerJob(work, settings, device_name), workers, device))
