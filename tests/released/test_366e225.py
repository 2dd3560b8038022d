"""What the second release stored, and a program that was written for it, against this release."""

import json
import runpy
import shutil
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
@pytest.mark.parametrize("run", [run for run in PROGRAM["RUNS"] if run != "sft-long-text"])
def test_a_stored_run_opens_gives_its_outputs_and_trains_further(expected, run):
    assert_same(PROGRAM["observe"](run), expected[run])


def test_a_stored_run_on_long_texts_goes_on_in_windows(expected):
    seen, stored = PROGRAM["observe"]("sft-long-text"), expected["sft-long-text"]
    assert_same(seen, {name: stored[name] for name in ("outputs", "checkpoint", "exported")})
    assert seen["curve"][:8] == pytest.approx(stored["curve"][:8])
    result = json.loads(Path("sft-long-text/run.json").read_text())["result"]
    assert (result["steps"], result["texts_cut"]) == (4, 8), "only the first two steps truncated their texts"


def test_a_stored_search_gives_its_best_model_and_goes_on(expected):
    assert_same(PROGRAM["observe_search"](), expected["search"])


def test_a_stored_ensemble_gives_its_outputs_and_is_known_as_finished(expected):
    for model in (regraft.load("ensemble"), PROGRAM["ensemble"]()):
        assert_same({"outputs": PROGRAM["outputs"](model)}, expected["ensemble"])


@pytest.mark.parametrize(
    ("run", "base"), [("sft-on-run", "sft"), ("reward-on-adapter", "sft-lora"), ("tabular-frozen", "embed")]
)
def test_a_stored_model_gives_its_outputs_after_the_run_that_it_stands_on_goes_on(expected, run, base):
    regraft.train(**PROGRAM["settings"](base, 4))
    assert_same({"outputs": PROGRAM["outputs"](regraft.load(run))}, {"outputs": expected[run]["outputs"]})


def test_a_stored_model_that_is_saved_over_is_set_aside(expected):
    shutil.copytree("sft/model", "out")
    before = Path("out/model.safetensors").read_bytes()
    regraft.export("dpo", "out")
    assert [path.read_bytes() for path in Path().glob("earlier-*/model.safetensors")] == [before]


def test_a_stored_adapter_refuses_a_base_whose_config_has_changed(expected):
    path = Path("base/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rms_norm_eps": 0.1}))
    with pytest.raises(regraft.ModelError, match=r"base .* has changed"):
        regraft.load("sft-lora")
