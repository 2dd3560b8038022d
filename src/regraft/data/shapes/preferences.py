"""The shapes of preference pairs, and of the dialogues that a reward model scores."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from regraft.core.media import MEDIA
from regraft.core.tokens import Chat, Dialogue, common_prefix
from regraft.data import cells, dialogues
from regraft.data.cells import BadRow
from regraft.data.chats import ends_in_prefill, is_trained, template_inputs_of, with_template_inputs
from regraft.data.dialogues import (
    CHAT_NAMES,
    CONTEXT_NAMES,
    PROMPT_HINTS,
    as_chat,
    read_answer,
    read_dialogue,
    with_context,
)
from regraft.data.media.chats import MEDIA_COLUMNS
from regraft.data.shapes.reader import Shape

SIDES = ("chosen", "rejected")


class Preference(NamedTuple):
    prompt: Dialogue  # Empty if both texts include the prompt, since only their tokens can tell where it ends.
    chosen: Dialogue
    rejected: Dialogue
    margin: float

    @property
    def sides(self) -> tuple[Dialogue, Dialogue]:
        return dialogues.join(self.prompt, self.chosen), dialogues.join(self.prompt, self.rejected)


class DialogueRow(NamedTuple):
    dialogue: Dialogue


@cache
def preference_shape(chat: bool) -> Shape:
    required = {
        "chosen": ("chosen", "response_j", "preferred_output"),
        "rejected": ("rejected", "response_k", "non_preferred_output"),
    }
    optional = {"prompt": ("prompt", "question"), "instruction": ("instruction",), "input": ("input",)}
    return Shape(
        "preferences",
        Preference,
        partial(_parse_preference, chat),
        required,
        {**optional, "messages": CHAT_NAMES, "margin": ("margin",), **CONTEXT_NAMES},
        numbers=("margin",),
        superseded_by={"instruction": ("prompt",), "input": ("prompt",), "messages": tuple(optional)},
        unused_column_hints=PROMPT_HINTS | {"label": "Put the better answer of each row under `chosen`."},
    )


def _parse_preference(chat: bool, row: Mapping[str, Any]) -> Preference:
    prompt = _read_shared_prompt(row, chat)
    chosen, rejected = (read_dialogue(row[side], side, may_be_empty=bool(prompt)) for side in SIDES)
    margin = 0.0 if cells.is_blank(row["margin"]) else cells.number(row["margin"], "margin")
    if isinstance(chosen, str) != isinstance(rejected, str):
        raise BadRow("chosen and rejected must both be text or both be chats")
    if isinstance(chosen, str):
        prompt = with_context(prompt, row)
        if isinstance(prompt, str):
            if chat:
                raise BadRow("data.chat=true needs a prompt to make the user's turn of")
            return Preference(prompt, chosen, rejected, margin)
    answers = [as_chat(chosen, "assistant"), as_chat(rejected, "assistant")]
    sides = _prepend_prompt(as_chat(prompt, "user") if prompt else [], answers)
    shared = common_prefix(sides[0][:-1], sides[1][:-1])
    prompt = sides[0][:shared] if isinstance(chosen, str) else with_context(sides[0][:shared], row)
    if not all(any(map(is_trained, side[shared:])) for side in sides):
        raise BadRow("chosen and rejected each need a reply of the assistant that is to be trained")
    answers = [dialogues.with_inline_media(side[shared:], row) for side in sides]
    chosen, rejected = (dialogues.with_declared_numbers(answer, prompt) for answer in answers)
    return Preference(dialogues.with_declared_numbers(prompt, prompt), chosen, rejected, margin)


def _read_shared_prompt(row: Mapping[str, Any], chat: bool) -> Dialogue:
    if not cells.is_blank(row["prompt"]):
        return dialogues.read_prompt(row["prompt"], chat)
    if not (cells.is_blank(row["instruction"]) and cells.is_blank(row["input"])):
        return dialogues.read_instruction(row)
    if cells.is_blank(row["messages"]):
        return ""
    messages = as_chat(read_dialogue(row["messages"], "messages"), "user")
    if not ends_in_prefill(messages):
        return messages
    last_replies = (as_chat(read_dialogue(row[side], side, may_be_empty=True), "assistant")[-1:] for side in SIDES)
    if _roles_and_texts(messages[-1:]) not in map(_roles_and_texts, last_replies):
        raise BadRow("messages ends in a reply that is neither chosen nor rejected")
    return messages[:-1]


def _prepend_prompt(prompt: Chat, sides: list[Chat]) -> list[Chat]:
    """Make each side a whole chat. A side's repeat of the prompt, or of the prompt's end, is dropped."""
    prompt_turns, side_turns = _roles_and_texts(prompt), _roles_and_texts(sides[0])
    first_role, repeated = sides[0][0]["role"], 0
    if first_role != "assistant":
        repeated = next((n for n in range(len(prompt), 0, -1) if prompt_turns[-n:] == side_turns[:n]), 0)
    if not repeated:
        if all(turn in side_turns[:-1] for turn in prompt_turns):
            repeated = len(prompt)
        elif first_role not in ("assistant", "tool", "user") or first_role == prompt[-1]["role"] == "user":
            raise BadRow(
                "chosen begins with a prompt of its own, unlike the row's; name the unwanted one in data.unused"
            )
    prefix = prompt[: len(prompt) - repeated]
    return [with_template_inputs(prefix + side, options=template_inputs_of(prompt)) for side in sides]


def _roles_and_texts(chat: Chat) -> list[tuple[Any, ...]]:
    return [(message["role"], message["content"].strip(), message.get(MEDIA)) for message in chat]


@cache
def dialogue_shapes(chat: bool) -> tuple[Shape, ...]:
    """The shapes that a reward model scores."""

    def parse(row: Mapping[str, Any]) -> DialogueRow:
        if "completion" in row:
            prompt = with_context(dialogues.read_prompt(row["prompt"], chat), row)
            dialogue = dialogues.join(prompt, read_answer(row["completion"], "completion", row, may_be_empty=True))
        elif "messages" in row:
            dialogue = with_context(read_dialogue(row["messages"], "messages"), row)
        else:
            dialogue = with_context(read_dialogue(row["text"], "text", may_be_empty=True), row)
        return DialogueRow(dialogues.with_declared_numbers(dialogue, dialogue))

    answer_hint = "To score it as the answer, set data.columns.completion={} and data.columns.prompt=COLUMN."
    hints = PROMPT_HINTS | {"completion|response": answer_hint}
    answered = dialogues.PROMPT_AND_COMPLETION
    chats = Shape("chats", DialogueRow, parse, {"messages": CHAT_NAMES}, CONTEXT_NAMES, unused_column_hints=hints)
    return (
        chats,
        replace(chats, name="answered prompts", required=answered, unused_column_hints=PROMPT_HINTS),
        replace(chats, name="texts", required={"text": ("text",)}, optional=MEDIA_COLUMNS, last_resort=True),
    )
