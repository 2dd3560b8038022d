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
    figures: Mapping[str, float] = MappingProxyType({})  # They are logged as they are.
    samples: Sequence[Mapping[str, Any]] = ()  # For people to read, in samples.jsonl.


class LastPart(dict[str, Tensor]):
    """Marks an update's last part that uses `engines`, so that DDP can reduce their gradients during backward."""

    def __init__(self, sums: Mapping[str, Tensor], *engines: Engine) -> None:
        super().__init__(sums)
        self.engines = engines


class Objective(ABC):
    """Turns a batch into updates. It knows nothing of devices, processes or checkpoints.

    The loop looks at its attributes. A torch module there, such as a critic or a head, is trained and checkpointed
    under that attribute's name. Another regraft model, such as a teacher, is only run.
    """

    # Peak learning rates by prefix of the weights' names. Each such group is clipped on its own.
    learning_rates: Mapping[str, float] = MappingProxyType({})

    looks_ahead = False  # Whether `prepare` is to be called.

    @abstractmethod
    def updates(self, batch: list[Any], step: int) -> list[Update]:
        """The updates for a batch. Every process is given the whole batch. Steps count from 1."""

    def preview(self, example: Any) -> list[PreviewItem]:
        """An example as the model will see it, for a dry run."""
        return [("row", example, None)]

    def prepare(self, batch: list[Any], step: int) -> None:
        """Called with the next step's batch, before this step has changed the weights."""

    def close(self) -> None:
        """Called when the run ends, however it does."""

    def note_progress(self, done: int, steps: int, epoch: float) -> None:
        """Called before each step and each evaluation, with how many of the run's steps are done."""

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
    examples: Sequence[T],
    sequences: Sequence[Sequence[Tokens]],
    loss: Callable[[list[T]], Mapping[str, Tensor]],
    divisor: float,
) -> Update:
    """The update for a loss that is a sum over items, each with its own `sequences`: one part for each micro-batch."""
    return Update(divisor, lambda: micro_batch_losses(engine, examples, sequences, loss))


def micro_batch_losses(
    engine: Engine,
    examples: Sequence[T],
    sequences: Sequence[Sequence[Tokens]],
    loss: Callable[[list[T]], Mapping[str, Tensor]],
) -> Iterator[Mapping[str, Tensor]]:
    batches = engine.split(sequences)
    for batch in batches:
        sums = loss([examples[i] for i in batch])
        yield LastPart(sums, engine) if batch is batches[-1] else sums
