"""The base classes of routes and of request bodies, and the routes of reward models."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from regraft.core.errors import SettingsError
from regraft.core.tokens import Tokens
from regraft.models.scorer import Scorer


class NotFound(SettingsError):
    """Answered with 404. The message's first word names the field."""


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Body(BaseModel):
    """A field that we do not support is refused, unless it is null or its value changes nothing."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    neutral_values: ClassVar[Mapping[str, Any]] = {}  # For each unsupported field, the values that pass, or `Any`.

    model: str | None = None  # Ignored unless adapters can be loaded, since there is only one.
    user: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_fields(cls, fields: Any) -> Any:
        def is_neutral(name: str, value: Any) -> bool:
            neutral = cls.neutral_values.get(name, ())
            return value is None or neutral is Any or value in neutral

        return {k: v for k, v in fields.items() if not is_neutral(k, v)} if isinstance(fields, dict) else fields


class ScoreBody(Body):
    input: Annotated[list[Any], BeforeValidator(as_list)] = Field(
        min_length=1, validation_alias=AliasChoices("input", "inputs")
    )


class ModelOutput(NamedTuple):
    """For one input."""

    value: Any
    tokens: int = 0
    truncated: bool = False


class Routes:
    routes: tuple[str, ...]
    body: ClassVar[type[Body]]
    field: ClassVar[str]  # The body's field that holds the inputs.

    def __init__(self, model: Any, name: str, options: Any) -> None:
        self.model, self.name, self.options = model, name, options

    def model_names(self) -> list[str]:
        return [self.name]

    def body_and_field(self, route: str) -> tuple[type[Body], str]:
        return self.body, self.field

    def count_inputs(self, body: Any) -> int:
        return len(getattr(body, self.field))


class BatchedRoutes(Routes, ABC):
    """For a model that computes a whole batch in one call."""

    @abstractmethod
    def read(self, body: Any) -> tuple[Hashable, list[Any]]:
        """The options and the inputs for `compute`."""

    @abstractmethod
    def compute(self, options: Any, inputs: list[Any]) -> list[ModelOutput]:
        """Runs in the model's thread, on the inputs of several requests at once."""

    @abstractmethod
    def response(self, body: Any, outputs: Sequence[ModelOutput]) -> dict[str, Any]: ...


class Scores(BatchedRoutes):
    routes: tuple[str, ...] = ("/score",)
    body: ClassVar[type[Body]] = ScoreBody
    field = "input"
    model: Scorer

    def read(self, body: Any) -> tuple[Hashable, list[Any]]:
        return None, body.input

    def compute(self, options: None, inputs: list[Any]) -> list[ModelOutput]:
        sequences = self.model.tokenize(inputs)
        return with_token_counts(self.model.score_tokens(sequences).tolist(), sequences)

    def response(self, body: Any, outputs: Sequence[ModelOutput]) -> dict[str, Any]:
        return {"scores": [output.value for output in outputs], "model": self.name, "usage": usage(outputs)}


def with_token_counts(values: Any, sequences: Sequence[Tokens]) -> list[ModelOutput]:
    return [ModelOutput(value, len(tokens), tokens.truncated) for value, tokens in zip(values, sequences, strict=True)]


def usage(outputs: Sequence[ModelOutput]) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(output.tokens for output in outputs))
