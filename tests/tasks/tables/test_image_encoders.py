import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

import regraft
from regraft.core.errors import DataError, ModelError
from regraft.tasks.tables.columns.images import read_image
from regraft.tasks.tables.image_encoders import ImageEncoder

import tiny
from runs import close
from servers import call, serving

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
PATCHES = SMALL | {"image_size": 16, "patch_size": 8}
CONFIGS = {
    "vit": PATCHES,
    "dinov2": PATCHES,
    "clip": {"vision_config": PATCHES, "text_config": SMALL},
    "siglip": {"vision_config": PATCHES, "text_config": SMALL},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    "swin": {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 2},
}


def vision(kind="vit"):
    torch.manual_seed(0)
    auto = transformers.AutoModelForImageClassification if kind == "vit" else transformers.AutoModel
    auto.from_config(transformers.AutoConfig.for_model(kind, **CONFIGS[kind])).save_pretrained(kind)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    Path(kind, "preprocessor_config.json").write_text(json.dumps(processor))
    return kind


def album(count=40, name="album", seed=0):
    """A table beside its pictures. Only they tell whether a row is `red`."""
    random = np.random.default_rng(seed)
    Path(name, "photos").mkdir(parents=True)
    for row in range(count):
        pixels = random.integers(100, size=(20 + row % 3, 24, 3)) + 150 * np.eye(3)[row % 2 * 2]
        Image.fromarray(pixels.astype(np.uint8)).save(f"{name}/photos/{row}.png")
    columns = {"photo": [f"photos/{row}.png" for row in range(count)], "size": random.random(count)}
    frame = pd.DataFrame(columns | {"red": np.arange(count) % 2 == 0})
    frame.to_csv(f"{name}/table.csv", index=False)
    return frame.assign(photo=name + "/" + frame["photo"])


def fit(model, output="run", rows="album/table.csv", **settings):
    defaults = {"data.train": rows, "train.epochs": 8, "train.batch_size": 12, "train.learning_rate": 1e-2}
    return regraft.train(task="tabular", model=model, output_features="red", output=output, **defaults | settings)


def probabilities(model, rows):
    return model.predict(rows)["red_probability"].to_numpy()


@pytest.mark.parametrize("kind", CONFIGS)
def test_any_backbone_reads_pictures_beside_numbers(kind):
    album()
    model = fit(vision(kind))
    assert [column.type for column in model.schema.inputs] == ["image", "number"]
    assert regraft.evaluate(model, album(20, "new", 1))["red/accuracy"] == 1


def test_the_ensemble_reads_pictures_and_texts_and_encodes_a_picture_once(backbone, monkeypatch):
    rows, seen, embed = album().assign(note=["a cat in the barn", "the owl is here"] * 20), [], ImageEncoder.embed
    monkeypatch.setattr(ImageEncoder, "embed", lambda self, pictures: seen.extend(pictures) or embed(self, pictures))
    inputs = [{"name": "photo", "encoder": {"model": vision()}}, {"name": "note", "type": "text"}]
    settings = {"task": "tabular", "model": backbone("bert"), "input_features": inputs, "output_features": "red"}
    rows["note"] = rows["note"].sort_values().to_numpy()
    model = regraft.train(data={"train": rows}, output="first", **settings)
    regraft.train(data={"train": rows}, output="second", callbacks=[lambda record: record["step"] >= 1], **settings)
    files = [image.source for image in seen if isinstance(image.source, Path)]
    assert len(files) == 40 and model.leaderboard[0]["roc_auc"] == 1


@pytest.mark.parametrize("kind", ["vit", "resnet"])
@pytest.mark.parametrize("encoder", [{}, {"adapter": {"rank": 2}}, {"trainable": True}], ids=str)
@pytest.mark.thinned(2)
def test_only_what_is_asked_is_trained_and_an_export_stands_alone(kind, encoder):
    rows, picture = album(24), [read_image("album/photos/0.png", "photo", Path())]
    model, frozen = fit(vision(kind), encoder=encoder), fit(kind, "frozen", **{"train.epochs": 1})
    vectors = [trained.images.by_column["photo"].embed(picture) for trained in (model, frozen)]
    assert np.array_equal(*vectors) == (not encoder)
    assert Path("run/model/vision-0").is_dir() == ("trainable" in encoder)
    regraft.export("run", "alone")
    shutil.rmtree(kind)
    close(probabilities(regraft.load("alone"), rows), probabilities(model, rows))


