"""The shapes of preference pairs, and of what a reward model scores."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from regraft.io import cells
from regraft.io.cells import BadRow
from regraft.io.dialogues import CHAT_NAMES, COMPLETION_NAMES, PROMPT_NAMES, as_chat, dialogue, join, prompt_of
from regraft.io.shapes import Shape
from regraft.tokens import Dialogue, common_prefix


class Preference(NamedTuple):
    prompt: Dialogue  # Empty where the two texts hold it, and only their tokens can tell where it ends.
    chosen: Dialogue
    rejected: Dialogue
    margin: float

    @property
    def sides(self) -> tuple[Dialogue, Dialogue]:
        return join(self.prompt, self.chosen), join(self.prompt, self.rejected)


class Whole(NamedTuple):
    dialogue: Dialogue


@cache
def preferences(chat: bool) -> Shape:
    def parse(row: Mapping[str, Any]) -> Preference:
        given = not cells.is_blank(row["prompt"])
        chosen, rejected = (dialogue(row[side], side, may_be_empty=given) for side in ("chosen", "rejected"))
        margin = 0.0 if cells.is_blank(row["margin"]) else cells.number(row["margin"], "margin")
        prompt = prompt_of(row["prompt"], chat) if given else ""
        if isinstance(chosen, str) != isinstance(rejected, str):
            raise BadRow("chosen and rejected must both be text or both be chats")
        if isinstance(chosen, str) and isinstance(prompt, str):
            if chat:
                raise BadRow("data.chat=true needs a prompt to make the user's turn of")
            return Preference(prompt, chosen, rejected, margin)
        sides = [as_chat(side, "assistant") for side in (chosen, rejected)]
        # Many sets give the prompt and also repeat it at the start of each side.
        opening = as_chat(prompt, "user")
        if (
            given
            and sides[0][0]["role"] in ("assistant", *["user"] * (opening[-1]["role"] != "user"))
            and sides[0][0] != opening[0]
        ):
            sides = [opening + side for side in sides]
        shared = common_prefix(sides[0][:-1], sides[1][:-1])
        return Preference(sides[0][:shared], sides[0][shared:], sides[1][shared:], margin)

    required = {"chosen": ("chosen", "response_j"), "rejected": ("rejected", "response_k")}
    optional = {"prompt": ("prompt", "question"), "margin": ("margin",)}
    return Shape("preferences", Preference, parse, required, optional, numbers=("margin",))


@cache
def whole_dialogues(chat: bool) -> tuple[Shape, ...]:
    """What a reward model scores."""

    def answered(row: Mapping[str, Any]) -> Whole:
        return Whole(join(prompt_of(row["prompt"], chat), dialogue(row["completion"], "completion", True)))

    def alone(role: str, row: Mapping[str, Any]) -> Whole:
        return Whole(dialogue(row[role], role, may_be_empty=role == "text"))

    return (
        Shape("chats", Whole, partial(alone, "messages"), {"messages": CHAT_NAMES}),
        Shape("answered prompts", Whole, answered, {"prompt": PROMPT_NAMES, "completion": COMPLETION_NAMES}),
        Shape("texts", Whole, partial(alone, "text"), {"text": ("text",)}, last_resort=True),
    )
