"""The `loss.*` settings of embedders, and the loss that they make of one batch's vectors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from torch import Tensor

from regraft.errors import SettingsError
from regraft.retrieval.contrastive import angle_similarity, cosine, infonce, paired_contrast, rank
from regraft.settings import Settings

Loss = Callable[[Tensor], Tensor]  # Of a batch's vectors, [texts, width].


class EmbedLoss(Settings):
    name: Literal["infonce", "cosent", "angle", "distill"] | None = Field(
        None, description="Default: `distill` with a teacher, `cosent` for scored pairs, else `infonce`."
    )
    scale: PositiveFloat = Field(20.0, description="Multiplies a similarity: 20 is a temperature of 0.05.")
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

    def resolve(self, scored: bool, has_negatives: bool, teacher_scores: bool = False) -> None:
        """Fill in the defaults of the loss in force, and refuse whatever it would ignore."""
        self.name = self.name or ("distill" if self.teacher else "cosent" if scored else "infonce")
        if (self.name == "distill") != bool(self.teacher):
            raise SettingsError("loss.name=distill and loss.teacher go together.")
        has_negatives = has_negatives and self.negatives != 0
        defaults: dict[str, Any] = {} if scored else {"negatives": None}
        if self.name == "infonce":
            defaults |= {"symmetric": False, "in_batch": True}
        if self.name == "distill":
            defaults["target"] = "scores" if teacher_scores else "vectors"
        if self.name == "angle":
            defaults["contrastive_weight"] = 1.0
            defaults |= {"cosine_weight": float(scored), "angle_weight": 0.02} if scored or has_negatives else {}
        data = "scored pairs" if scored else f"rows with{'' if has_negatives else 'out'} negatives"
        if self.name == ("infonce" if scored else None if has_negatives else "cosent"):
            raise SettingsError(f"loss.name={self.name} cannot learn from {data}. Leave it unset, or use `angle`.")
        for key in (
            "symmetric",
            "in_batch",
            "negatives",
            "target",
            "cosine_weight",
            "contrastive_weight",
            "angle_weight",
        ):
            if getattr(self, key) is None:
                setattr(self, key, defaults.get(key))
            elif key not in defaults:
                raise SettingsError(f"loss.{key} has no effect with loss.name={self.name} on {data}.")
        if teacher_scores and self.target == "vectors":
            raise SettingsError("A reranker has no vectors to teach. Leave loss.target unset.")
        if self.target == "scores" and not has_negatives:
            raise SettingsError("A teacher's scores are taught over a query's negatives. Add them with `regraft mine`.")
        if self.in_batch is False and (self.symmetric or not has_negatives):
            raise SettingsError("loss.in_batch=false needs negatives in the rows, and loss.symmetric=false.")
        if self.name == "angle" and not (self.cosine_weight or self.contrastive_weight or self.angle_weight):
            raise SettingsError("Every weight of loss.name=angle is 0, so there is nothing to learn.")

    def on_pairs(self, scores: Tensor, top_score: float) -> Loss:
        """For vectors that are all first texts, then all second texts. scores: [pairs]."""

        def loss(vectors: Tensor) -> Tensor:
            first, second = vectors.chunk(2)
            total = self._ranking(first, second, scores)
            if self.contrastive_weight:
                total = total + self.contrastive_weight * paired_contrast(
                    first, second, scores >= top_score, self.scale
                )
            return total

        return loss

    def on_queries(self, batch: "Candidates") -> Loss:
        """For vectors that are the queries, then their positives, then the negatives."""
        count = len(batch.known)
        own = batch.owners[None] == torch.arange(count, device=batch.owners.device)[:, None]
        excluded = (batch.known | ~own if self.in_batch is False else batch.known).clone()
        excluded.diagonal().fill_(False)
        # A row's negative that is a positive of its query elsewhere is no negative, in any loss.
        ranked = (own & ~excluded).any(0).nonzero()[:, 0]

        def loss(vectors: Tensor) -> Tensor:
            queries, candidates = vectors[:count], vectors[count:]
            if self.name == "infonce":
                return infonce(queries, candidates, excluded, self.scale, bool(self.symmetric))
            asking, answers = queries.index_select(0, batch.owners[ranked]), candidates.index_select(0, ranked)
            total = self._ranking(asking, answers, (ranked < count).float())
            if self.contrastive_weight:
                hard = infonce(queries, candidates, excluded, self.scale)
                easy = infonce(queries, candidates[:count], excluded[:, :count], self.scale)
                total = total + self.contrastive_weight * (hard + easy) / 2
            return total

        return loss

    def _ranking(self, first: Tensor, second: Tensor, labels: Tensor) -> Tensor:
        terms = ((1.0 if self.name == "cosent" else self.cosine_weight, cosine), (self.angle_weight, angle_similarity))
        ranks = (weight * rank(similarity(first, second), labels, self.scale) for weight, similarity in terms if weight)
        return sum(ranks, first.new_zeros(()))


@dataclass(frozen=True)
class Candidates:
    """The documents of a batch: each query's positive in turn, then the negatives."""

    owners: Tensor  # [candidates]: the query whose row it came from.
    known: Tensor  # [queries, candidates]: whether the data gives it as a positive of that query.
