"""What the loop trains on: streams of examples, and the objectives that turn their batches into updates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from regraft.core.tokens import Tokens
from regraft.engine.engine import Engine

T = TypeVar("T")
PreviewItem = tuple[str, Any, Any]  # A label, with tokens and their tokenizer, or with any other value and None.


class Update(NamedTuple):
    """One change of the weights.

    Each part holds sums over some of the examples: `loss`, and any figures to log. The loop runs backward on a part
    before it asks for the next, and divides by `divisor`. If memory runs out, it asks for the parts anew.
    """

    divisor: float
    parts: Callable[[], Iterable[Mapping[str, Tensor]]]
    figures: Mapping[str, float] = MappingProxyType({})  # Logged as they are.
    samples: Sequence[Mapping[str, Any]] = ()  # For people to read, in samples.jsonl.


class LastPart(dict[str, Tensor]):
    """The last of an update's parts that goes through `engines`. Their gradients can be sent off as they are made."""

    def __init__(self, sums: Mapping[str, Tensor], *engines: Engine) -> None:
        super().__init__(sums)
        self.engines = engines


class Objective(ABC):
    """Turns a batch into updates. It knows nothing of devices, processes or checkpoints.

    The loop looks at its attributes. A torch module there, such as a critic or a head, is trained and checkpointed
    under that attribute's name. Another regraft model, such as a teacher, is only run.
    """

    # Weights whose names begin so have a peak rate of their own, and are clipped on their own.
    learning_rates: Mapping[str, float] = MappingProxyType({})

    looks_ahead = False  # Whether `prepare` is to be called.

    @abstractmethod
    def updates(self, batch: list[Any], step: int) -> list[Update]:
        """Every process is given the whole batch. Steps count from 1."""

    def preview(self, example: Any) -> list[PreviewItem]:
        """An example as the model will see it, for a dry run."""
        return [("row", example, None)]

    def prepare(self, batch: list[Any], step: int) -> None:
        """Is given the next step's batch while the weights are still those of this one's start."""

    def close(self) -> None:
        """Is called when the run ends, however it does."""

    def note_progress(self, done: int, steps: int, epoch: float) -> None:
        """Is told before each step and each evaluation how many of the run's steps are done."""

    def state(self) -> dict[str, Any]:
        """Anything besides weights that resuming needs, as JSON values."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass


class Stream(NamedTuple):
    """Examples, and the objective that learns from them. An epoch goes through them `weight` times."""

    data: Any  # Anything with a length and an item at each index: a list, a Dataset.
    objective: Any  # An Objective; or a function or module `f(model, batch)` that returns the batch's loss.
    weight: float = 1.0


@dataclass(frozen=True)
class LazyDataset:
    """A data set whose examples are made when they are asked for."""

    size: int
    make: Callable[[Any], Any]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        return self.make(index)


def summed_update(
    engine: Engine,
    items: Sequence[T],
    sequences: Sequence[Sequence[Tokens]],
    loss: Callable[[list[T]], Mapping[str, Tensor]],
    divisor: float,
) -> Update:
    """The update for a loss that is a sum over items, each with its own `sequences`: one part for each micro-batch."""
    return Update(divisor, lambda: micro_batch_losses(engine, items, sequences, loss))


def micro_batch_losses(
    engine: Engine,
    items: Sequence[T],
    sequences: Sequence[Sequence[Tokens]],
    loss: Callable[[list[T]], Mapping[str, Tensor]],
) -> Iterator[Mapping[str, Tensor]]:
    batches = engine.split(sequences)
    for batch in batches:
        sums = loss([items[i] for i in batch])
        yield LastPart(sums, engine) if batch is batches[-1] else sums
