"""What a kind of model gives the server. A field that would change the answer, and that we lack, is refused."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from regraft.core.errors import SettingsError
from regraft.models.scorer import Scorer


class NotFound(SettingsError):
    """Is answered with 404. Its first word is the field."""


def as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _text_of(given: Any) -> Any:
    """A document may be `{text}`, or a list of those."""
    if isinstance(given, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in given):
        return "".join(part["text"] for part in given)
    return given["text"] if isinstance(given, dict) and "text" in given else given


Text = Annotated[str, BeforeValidator(_text_of)]


Texts = Annotated[list[str], BeforeValidator(as_list)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    idle: ClassVar[Mapping[str, Any]] = {}  # Fields that we lack, with the values at which they change nothing.

    model: str | None = None  # Unless adapters can be loaded there is only one, whatever a client calls it.
    user: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        def is_idle(name: str, value: Any) -> bool:
            return value is None or (name in cls.idle and (cls.idle[name] is Any or value in cls.idle[name]))

        return {k: value for k, value in given.items() if not is_idle(k, value)} if isinstance(given, dict) else given


class ScoreBody(Body):
    input: Annotated[list[Any], BeforeValidator(as_list)] = Field(
        min_length=1, validation_alias=AliasChoices("input", "inputs")
    )


class Result(NamedTuple):
    value: Any
    tokens: int = 0
    cut: bool = False


class Routes:
    routes: tuple[str, ...]
    body: ClassVar[type[Body]]
    field: ClassVar[str]  # The one that holds the inputs.

    def __init__(self, model: Any, name: str, options: Any) -> None:
        self.model, self.name, self.options = model, name, options

    def names(self) -> list[str]:
        return [self.name]

    def form(self, route: str) -> tuple[type[Body], str]:
        """Its `body` and `field`."""
        return self.body, self.field

    def count(self, body: Any) -> int:
        return len(getattr(body, self.field))


class Client(Protocol):
    """One request, as the model's thread sees it."""

    body: Any
    is_gone: bool

    def send(self, event: int | dict[str, Any] | str | Exception | None) -> None:
        """First the number of inputs cut. Then the answer; or server-sent events. Then None."""


class Generating(Routes, ABC):
    """For a model whose requests join and leave a running batch. Both methods run in the model's thread."""

    @abstractmethod
    def start(self, client: Client) -> list[Any]:
        """The rows to sample, which answer the client as they grow."""

    @abstractmethod
    def run(self, waiting: Callable[[], deque[Any]]) -> None:
        """Until no row is going or waiting."""


class Endpoint(Routes, ABC):
    """For a model that answers a batch at once."""

    @abstractmethod
    def ask(self, body: Any) -> tuple[Hashable, list[Any]]:
        """The options and the items to compute."""

    @abstractmethod
    def compute(self, options: Any, items: list[Any]) -> list[Result]:
        """The items of several requests at once, in the model's thread."""

    @abstractmethod
    def answer(self, body: Any, results: Sequence[Result]) -> dict[str, Any]: ...


class Scores(Endpoint):
    routes: tuple[str, ...] = ("/score",)
    body: ClassVar[type[Body]] = ScoreBody
    field = "input"
    model: Scorer

    def ask(self, body: Any) -> tuple[Hashable, list[Any]]:
        return None, body.input

    def compute(self, options: None, items: list[Any]) -> list[Result]:
        sequences = self.model.tokenize(items)
        scores = self.model.score_tokens(sequences).tolist()
        return [Result(score, len(s), s.truncated) for score, s in zip(scores, sequences, strict=True)]

    def answer(self, body: Any, results: Sequence[Result]) -> dict[str, Any]:
        return {"scores": [result.value for result in results], "model": self.name, "usage": usage(results)}


def usage(results: Sequence[Result]) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(result.tokens for result in results))
