"""A stored table run goes on with the columns that it read and the rows that it held out."""

import json
import runpy
import tarfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PROGRAM = runpy.run_path(HERE / "program_tables.py")


@pytest.mark.parametrize(
    ("release", "run"), [(name, run) for name, runs in PROGRAM["RELEASES"].items() for run in runs]
)
def test_a_stored_table_run_predicts_and_trains_further_as_its_release_does(release, run):
    with tarfile.open(HERE / f"{release}-tables.tar.xz") as archive:
        archive.extractall(filter="data")
    settings = {key: value for key, value in PROGRAM["RUNS"][run][1].items() if key != "data.verbatim"}
    seen = PROGRAM["observe"](run, settings)
    for name, values in json.loads(Path("expected.json").read_text())[run].items():
        assert seen[name] == pytest.approx(values, rel=1e-4, abs=1e-4), name
