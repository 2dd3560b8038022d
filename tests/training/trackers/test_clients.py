import gzip
import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import mlflow
import pytest
import torch
import wandb
from tensorboard.summary.writer import event_file_writer

from regraft.core.errors import SettingsError
from regraft.core.files import remove
from regraft.training.trackers import TRACKER_FILES, Trackers, check_trackers, clients

from tracked import held, identity

ALL = ["tensorboard", "wandb", "mlflow"]
RECIPE = {"task": "embed", "train": {"max_steps": 4}}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """One for all tests, because making its tables takes seconds."""
    uri = f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"
    mlflow.MlflowClient(uri).search_experiments()
    return uri


@pytest.fixture(autouse=True)
def folder(store, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    monkeypatch.setenv("WANDB_CACHE_DIR", str(tmp_path / "cache"))
    Path("run").mkdir()
    yield Path("run")
    wandb.teardown()  # It reads the environment once.


@pytest.fixture
def warnings(caplog):
    return lambda: [r.getMessage() for r in caplog.records if r.name == "regraft" and r.levelname == "WARNING"]


@pytest.fixture
def dead_port():
    with socket.socket() as bound:  # It never listens, and nothing else can.
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


class FakeWandB(BaseHTTPRequestHandler):
    """As much of W&B's server as one run needs."""

    def do_POST(self):
        body, rows = self.rfile.read(int(self.headers["content-length"])), self.server.rows
        request = json.loads(gzip.decompress(body) if self.headers["content-encoding"] == "gzip" else body)
        if history := request.get("files", {}).get("wandb-history.jsonl"):
            rows[history["offset"] :] = history["content"]
        project = {"name": "regraft", "entity": {"name": "team"}}
        run = {"name": (request.get("variables") or {}).get("name"), "project": project, "wandbConfig": '{"t": 1}'}
        run |= {"historyLineCount": len(rows), "historyTail": json.dumps(rows[-1:]), "eventsTail": "[]", "config": "{}"}
        run |= {"eventsLineCount": 0, "logLineCount": 0}
        data = {
            "model": {**project, "bucket": {**run, "summaryMetrics": rows[-1]} if rows else None},
            "upsertBucket": {"bucket": run},
            "createRunFiles": {"files": []},
        }
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def wandb_server(monkeypatch):
    """Gives a function for the steps that it has been sent."""
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeWandB) as server:
        server.rows = []
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield lambda: [json.loads(row)["step"] for row in server.rows]
        server.shutdown()


def steps(first, last):
    return [{"step": step, "loss": step / 4} for step in range(first, last + 1)]


def evaluation(step):
    return {"step": step, "eval": {"loss": 0.5}}


