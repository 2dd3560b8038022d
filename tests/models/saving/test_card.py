"""The card shows how a model was trained, and no exported file holds a local path."""

import sys
from pathlib import Path

import pytest
import yaml
from transformers import AutoModelForCausalLM

import regraft
from regraft.models.saving.card import without_paths
from regraft.training.runs.run import Run

import tiny
from recipes import TASKS, recipe
from runs import train
from sweep import PAIRS


def assert_no_paths(folder, tmp_path):
    prefixes = [str(path).encode() for path in (tmp_path.parent, sys.prefix, Path(regraft.__file__).parent)]
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert files and not [path for path in files if any(prefix in path.read_bytes() for prefix in prefixes)]


@pytest.mark.thinned(4)
@pytest.mark.parametrize("task", ["dpo", "embed", "tabular", *sorted({*TASKS} - {"dpo", "embed", "tabular"})])
def test_an_export_holds_no_local_path_and_its_card_has_the_recipe(backbone, tmp_path, task):
    settings = recipe(task, backbone) | {"train.max_steps": 1, "output": str(tmp_path / "run")}
    settings |= {key: str(Path(settings[key]).resolve()) for key in ("data.train", "data.eval")}
    if "rewards" in settings:
        settings["rewards"][0] = f"{tmp_path}/reward.py:last"
    regraft.train(**settings, **{"adapter.rank": 2})
    regraft.export("run", "out")
    assert_no_paths("out", tmp_path)
    card = Path("out/README.md").read_text()
    shown = yaml.safe_load(card.partition("```yaml")[2].partition("```")[0])
    assert (shown["task"], shown["data"]["train"], shown["train"]["max_steps"]) == (task, f".../{task}.jsonl", 1)


@pytest.mark.thorough
def test_an_onnx_export_holds_no_local_path(backbone, tmp_path):
    train(backbone("bert"), tiny.triplets(8))
    regraft.export("run", "out", format="onnx")
    assert_no_paths("out", tmp_path)
    assert "library_name: onnx" in Path("out/README.md").read_text()


def test_the_card_shows_the_runs_final_metrics(backbone, monkeypatch):
    finish = Run.finish

    def corrected(run, step, result, *rest):
        finish(run, step, result | {"after": {"loss": 0.1234}}, *rest)

    monkeypatch.setattr(Run, "finish", corrected)
    train(backbone("llama", auto=AutoModelForCausalLM), PAIRS, task="sft", data__eval=PAIRS[:2])
    regraft.export("run", "out")
    assert all("- `loss`: 0.1234" in Path(folder, "README.md").read_text() for folder in ("run/model", "out"))


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("/home/a b/data/x.jsonl", ".../x.jsonl"),
        ("C:\\Users\\a\\x.csv", ".../x.csv"),
        ("~/x.py:reward", ".../x.py:reward"),
        ("sqlite:////home/a/mlflow.db", "sqlite:///.../mlflow.db"),
        ("python /home/a/check.py", "python .../check.py"),
        *((text, text) for text in ("org/model", "/", "/think", "</s>", "https://example.org/a/b/c", "either/or")),
    ],
)
def test_a_path_is_reduced_to_its_last_component_and_other_text_is_left(value, shown):
    assert without_paths({"key": [value]}) == {"key": [shown]}
