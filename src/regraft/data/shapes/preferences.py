"""The shapes of preference pairs, and of what a reward model scores."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from regraft.core.tokens import Chat, Dialogue, common_prefix
from regraft.data import cells
from regraft.data.cells import BadRow
from regraft.data.chats import ends_in_prefill, is_trained, template_inputs_of, with_template_inputs
from regraft.data.dialogues import (
    CHAT_NAMES,
    COMPLETION_NAMES,
    CONTEXT_NAMES,
    PROMPT_LIKE,
    PROMPT_NAMES,
    as_chat,
    join,
    read_dialogue,
    read_instruction,
    read_prompt,
    with_context,
    with_declared_numbers,
)
from regraft.data.shapes.reader import Shape

ASK_BY = "If it is the prompt, set data.columns.prompt={}. If it is part of that, join the two columns."


class Preference(NamedTuple):
    prompt: Dialogue  # Empty where the two texts hold it, and only their tokens can tell where it ends.
    chosen: Dialogue
    rejected: Dialogue
    margin: float

    @property
    def sides(self) -> tuple[Dialogue, Dialogue]:
        return join(self.prompt, self.chosen), join(self.prompt, self.rejected)


class DialogueRow(NamedTuple):
    read_dialogue: Dialogue


@cache
def preference_shape(chat: bool) -> Shape:
    def parse(row: Mapping[str, Any]) -> Preference:
        prompt = _prompt(row, chat)
        chosen, rejected = (
            read_dialogue(row[side], side, may_be_empty=bool(prompt)) for side in ("chosen", "rejected")
        )
        margin = 0.0 if cells.is_blank(row["margin"]) else cells.number(row["margin"], "margin")
        if isinstance(chosen, str) != isinstance(rejected, str):
            raise BadRow("chosen and rejected must both be text or both be chats")
        if isinstance(chosen, str):
            prompt = with_context(prompt, row)
            if isinstance(prompt, str):
                if chat:
                    raise BadRow("data.chat=true needs a prompt to make the user's turn of")
                return Preference(prompt, chosen, rejected, margin)
        sides = _after(
            as_chat(prompt, "user") if prompt else [], [as_chat(own, "assistant") for own in (chosen, rejected)]
        )
        shared = common_prefix(sides[0][:-1], sides[1][:-1])
        prompt = sides[0][:shared] if isinstance(chosen, str) else with_context(sides[0][:shared], row)
        if not all(any(map(is_trained, side[shared:])) for side in sides):
            raise BadRow("chosen and rejected each need a reply of the assistant that is to be trained")
        chosen, rejected = (with_declared_numbers(side[shared:], prompt) for side in sides)
        return Preference(with_declared_numbers(prompt, prompt), chosen, rejected, margin)

    required = {
        "chosen": ("chosen", "response_j", "preferred_output"),
        "rejected": ("rejected", "response_k", "non_preferred_output"),
    }
    asking = {
        "prompt": ("prompt", "question"),
        "instruction": ("instruction",),
        "input": ("input",),
        "messages": CHAT_NAMES,
    }
    yields = {"instruction": ("prompt",), "input": ("prompt",), "messages": ("prompt", "instruction", "input")}
    unused_column_hints = {PROMPT_LIKE: ASK_BY, "label": "Put the better answer of each row under `chosen`."}
    optional = {**asking, "margin": ("margin",), **CONTEXT_NAMES}
    return Shape(
        "preferences",
        Preference,
        parse,
        required,
        optional,
        numbers=("margin",),
        yields=yields,
        unused_column_hints=unused_column_hints,
    )


def _prompt(row: Mapping[str, Any], chat: bool) -> Dialogue:
    if not cells.is_blank(row["prompt"]):
        return read_prompt(row["prompt"], chat)
    if not (cells.is_blank(row["instruction"]) and cells.is_blank(row["input"])):
        return read_instruction(row)
    if cells.is_blank(row["messages"]):
        return ""
    messages = as_chat(read_prompt(row["messages"], True, "messages"), "user")
    if not ends_in_prefill(messages):
        return messages
    answers = (as_chat(read_dialogue(row[side], side, True), "assistant")[-1:] for side in ("chosen", "rejected"))
    if _said(messages[-1:]) not in map(_said, answers):
        raise BadRow("messages ends in a reply that is neither chosen nor rejected")
    return messages[:-1]


def _after(prompt: Chat, sides: list[Chat]) -> list[Chat]:
    """Each side as a whole chat. Many sets give the prompt, and also repeat it or its end in each side."""
    asked, side = _said(prompt), _said(sides[0])
    role = side[0][0]
    repeated = next((n for n in range(len(asked), 0, -1) if asked[-n:] == side[:n] and role != "assistant"), 0)
    if not repeated and all(own in side[:-1] for own in asked):
        repeated = len(asked)
    elif not repeated and role not in ("assistant", "tool", *["user"] * (asked[-1][0] != "user")):
        raise BadRow("chosen begins with a prompt of its own, unlike the row's; name the unwanted one in data.unused")
    return [
        with_template_inputs(prompt[: len(prompt) - repeated] + own, None, template_inputs_of(prompt)) for own in sides
    ]


def _said(chat: Chat) -> list[tuple[str, str]]:
    return [(message["role"], message["content"].strip()) for message in chat]


@cache
def dialogue_shapes(chat: bool) -> tuple[Shape, ...]:
    """What a reward model scores."""

    def whole(dialogue: Dialogue) -> DialogueRow:
        return DialogueRow(with_declared_numbers(dialogue, dialogue))

    def answered(row: Mapping[str, Any]) -> DialogueRow:
        prompt = with_context(read_prompt(row["prompt"], chat), row)
        return whole(join(prompt, read_dialogue(row["completion"], "completion", True)))

    def alone(role: str, row: Mapping[str, Any]) -> DialogueRow:
        return whole(with_context(read_dialogue(row[role], role, may_be_empty=role == "text"), row))

    as_answer = "To score it as the answer, set data.columns.completion={} and data.columns.prompt=COLUMN."
    unused_column_hints = {PROMPT_LIKE: ASK_BY, "|".join(COMPLETION_NAMES): as_answer}
    answers = {"prompt": PROMPT_NAMES, "completion": COMPLETION_NAMES}
    return (
        Shape(
            "chats",
            DialogueRow,
            partial(alone, "messages"),
            {"messages": CHAT_NAMES},
            CONTEXT_NAMES,
            unused_column_hints=unused_column_hints,
        ),
        Shape(
            "answered prompts", DialogueRow, answered, answers, CONTEXT_NAMES, unused_column_hints={PROMPT_LIKE: ASK_BY}
        ),
        Shape(
            "texts",
            DialogueRow,
            partial(alone, "text"),
            {"text": ("text",)},
            unused_column_hints=unused_column_hints,
            last_resort=True,
        ),
    )
