"""`quality=fast`: one network, trained on batches of rows."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial

import torch
from torch import Tensor

from regraft.core.tokens import Tokens
from regraft.data.store import chunks
from regraft.engine.devices import to_device
from regraft.tasks.tables.columns.types import Row
from regraft.tasks.tables.evaluation import GroundTruth
from regraft.tasks.tables.image_encoders import IMAGE_BATCH_SIZE
from regraft.tasks.tables.model import PreparedRows, TabularModel
from regraft.tasks.tables.reading import Rows, display_row
from regraft.training.loss import UserLoss
from regraft.training.objective import LastPart, Objective, PreviewItem, Update, micro_batch_losses

TokenizedRow = tuple[int, dict[str, Tokens | None]]  # A row's index, and its tokens by column.


class NetworkObjective(Objective):
    """The network's objective, whose examples are the indices of the training rows."""

    def __init__(
        self, model: TabularModel, rows: Rows, learning_rates: dict[str, float], loss_function: UserLoss | None
    ) -> None:
        self.model, self.learning_rates, self.loss_function = model, learning_rates, loss_function
        self.truth = GroundTruth(model.schema.targets, rows.values)

    @cached_property
    def prepared(self) -> PreparedRows:
        """The encoded training rows. They are lazy, since a finished or dry run need not encode anything."""
        return self.model.prepare(self.truth.rows, cached=True, fit=True)

    def preview(self, example: int) -> list[PreviewItem]:
        return preview(self.model, self.truth.rows[example])

    def updates(self, batch: list[int], step: int) -> list[Update]:
        self.model.calibrated = False
        rows = list(zip(batch, self.model.tokenize(self.prepared, batch), strict=True))
        # Each target's loss is a mean over those of the step's rows that have a label for it.
        counts = [int(known[batch].sum()) or 1 for _, known in self.truth.encoded]
        weights = [t.fit.weight * len(rows) / count for t, count in zip(self.truth.targets, counts, strict=True)]
        loss_sums = partial(self._loss_sums, weights)

        def losses(chunk: list[TokenizedRow]) -> Iterator[Mapping[str, Tensor]]:
            sequences = [[sequence for sequence in tokens.values() if sequence] for _, tokens in chunk]
            if any(sequences):
                yield from micro_batch_losses(self.model.backbones[0].engine, chunk, sequences, loss_sums)
            else:
                yield LastPart(loss_sums(chunk), *self.model.engines)

        def losses_with_images() -> Iterator[Mapping[str, Tensor]]:
            for chunk in chunks(rows, IMAGE_BATCH_SIZE):
                yield from map(dict, losses(chunk))  # A plain dict, so that no chunk is taken for the last.

        return [Update(len(rows), losses_with_images if self.prepared.images else partial(losses, rows))]

    def _loss_sums(self, weights: list[float], batch: list[TokenizedRow]) -> dict[str, Tensor]:
        rows, sums = [row for row, _ in batch], {}
        all_outputs = self.model(self.model.encode(self.prepared, rows, [tokens for _, tokens in batch]))
        for index, (target, outputs) in enumerate(zip(self.truth.targets, all_outputs, strict=True)):
            tensors = (*self.truth.encoded[index], self.truth.weights)
            labels, known, row_weights = (to_device(tensor[rows], outputs.device) for tensor in tensors)
            if self.loss_function and known.any():
                arguments = {"outputs": outputs[known], "targets": labels[known], "name": target.name}
                losses = self.loss_function.call_checked([int(known.sum())], "a loss for each row", **arguments)
                losses = losses * row_weights[known]
            else:
                losses = target.losses(outputs, labels) * known * row_weights
            sums[f"{target.name}/loss"] = weights[index] * losses.sum()
        return {"loss": torch.stack(list(sums.values())).sum(), **(sums if len(sums) > 1 else {})}


def preview(model: TabularModel, row: Row) -> list[PreviewItem]:
    items: list[PreviewItem] = []
    for column in model.schema.columns:
        value, encoder = display_row(row)[column.name], model.encoders.by_column.get(column.name)
        if encoder and value:
            value = encoder.tokenize([value], "document")[0]
        items.append((f"{column.name} as {column.type}", value, encoder.backbone.tokenizer if encoder else None))
    return items
