"""We replace only what we wrote, as we wrote it."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from datetime import date, datetime
from functools import partial
from pathlib import Path

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoModelForCausalLM as LM

import regraft
from regraft.core.errors import Interrupted, ModelError, RunError
from regraft.core.files import draft_path
from regraft.core.outputs import Output

import tiny
from runs import COMMAND, snapshot, train

ROWS = [row | {"text": row["query"]} for row in tiny.triplets(8)]
PROMPTS = [{"prompt": row["query"]} for row in ROWS]


@pytest.fixture
def words(backbone):
    """The command that made a run of two steps in `run`."""
    tiny.write_jsonl(Path("d.jsonl"), tiny.triplets(8))
    tiny.write_jsonl(Path("t.jsonl"), [{"text": row["query"]} for row in ROWS])
    settings = {
        "task": "embed",
        "model": backbone("bert"),
        "data.train": "d.jsonl",
        "output": "run",
        "train.save_every": 1,
    }
    regraft.train(**settings, **{"train.max_steps": 2})
    return ["train", *(f"{key}={value}" for key, value in settings.items())]


def put(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


def test_a_run_goes_on_around_users_files_and_will_not_be_replaced_over_them(words, cli):
    mine = [
        put(f"run/{name}")
        for name in ("model/NOTES.md", "model/.git/HEAD", "checkpoints/step-000002/x", "recipe.yaml", "report.html")
    ]
    assert cli(*words, "train.max_steps=4")[0] == 0
    assert regraft.load("run").history["step"] == 4
    code, _, err = cli(*words, "--overwrite")
    assert code == 2 and "left alone" in err
    assert [path.read_text() for path in mine] == ["mine"] * 5


@pytest.mark.parametrize("name", ["model/README.md", "model/regraft.json", "samples.jsonl"])
def test_a_file_that_going_on_would_cost_stops_it_before_a_step(words, cli, name):
    path = Path("run", name)
    put(
        path,
        path.read_text().replace("embed", "own", 1).replace('"own"', '"embed", "note": 1') if path.exists() else "mine",
    )
    before = snapshot("run")
    code, _, err = cli(*words, "train.max_steps=4")
    assert code == 2 and name in err
    assert snapshot("run") == before


@pytest.mark.parametrize("command", ["predict", "mine", "eval"])
@pytest.mark.thinned(2)
def test_an_output_is_never_an_input_or_another_programs(words, cli, command):
    data = "t.jsonl" if command == "predict" else "d.jsonl"
    os.link(data, "same.jsonl")
    book = openpyxl.Workbook()
    book.create_sheet("Budget")
    book.save("book.xlsx")
    before = snapshot(".")
    for output, cause in (
        ([data, "--overwrite"], "would replace the data"),
        (["same.jsonl", "--overwrite"], "would replace the data"),
        (["run/model/config.json", "--overwrite"], "or the model"),
        (["book.xlsx"], "is left alone"),
    ):
        code, _, err = cli(command, "run", data, "data.limit=5", "-o", *output)
        assert code == 2 and cause in err
    assert snapshot(".") == before
    for _ in range(2):
        assert cli(command, "run", data, "-o", "out.jsonl")[0] == 0
    put("out.jsonl", Path("out.jsonl").read_text() + '{"checked": true}\n')
    assert cli(command, "run", data, "-o", "out.jsonl")[0] == 2
    assert cli(command, "run", data, "-o", "out.jsonl", "--overwrite")[0] == 0


@pytest.mark.parametrize("target", ["other/model", "other/checkpoints/step-000002", "other/checkpoints/new"])
def test_another_runs_model_is_not_replaced(words, cli, target):
    before = snapshot(shutil.copytree("run", "other"))
    code, _, err = cli("export", "run", target)
    assert code == 2 and "belongs to the run" in err
    with pytest.raises(ModelError, match="belongs to the run"):
        regraft.load("run").save(target)
    assert snapshot("other") == before


@pytest.mark.parametrize("fault", ["another program's", "a link"])
def test_overwrite_takes_only_a_run_that_is_all_its_own(words, cli, fault):
    if fault == "a link":
        Path("run/checkpoints").symlink_to(Path("run/checkpoints").rename("elsewhere").resolve())
    else:
        put("run/run.json", '{"format": 1}')
    before = snapshot(".")
    code, _, err = cli(*words, "--overwrite")
    assert code == 2 and fault in err
    assert snapshot(".") == before


def test_an_export_spares_an_edited_copy_and_an_adapters_base(words, cli):
    regraft.export("run", "out")
    put(Path(shutil.copytree("out", "copy"), "README.md"))
    Path("copy/regraft.json").touch()
    assert "README.md was changed" in cli("export", "run", "copy")[2]
    train("out", tiny.triplets(8), "lora", adapter__rank=1)
    [kept] = Path("lora").glob("kept-*")
    assert "stand on" in cli("export", "run", kept)[2]
    assert cli("predict", "lora", "t.jsonl", "-o", kept / "config.json", "--overwrite")[0] == 2
    assert cli("export", "run", "out")[0] == 0


def test_a_folder_that_exists_is_filled_where_it_is_as_a_mount_must_be(words):
    inode = put("out/.gitattributes").parent.stat().st_ino
    for dimensions in (8, None):
        regraft.export("run", "out", dimensions=dimensions)
    assert (Path("out").stat().st_ino, regraft.load("out").width) == (inode, 32)
    assert [path.name for path in Path("out").glob(".*")] == [".gitattributes"] and not Path("out/2_Dense").exists()


def test_of_two_commands_with_one_output_each_keeps_its_own():
    first, second = Output("o.jsonl"), Output("o.jsonl")

    def write_around():
        with second.writing() as late:
            late.write_text("second")
            with first.writing() as early:
                early.write_text("first")

    with pytest.raises(RunError, match=r"result is in .*o-new.jsonl"):
        write_around()
    assert {path.name: path.read_text() for path in Path().glob("*.jsonl*")} == {
        "o.jsonl": "first",
        "o-new.jsonl": "second",
    }


def test_drafts_go_after_a_signal_or_a_kill():
    def terminated():
        with Output("o.jsonl").writing() as draft:
            draft.write_text("half")
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted):
        terminated()
    assert not list(Path().glob(".*"))
    script = "import os, pathlib, regraft.core.files as f\n"
    script += "with f.draft_path(pathlib.Path('o.jsonl')) as d: d.touch(); os._exit(0)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert list(Path().glob(".*"))
    with draft_path(Path("o.jsonl")):
        pass
    assert not list(Path().glob(".*"))


@contextmanager
def files_of_at_most(size):
    """A write past it fails as on a full disk, in every library."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("size", [100, 2000, 5000])
