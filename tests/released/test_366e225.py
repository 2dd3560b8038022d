"""What the second release stored, and a program that was written for it, against this release."""

import json
import runpy
import tarfile
from pathlib import Path

import pytest

import regraft

HERE = Path(__file__).parent
PROGRAM = runpy.run_path(HERE / "program_366e225.py")


@pytest.fixture
def expected():
    with tarfile.open(HERE / "366e225.tar.xz") as archive:
        archive.extractall(filter="data")
    return json.loads(Path("expected.json").read_text())


def assert_same(seen, expected):
    for name, value in expected.items():
        assert seen[name] == (value if isinstance(value[0], str) else pytest.approx(value, rel=1e-4, abs=1e-4)), name


@pytest.mark.thinned(4)
@pytest.mark.parametrize("run", PROGRAM["RUNS"])
def test_a_stored_run_opens_gives_its_outputs_and_trains_further(expected, run):
    assert_same(PROGRAM["observe"](run), expected[run])


def test_a_stored_search_gives_its_best_model_and_goes_on(expected):
    assert_same(PROGRAM["observe_search"](), expected["search"])


def test_a_stored_ensemble_gives_its_outputs_and_is_known_as_finished(expected):
    for model in (regraft.load("ensemble"), PROGRAM["ensemble"]()):
        assert_same({"outputs": PROGRAM["outputs"](model)}, expected["ensemble"])
