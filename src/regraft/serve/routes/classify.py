"""The HTTP route of classifiers."""

from collections.abc import Hashable
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from regraft.core.media import MediaKind
from regraft.models.classifiers.classifier import Classifier, media_kind_of
from regraft.serve.routes.base import Body, ColumnRoutes, as_list


class ClassifyBody(Body):
    routes, inputs_field, may_hold_media = ("/classify",), "input", True

    input: Annotated[list[Any], BeforeValidator(as_list)] = Field(
        min_length=1, validation_alias=AliasChoices("input", "inputs")
    )
    probabilities: bool = False


class Classifications(ColumnRoutes):
    bodies = (ClassifyBody,)
    model: Classifier

    @property
    def media_kinds(self) -> set[MediaKind]:
        kind = media_kind_of(self.model.source)
        return {kind} if kind else super().media_kinds

    def read_media(self, body: ClassifyBody) -> None:
        body.input = self.model.read_inputs(body.input, folder=None)

    def read(self, body: ClassifyBody) -> tuple[Hashable, list[Any]]:
        return body.probabilities, body.input

    def columns(self, options: bool, inputs: list[Any]) -> dict[str, list[Any]]:
        return self.model.to_columns(self.model.logits(inputs), options)
