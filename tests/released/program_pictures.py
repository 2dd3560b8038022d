"""Table runs with a column of pictures, whose backbone is frozen, adapted or trained. One has Pillow's objects.

To make an archive, run this in an empty folder with that release on the path: `python program_pictures.py RELEASE`.
"""

import contextlib
import json
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import transformers
from PIL import Image

import regraft

RUNS = {"frozen": {}, "adapted": {"adapter": {"rank": 2}}, "trained": {"trainable": True}, "objects": {}}
ROWS = [{"photo": f"photos/{i}.{'png' if i % 3 else 'jpg'}", "size": i % 5 * 1.5, "red": i % 2 == 0} for i in range(20)]
ROWS[7]["photo"], ROWS[8]["photo"] = None, ROWS[6]["photo"]


def write_inputs():
    Path("photos").mkdir()
    for index, row in enumerate(ROWS):
        pixels = np.random.default_rng(index).integers(100, size=(6, 5, 3)) + 150 * np.eye(3)[index % 2 * 2]
        if row["photo"]:
            Image.fromarray(pixels.astype(np.uint8)).save(row["photo"])
    Path("table.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(**sizes, image_size=8, patch_size=4)
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    Path("vit/preprocessor_config.json").write_text(json.dumps(processor))


def train(run, steps):
    settings = {"task": "tabular", "model": "vit", "output": run, "device": "cpu", "data.train": "table.jsonl"}
    training = {"batch_size": 6, "max_steps": steps, "learning_rate": 0.01, "schedule": "constant", "warmup": 0}
    settings |= {"output_features": ["red"], "encoder": RUNS[run], "combiner": {"width": 4}}
    if run == "objects":
        settings["data.train"] = [row | {"photo": row["photo"] and Image.open(row["photo"])} for row in ROWS]
    return regraft.train(**settings, train=training | {"keep": "last"})


def observe(run):
    """Opens the run, and then trains it further, twice. The losses tell which rows are on which side."""

    def outputs(model):
        return model.predict(ROWS[:9])["red_probability"].tolist()

    seen = {"outputs": outputs(regraft.load(run)), "further": outputs(train(run, 3)) + outputs(train(run, 4))}
    lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    return seen | {"losses": [line["loss"] for line in lines if "loss" in line] + [lines[-1]["eval"]["loss"]]}


if __name__ == "__main__":
    Path("stored").mkdir()
    with contextlib.chdir("stored"):
        write_inputs()
        for run in RUNS:
            train(run, 2)
            Path(run, "report.html").unlink(missing_ok=True)
    with tarfile.open("draft.tar", "w") as draft:
        draft.add("stored", ".")
    with contextlib.chdir("stored"):
        expected = {run: observe(run) for run in RUNS}
    shutil.rmtree("stored")
    shutil.unpack_archive("draft.tar", "stored", filter="data")
    Path("stored/expected.json").write_text(json.dumps(expected))
    with tarfile.open(Path(__file__).with_name(f"{sys.argv[1]}-pictures.tar.xz"), "w:xz") as file:
        file.add("stored", ".", filter=lambda member: member.replace(uname="", gname="", deep=False))
