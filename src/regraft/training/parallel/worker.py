"""What one worker process does: it joins the process group, and runs the command's work."""

import logging
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as distributed
from torch.distributed.device_mesh import init_device_mesh

from regraft.core.errors import SettingsError, summarize
from regraft.core.progress import log, show_notices
from regraft.engine.cpu.allocator import tune_process
from regraft.engine.devices import choose_device
from regraft.engine.parallel.settings import ParallelSettings
from regraft.engine.parallel.world import World

T = TypeVar("T")
Work = Callable[[World], T]

# Long, since all ranks wait while rank 0 saves or runs a slow reward. A dead rank is noticed without this timeout.
COLLECTIVE_TIMEOUT = timedelta(hours=2)


def backend(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def join(work: Work[T], settings: ParallelSettings, device_name: str, **rendezvous: Any) -> T:
    """Join the process group and run `work`. `rendezvous` says where to meet; by default, torchrun's variables do."""
    device, creates_group = choose_device(device_name), not distributed.is_initialized()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if creates_group:
        distributed.init_process_group(backend(device), timeout=COLLECTIVE_TIMEOUT, **rendezvous)
    size, tp_size = distributed.get_world_size(), settings.tp_size
    mesh = init_device_mesh(device.type, (size // tp_size, tp_size), mesh_dim_names=("data", "tensor"))
    fsdp = settings.strategy == "fsdp" and size > tp_size
    result = work(World(device, distributed.get_rank(), size, tp_size, fsdp, mesh, settings.sequence > 1))
    if creates_group:
        distributed.destroy_process_group()
    return result


class WorkerJob:
    """Work for a worker that regraft starts, with as much of the parent's state as it needs."""

    def __init__(self, work: Work[Any], settings: ParallelSettings, device: str) -> None:
        self.settings, self.device = settings, device
        self.folder, self.log_level = os.getcwd(), log.getEffectiveLevel()  # noqa: PTH109
        try:
            self.pickled = cloudpickle.dumps(work)
        except Exception as error:  # An object's `__reduce__` may raise anything.
            raise SettingsError(
                f"The data or rewards cannot be sent to other processes ({summarize(error)}). Give them as files."
            ) from error

    def run(self, **rendezvous: Any) -> Any:
        tune_process()
        os.chdir(self.folder)
        show_notices(max(self.log_level, logging.INFO))
        return join(cloudpickle.loads(self.pickled), self.settings, self.device, **rendezvous)
