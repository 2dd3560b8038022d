"""`eval` and `predict`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from regraft.app.loading import ModelLike, Request
from regraft.io.shapes import Reader
from regraft.io.store import chunks
from regraft.io.writers import check_output, write_rows
from regraft.progress import log, track
from regraft.training.run import finite
from regraft.training.task import Metrics
from regraft.world import World

ROWS_AT_ONCE = 1024


def evaluate(name: ModelLike, source: Any, values: Mapping[str, Any], assignments: Sequence[str] = ()) -> Metrics:
    request = Request(name, lambda task: task.eval_options, values, assignments)
    return request.launch(partial(_evaluate, request, source))


def _evaluate(request: Request[Any], source: Any, world: World) -> Metrics:
    data = request.task.read(source, request.options.data, "test")
    request.task.check(data, request.options)
    model = request.open(world)
    cut_before = model.texts_cut
    metrics = finite(request.task.measure(model, data, request.options))
    model.report_cut(cut_before)
    return metrics | ({"skipped": data.skipped} if data.skipped else {})


def predict(name: str, source: str, output: Path | None, assignments: Sequence[str]) -> None:
    """Streams: memory does not grow with the data. A skipped row is written too, with a null result."""
    check_output(output)
    request = Request(name, lambda task: task.predict_options, {}, assignments)
    request.launch(partial(_predict, request, source, output), to_stdout=output is None)


def _predict(request: Request[Any], source: str, output: Path | None, world: World) -> None:
    task, options = request.task, request.options
    batches = chunks(
        Reader(task.predict_shapes(options), options.data).rows(source, "test"), ROWS_AT_ONCE * world.dp_size
    )
    first = next(batches)  # Most mistakes in a file show in its first rows, before the weights are loaded.
    added = task.predict_columns(options)
    for name in first[0].record.cells.keys() & added:
        log.warning("The data's own %r column is replaced in the output.", name)
    model = request.open(world)

    def rows() -> Iterator[dict[str, Any]]:
        with track("Rows", None, drawn=output is not None) as advance:
            for batch in chain([first], batches):
                results = zip(*task.predict(model, [row.example for row in batch if row.example], options), strict=True)
                for row in batch:
                    yield row.record.cells | dict(
                        zip(added, next(results) if row.example else [None] * len(added), strict=True)
                    )
                advance(len(batch), "")

    write_rows(rows(), output, world.is_main)
    model.report_cut()