def track(names, lines, kept=(), recipe=RECIPE, failed=False):
    """As the loop does it. `kept` are the lines up to the checkpoint."""
    Path("run/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in kept))
    tracking = Trackers(names, Path("run"), recipe, kept[-1]["step"] + 1 if kept else 0)
    for line in lines:
        tracking.log(line)
    tracking.close(failed)


def script(code, **environment):
    start = "from pathlib import Path\nfrom regraft.training import trackers\n"
    return subprocess.run(
        [sys.executable, "-c", start + code], env=os.environ | environment, capture_output=True, text=True, timeout=90
    )


def test_each_tracker_holds_the_run_and_nothing_else_changes(folder, capfd, warnings):
    def environment():
        return {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}

    state, before = torch.get_rng_state(), environment()
    step = {"step": 1, "loss": 0.5, "grad_norm": None, "reward": float("nan"), "set": "nli"}
    track(ALL, [{"step": 0, "eval": {"ndcg@10": 0.25}}, step, {"step": 1, "eval": {"ndcg@10": 0.75, "dev/count": 9}}])
    assert torch.equal(state, torch.get_rng_state())
    assert environment() == before
    assert not capfd.readouterr().out and not warnings()
    assert {path.name for path in folder.iterdir()} == {*TRACKER_FILES, "metrics.jsonl"}
    assert json.loads(Path("run/trackers.json").read_text())["format"] == 1
    for name in ALL:
        assert held(name, folder).series == {
            "train/loss": [(1, 0.5)],
            "train/nli/loss": [(1, 0.5)],
            "eval/ndcg_at_10" if name == "mlflow" else "eval/ndcg@10": [(0, 0.25), (1, 0.75)],
            "eval/dev/count": [(1, 9)],
        }
    for name, config in ("wandb", RECIPE), ("mlflow", {"task": "embed", "train.max_steps": "4"}):
        run = held(name, folder)
        assert (run.project, run.name, run.config, run.failed) == ("regraft", "run", config, False)


def test_any_name_is_logged_and_kept_apart(folder, warnings):
    names = ["<lambda>", "price ($)", "price (€)", "a//b", "a/", "../a", ".", "", "größe", "a\nb", "x" * 300, "x" * 301]
    track(ALL, [{"step": 0, "eval": dict.fromkeys(names, 1)}], recipe={"types": dict.fromkeys(names, "y" * 7000)})
    assert not warnings()
    for name in ALL:
        assert list(held(name, folder).series.values()) == [[(0, 1)]] * len(names)


def test_a_killed_run_goes_on_with_every_step_once(folder, warnings, wandb_server):
    killed = script(f"""
import os, time
tracking = trackers.Trackers({ALL}, Path("run"), {RECIPE}, 0)
for batch in {[evaluation(0), *steps(1, 20), evaluation(20), *steps(21, 299)]}, {steps(300, 300)}:
    for line in batch:
        tracking.log(line)
    while any(feed.lines for feed in tracking._feeds):  # Once the second is taken, the first has been sent.
        time.sleep(0.05)
os.kill(os.getpid(), 9)
""")
    assert killed.returncode == -9, killed.stderr
    assert all(held(name, folder).steps("train/loss")[-1] > 20 for name in ALL)
    longer = {**RECIPE, "train": {"max_steps": 310}}
    track(ALL, [evaluation(20), *steps(21, 310)], kept=[evaluation(0), *steps(1, 20)], recipe=longer)
    assert not warnings()
    for name in ALL:
        assert held(name, folder).series == {
            "train/loss": [(step, step / 4) for step in range(1, 311)],
            "eval/loss": [(0, 0.5), (20, 0.5)],
        }
    assert held("mlflow", folder).config["train.max_steps"] == "310"
    sync = [sys.executable, "-m", "wandb", "sync", "--yes", *sorted(folder.glob("wandb/offline-run-*"))]
    subprocess.run(sync, env=os.environ | {"WANDB_MODE": "online"}, check=True, timeout=60)
    assert wandb_server() == [0, *range(1, 21), 20, *range(21, 311)]


def test_wandb_online_goes_on_after_what_the_server_holds(monkeypatch, wandb_server, warnings, capfd):
    monkeypatch.setenv("WANDB_MODE", "online")
    track(["wandb"], steps(1, 4))
    track(["wandb"], [evaluation(4), *steps(5, 6)], kept=steps(1, 4))
    assert wandb_server() == [1, 2, 3, 4, 4, 5, 6]
    out, err = capfd.readouterr()
    assert not out and "WARNING" not in err and not warnings()


def test_a_tracker_first_gets_what_it_lacks(folder, warnings):
    track(ALL, steps(2, 2), kept=steps(1, 1), failed=True)
    assert held("wandb", folder).failed and held("mlflow", folder).failed
    track(ALL, steps(601, 601), kept=[*steps(1, 2), evaluation(2), *steps(3, 600)])
    assert not warnings()
    for name in ALL:
        run = held(name, folder)
        assert (run.steps("train/loss"), run.steps("eval/loss")) == (list(range(1, 602)), [2])
        assert not run.failed


@pytest.fixture(autouse=True)
def event_files_in_order(monkeypatch):
    """Event files of one second are ordered by a counter in their names, as text, so 10 would come before 9."""
    monkeypatch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(100))


def test_tensorboard_gets_again_what_was_purged(folder):
    track(["tensorboard"], steps(1, 4))
    track(["tensorboard"], [], kept=steps(1, 2))
    track(["tensorboard"], steps(5, 5), kept=steps(1, 4))
    assert held("tensorboard", folder).steps("train/loss") == [1, 2, 3, 4, 5]


