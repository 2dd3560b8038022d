"""What upgrading a stored run refuses and leaves alone. tests/released checks how such runs go on."""

import json
import runpy
import tarfile
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import regraft
from regraft.commands.train import make_recipe
from regraft.commands.upgrade import upgrade_run
from regraft.training.runs.run import Run

from runs import snapshot

RELEASED = Path(__file__).parents[1] / "released"
FIRST, SECOND, TABLES = (runpy.run_path(RELEASED / f"program{name}.py") for name in ("", "_366e225", "_tables"))
CALLS = [
    {
        "messages": [
            {"role": "user", "content": "the cat"},
            {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"n": n}}}]},
        ],
        "score": score,
    }
    for score, n in enumerate([3, 2.5])
]


def extract(name):
    with tarfile.open(RELEASED / f"{name}.tar.xz") as archive:
        archive.extractall(filter="data")


def edit(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new, 1))


def record_of(run):
    return json.loads(Path(run, "run.json").read_text())


def test_a_dry_run_and_a_refused_command_write_nothing():
    extract("366e225")
    before, settings = snapshot("sft-split"), SECOND["settings"]("sft-split", 4)
    assert "4 steps" in regraft.train(**settings, dry_run=True)
    with pytest.raises(regraft.RunError, match=r"the content of data\.\w+ has changed"):
        regraft.train(**settings | {"data.train": settings["data.train"][1:]})
    edit("base/config.json", "1e-06", "0.1")
    with pytest.raises(regraft.RunError, match="model's config has changed"):
        regraft.train(**settings)
    assert snapshot("sft-split") == before


@pytest.mark.parametrize(("release", "program"), [("21392f7", FIRST), ("366e225", SECOND)], ids=["first", "second"])
def test_a_changed_reward_file_is_refused(release, program):
    extract(release)
    edit("reward.py", "10", "20")
    with pytest.raises(regraft.RunError, match=r"rewards\[0\]\.function has changed"):
        regraft.train(**program["settings"]("grpo", 4))


@pytest.mark.parametrize("upgraded", [False, True])
def test_a_changed_time_in_a_table_is_refused(upgraded):
    extract("366e225-tables")
    settings = TABLES["RUNS"]["time"][1]
    if upgraded:
        TABLES["train"]("time", 3, **settings)
    edit("time.jsonl", "T03:00", "T03:30")
    with pytest.raises(regraft.RunError, match=r"data\.train has changed"):
        TABLES["train"]("time", 4, **settings)


def test_a_run_that_dies_while_it_is_upgraded_goes_on_with_its_own_split():
    extract("366e225")
    settings = SECOND["settings"]("sft-split", 4)
    with mock.patch("regraft.training.runs.run.write_json", side_effect=MemoryError), pytest.raises(MemoryError):
        regraft.train(**settings)
    assert record_of("sft-split")["format"] == 1
    regraft.train(**SECOND["settings"]("sft-split", 3))
    assert record_of("sft-split")["format"] == 2 and None not in record_of("sft-split")["fingerprints"].values()
    expected = json.loads(Path("expected.json").read_text())["sft-split"]["further"]
    assert SECOND["outputs"](regraft.train(**settings)) == expected


def test_windows_do_not_lengthen_the_epochs_of_a_stored_run():
    extract("366e225")
    edit("sft-long-text/run.json", '"max_steps": 2', '"max_steps": null')
    settings, before = SECOND["settings"]("sft-long-text", None), snapshot("sft-long-text/model")
    regraft.train(**settings)
    assert snapshot("sft-long-text/model") == before


def test_rows_that_are_read_otherwise_today_are_not_called_changed():
    """366e225 left whole numbers in tool calls as floats, and trained on answers with a score of 0."""
    extract("366e225")
    pq.write_table(pa.Table.from_pylist(CALLS), "calls.parquet")
    record = record_of("sft")
    record["fingerprints"]["data.train"] = "dafee0635032ce930376c3c5f93129f5"  # As that commit read them.
    Path("sft/run.json").write_text(json.dumps(record))
    recipe = make_recipe(None, SECOND["settings"]("sft", 4) | {"data.train": "calls.parquet"})
    assert upgrade_run(Run("sft"), recipe).upgraded_record["fingerprints"]["data.train"] is None
    pq.write_table(pa.Table.from_pylist(CALLS[::-1]), "calls.parquet")
    assert upgrade_run(Run("sft"), recipe).upgraded_record["fingerprints"]["data.train"] is not None
