"""`eval` and `predict`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import Field, create_model

from regraft.core.errors import DataError
from regraft.core.outputs import Output
from regraft.core.progress import log, track
from regraft.data.shapes.reader import ParsedRow
from regraft.data.store import chunks
from regraft.data.writers import open_output, write_rows
from regraft.engine.parallel.world import World
from regraft.evaluation.comparison import bootstrap_metrics, paired_differences
from regraft.evaluation.result import Evaluation, Metrics
from regraft.inference.kind import Kind
from regraft.inference.loading import Bm25Request, ModelLike, ModelRequest, find_kind
from regraft.retrieval.pipeline import names_bm25

ROWS_AT_ONCE = 1024


def evaluate(
    name: ModelLike,
    source: Any,
    path: str | Path | None,
    values: Mapping[str, Any],
    assignments: Sequence[str] = (),
    overwrite: bool = False,
) -> Metrics:
    if names_bm25(name):
        request: ModelRequest = Bm25Request(values, assignments, eval_options(find_kind("embed")))
    else:
        request = ModelRequest(name, values, assignments, eval_options)
    output = open_output(path, request.inputs(source), overwrite)
    baseline = None if request.options.baseline is None else request.for_baseline(request.options.baseline)
    return request.launch(partial(_evaluate, request, baseline, source, output))


def eval_options(kind: Kind) -> Any:
    described = Field(None, description="Another model. Adds its metrics, and each difference with a 95% interval.")
    return create_model(kind.eval_options.__name__, __base__=kind.eval_options, baseline=(Any, described))


def _evaluate(
    request: ModelRequest, baseline: ModelRequest | None, source: Any, output: Output | None, world: World
) -> Metrics:
    evaluator, skipped = request.kind.evaluator(source, request.options, request.source)
    vocabularies = []

    def evaluation(of: ModelRequest) -> Evaluation:
        model = of.open(world)
        cut_before = model.num_truncated
        found = evaluator(model)
        model.warn_of_truncation(cut_before)
        vocabularies.append(
            model.backbone.tokenizer.get_vocab() if baseline and "perplexity" in found.metrics else None
        )
        return found

    ours, theirs = evaluation(request), baseline and evaluation(baseline)
    metrics = ours.metrics | ({"skipped": skipped} if skipped else {})
    if theirs:
        metrics |= {f"baseline/{key}": value for key, value in theirs.metrics.items() if not key.endswith("count")}
        baseline_resamples = dict(bootstrap_metrics({"": replace(theirs, groups=ours.group_ids)}))
        if vocabularies[0] != vocabularies[1]:
            log.info("The two models have different tokenizers, so their losses for a token are not compared.")
            del baseline_resamples["loss"], baseline_resamples["perplexity"]
        metrics |= {
            f"difference/{key}": value for key, value in paired_differences({"": ours}, baseline_resamples).items()
        }

    def row(i: int) -> dict[str, Any]:
        compared = {f"baseline/{key}": value for key, value in theirs.results(i).items()} if theirs else {}
        return {**ours.inputs(i), **ours.results(i), **compared}

    if output and world.is_main:
        write_rows(map(row, range(ours.size)), output)
    return metrics


def predict(name: str, source: str, path: Path | None, assignments: Sequence[str], overwrite: bool) -> None:
    """Streams: memory does not grow with the data. A skipped row is written too, with a null result."""
    request = ModelRequest(name, {}, assignments, lambda kind: kind.predict_options)
    output = open_output(path, request.inputs(source), overwrite)
    request.launch(partial(_predict, request, source, output), to_stdout=output is None)


def _predict(request: ModelRequest, source: str, output: Output | None, world: World) -> None:
    reader, added, predict, check = request.kind.predictor(request.options, request.source)
    batches = chunks(reader.rows(source, "test", report=False), ROWS_AT_ONCE * world.dp_size)
    first = next(batches)  # Most mistakes in a file show in its first rows, before the weights are loaded.
    if reader.column_usage.unused:
        log.info("%s", reader.column_usage)
    model = request.open(world)

    def checked(row: ParsedRow) -> ParsedRow:
        try:
            if check and row.example:
                check(model, row.example)
        except DataError as error:
            reader.reject(row.record.location, str(error).rstrip("."))
            return row._replace(example=None)
        return row

    def rows() -> Iterator[dict[str, Any]]:
        with track("Rows", None, show_bar=output is not None) as advance:
            for batch in chain([first], batches):
                batch = list(map(checked, batch))
                results = zip(*predict(model, [row.example for row in batch if row.example]), strict=True)
                for row in batch:
                    values = next(results) if row.example else [None] * len(added)
                    yield _making_room(row.record.cells, added) | dict(zip(added, values, strict=True))
                advance(len(batch), "")

    write_rows(rows(), output, world.is_main)
    reader.report()
    model.warn_of_truncation()


def _making_room(cells: Mapping[str, Any], added: Sequence[str]) -> dict[str, Any]:
    """A column that has the name of one that is added, as a gold `score` may, becomes `given_score`."""

    def free(name: str) -> str:
        return free(f"given_{name}") if name in cells or name in added else name

    return {free(name) if name in added else name: cell for name, cell in cells.items()}