def test_a_replaced_run_is_a_new_tracked_run(folder):
    track(ALL, steps(1, 2))
    first = identity(folder)
    for name in TRACKER_FILES:
        remove(folder / name)
    track(ALL, [{"step": 1, "loss": 8}])
    assert identity(folder) != first
    assert all(held(name, folder).series == {"train/loss": [(1, 8)]} for name in ALL)


def test_the_users_variables_are_followed_and_their_runs_left_alone(folder, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    with wandb.init() as theirs, mlflow.start_run() as active:
        track(["wandb", "mlflow"], steps(1, 2))
        assert wandb.run is theirs and theirs.step == 0
        theirs.log({"still": 1})
        assert mlflow.active_run() is active
        run = mlflow.get_run(active.info.run_id)
        assert run.info.status == "RUNNING" and not run.data.metrics
    for name in ("wandb", "mlflow"):
        assert (held(name, folder).project, held(name, folder).steps("train/loss")) == ("mine", [1, 2])


def test_wandb_may_be_disabled(monkeypatch, warnings):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    track(["wandb"], steps(1, 2))
    assert not warnings() and not Path("run/wandb").exists()


def test_wandb_asks_for_no_key(monkeypatch, tmp_path, dead_port, warnings):
    for name, value in {"WANDB_MODE": "online", "WANDB_BASE_URL": dead_port, "NETRC": str(tmp_path / "none")}.items():
        monkeypatch.setenv(name, value)
    track(["wandb"], steps(1, 2))
    (warning,) = warnings()
    assert "Run `wandb login`, or set WANDB_MODE=offline" in warning


@pytest.mark.parametrize("methods", [["__init__"], ["send"], ["close"], ["send", "close"]], ids="+".join)
def test_a_tracker_that_raises_warns_once_and_the_others_go_on(folder, monkeypatch, warnings, methods):
    def fail(*_):
        raise OSError("No space left")

    for method in methods:
        monkeypatch.setattr(clients.MLflow, method, fail)
    track(["mlflow", "tensorboard"], steps(1, 3))
    assert warnings() == ["Gave up on the tracker mlflow: No space left. Every step is in metrics.jsonl."]
    assert held("tensorboard", folder).steps("train/loss") == [1, 2, 3]


def test_a_dead_server_holds_up_neither_steps_nor_exit(dead_port):
    ended = script(
        f"""
import time
trackers.check_trackers(["wandb", "mlflow"])
trackers.SECONDS_TO_CLOSE, start = 2, time.time()
tracking = trackers.Trackers(["wandb", "mlflow"], Path("run"), {{}}, 0)
for line in {steps(1, 100)}:
    tracking.log(line)
logged = time.time()
tracking.close(False)
print(start, logged)
""",
        MLFLOW_TRACKING_URI=dead_port,
        WANDB_BASE_URL=dead_port,
        WANDB_MODE="online",
        WANDB_API_KEY="0" * 40,
        WANDB_INIT_TIMEOUT="3",  # At exit, W&B waits for an opening that it has begun.
    )
    assert ended.returncode == 0, ended.stderr
    start, logged = map(float, ended.stdout.split())
    assert logged - start < 1 and time.time() - logged < 15
    assert ended.stderr.count("Gave up on the tracker") == 2
    assert "mlflow: it did not finish within 2 seconds" in ended.stderr


@pytest.mark.parametrize("name", ALL)
def test_a_missing_client_names_its_extra(monkeypatch, name):
    check_trackers([name])
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(SettingsError, match=f"`{name}` extra"):
        check_trackers([name])


def test_the_clients_telemetry_is_off_unless_the_user_has_set_it(monkeypatch):
    check_trackers(["wandb", "mlflow"])  # They are imported while the tests' own settings hold.
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "1")
    check_trackers(["wandb", "mlflow"])
    assert (os.environ["WANDB_ERROR_REPORTING"], os.environ["MLFLOW_DISABLE_TELEMETRY"]) == ("false", "1")
