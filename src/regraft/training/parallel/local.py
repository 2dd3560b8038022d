"""Worker processes on this machine, supervised by torch. They rendezvous in a file and talk over loopback."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import torch
from torch.multiprocessing.spawn import ProcessExitedException, start_processes

from regraft.core.errors import RESUME_HINT, Interrupted, RegraftError, RunError
from regraft.core.signals import handle_stop_signals
from regraft.training.parallel.worker import WorkerJob

GRACE_SECONDS = 3  # How long the other workers get to exit once one has, and again after being told to.
PRELOADED = [
    "regraft.commands.api",
    "regraft.tasks.rl.objective",
    "regraft.tasks.tables.task",
    "torch.distributed.fsdp",
]


def run_locally(job: WorkerJob, workers: int, device: torch.device) -> Any:
    # A fork server imports torch once for all workers, which CUDA does not survive.
    forks = device.type == "cpu" and sys.platform == "linux"
    if forks:
        multiprocessing.set_forkserver_preload(PRELOADED)
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), None)
    environment = ({"GLOO_SOCKET_IFNAME": loopback} if loopback else {}) | dict(os.environ)
    threads = max(1, torch.get_num_threads() // workers)
    signals: list[int] = []
    with tempfile.TemporaryDirectory() as folder:
        with _without_main_script():
            arguments = job, workers, threads, environment, Path(folder)
            context = start_processes(
                _run_worker, arguments, workers, False, start_method="forkserver" if forks else "spawn"
            )

        def forward_signal(number: int, frame: object) -> None:
            for process in context.processes:
                (process.kill if signal.SIGINT in signals else process.terminate)()
            signals.append(number)

        failure = None
        with handle_stop_signals(forward_signal):
            try:
                while not context.join(grace_period=GRACE_SECONDS):
                    pass
            except ProcessExitedException as error:
                failure = error
        paths = sorted(Path(folder).glob("*.outcome"), key=lambda path: path.stat().st_mtime_ns)
        outcomes = {int(path.stem): cloudpickle.loads(path.read_bytes()) for path in paths}
    if failure is None:
        return outcomes[0]
    if signals:
        raise Interrupted(signals[0])
    raise _root_cause(outcomes, [process.exitcode for process in context.processes], failure.error_index)


def _root_cause(outcomes: dict[int, Any], exit_codes: list[int], first_failed: int) -> BaseException:
    """The error to report, since one worker's exit makes the others fail too. `outcomes` are in order of time."""
    for outcome in outcomes.values():
        if isinstance(outcome, RegraftError | Interrupted):
            return outcome
    tracebacks = [f"Worker {rank} failed.\n{text}" for rank, text in outcomes.items() if isinstance(text, str)]
    silent = [(rank, code) for rank, code in enumerate(exit_codes) if rank not in outcomes]
    if tracebacks and not (silent and "gloo" in tracebacks[0].lower()):
        return RunError(tracebacks[0])
    rank, code = min(silent, key=lambda ended: ended[0] != first_failed)
    how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    return RunError(f"Worker {rank} {how}, so the others were stopped. {RESUME_HINT}")


def _run_worker(
    rank: int, job: WorkerJob, workers: int, threads: int, environment: dict[str, str], folder: Path
) -> None:
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)  # Ctrl-C then arrives once, through the parent.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    try:
        outcome, code = job.run(init_method=(folder / "meeting").as_uri(), rank=rank, world_size=workers), 0
    except (RegraftError, Interrupted) as error:
        outcome, code = error, 2
    except Exception:
        outcome, code = traceback.format_exc(), 1
    draft = folder / f"{rank}.draft"
    draft.write_bytes(cloudpickle.dumps(outcome if code or rank == 0 else None))
    draft.rename(draft.with_suffix(".outcome"))
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(code)  # Tearing down a group whose other members are gone can hang.


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


@contextmanager
def _without_main_script() -> Iterator[None]:
    """Keep workers from running the user's script again to find its functions, which are sent by value."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
