"""What each tracker really stored of the run in a folder."""

import io
import json
import struct
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Held:
    series: dict = field(default_factory=lambda: defaultdict(list))  # Name: [(step, value)], repeats included.
    config: dict = field(default_factory=dict)
    name: str | None = None
    project: str | None = None
    failed: bool | None = None  # None until it is closed.

    def steps(self, name):
        return [step for step, _ in self.series.get(name, [])]


def held(tracker, folder):
    return {"tensorboard": in_tensorboard, "wandb": in_wandb, "mlflow": in_mlflow}[tracker](Path(folder))


def identity(folder):
    return json.loads(Path(folder, "trackers.json").read_text())["id"]


def in_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard"), {"scalars": 0}).Reload()
    return Held({name: [(e.step, e.value) for e in events.Scalars(name)] for name in events.Tags()["scalars"]})


def wandb_records(path):
    """The whole records in a .wandb file, which is a LevelDB log after a heading of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, record = path.read_bytes(), b""
    for start in range(0, len(data), 32768):
        block = io.BytesIO(data[start or 7 : start + 32768])
        while len(heading := block.read(7)) == 7:
            _, size, kind = struct.unpack("<IHB", heading)
            record += (piece := block.read(size))
            if kind in (1, 4) and len(piece) == size:
                yield Record.FromString(record)
                record = b""


def in_wandb(folder):
    """Offline, each start leaves a file of its own under the same run id."""

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    found = Held()
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        found.failed = None
        for record in wandb_records(path):
            if record.HasField("run"):
                assert record.run.run_id == identity(folder)
                found.name, found.project = record.run.display_name, record.run.project
                found.config = {key: value for key, value in values(record.run.config.update).items() if key[0] != "_"}
            if record.HasField("exit"):
                found.failed = bool(record.exit.exit_code)
            row = values(record.history.item)
            for name, value in row.items():
                if "/" in name:
                    found.series[name].append((row["step"], value))
    return found


def in_mlflow(folder):
    """From the store that the environment names. The config is flat and all text; a tag goes before a parameter."""
    from mlflow import MlflowClient

    client = MlflowClient()
    projects = {experiment.experiment_id: experiment.name for experiment in client.search_experiments()}
    (run,) = client.search_runs(list(projects), f"tags.regraft_id = '{identity(folder)}'")
    return Held(
        {
            name: sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, name))
            for name in run.data.metrics
        },
        {key: run.data.tags.get(key, value) for key, value in run.data.params.items()},
        run.info.run_name,
        projects[run.info.experiment_id],
        {"FINISHED": False, "FAILED": True}.get(run.info.status),
    )
