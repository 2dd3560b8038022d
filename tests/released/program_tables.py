"""Table runs whose rows an earlier release read or divided otherwise than this one does.

To make an archive, run this in an empty folder with that release on the path: `python program_tables.py RELEASE`.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import tarfile
from pathlib import Path

import regraft

UNITS, ZONES = ["mW", "MW", "mW", "kW", "NULL", "NA"], ["+09:00", "-08:00"]
SMALL = [
    {
        "review": f"the {['cat', 'dog', 'owl'][i % 3]} is {['good', 'bad'][i % 4 == 0]} at {i}",
        "size": i * 7 % 24 * 1.5,
        "seen": f"2024-{1 + i % 12:02}-{1 + i:02}",
        "liked": i % 4 > 0,
    }
    for i in range(24)
]
UNTIDY = [
    row
    | {"size": 999999 if i == 5 else row["size"], "unit": UNITS[i % 6], "dose": 1 + i * 5 % 24, "who": i // 3}
    | {"seen": f"2024-03-04T{i:02}:00:00{ZONES[i % 2]}", "boat": "A" if i in (2, 9) else "B" if i % 2 else "C"}
    for i, row in enumerate(SMALL)
]
COPIES = [{name: row[name] for name in ("review", "size", "liked")} for row in SMALL] * 2
RUNS = {
    "small": (SMALL, {}),
    "copies": (COPIES, {}),
    "untidy": (UNTIDY, {}),
    "verbatim": (UNTIDY, {"data.verbatim": True}),
    "time": (UNTIDY, {"data.time": "seen", "data.test": 0.2}),
    "groups": (UNTIDY, {"data.group": "who", "data.eval": 0.25}),
    "ensemble": (COPIES, {}),
}
RELEASES = {"21392f7": ["small", "copies", "untidy"], "366e225": list(RUNS)}


def two_members(record):
    if os.environ.get("INTERRUPT") and record["step"] == 1:
        signal.raise_signal(signal.SIGINT)
    return record["step"] >= 2


def train(run, steps, **settings):
    settings |= {"task": "tabular", "output": run, "device": "cpu", "data.train": f"{run}.jsonl"}
    settings |= {"output_features": ["liked"], "types.review": "text", "encoder.backbone": False}
    if run == "ensemble":
        return regraft.train(**settings, callbacks=[two_members])
    training = {"batch_size": 4, "max_steps": steps, "learning_rate": 0.01, "schedule": "constant", "warmup": 0}
    return regraft.train(**settings, train=training | {"keep": "last"}, combiner={"width": 4})


def observe(run, settings):
    """Opens the run, and then trains it further, twice. The losses tell which rows are on which side."""

    def outputs(model):
        return model.predict(RUNS[run][0][:6])["liked_probability"].tolist()

    seen = {"outputs": outputs(regraft.load(run))}
    seen["further"] = [*outputs(train(run, 4, **settings)), *outputs(train(run, 6, **settings))]
    lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    seen["losses"] = [line["loss"] for line in lines if "loss" in line]
    return seen if run == "ensemble" else seen | {"held-out loss": [lines[-1]["eval"]["loss"]]}


if __name__ == "__main__":
    release, expected = sys.argv[1], {}
    Path("stored").mkdir()
    for run in RELEASES[release]:
        rows, settings = RUNS[run]
        with contextlib.chdir("stored"), contextlib.suppress(KeyboardInterrupt):
            Path(f"{run}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            os.environ["INTERRUPT"] = "1"
            train(run, 2, **settings)
        del os.environ["INTERRUPT"]
        Path("stored", run, "report.html").unlink(missing_ok=True)
        with contextlib.chdir(shutil.copytree("stored", f"used-{run}")):
            expected[run] = observe(run, settings)
    Path("stored/expected.json").write_text(json.dumps(expected))
    with tarfile.open(Path(__file__).with_name(f"{release}-tables.tar.xz"), "w:xz") as file:
        file.add("stored", ".", filter=lambda member: member.replace(uname="", gname="", deep=False))
