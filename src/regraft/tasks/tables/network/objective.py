"""`quality=fast`: one network, trained on batches of rows."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial

import torch
from torch import Tensor

from regraft.core.tokens import Tokens
from regraft.data.store import chunks
from regraft.engine.devices import to_device
from regraft.tasks.tables.evaluation import GroundTruth
from regraft.tasks.tables.image_encoders import PICTURES_AT_ONCE
from regraft.tasks.tables.model import Prepared, Row, TabularModel
from regraft.tasks.tables.reading import Rows, readable
from regraft.tasks.tables.text_encoders import embed_cached
from regraft.training.loss import UserLoss
from regraft.training.objective import LastPart, Objective, PreviewItem, Update, micro_batch_losses

Item = tuple[int, dict[str, Tokens | None]]  # A row's number, and its sequences by column.


class TableObjective(Objective):
    """Its examples are the numbers of the training rows."""

    def __init__(
        self, model: TabularModel, rows: Rows, learning_rates: dict[str, float], function: UserLoss | None
    ) -> None:
        self.function = function
        self.model, self.learning_rates, self.gold = (
            model,
            learning_rates,
            GroundTruth(model.schema.targets, rows.values),
        )

    @cached_property
    def prepared(self) -> Prepared:
        """Made when first needed, as a run that is finished or only checked need encode nothing."""
        cut_before = self.model.num_truncated
        prepared = self.model.prepare(self.gold.rows, embed_cached, fit=True)
        self.model.warn_of_truncation(cut_before)
        return prepared

    def preview(self, example: int) -> list[PreviewItem]:
        return preview(self.model, self.gold.rows[example])

    def updates(self, batch: list[int], step: int) -> list[Update]:
        self.model.calibrated = False
        items = list(zip(batch, self.model.tokenize(self.prepared, batch), strict=True))
        # Each target's loss is a mean over the rows of the whole step that have it.
        counts = [int(known[batch].sum()) or 1 for _, known in self.gold.encoded]
        weights = [t.fit.weight * len(items) / count for t, count in zip(self.gold.targets, counts, strict=True)]

        def parts(own: list[Item]) -> Iterator[Mapping[str, Tensor]]:
            sequences = [[sequence for sequence in tokens.values() if sequence] for _, tokens in own]
            if any(sequences):
                yield from micro_batch_losses(
                    self.model.backbones[0].engine, own, sequences, partial(self._sums, weights)
                )
            else:
                yield LastPart(self._sums(weights, own), *self.model.engines)

        if not self.prepared.pictures:
            return [Update(len(items), partial(parts, items))]
        return [Update(len(items), lambda: (dict(p) for own in chunks(items, PICTURES_AT_ONCE) for p in parts(own)))]

    def _sums(self, weights: list[float], items: list[Item]) -> dict[str, Tensor]:
        rows, parts = [row for row, _ in items], {}
        outputs = self.model(self.model.encode(self.prepared, rows, [tokens for _, tokens in items]))
        for number, (target, own) in enumerate(zip(self.gold.targets, outputs, strict=True)):
            (gold, known), weight = self.gold.encoded[number], weights[number]
            truth, given, shares = (to_device(part[rows], own.device) for part in (gold, known, self.gold.weights))
            if self.function and given.any():
                arguments = {"outputs": own[given], "targets": truth[given], "name": target.name}
                losses = (
                    self.function.call_checked([int(given.sum())], "a loss for each row", **arguments) * shares[given]
                )
            else:
                losses = target.losses(own, truth) * given * shares
            parts[f"{target.name}/loss"] = weight * losses.sum()
        return {"loss": torch.stack(list(parts.values())).sum(), **(parts if len(parts) > 1 else {})}


def preview(model: TabularModel, row: Row) -> list[PreviewItem]:
    shown: list[PreviewItem] = []
    for column in model.schema.columns:
        value, reader = readable(row)[column.name], model.encoders.readers.get(column.name)
        seen = reader.tokenize([value], "document")[0] if reader and value else value
        shown.append((f"{column.name} as {column.type}", seen, reader and reader.backbone.tokenizer))
    return shown
