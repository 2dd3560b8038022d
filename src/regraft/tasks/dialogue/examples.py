"""From rows to what a policy is trained on. A row is tokenized when its step comes, unless that would be too late."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any

from regraft.core.errors import DataError
from regraft.core.tokens import Chat, Tokens, as_record, from_record
from regraft.data.chats import is_trained, template_inputs_of
from regraft.data.shapes.prompts import PromptRow
from regraft.data.shapes.reader import Examples
from regraft.data.store import Store
from regraft.inputs.chat_template import DUMMY_QUESTION, THOUGHT_TAG, outline_of
from regraft.inputs.completions import PolicyEncoder
from regraft.inputs.dialogues import system_prompt_end
from regraft.tasks.dialogue.refusals import Refusals
from regraft.training.objective import LazyDataset

SPECIAL_TOKENS = 4  # The most that a plain text is taken to gain: a BOS, an EOS, a leading space.


def usable_rows(
    dialogues: PolicyEncoder,
    rows: Iterable[Any],
    encode: Callable[[Any], object],
    bad_rows: str,
    windows: bool = False,
    added_bytes: int = 0,
) -> Sequence[int]:
    """The places of the rows that `encode` takes. With `windows`, it is only their prompts that must fit.

    Few are tried: one chat of each outline, since a template treats those alike, and each row that might not fit. A
    token is at least a byte, so a row with fewer bytes than the context has tokens does fit. `encode` may add
    `added_bytes` to each.
    """

    @cache
    def room(is_chat: bool) -> int:
        if not is_chat:
            return dialogues.max_length - SPECIAL_TOKENS
        frame = dialogues.template.tokens.encode(dialogues.template.try_render([DUMMY_QUESTION], add_generation_prompt=True) or "")
        return dialogues.max_length - len(frame) - added_bytes

    def might_not_fit(row: Any) -> bool:
        if isinstance(row.prompt, str):
            size = _bytes(row.prompt) + (0 if windows else _bytes(row.completion or ""))
            return not dialogues.truncates and size >= room(added_bytes > 0)
        chat = row.prompt + (row.completion or [])
        if dialogues.truncates:  # Tools and calls are never cut.
            calls = [message["tool_calls"] for message in chat if "tool_calls" in message]
            return bool(calls or template_inputs_of(chat)) and _bytes([template_inputs_of(chat), calls]) >= room(True)
        return (_longest_prompt(chat) if windows else _bytes(chat)) >= room(True)

    def error_of(row: Any) -> DataError | None:
        try:
            encode(row)
        except DataError as error:
            return error
        return None

    by_outline: dict[Any, DataError | None] = {}
    usable, refusals = array("q"), Refusals(bad_rows)
    for place, row in enumerate(rows):
        error = None
        if might_not_fit(row):
            error = error_of(row)
        elif not isinstance(row.prompt, str):
            chat = row.prompt + (row.completion or [])
            tags = (tuple(THOUGHT_TAG.findall(turn["content"])) for turn in chat if turn["role"] == "assistant")
            if (key := (len(row.prompt), outline_of(chat), *tags)) not in by_outline:
                by_outline[key] = error_of(row)
            error = by_outline[key]
        if error is None:
            usable.append(place)
        else:
            refusals.add(place, error)
    refusals.report(len(usable) + refusals.count)
    return usable


def check_answer(dialogues: PolicyEncoder, row: PromptRow) -> None:
    """Raises what `answer` would. A text with no prompt always fits, in windows."""
    if row.prompt and row.completion is not None:
        dialogues.answer(row.prompt, row.completion)


def answer_examples(dialogues: PolicyEncoder, data: Examples, places: Sequence[int]) -> LazyDataset:
    """Each is a list of sequences: those of a row's answer, or one window of a long text that has no prompt."""
    index = array("q")  # A row's place, or the bitwise inverse of a window's number.

    def records() -> Iterator[Any]:
        stored = 0
        for place in places:
            row = data[place]
            if row.prompt or _bytes(row.completion) + SPECIAL_TOKENS <= dialogues.window:
                index.append(place)
                continue
            for window in dialogues.answer("", row.completion):
                index.append(~stored)
                stored += 1
                yield as_record(window)

    windows = Store(records(), from_record)

    def example(number: int) -> list[Tokens]:
        if index[number] < 0:
            return [windows[~index[number]]]
        row = data[index[number]]
        return dialogues.answer(row.prompt, row.completion or "")

    return LazyDataset(len(index), example)


def _longest_prompt(chat: Chat) -> int:
    """The bytes that one window must hold: the tools, the system prompt, and all that lies between two replies."""
    head = system_prompt_end(chat)
    stretches = groupby(chat[head:], lambda message: is_trained(message) and "tool_calls" not in message)
    longest = max((_bytes(list(messages)) for is_reply, messages in stretches if not is_reply), default=0)
    return _bytes([template_inputs_of(chat), chat[:head]]) + longest


def _bytes(value: Any) -> int:
    return len(str(value).encode(errors="replace"))
