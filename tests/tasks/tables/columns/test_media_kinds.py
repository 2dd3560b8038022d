import base64
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

from regraft.core.errors import DataError
from regraft.tasks.tables.columns.inference import guess_type
from regraft.tasks.tables.reading import RawTable
from regraft.tasks.tables.settings import TableReadingSettings

from tiny_media import media_file, sound

FORMS = {
    "path": str,
    "Path": Path,
    "bytes": lambda path: path.read_bytes(),
    "base64": lambda path: base64.b64encode(path.read_bytes()).decode(),
    "feature with bytes": lambda path: {"bytes": path.read_bytes(), "path": None},
    "feature with a misleading name": lambda path: {"bytes": path.read_bytes(), "path": "clip.jpg"},
    "feature with a path": lambda path: {"bytes": None, "path": str(path)},
    "feature with no suffix": lambda path: {"bytes": None, "path": str(path.rename(path.stem))},
    "feature with a missing file": lambda path: {"bytes": None, "path": f"elsewhere/{path}"},
}


@pytest.mark.parametrize("kind", ["image", "audio"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_tells_its_kind_even_among_mostly_missing_cells(kind, form):
    cells = [FORMS[form](Path(media_file(kind, seed))) for seed in range(3)]
    cells += [None, "NA", {"bytes": None, "path": None}] * 4
    assert guess_type("file", cells, False, Path()).type == kind


def test_objects_and_the_audio_feature_tell_their_kind():
    dataset = datasets.Dataset.from_dict({"clip": [media_file("audio", seed) for seed in range(3)]})
    table = RawTable(dataset.cast_column("clip", datasets.Audio()), TableReadingSettings(), "train")
    columns = (
        table.cells("clip"),
        [{"array": sound(0).tolist(), "sampling_rate": 8000}],
        [Image.new("L", (2, 2))],
        [np.zeros((2, 2, 3), np.uint8)],
    )
    assert [guess_type("file", cells, False, Path()).type for cells in columns] == ["audio", "audio", "image", "image"]


@pytest.mark.parametrize("cell", [{"bytes": b"ftypM4A", "path": "a.m4a"}, {"bytes": b"%PDF", "path": None}, b"%PDF"])
def test_other_files_are_refused(cell):
    with pytest.raises(DataError, match="holds files that a table model cannot read"):
        guess_type("file", [cell] * 3, False, Path())
