"""What a kind of model gives the server. A field that would change the answer, and that we lack, is refused."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from regraft.backbone.scorer import Scorer


def as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _text_of(given: Any) -> Any:
    """A document may be `{text}`, and a message's content a list of those."""
    if isinstance(given, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in given):
        return "".join(part["text"] for part in given)
    return given["text"] if isinstance(given, dict) and "text" in given else given


Text = Annotated[str, BeforeValidator(_text_of)]


Texts = Annotated[list[str], BeforeValidator(as_list)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str | None = None  # There is only one, whatever a client calls it.
    user: str | None = None


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text

    def as_turn(self) -> dict[str, str]:
        return {"role": self.role.replace("developer", "system"), "content": self.content}


class ScoreBody(Body):
    input: Annotated[list[str | Annotated[list[Message], Field(min_length=1)]], BeforeValidator(as_list)] = Field(
        min_length=1, validation_alias=AliasChoices("input", "inputs")
    )


class Result(NamedTuple):
    value: Any
    tokens: int = 0
    cut: bool = False


class Endpoint(ABC):
    routes: ClassVar[tuple[str, ...]]
    body: ClassVar[type[Body]]
    field: ClassVar[str]  # The one that holds the inputs.

    def __init__(self, model: Any, name: str, options: Any) -> None:
        self.model, self.name, self.options = model, name, options

    def count(self, body: Any) -> int:
        return len(getattr(body, self.field))

    @abstractmethod
    def ask(self, body: Any) -> tuple[Hashable, list[Any]]:
        """The options and the items to compute."""

    @abstractmethod
    def compute(self, options: Any, items: list[Any]) -> list[Result]:
        """The items of several requests at once, in the model's thread."""

    @abstractmethod
    def answer(self, body: Any, results: Sequence[Result]) -> dict[str, Any] | str:
        """JSON, or a stream of server-sent events."""


class Scores(Endpoint):
    routes: ClassVar[tuple[str, ...]] = ("/score",)
    body: ClassVar[type[Body]] = ScoreBody
    field = "input"
    model: Scorer

    def ask(self, body: Any) -> tuple[Hashable, list[Any]]:
        return None, [item if isinstance(item, str) else [turn.as_turn() for turn in item] for item in body.input]

    def compute(self, options: None, items: list[Any]) -> list[Result]:
        sequences = self.model.tokenize(items)
        scores = self.model.score_tokens(sequences).tolist()
        return [Result(score, len(s), s.cut) for score, s in zip(scores, sequences, strict=True)]

    def answer(self, body: Any, results: Sequence[Result]) -> dict[str, Any]:
        return {"scores": [result.value for result in results], "model": self.name, "usage": usage(results)}


def usage(results: Sequence[Result]) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(result.tokens for result in results))