def test_a_trained_backbone_resumes_bit_for_bit():
    rows = album(24)
    defaults = {"encoder": {"trainable": True}, "train.schedule": "constant", "train.warmup": 0, "train.keep": "last"}
    expected = fit(vision(), "unbroken", **defaults | {"train.epochs": 3})
    fit("vit", **defaults | {"train.epochs": 1})
    assert (
        probabilities(fit("vit", **defaults | {"train.epochs": 3}), rows).tolist()
        == probabilities(expected, rows).tolist()
    )


def test_paths_bytes_and_images_are_alike_and_the_server_takes_only_bytes(cli):
    rows = album(24)
    model, content = fit(vision()), Path(rows["photo"][0]).read_bytes()
    text, expected = base64.b64encode(content).decode(), probabilities(model, rows[:1])[0]
    forms = [
        content,
        Image.open(io.BytesIO(content)),
        {"bytes": content, "path": None},
        f"data:image/png;base64,{text}",
    ]
    close(probabilities(model, [{"photo": cell, "size": rows["size"][0]} for cell in forms]), [expected] * 4)
    close(json.loads(cli("predict", "run", "album/table.csv")[1].splitlines()[0])["red_probability"], expected)
    with serving("run") as (port, _, _):
        sent = [text, None, str(Path(rows["photo"][0]).resolve()), f"http://127.0.0.1:{port}/health"]
        replies = [call(port, "/predict", {"rows": [{"photo": cell, "size": rows["size"][0]}]}) for cell in sent]
    assert [status for status, _ in replies] == [200, 200, 400, 400] and "is not taken here" in str(replies[2][1])
    close(replies[0][1]["predictions"][0]["red_probability"], expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "no such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:400]), "cannot be read as a picture"),
        (lambda path: path.write_text("<html>Not found</html>"), "is not a picture"),
        (lambda path: Image.new("1", (9000, 9000)).save(path), "over the limit of 64,000,000 pixels"),
    ],
)
def test_a_missing_damaged_or_huge_picture_is_a_bad_row(damage, message):
    album(24)
    damage(Path("album/photos/3.png"))
    with pytest.raises(DataError, match=f"line 5: .*3.png.*{message}"):
        fit(vision())
    fit("vit", **{"data.bad_rows": "skip", "train.epochs": 1, "data.eval": "album/table.csv"})
    assert tiny.read_metrics(Path("run"))[1][-1]["eval"]["count"] == 23


def test_a_picture_is_read_as_it_is_shown():
    upright, orientation = Image.linear_gradient("L").resize((8, 16)), Image.Exif()
    orientation[0x0112] = 6
    upright.rotate(90, expand=True).save("turned.png", exif=orientation)
    Image.fromarray(np.asarray(upright).astype(np.uint16) * 257).save("deep.png")
    Image.new("RGBA", (8, 16)).save("clear.png")
    turned, deep, clear = (read_image(f"{name}.png", "photo", Path()).open() for name in ("turned", "deep", "clear"))
    assert turned.tobytes() == deep.tobytes() == upright.convert("RGB").tobytes() and set(clear.tobytes()) == {255}


def test_a_text_model_cannot_read_pictures(backbone):
    album(24)
    with pytest.raises(ModelError, match="no image processor"):
        fit(backbone("bert"))


GREYS = np.tile(np.arange(0, 256, 8), (4, 1))


@pytest.mark.parametrize(
    "pixels",
    [
        GREYS.astype(np.float32) / 255,
        GREYS.astype(np.float32),
        GREYS.astype(np.float32) / 2**20,
        GREYS.astype(np.int32),
        GREYS.astype(np.int32) * 2**16,
        GREYS.astype(np.int32) * 16 - 1024,
        GREYS.astype(np.uint16) * 4,
        GREYS.astype(np.uint16) * 16,
        GREYS.astype(np.uint16) * 257,
    ],
    ids=lambda pixels: f"{pixels.dtype} to {pixels.max():g}",
)
def test_a_picture_of_over_8_bits_keeps_its_contrast_as_a_file_and_as_an_object(pixels):
    Image.fromarray(pixels).save("deep.tiff")
    for cell in ("deep.tiff", Image.open("deep.tiff")):
        assert np.array_equal(np.asarray(read_image(cell, "photo", Path()).open())[..., 0], GREYS)
