"""Which files in a run's folder are as the run wrote them. Only those are ever replaced or removed."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash
import yaml

from regraft.core.files import file_hash, files_in, read_json
from regraft.core.run_files import DETAILS, FORMAT, LOGS, RECIPE, REPORT
from regraft.models.saving.folders import COPIED_FROM, MANIFEST, added_and_changed_files
from regraft.training.runs.checkpoints import Checkpoints

WANDB_FILE = re.compile(r"(offline-|latest-)?run|debug|\.gitignore")
STAMP = re.compile(rb'<meta name="generator" content="regraft ([0-9a-f]*)">')
UNSTAMPED_REPORT = b"""content="default-src 'none'; style-src 'unsafe-inline'">\n<title>"""


def recipe_text(recipe: Mapping[str, Any], run_format: int = FORMAT) -> str:
    return f"# regraft recipe, format {run_format}\n" + yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)


def stamp_report(page: bytes) -> bytes:
    """Add a digest of the content to a report, so that it is recognized wherever its run is moved."""
    blank = STAMP.sub(b'<meta name="generator" content="regraft ">', page, count=1)
    return blank.replace(b'content="regraft ', b'content="regraft ' + xxhash.xxh3_64_hexdigest(blank).encode(), 1)


def is_report(path: Path) -> bool:
    page = path.read_bytes()
    if STAMP.search(page):
        return stamp_report(page) == page
    return UNSTAMPED_REPORT in page and page.endswith(b"</html>")


def is_ours(path: Path, record: Mapping[str, Any]) -> bool:
    """Whether a file at the top of a run's folder is as the run wrote it."""
    if not path.is_file() or path.is_symlink():
        return False
    if path.name == RECIPE:
        text = path.read_text("utf-8", "replace")
        return "recipe" in record and text == recipe_text(record["recipe"], record["format"])
    if path.name == DETAILS:
        return path.read_bytes().startswith(b'{\n  "format"')
    if path.name in LOGS:
        with path.open("rb") as file:  # A kill may have torn the last line anywhere.
            return all(b'{"step": '.startswith(line[:9]) for line in file)
    return is_report(path) if path.name == REPORT else True


def foreign_files(folder: Path, record: Mapping[str, Any]) -> Iterator[Path]:
    """The files that the run did not write, in the folders that are removed when it is replaced."""
    checkpoints, settings = Checkpoints(folder / "checkpoints"), record["recipe"].get("train", {})
    steps = {checkpoints.path(step): step for step in checkpoints.steps()}
    folders = [folder / "model", checkpoints.folder, folder / "tensorboard", folder / "wandb", *steps]
    yield from (path for path in folders if path.is_symlink() or (os.path.lexists(path) and not path.is_dir()))
    yield from (folder / "model" / name for names in added_and_changed_files(folder / "model") for name in names)
    for name in files_in(checkpoints.folder):
        if checkpoints.folder / name.partition("/")[0] not in steps and not name.startswith(".step-"):
            yield checkpoints.folder / name
    yield from (path for step in steps.values() for path in checkpoints.added_and_changed_files(step))
    yield from (folder / "tensorboard" / name for name in files_in(folder / "tensorboard") if "tfevents" not in name)
    for name in files_in(folder / "wandb"):
        if "wandb" not in settings.get("trackers", ()) or not WANDB_FILE.match(name):
            yield folder / "wandb" / name


def digest_of_copy(folder: Path) -> str:
    """The hash of a Python object's copy, without the files that hold paths or a tokenizer's last call."""
    ignored = MANIFEST, COPIED_FROM, "README.md"
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name not in ignored)
    parts = [file_hash(path) for path in files if not path.name.startswith("tokenizer")]
    tokenizers = (read_json(path) for path in files if path.name == "tokenizer.json")
    parts += [ascii(tokenizer | {"padding": None, "truncation": None}) for tokenizer in tokenizers]
    return xxhash.xxh3_128_hexdigest("".join(parts).encode())
