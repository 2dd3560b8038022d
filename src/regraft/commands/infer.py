"""`eval` and `predict`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import Field, create_model

from regraft.core.errors import DataError
from regraft.core.media import NoMediaError
from regraft.core.outputs import Output
from regraft.core.progress import log, track
from regraft.data.records import size_of
from regraft.data.shapes.reader import ParsedRow
from regraft.data.store import bounded_chunks
from regraft.data.writers import open_output, write_rows
from regraft.engine.parallel.world import World
from regraft.evaluation.comparison import bootstrap_metrics, paired_differences
from regraft.evaluation.result import Evaluation, Metrics
from regraft.inference.kind import Kind
from regraft.inference.loading import ModelLike, ModelRequest, Overrides

BATCH_ROWS = 1024


def evaluate(name: ModelLike, source: Any, path: str | Path | None, overrides: Overrides, overwrite: bool) -> Metrics:
    request = ModelRequest(name, overrides, eval_options, allow_bm25=True)
    output = open_output(path, request.inputs(source), overwrite)
    baseline = None if request.options.baseline is None else request.for_baseline(request.options.baseline)
    return request.launch(partial(_evaluate, request, baseline, source, output))


def eval_options(kind: Kind) -> Any:
    baseline = Field(None, description="Another model. Adds its metrics, and each difference with a 95% interval.")
    return create_model(kind.eval_options.__name__, __base__=kind.eval_options, baseline=(Any, baseline))


def _evaluate(
    request: ModelRequest, baseline: ModelRequest | None, source: Any, output: Output | None, world: World
) -> Metrics:
    evaluator, skipped = request.kind.evaluator(source, request.options, request.source)
    vocabularies = []

    def run(model_request: ModelRequest) -> Evaluation:
        model = model_request.open(world)
        with warn_if_truncated(model):
            evaluation = evaluator(model)
        if baseline and "perplexity" in evaluation.metrics:
            vocabularies.append(model.backbone.tokenizer.get_vocab())
        return evaluation

    evaluation = run(request)
    baseline_evaluation = run(baseline) if baseline else None
    metrics = evaluation.metrics | ({"skipped": skipped} if skipped else {})
    if baseline_evaluation:
        scores = {key: value for key, value in baseline_evaluation.metrics.items() if not key.endswith("count")}
        resamples = dict(bootstrap_metrics({"": replace(baseline_evaluation, groups=evaluation.group_ids)}))
        if vocabularies and vocabularies[0] != vocabularies[-1]:
            log.info("The two models have different tokenizers, so their losses for a token are not compared.")
            del resamples["loss"], resamples["perplexity"]
        differences = paired_differences({"": evaluation}, resamples)
        metrics |= _prefixed("baseline", scores) | _prefixed("difference", differences)

    def row(index: int) -> dict[str, Any]:
        compared = _prefixed("baseline", baseline_evaluation.results(index)) if baseline_evaluation else {}
        return {**evaluation.inputs(index), **evaluation.results(index), **compared}

    if output and world.is_main:
        write_rows(map(row, range(evaluation.size)), output)
    return metrics


def _prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{key}": value for key, value in values.items()}


@contextmanager
def warn_if_truncated(*models: Any) -> Iterator[None]:
    """On exit, warn of the inputs that each model truncated in this block. A model may be None."""
    counts = [(model, model.num_truncated) for model in models if model is not None]
    yield
    for model, count in counts:
        model.warn_of_truncation(count)


def predict(name: str, source: str, path: Path | None, assignments: Sequence[str], overwrite: bool) -> None:
    """Stream each row to the output with its prediction. A skipped row is written too, with a null result."""
    request = ModelRequest(name, assignments, lambda kind: kind.predict_options)
    output = open_output(path, request.inputs(source), overwrite)
    request.launch(partial(_predict, request, source, output), to_stdout=output is None)


def _predict(request: ModelRequest, source: str, output: Output | None, world: World) -> None:
    reader, added, predict, check = request.kind.predictor(request.options, request.source)
    parsed = reader.rows(source, "test", report=False)
    batches = bounded_chunks(parsed, lambda row: size_of(row.record.cells), BATCH_ROWS * world.dp_size)
    first = next(batches)  # Most mistakes in a file show in its first rows, before the weights are loaded.
    if reader.column_usage.unused:
        log.info("%s", reader.column_usage)
    model = request.open(world)

    def check_row(row: ParsedRow) -> ParsedRow:
        try:
            if check and row.example:
                check(model, row.example)
        except NoMediaError:
            raise
        except DataError as error:
            reader.reject(row.record.location, str(error).rstrip("."))
            return row._replace(example=None)
        return row

    def rows() -> Iterator[dict[str, Any]]:
        with track("Rows", None, show_bar=output is not None) as advance:
            for batch in chain([first], batches):
                batch = list(map(check_row, batch))
                results = zip(*predict(model, [row.example for row in batch if row.example]), strict=True)
                for row in batch:
                    values = next(results) if row.example else [None] * len(added)
                    yield _rename_clashes(row.record.cells, added) | dict(zip(added, values, strict=True))
                advance(len(batch), "")

    write_rows(rows(), output, world.is_main)
    reader.report()
    model.warn_of_truncation()


def _rename_clashes(cells: Mapping[str, Any], added: Sequence[str]) -> dict[str, Any]:
    """Rename input columns that clash with `added` ones: a gold `score` becomes `given_score`."""

    def unused_name(name: str) -> str:
        return unused_name(f"given_{name}") if name in cells or name in added else name

    return {unused_name(name) if name in added else name: cell for name, cell in cells.items()}
