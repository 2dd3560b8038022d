"""The HTTP route of taggers."""

from collections.abc import Hashable, Sequence
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from regraft.models.tagger import Tagger, read_text
from regraft.serve.routes.base import BatchedRoutes, Body, ModelOutput, as_list


class TagBody(Body):
    routes, inputs_field = ("/tag",), "input"

    input: Annotated[list[str | list[str]], BeforeValidator(as_list)] = Field(
        min_length=1, validation_alias=AliasChoices("input", "inputs")
    )


class Tagging(BatchedRoutes):
    bodies = (TagBody,)
    model: Tagger

    def read(self, body: TagBody) -> tuple[Hashable, list[Any]]:
        return None, body.input

    def compute(self, options: None, inputs: list[Any]) -> list[ModelOutput]:
        rows = list(map(read_text, inputs))
        return [
            ModelOutput({"spans": spans} | ({} if row.words is None else {"tags": self.model.tags_of(row, spans)}))
            for row, spans in zip(rows, self.model.find_entities(rows), strict=True)
        ]

    def response(self, body: TagBody, outputs: Sequence[ModelOutput]) -> dict[str, Any]:
        return {"results": [output.value for output in outputs], "model": self.name}
