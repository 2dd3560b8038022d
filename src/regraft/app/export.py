"""`export`: a stand-alone folder with any adapter merged, for other people's code."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from regraft.app.loading import ModelLike, Request
from regraft.backbone.folders import check_replaceable
from regraft.backbone.model import Model
from regraft.backbone.onnx import export_onnx
from regraft.errors import ModelError, SettingsError
from regraft.progress import log

FORMATS = ("hf", "onnx")


def export(
    model: ModelLike, folder: str | Path, format: str, values: Mapping[str, Any], assignments: Sequence[str] = ()
) -> None:
    if format not in FORMATS:
        raise SettingsError(f"The format must be {' or '.join(FORMATS)}, not {format!r}.")
    target = Path(folder).expanduser().resolve()
    check_replaceable(target)
    if isinstance(model, Model):
        # Merging changes weights in place, so it is done on a copy.
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, "model")
            model.writer()(copy, copy)
            export(copy, target, format, {"model.trust_remote_code": model.trusts_code, **values})
        return
    # On the CPU in fp32, so that merging loses nothing.
    exact = {"device": "cpu", "model.precision": "fp32", "engine": "padded"}
    request = Request(model, {**exact, **values}, assignments)
    if any(Path(place.name) == target for place in request.source.lineage):
        raise ModelError(f"Exporting into {folder} would replace the model itself. Pick another folder.")
    if format == "onnx" and not getattr(request.kind.model_type, "onnx_output", None):
        raise SettingsError("ONNX export is for embedders, rerankers and reward models.")
    merged, manifest = request.open(merged=True), request.source.manifest
    if request.source.adapter and manifest.get("kind") == merged.kind and not (values or assignments):
        report = log.warning if manifest["settings"].get("quantize") == "int8" else log.info
        report("Merged, the outputs differ from the adapter's by up to %.1e.", merged.drift(manifest["check"]))
    if format == "onnx":
        log.info("ONNX Runtime agrees with the model within %.1e.", export_onnx(merged, target))
    else:
        merged.save(target)
