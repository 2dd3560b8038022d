"""`eval` and `predict` for taggers."""

from collections.abc import Iterator, Sequence
from typing import Any

from regraft.data.cells import rename_clashes
from regraft.data.shapes.entities import TagReadingSettings, input_shapes, read_tagged, text_as_saved
from regraft.data.shapes.reader import ParsedRow, Reader
from regraft.evaluation.result import Evaluation, Evaluator
from regraft.inference.kind import Kind, Predictor
from regraft.inference.saved_batches import SavedBatches
from regraft.models.loading.source import Source
from regraft.models.options import DataOptions
from regraft.models.tagger import Tagger
from regraft.tasks.tag.evaluation import evaluate_tagger, warn_of_unknown_labels


class TagOptions(DataOptions):
    data: TagReadingSettings = TagReadingSettings()


def _evaluator(source: Any, options: TagOptions, saved: Source) -> tuple[Evaluator, int]:
    data = read_tagged(source, options.data, "test")

    def evaluate(model: Tagger) -> Evaluation:
        warn_of_unknown_labels(model, data)
        return evaluate_tagger(model, data, by_label=True)

    return evaluate, data.skipped


class TagPredictor(Predictor):
    """Adds `spans` to each row, and `tags` to a row of words. A skipped row is written too, with nulls."""

    def __init__(self, options: DataOptions, saved: Source) -> None:
        self.reader = Reader(input_shapes(), options.data)

    def check_example(self, model: Tagger, example: Any) -> None:
        """A tagger takes any text."""

    def output_rows(self, model: Tagger, batch: Sequence[ParsedRow], saved: SavedBatches) -> Iterator[dict[str, Any]]:
        examples = [row.example for row in batch if row.example]
        entities = iter(saved.get(examples, lambda: model.find_entities(examples)))
        for shape, record, example in batch:
            cells = {name: text_as_saved(cell) or cell for name, cell in record.cells.items()}
            added: dict[str, Any] = {"spans": next(entities) if example else None}
            if "tokens" in shape.required:
                added["tags"] = model.tags_of(example, added["spans"]) if example else None
                if example and cells.get("text") not in (None, example.text):
                    added["text"] = example.text  # The row's own is not made of its tokens, so offsets are into this.
            yield rename_clashes(cells, list(added)) | added


TAGGER = Kind(Tagger, _evaluator, TagPredictor, TagOptions)
