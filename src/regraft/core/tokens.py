"""What `text` reads, and the sequence that it makes for `engine` to run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

Chat = list[dict[str, Any]]  # Messages, in the form that `regraft.data.chats` gives them.
Dialogue = str | Chat  # A chat goes through the chat template, and a string does not.


@dataclass(frozen=True, slots=True)
class Tokens:
    """Token ids at their true length. There is never any padding in them."""

    ids: tuple[int, ...]
    segments: tuple[int, ...] | None = None  # Token type ids, for an encoder that reads a pair.
    start: int = 0  # The tokens before this position are context: attended to, but not pooled.
    reads: tuple[int, ...] = ()  # The positions that are read. For a policy, their next token is scored.
    labels: tuple[int, ...] = ()  # Those next tokens.
    truncated: bool = field(default=False, compare=False)
    masked_tail: int = 0  # So many tokens at the end attend to those before them, and none attends to them.

    def __len__(self) -> int:
        return len(self.ids)


def sequence_for_targets(ids: Sequence[int], targets: Sequence[int], truncated: bool = False) -> Tokens:
    """The sequence that scores the tokens at `targets`. It ends before the last of them, whose state nobody reads."""
    end = targets[-1] if targets else len(ids)
    return Tokens(
        tuple(ids[:end]),
        reads=tuple(p - 1 for p in targets),
        labels=tuple(ids[p] for p in targets),
        truncated=truncated,
    )


def merge_turns(turns: Iterable[tuple[tuple[int, ...], tuple[int, ...], bool]]) -> list[Tokens]:
    """The sequences that score each turn's reply, from its prompt, its reply and whether they were cut.

    A turn whose prompt goes on from the one before, token for token, is part of the same sequence.
    """
    sequences: list[tuple[tuple[int, ...], list[int], bool]] = []
    for prompt, reply, cut in turns:
        goes_on = sequences and prompt[: len(sequences[-1][0])] == sequences[-1][0]
        _, targets, was_cut = sequences.pop() if goes_on else ((), [], False)
        sequences.append((prompt + reply, [*targets, *range(len(prompt), len(prompt + reply))], cut or was_cut))
    return [sequence_for_targets(*sequence) for sequence in sequences]


def as_record(tokens: Tokens) -> tuple[Any, ...]:
    """As JSON values, for keeping on disk. Segments are not kept."""
    return tokens.ids, tokens.start, tokens.reads, tokens.labels, tokens.truncated


def from_record(ids: list[int], start: int, reads: list[int], labels: list[int], cut: bool) -> Tokens:
    return Tokens(tuple(ids), None, start, tuple(reads), tuple(labels), cut)


def common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """How many leading items are equal."""
    for position, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return position
    return min(len(first), len(second))
