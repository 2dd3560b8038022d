"""A stored table run that reads pictures opens and goes on as it does in its release."""

import json
import runpy
import tarfile
from pathlib import Path

import pytest

import regraft

HERE = Path(__file__).parent
PROGRAM = runpy.run_path(HERE / "program_pictures.py")


@pytest.mark.parametrize("run", PROGRAM["RUNS"])
def test_a_stored_run_with_pictures_predicts_and_trains_further_as_its_release_does(run):
    with tarfile.open(HERE / "366e225-pictures.tar.xz") as archive:
        archive.extractall(filter="data")
    model = regraft.load(run)
    assert model.drift(model.source.manifest["check"]) < 1e-5
    seen = PROGRAM["observe"](run)
    for name, values in json.loads(Path("expected.json").read_text())[run].items():
        assert seen[name] == pytest.approx(values, rel=1e-4, abs=1e-4), name
