"""Processes on a Ray cluster, through Ray Train, which starts them again when one dies."""

import os
import signal
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from regraft.core.errors import Interrupted, RegraftError, RunError, require_extra
from regraft.core.signals import handle_stop_signals
from regraft.training.parallel.worker import PATIENCE, WorkerJob, backend

MOST_RESTARTS = 3
OWN_INSTANCE = {
    "RAY_worker_niceness": "0",  # At Ray's usual 15, any other busy program starves the workers.
    "RAY_DEDUP_LOGS_SKIP_REGEX": "State API may be temporarily unavailable",  # Said each second without a dashboard.
}


def run_on_ray(job: WorkerJob, workers: int) -> Any:
    # Ray prints its workers' logs, and stdout is for the result.
    with (
        redirect_stdout(sys.stderr),
        _cluster(job.settings.address) as (ray, environment),
        tempfile.TemporaryDirectory() as scratch,
    ):
        train, on_torch = require_extra("ray.train", "ray"), require_extra("ray.train.torch", "ray")
        gpus = job.device == "cuda" or (job.device == "auto" and bool(ray.cluster_resources().get("GPU")))
        kind = "GPU" if gpus else "CPU"
        if environment and ray.cluster_resources().get(kind, 0) < workers:  # A real cluster may grow; this one cannot.
            raise RunError(f"parallel.workers={workers} needs a {kind} for each, which this machine does not have.")
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), False
        )
        outcomes = require_extra("ray.util.queue", "ray").Queue(
            actor_options={"num_cpus": 0, "scheduling_strategy": here}
        )

        def work() -> None:
            os.environ.update(environment)
            try:
                outcome = job.run()
            except RegraftError as error:
                outcomes.put(error)
                # Starting again would not mend an error that all have. If some do not, this fails and ends them.
                if torch.distributed.is_initialized():
                    # Of its own, since a GPU's group has no such barrier.
                    group = torch.distributed.new_group(backend="gloo", timeout=timedelta(seconds=30))
                    torch.distributed.monitored_barrier(group)
                return
            if os.environ["RANK"] == "0":
                outcomes.put(outcome)

        trainer = on_torch.TorchTrainer(
            work,
            torch_config=on_torch.TorchConfig(
                backend(torch.device("cuda" if gpus else "cpu")), timeout_s=int(PATIENCE.total_seconds())
            ),
            scaling_config=train.ScalingConfig(num_workers=workers, use_gpu=gpus),
            # Ray keeps only its own notes there. Our checkpoints are in the run's folder.
            run_config=train.RunConfig(storage_path=scratch, failure_config=train.FailureConfig(MOST_RESTARTS)),
        )
        try:
            with handle_stop_signals(
                signal.default_int_handler
            ):  # Ray puts in a handler of its own, and leaves it there.
                trainer.fit()
        except SystemExit:  # How that handler ends, once it has aborted the workers.
            raise Interrupted(signal.SIGINT) from None
        except train.TrainingFailedError as error:
            if outcomes.empty():
                raise RunError(f"The workers failed {MOST_RESTARTS + 1} times. {error}") from None
        outcome = outcomes.get_nowait_batch(outcomes.qsize())[-1]
    if isinstance(outcome, RegraftError):
        raise outcome
    return outcome


@contextmanager
def _cluster(address: str | None) -> Iterator[tuple[Any, dict[str, str]]]:
    """Ray, connected; and for an instance that we start, the variables that its workers must get back."""
    address = address or os.environ.get("RAY_ADDRESS")
    before, home = dict(os.environ), str(Path.home())
    with tempfile.TemporaryDirectory() as scratch:
        if not address:
            # Left alone, Ray finds its own address by way of a public one, reports usage, and asks the clouds'
            # metadata services which of them it is on, unless its home folder holds a cluster configuration.
            Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
            os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
            os.environ.update(OWN_INSTANCE | os.environ)
        try:
            ray = require_extra("ray", "ray")
            if ray.is_initialized():
                yield ray, {}
                return
            if not address:
                os.environ.update(HOME=scratch, PYTHONUSERBASE=site.getuserbase())
            try:
                ray.init(address or "local", **({} if address else {"include_dashboard": False}))
            except (ConnectionError, ValueError) as error:
                raise RunError(f"Cannot reach a Ray cluster at {address or 'this machine'}: {error}") from None
            try:
                yield ray, {} if address else {"HOME": home}
            finally:
                ray.shutdown()
        finally:
            os.environ.clear()
            os.environ.update(before)
