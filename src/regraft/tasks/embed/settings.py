"""The `loss.*` settings of embedders, and the loss that they make of one batch's vectors."""

from typing import Any, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from torch import Tensor

from regraft.core.errors import DataError, SettingsError
from regraft.core.progress import log
from regraft.data.shapes.reader import Examples
from regraft.data.shapes.retrieval import QUERY_ROWS, SCORED_PAIRS, TEXTS, has_teacher_scores
from regraft.models.by_name import locate
from regraft.models.embedders.embedder import embedder_family
from regraft.models.embedders.similarity import paired
from regraft.models.loading.source import Source
from regraft.retrieval.candidate_losses import taught
from regraft.retrieval.teachers import TAUGHT, check_teacher, is_reranker
from regraft.tasks.embed.losses import (
    Loss,
    angle_similarity,
    cosine,
    false_negatives,
    gist,
    infonce,
    paired_contrast,
    rank,
)
from regraft.training.loss import LossSettings
from regraft.training.recipe import Recipe

FLOPS = {"query_flops": 5e-5, "document_flops": 3e-5}
FOR_EVERY_LOSS = {"name", "scale", "teacher", "guide", "dimensions", "layers", *FLOPS, *LossSettings.model_fields}


class EmbedLoss(LossSettings):
    name: Literal["infonce", "cosent", "angle", "triplet", "gist", "distill", "margin_mse"] | None = Field(
        None,
        description="Default: `distill` with a teacher or its scores, `gist` with a guide, `cosent` for scored pairs, "
        "else `infonce`.",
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
    teacher: str | None = Field(None, description="`distill`, `margin_mse`: an embedder or a reranker.")
    teacher_scale: PositiveFloat | None = Field(None, description="Multiplies a teacher's scores. Default: 1.")
    guide: str | None = Field(None, description="`gist`: the embedder that tells false negatives.")
    margin: float | None = Field(
        None,
        description="`triplet`: the lead that a positive needs; default 0.2 for a cosine, else 5. "
        "`gist`: how far under the positive a false negative may score; default 0.",
    )
    query_flops: NonNegativeFloat | None = Field(None, description="A sparse model's penalty. Default: 5e-5.")
    document_flops: NonNegativeFloat | None = Field(None, description="The same, for documents. Default: 3e-5.")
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
        return [
            key for key in super().replaced_by_function() if key not in ("negatives", "dimensions", "layers", *FLOPS)
        ]

    @property
    def reads_scores(self) -> bool:
        """Whether it is the data's `teacher_scores` that are taught."""
        return self.target == "scores" and not self.teacher

    def resolve(self, data: Examples, recipe: Any) -> Self:
        family = "dense"
        if self.teacher or self.name == "angle":  # Otherwise the data is checked before the model is looked for.
            family = embedder_family(locate(recipe.model.name, recipe.model.revision), recipe.model)
        loss = self._for_data(data, recipe, family == "dense")
        if has_teacher_scores(data) and not loss.reads_scores:
            log.warning("With this loss, the rows' teacher's scores are not used.")
        return loss

    def for_family(self, family: str) -> Self:
        given = [key for key in FLOPS if getattr(self, key) is not None]
        if family != "splade" and given:
            raise SettingsError(f"loss.{given[0]} has no effect without model.pooling=splade.")
        return (
            self.updated({key: own for key, own in FLOPS.items() if key not in given}) if family == "splade" else self
        )

    def _for_data(self, data: Examples, recipe: Recipe, is_dense: bool) -> Self:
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
        if self.name == "angle" and not is_dense:
            raise SettingsError("loss.name=angle is for one dense vector for a text. Use `cosent` or `infonce`.")
        has_vectors = bool(self.teacher and is_dense and _gives_vectors(locate(self.teacher)))
        loss = self.with_defaults(scored, has_negatives, not has_vectors, has_teacher_scores(data))
        if scored and not self.teacher and all(pair.score == data[0].score for pair in data):
            raise DataError("Every pair has the same score, so there is no order. Give them as query, positive.")
        if recipe.train.batch_size == 1 and not (self.teacher or has_negatives):
            raise SettingsError("With train.batch_size=1 an example has nothing to be compared with. Use 2 or more.")
        return loss

    def with_defaults(
        self, scored: bool, has_negatives: bool, only_scores: bool = False, has_scores: bool = False
    ) -> Self:
        """Those of the loss in force. Refuses whatever it would ignore."""
        is_taught = self.teacher or (has_scores and not self.guide)
        name = self.name or ("distill" if is_taught else "gist" if self.guide else "cosent" if scored else "infonce")
        check_teacher(name, self.teacher, has_scores)
        if (name == "gist") != bool(self.guide):
            raise SettingsError("loss.name=gist and loss.guide go together.")
        target = self.target or ("scores" if only_scores or name == "margin_mse" else "vectors")
        teaching = {"target": target, **({"teacher_scale": None} if target == "scores" else {})}
        ranked = {"cosine_weight": float(scored), "angle_weight": 0.02} if scored or has_negatives else {}
        by_name: dict[str, dict[str, Any]] = {
            "infonce": {"symmetric": False, "in_batch": True},
            **dict.fromkeys(TAUGHT, teaching),
            **{own: {"margin": None} for own in ("gist", "triplet")},
            "angle": {"contrastive_weight": 1.0, **ranked},
        }
        defaults = by_name.get(name, {}) | ({} if scored else {"negatives": None})
        data = "scored pairs" if scored else f"rows with{'' if has_negatives else 'out'} negatives"
        if name in (("infonce", "gist", "triplet") if scored else () if has_negatives else ("cosent", "triplet")):
            raise SettingsError(f"loss.name={name} cannot learn from {data}. Leave it unset, or use `angle`.")
        given = self.model_dump(exclude=FOR_EVERY_LOSS, exclude_none=True)
        if stray := given.keys() - defaults.keys():
            raise SettingsError(f"loss.{min(stray)} has no effect with loss.name={name} on {data}.")
        loss = self.updated(defaults | given | {"name": name})
        if loss.target == "vectors" and (only_scores or name == "margin_mse"):
            raise SettingsError(
                "Here are no vectors to teach: that is for `distill` between dense embedders. Leave loss.target unset."
            )
        if loss.target == "scores" and not has_negatives:
            raise SettingsError("A teacher's scores are taught over a query's negatives. Add them with `regraft mine`.")
        if loss.in_batch is False and (loss.symmetric or not has_negatives):
            raise SettingsError("loss.in_batch=false needs negatives in the rows, and loss.symmetric=false.")
        if name == "angle" and not (loss.cosine_weight or loss.contrastive_weight or loss.angle_weight):
            raise SettingsError("Every weight of loss.name=angle is 0, so there is nothing to learn.")
        return loss

    def for_similarity(self, name: str) -> Self:
        if self.name == "triplet" and self.margin is None:
            return self.updated({"margin": 0.2 if name == "cosine" else 5.0})
        if self.name == "gist" and name == "cosine" and "scale" not in self.model_fields_set:
            return self.updated({"scale": 100.0})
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

    def on_scores(self, owners: Tensor, places: Tensor, scores: Tensor, similarity: str) -> Loss:
        """All three are [candidates]: where its query and its document are among the vectors, and a teacher's score."""
        order, sizes = owners.argsort(stable=True), owners.bincount().tolist()
        queries, documents, targets = owners[order], places[order], (self.teacher_scale or 1) * scores[order]

        def loss(vectors: Tensor) -> Tensor:
            logits = self.scale * paired(
                vectors.index_select(0, queries), vectors.index_select(0, documents), similarity
            )
            return taught(self.name, logits, targets, sizes) / len(sizes)

        return loss

    def on_queries(
        self, owners: Tensor, known: Tensor, similarity: str = "cosine", guided: Tensor | None = None
    ) -> Loss:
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
            if guided is not None:
                hidden = false_negatives(guided, excluded, self.margin or 0)
                return gist(queries, candidates, hidden, self.scale, similarity)
            asking, answers = queries.index_select(0, owners[ranked]), candidates.index_select(0, ranked)
            if self.name == "triplet":  # The positives come first.
                scores = paired(asking, answers, similarity)
                shortfalls = (
                    scores[count:] - scores.index_select(0, owners[ranked[count:]]) + (self.margin or 0)
                ).relu()
                return shortfalls.sum() / max(len(shortfalls), 1)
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


def _gives_vectors(teacher: Source) -> bool:
    return not is_reranker(teacher) and embedder_family(teacher) == "dense"
