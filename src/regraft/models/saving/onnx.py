"""Exports an embedder or a scorer as one ONNX graph, and checks ONNX Runtime's outputs against the model's."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from regraft.core.errors import ModelError, require_extra, summarize
from regraft.core.tokens import Tokens
from regraft.models.pooling import pool, pool_padded
from regraft.models.saving.card import write_card
from regraft.models.saving.folders import replacing, write_manifest
from regraft.models.saving.source_files import copy_licences
from regraft.models.saving.verify import require_close

USAGE = """import onnxruntime

session = onnxruntime.InferenceSession("model.onnx")  # Its inputs are {}."""


class _Graph(nn.Module):
    def __init__(self, model: Any, pooling: str, input_names: list[str]) -> None:
        super().__init__()
        self.model, self.pooling, self.input_names = model, pooling, input_names

    def forward(self, *inputs: Tensor) -> Tensor:
        arguments = dict(zip(self.input_names, inputs, strict=True))
        pooling_mask = arguments.pop("pooling_mask", arguments["attention_mask"])
        trunk = self.model.engine.trunk
        no_cache = {"use_cache": False} if "use_cache" in trunk.argument_names else {}
        states = trunk.network(**arguments, **no_cache).last_hidden_state
        return torch.as_tensor(self.model.finish(pool_padded(states, pooling_mask, self.pooling)))


def export_onnx(model: Any, folder: Path) -> float:
    """Export a merged model that runs padded on the CPU. Returns the largest difference from its outputs."""
    runtime = require_extra("onnxruntime", "onnx")
    require_extra("onnxscript", "onnx")
    pooling, engine = model.pooling, model.engine
    if pooling is None or not engine.verdict.pads:
        raise ModelError("This architecture cannot be run on a padded batch with its head apart, so not as ONNX.")
    sequences = model.check_sequences(model.check_inputs)
    has_pooling_mask = any(sequence.start for sequence in sequences)
    sample = _inputs(model, sequences[:2], has_pooling_mask)
    with replacing(folder) as draft:
        draft.mkdir()
        _trace(_Graph(model, pooling, list(sample)).eval(), sample, model.onnx_output, draft / "model.onnx")
        session = runtime.InferenceSession(draft / "model.onnx", providers=["CPUExecutionProvider"])
        # Check shapes that were not traced, and the full length, where a sliding window takes effect.
        longest = max(sequences, key=len)
        full_length = Tokens((longest.ids * model.max_length)[: min(model.max_length, 1024)])
        difference = 0.0
        for batch in (sequences, sequences[-1:], [full_length]):
            inputs = _inputs(model, batch, has_pooling_mask)
            [outputs] = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
            with model.inference():
                expected = model.finish(engine.map(batch, lambda hidden: pool(hidden, pooling))[:, 0]).numpy()
            difference = max(difference, require_close(outputs, expected, "In ONNX Runtime"))
        model.write_tokenizer(draft, model.max_length)
        graph = {"inputs": list(sample), "output": model.onnx_output}
        manifest = {"kind": model.kind, "settings": model.saved_settings(), "onnx": graph, "origin": model.origin()}
        title, pipeline, _ = model.card
        write_card(draft, manifest | {"training": model.history}, "onnx", title, pipeline, USAGE.format(list(sample)))
        copy_licences(model.source, draft)
        write_manifest(draft, manifest)
    return difference


def _inputs(model: Any, sequences: Sequence[Tokens], has_pooling_mask: bool) -> dict[str, Tensor]:
    arguments = model.engine.trunk.padded(sequences).arguments
    input_names = ["input_ids", "attention_mask"]
    if "token_type_ids" in arguments and "token_type_ids" in model.backbone.tokenizer.model_input_names:
        input_names.append("token_type_ids")
    inputs = {name: arguments[name] for name in input_names}
    if has_pooling_mask:  # The checkpoint leaves its prompt out of pooling.
        starts = torch.tensor([sequence.start for sequence in sequences])[:, None]
        inputs["pooling_mask"] = inputs["attention_mask"] * (torch.arange(inputs["input_ids"].shape[1]) >= starts)
    return inputs


def _trace(graph: _Graph, sample: dict[str, Tensor], output: str, path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                graph,
                tuple(sample.values()),
                input_names=list(sample),
                output_names=[output],
                dynamic_shapes={"inputs": tuple({0: "batch", 1: "length"} for _ in sample)},
                verbose=False,
            )
    except torch.onnx.errors.OnnxExporterError as error:
        cause = summarize(error.__cause__ or error)
        raise ModelError(f"torch cannot export this architecture to ONNX: {cause}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Metadata holds stack traces, with this machine's paths.
    program.save(path, external_data=False)  # Over 2 GB, the weights still go to an external file.