def test_a_full_disk_is_a_clear_error_in_any_file(backbone, size):
    model, _ = train(
        backbone("llama", auto=LM), [{"text": "the cat"}], task="sft", adapter__rank=1, adapter__targets="k_proj"
    )
    assert (
        Path("run/model/adapter_model.safetensors").stat().st_size
        < 5000
        < Path("run/model/tokenizer.json").stat().st_size
    )
    with pytest.raises(RunError, match=r"Cannot write .*saved: File too large"), files_of_at_most(size):
        model.save("saved")
    assert not list(Path().glob("*saved*"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_a_clear_error_on_standard_output(words):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*COMMAND, "predict", "run", "t.jsonl"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "regraft: Cannot write to standard output: No space left on device.\n")


def grpo(model, reward, steps=1, rows=PROMPTS, **settings):
    rollout = {"max_new_tokens": 2, "samples": 2}
    return train(model, rows, task="grpo", rewards=[reward], rollout=rollout, train__max_steps=steps, **settings)


def test_a_reward_that_exits_is_an_error_and_is_not_called_again(backbone):
    calls = []

    def judge(completions):
        calls.append(len(completions))
        sys.exit(0)

    with pytest.raises(RunError, match=r"judge failed .*SystemExit"):
        grpo(backbone("llama", auto=LM), judge)
    assert calls == [16]


@pytest.mark.parametrize("part", ["argument", "closure", "import", "tokenizer", "config"])
def test_resuming_names_a_change_in_what_a_reward_or_a_base_is_made_of(backbone, part):
    base = shutil.copytree(backbone("llama", auto=LM), "base")
    put("judge.py", "from limits import MOST\ndef score(completions): return [MOST for _ in completions]\n")

    def version(number):
        put("limits.py", f"MOST = {number if part == 'import' else 1}\n")
        if part in ("tokenizer", "config"):
            path, key = (
                Path(base, "config.json" if part == "config" else "tokenizer_config.json"),
                "rms_norm_eps" if part == "config" else "eos_token",
            )
            put(
                path,
                json.dumps(
                    json.loads(path.read_text())
                    | {key: number / 1e5 if part == "config" else ["</s>", "<turn>"][number - 1]}
                ),
            )
        if part == "argument":
            return partial(lambda completions, most: [most] * len(completions), most=number)
        return (lambda completions: [number] * len(completions)) if part == "closure" else "judge.py:score"

    grpo(base, version(1))
    with pytest.raises(
        RunError, match=f"model's {part}" if part in ("tokenizer", "config") else r"rewards\[0\].function has changed"
    ):
        grpo(base, version(2), 2)
    grpo(base, version(1), 2)


def test_bytes_dates_and_images_stay_what_they_are(backbone, cli, words):
    cells = {
        "blob": b"\x00\xff",
        "day": date(2025, 3, 4),
        "at": datetime(2025, 3, 4, 5, 6),
        "image": {"bytes": b"\x89PNG", "path": "a"},
    }
    table = datasets.Dataset.from_list([{"text": "cat", "prompt": "cat", **cells}]).cast_column(
        "image", datasets.Image()
    )
    table.save_to_disk("set")
    pq.write_table(pa.Table.from_pylist([{"text": "cat", **cells}]), "t.parquet")
    for data in ("set", "t.parquet"):
        assert cli("predict", "run", data, "-o", "out.parquet")[0] == 0
        assert pq.read_table("out.parquet").select(list(cells)).to_pylist() == [cells]
    assert json.loads(cli("predict", "run", "t.parquet")[1])["blob"] == "AP8="
    shutil.rmtree("run")
    seen = []
    grpo(
        backbone("llama", auto=LM),
        lambda completions, **row: seen.append(row) or [0, 1],
        rows=table,
        data__unused="image",
    )
    assert {name: seen[0][name][0] for name in cells} == cells


def test_escapes_in_data_never_reach_the_terminal(words, cli):
    text = "a\x1b[2J\x9b1m\x07b"
    tiny.write_jsonl(Path("e.jsonl"), [{"query": text, "positive": "b", text: 1}] * 2)
    tiny.write_jsonl(Path("f.jsonl"), [{"text": text}])
    shown = [
        cli(*words, "data.train=e.jsonl", "output=new", *more)
        for more in (["--dry-run"], [], [f"data.columns.query=x{text}"])
    ]
    shown.append(cli("predict", "run", "f.jsonl"))
    assert not {*"\x1b\x9b\x07"} & {*"".join(out + err for _, out, err in shown)}
    assert r"a\x1b[2J" in shown[0][1] and json.loads(shown[3][1])["text"] == text


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.thinned(4)
def test_no_sequence_of_commands_changes_a_users_file(words, cli, seed):
    chance, mine, done = random.Random(seed), {}, 0
    names = [
        "NOTES.md",
        "README.md",
        "config.json",
        "recipe.yaml",
        "report.html",
        "samples.jsonl",
        "o.jsonl",
        ".o.jsonl.partial",
    ]
    names += [".git/HEAD", "model/x", "tensorboard/x", ".model.previous/x", "checkpoints/step-000003/x"]
    for steps in range(3, 12):
        folders = [Path("out"), *(path for path in sorted(Path().glob("**")) if "cache" not in path.parts)]
        path = chance.choice(folders) / chance.choice(names)
        if chance.random() < 0.6 and not path.is_dir():
            mine[path] = (
                put(path, (path.read_text() if path.exists() else "") + "\n").read_bytes()
                if path.suffix == ".json" and path.exists()
                else put(path, f"mine {steps}").read_bytes()
            )
        target = chance.choice([*folders, Path("run/model")])
        command = chance.choice(
            [
                [*words, f"train.max_steps={steps}"],
                [*words, f"train.max_steps={steps}", "--overwrite"],
                [*words, f"output={target}", "--overwrite"],
                ["export", "run", target],
                [
                    "predict",
                    "run",
                    "t.jsonl",
                    "-o",
                    target / chance.choice(["o.jsonl", "samples.jsonl", "config.json"]),
                ],
                ["mine", "run", "d.jsonl", "-o", target / "o.jsonl"],
                ["report", "run", "-o", target / "report.html"],
            ]
        )
        code = cli(*command)[0]
        done += code == 0
        assert code in (0, 2) and {path: path.read_bytes() for path in mine} == mine, command
        assert not list(Path().rglob(".*regraft-*"))
    assert done and mine
