"""The `loss.*` settings of embedders, and the loss that they make of one batch's vectors."""

from typing import Any, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from torch import Tensor

from regraft.backbone.opening import locate
from regraft.errors import DataError, SettingsError
from regraft.io.shapes import Examples
from regraft.progress import log
from regraft.retrieval.distillation import is_reranker
from regraft.retrieval.losses import Loss, angle_similarity, cosine, infonce, paired_contrast, rank
from regraft.retrieval.shapes import QUERY_ROWS, SCORED_PAIRS, TEXTS
from regraft.retrieval.similarity import paired
from regraft.tasks import LossSettings, Recipe

FOR_EVERY_LOSS = {"name", "scale", "teacher", "dimensions", "layers", *LossSettings.model_fields}


class EmbedLoss(LossSettings):
    name: Literal["infonce", "cosent", "angle", "distill"] | None = Field(
        None, description="Default: `distill` with a teacher, `cosent` for scored pairs, else `infonce`."
    )
    scale: PositiveFloat = Field(
        20.0, description="Multiplies a similarity: 20 is a temperature of 0.05. Where vectors' lengths count, it is 1."
    )
    symmetric: bool | None = Field(None, description="`infonce`: each positive must also find its query.")
    in_batch: bool | None = Field(None, description="`infonce`: false sets a query against its own row only.")
    negatives: NonNegativeInt | None = Field(None, description="The most used from a row. Default: all.")
    cosine_weight: NonNegativeFloat | None = Field(None, description="`angle`. Default: 1 on scored pairs, else 0.")
    contrastive_weight: NonNegativeFloat | None = Field(None, description="`angle`: the in-batch term. Default: 1.")
    angle_weight: NonNegativeFloat | None = Field(None, description="`angle`. Default: 0.02.")
    teacher: str | None = Field(None, description="`distill`: an embedder or a reranker.")
    target: Literal["vectors", "scores"] | None = Field(
        None, description="`distill`: what is taught. Default: an embedder's vectors, or a reranker's scores."
    )
    dimensions: list[PositiveInt] | None = Field(
        None, min_length=1, description="Matryoshka: the loss is the mean over these prefix widths."
    )
    layers: list[PositiveInt] | Literal["all"] | None = Field(
        None, description="Espresso: earlier layers, counted from 1, whose vectors are trained too; or `all`."
    )

    @field_validator("dimensions", "layers", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return "all" if value else None
        if isinstance(value, str) and value != "all":
            return value.split(",")
        return [value] if isinstance(value, int) else value

    def replaced_by_function(self) -> list[str]:
        return [key for key in super().replaced_by_function() if key not in ("negatives", "dimensions", "layers")]

    def resolve(self, data: Examples, recipe: Recipe) -> Self:
        scored = data.shape is SCORED_PAIRS
        if data.shape is TEXTS and not self.teacher:
            raise DataError(
                "data.train has no column for a positive or a score, and texts alone can only be distilled. "
                "Name the column with data.columns.positive=COLUMN, or give a loss.teacher."
            )
        if self.function:
            if scored and self.negatives is not None:
                raise SettingsError("loss.negatives has no effect on scored pairs.")
            return self
        has_negatives = data.shape is QUERY_ROWS and self.negatives != 0 and any(row.negatives for row in data)
        loss = self.with_defaults(scored, has_negatives, bool(self.teacher and is_reranker(locate(self.teacher))))
        if scored and not self.teacher and all(pair.score == data[0].score for pair in data):
            raise DataError("Every pair has the same score, so there is no order. Give them as query, positive.")
        if recipe.train.batch_size == 1 and not (self.teacher or has_negatives):
            raise SettingsError("With train.batch_size=1 an example has nothing to be compared with. Use 2 or more.")
        return loss

    def with_defaults(self, scored: bool, has_negatives: bool, teacher_scores: bool = False) -> Self:
        """Those of the loss in force. Refuses whatever it would ignore."""
        name = self.name or ("distill" if self.teacher else "cosent" if scored else "infonce")
        if (name == "distill") != bool(self.teacher):
            raise SettingsError("loss.name=distill and loss.teacher go together.")
        ranked = {"cosine_weight": float(scored), "angle_weight": 0.02} if scored or has_negatives else {}
        by_name: dict[str, dict[str, Any]] = {
            "infonce": {"symmetric": False, "in_batch": True},
            "distill": {"target": "scores" if teacher_scores else "vectors"},
            "angle": {"contrastive_weight": 1.0, **ranked},
        }
        defaults = by_name.get(name, {}) | ({} if scored else {"negatives": None})
        data = "scored pairs" if scored else f"rows with{'' if has_negatives else 'out'} negatives"
        if name == ("infonce" if scored else None if has_negatives else "cosent"):
            raise SettingsError(f"loss.name={name} cannot learn from {data}. Leave it unset, or use `angle`.")
        given = self.model_dump(exclude=FOR_EVERY_LOSS, exclude_none=True)
        if stray := given.keys() - defaults.keys():
            raise SettingsError(f"loss.{min(stray)} has no effect with loss.name={name} on {data}.")
        loss = self.updated(defaults | given | {"name": name})
        if teacher_scores and loss.target == "vectors":
            raise SettingsError("A reranker has no vectors to teach. Leave loss.target unset.")
        if loss.target == "scores" and not has_negatives:
            raise SettingsError("A teacher's scores are taught over a query's negatives. Add them with `regraft mine`.")
        if loss.in_batch is False and (loss.symmetric or not has_negatives):
            raise SettingsError("loss.in_batch=false needs negatives in the rows, and loss.symmetric=false.")
        if name == "angle" and not (loss.cosine_weight or loss.contrastive_weight or loss.angle_weight):
            raise SettingsError("Every weight of loss.name=angle is 0, so there is nothing to learn.")
        return loss

    def for_similarity(self, name: str) -> Self:
        if name == "cosine" or self.function:
            return self
        if self.name == "angle" or self.target == "vectors":
            log.warning(
                "loss.name=%s trains only the vectors' directions. Consider model.similarity=cosine.", self.name
            )
            return self
        return self if "scale" in self.model_fields_set else self.updated({"scale": 1.0})

    def on_pairs(self, scores: Tensor, top_score: float, similarity: str = "cosine") -> Loss:
        """For vectors that are all first texts, then all second texts. scores: [pairs]."""

        def loss(vectors: Tensor) -> Tensor:
            first, second = vectors.chunk(2)
            total = self._ranking(first, second, scores, similarity)
            if self.contrastive_weight:
                total = total + self.contrastive_weight * paired_contrast(
                    first, second, scores >= top_score, self.scale
                )
            return total

        return loss

    def on_queries(self, owners: Tensor, known: Tensor, similarity: str = "cosine") -> Loss:
        """For vectors that are the queries, then their positives, then the negatives.

        owners: [candidates], each one's query; known: [queries, candidates], true for a positive of that query.
        """
        count = len(known)
        own = owners[None] == torch.arange(count, device=owners.device)[:, None]
        excluded = (known | ~own if self.in_batch is False else known).clone()
        excluded.diagonal().fill_(False)
        # A row's negative that is a positive of its query elsewhere is no negative, in any loss.
        ranked = (own & ~excluded).any(0).nonzero()[:, 0]

        def loss(vectors: Tensor) -> Tensor:
            queries, candidates = vectors[:count], vectors[count:]
            if self.name == "infonce":
                return infonce(queries, candidates, excluded, self.scale, bool(self.symmetric), similarity)
            asking, answers = queries.index_select(0, owners[ranked]), candidates.index_select(0, ranked)
            total = self._ranking(asking, answers, (ranked < count).float(), similarity)
            if self.contrastive_weight:
                hard = infonce(queries, candidates, excluded, self.scale)
                easy = infonce(queries, candidates[:count], excluded[:, :count], self.scale)
                total = total + self.contrastive_weight * (hard + easy) / 2
            return total

        return loss

    def _ranking(self, first: Tensor, second: Tensor, labels: Tensor, similarity: str) -> Tensor:
        if self.name == "cosent":
            return rank(paired(first, second, similarity), labels, self.scale)
        terms = ((self.cosine_weight, cosine), (self.angle_weight, angle_similarity))
        ranks = (weight * rank(own(first, second), labels, self.scale) for weight, own in terms if weight)
        return sum(ranks, first.new_zeros(()))
