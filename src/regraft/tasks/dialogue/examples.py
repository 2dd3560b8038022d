"""Turns rows into a policy's examples. Most are tokenized only at their step; those that may fail, before step 1."""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import count, groupby
from typing import Any

from regraft.core.errors import DataError
from regraft.core.media import Media, media_of
from regraft.core.tokens import Chat, Tokens, as_record, from_record
from regraft.data.chats import is_trained, template_inputs_of
from regraft.data.shapes.prompts import PromptRow
from regraft.data.shapes.reader import Examples
from regraft.data.shapes.samples import ENDED
from regraft.data.store import Store
from regraft.inputs.chat_template import DUMMY_QUESTION, THOUGHT_TAG, outline_of
from regraft.inputs.completions import PolicyEncoder
from regraft.inputs.dialogues import system_prompt_end
from regraft.tasks.dialogue.refusals import Refusals
from regraft.training.objective import LazyDataset

MAX_ADDED_TOKENS = 4  # Tokenizing a plain text adds at most these: a BOS, an EOS, a leading space.


def usable_rows(
    dialogues: PolicyEncoder,
    rows: Iterable[Any],
    encode: Callable[[Any], object],
    bad_rows: str,
    windows: bool = False,
    added_bytes: int = 0,
) -> Sequence[int]:
    """The indices of the rows that `encode` takes. With `windows`, it is only their prompts that must fit.

    Only two kinds of row are encoded to find out: the first chat of each outline, since a template treats those alike,
    and any row that might not fit. A token is at least a byte, so a row with fewer bytes than the context has tokens
    fits. `added_bytes` is what `encode` adds to each row, such as the tools' schemas. For an encoder-decoder every
    row is encoded, since its tokenizer may have no token for some of a target's characters.
    """

    @cache
    def chat_budget() -> int:
        markup = dialogues.template.try_render([DUMMY_QUESTION], add_generation_prompt=True)
        return dialogues.max_length - len(dialogues.template.tokens.encode(markup)) - added_bytes

    def might_not_fit(row: Any) -> bool:
        if isinstance(row.prompt, str):
            size = _bytes(row.prompt) + (0 if windows else _bytes(row.completion or ""))
            text_budget = dialogues.max_length - MAX_ADDED_TOKENS  # With tools, a text is sent as a chat.
            return not dialogues.truncates and size >= (chat_budget() if added_bytes else text_budget)
        chat = row.prompt + (row.completion or [])
        if media := media_of(chat):  # They are never truncated, and their chat gets no windows.
            return _bytes(chat) + _media_tokens(dialogues, media) >= chat_budget()
        if dialogues.truncates:  # Tools and calls are never truncated.
            calls = [message["tool_calls"] for message in chat if "tool_calls" in message]
            inputs = template_inputs_of(chat)
            return bool(calls or inputs) and _bytes([inputs, calls]) >= chat_budget()
        return (_longest_prompt_bytes(chat) if windows else _bytes(chat)) >= chat_budget()

    def error_of(row: Any) -> DataError | None:
        try:
            encode(row)
        except DataError as error:
            return error
        return None

    errors_by_outline: dict[Any, DataError | None] = {}
    usable, refusals = array("q"), Refusals(bad_rows)
    for index, row in enumerate(rows):
        error = None
        if dialogues.has_sources or might_not_fit(row):
            error = error_of(row)
        elif not isinstance(row.prompt, str):
            chat = row.prompt + (row.completion or [])
            tags = (tuple(THOUGHT_TAG.findall(turn["content"])) for turn in chat if turn["role"] == "assistant")
            if (key := (len(row.prompt), outline_of(chat), *tags)) not in errors_by_outline:
                errors_by_outline[key] = error_of(row)
            error = errors_by_outline[key]
        if error is None:
            usable.append(index)
        else:
            refusals.add(index, error)
    refusals.report(len(usable) + refusals.count)
    return usable


def answer_examples(dialogues: PolicyEncoder, data: Examples, indices: Sequence[int]) -> LazyDataset:
    """An example is a list of sequences: those of a row's answer, or one window of a long text that has no prompt."""
    entries = array("q")  # For each example: a row's index, or -1, -2, ... for the stored windows.
    window_numbers = count(-1, -1)

    def records() -> Iterator[Any]:
        for index in indices:
            row = data[index]
            if row.prompt or _bytes(row.completion) + MAX_ADDED_TOKENS <= dialogues.window:
                entries.append(index)
                continue
            for window in dialogues.answer("", row.completion):
                entries.append(next(window_numbers))
                yield as_record(window)

    windows = Store(records(), from_record)

    def example(number: int) -> list[Tokens]:
        if entries[number] < 0:
            return [windows[-entries[number] - 1]]
        return encode_answer(dialogues, data[entries[number]])

    return LazyDataset(len(entries), example)


def encode_answer(dialogues: PolicyEncoder, row: PromptRow) -> list[Tokens]:
    """A sample that was cut gets no end token, or the model would learn to stop in mid-sentence."""
    sequences = dialogues.answer(row.prompt, row.completion or "")
    if row.columns.get(ENDED, True) or not sequences:
        return sequences
    *earlier, last = sequences
    ends = dialogues.end_tokens
    if dialogues.has_template and not isinstance(row.prompt, str):  # Cohere's closes the text, and then the turn.
        ends = ends.union(dialogues.template.tokens.ids.values())
    while last.labels and last.labels[-1] in ends:
        last = replace(last, ids=last.ids[:-1], reads=last.reads[:-1], labels=last.labels[:-1])
    return [*earlier, last] if last.labels else earlier


def _media_tokens(dialogues: PolicyEncoder, media: list[Media]) -> float:
    """Infinite if the model does not take them, so that their row is encoded and gets its error."""
    if processor := dialogues.encoder.processor:
        with suppress(DataError):
            expansions = list(map(processor.expansion, media))
            return sum(len(ids) + _bytes(before + after) for before, ids, after in expansions)
    return math.inf


def _longest_prompt_bytes(chat: Chat) -> int:
    """The bytes that one window must hold: the tools, the system prompt, and all that lies between two replies."""
    system_end = system_prompt_end(chat)
    stretches = groupby(chat[system_end:], lambda message: is_trained(message) and "tool_calls" not in message)
    longest = max((_bytes(list(messages)) for is_reply, messages in stretches if not is_reply), default=0)
    return _bytes([template_inputs_of(chat), chat[:system_end]]) + longest


def _bytes(value: Any) -> int:
    return len(str(value).encode(errors="replace"))
