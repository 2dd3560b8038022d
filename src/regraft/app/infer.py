"""`eval` and `predict`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from regraft.app.loading import ModelLike, Request
from regraft.evaluation.result import Metrics
from regraft.io.store import chunks
from regraft.io.writers import check_output, write_rows
from regraft.progress import log, track
from regraft.world import World

ROWS_AT_ONCE = 1024


def evaluate(name: ModelLike, source: Any, values: Mapping[str, Any], assignments: Sequence[str] = ()) -> Metrics:
    request = Request(name, values, assignments, lambda kind: kind.eval_options)
    return request.launch(partial(_evaluate, request, source))


def _evaluate(request: Request, source: Any, world: World) -> Metrics:
    evaluator, skipped = request.kind.evaluator(source, request.options, request.source)
    model = request.open(world)
    cut_before = model.texts_cut
    metrics = evaluator(model).metrics
    model.report_cut(cut_before)
    return metrics | ({"skipped": skipped} if skipped else {})


def predict(name: str, source: str, output: Path | None, assignments: Sequence[str]) -> None:
    """Streams: memory does not grow with the data. A skipped row is written too, with a null result."""
    check_output(output)
    request = Request(name, {}, assignments, lambda kind: kind.predict_options)
    request.launch(partial(_predict, request, source, output), to_stdout=output is None)


def _predict(request: Request, source: str, output: Path | None, world: World) -> None:
    reader, added, predict = request.kind.predictor(request.options, request.source)
    batches = chunks(reader.rows(source, "test"), ROWS_AT_ONCE * world.dp_size)
    first = next(batches)  # Most mistakes in a file show in its first rows, before the weights are loaded.
    for name in first[0].record.cells.keys() & added:
        log.warning("The data's own %r column is replaced in the output.", name)
    model = request.open(world)

    def rows() -> Iterator[dict[str, Any]]:
        with track("Rows", None, drawn=output is not None) as advance:
            for batch in chain([first], batches):
                results = zip(*predict(model, [row.example for row in batch if row.example]), strict=True)
                for row in batch:
                    yield row.record.cells | dict(
                        zip(added, next(results) if row.example else [None] * len(added), strict=True)
                    )
                advance(len(batch), "")

    write_rows(rows(), output, world.is_main)
    model.report_cut()
