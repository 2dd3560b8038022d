"""A row's references: the texts that a written reply is compared with, by a metric or by a judge."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from regraft.core.tokens import Dialogue
from regraft.data import cells
from regraft.data.chats import arguments_of, looks_like_chat, read_messages
from regraft.data.media.chats import text_of
from regraft.data.shapes.reader import Shape

REFERENCES = "*references"  # Among a row's columns, if its shape is `with_references`.
ANSWER_NAMES = ("answer", "answers", "reference", "ground_truth", "solution")
COMPLETION_NAMES = ("completion", "response", "output", "chosen")
VERDICT_NAMES = ("label", "kto_tag", "is_correct", "correct", "passed")
THOUGHT = re.compile(r"\A\s*(<think>|\[THINK\]).*?(</think>|\[/THINK\]|\Z)\s*", re.DOTALL)  # It may be cut off.


def without_thought(text: str) -> str:
    """A thought may have only its closing tag, if the prompt opened it."""
    before, closing, after = text.partition("</think>")
    return after.lstrip() if closing and "<think>" not in before else THOUGHT.sub("", text)


def call_text(call: Mapping[str, Any]) -> str:
    """A tool call, in a form that is the same for any order of its keys, and for 2 and 2.0."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    arguments = json.loads(json.dumps(arguments_of(call), default=str), parse_float=number)
    return f"{call['function']['name']} {json.dumps(arguments, ensure_ascii=False, sort_keys=True)}"


def reply_text(reply: Dialogue) -> str:
    """A text, or a chat's last message, with its tool calls and without its thought."""
    if isinstance(reply, str):
        return without_thought(reply)
    calls = map(call_text, reply[-1].get("tool_calls", ()))
    return "\n".join(filter(None, [without_thought(text_of(reply[-1])), *calls]))


def references_in(cell: Any) -> list[str]:
    """The texts of a cell that holds one, a list of them, a reply as messages, or SQuAD's `{text: [...]}`."""
    value = cells.parse_collection(cell)
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        return references_in(value["text"]) or [""]  # SQuAD 2's question that has no answer.
    if looks_like_chat(value) or looks_like_chat([value]):
        return [reply_text(read_messages(cells.without_arrow_nulls(cells.ensure_list(value))))]
    if isinstance(value, list):
        return [text for entry in value for text in references_in(entry)]
    if isinstance(value, dict):
        return [
            value["text"] if isinstance(value.get("text"), str) else json.dumps(value, ensure_ascii=False, default=str)
        ]
    return [] if cells.is_blank(value) else [without_thought(str(value))]


def with_references(shapes: Sequence[Shape], answers: bool | None) -> list[Shape]:
    """The shapes of `PromptRow`s, each adding REFERENCES to the row's columns. `answers` is as for `policy_shapes`.

    They are the row's own reply, or else its `answer`; and any in its column `references`.
    """

    def extend(shape: Shape) -> Shape:
        roles: dict[str, tuple[str, ...]] = {"references": ("references",)}
        if not (answers or shape.required.keys() & COMPLETION_NAMES):
            roles["answer"] = ANSWER_NAMES
        if answers is False:
            roles["reply"] = COMPLETION_NAMES
        roles = {role: names for role, names in roles.items() if role not in shape.roles}
        return replace(shape, optional={**shape.optional, **roles}, parse=partial(_parse, shape, roles))

    return list(map(extend, shapes))


def _parse(shape: Shape, roles: Mapping[str, Any], row: Mapping[str, Any]) -> Any:
    example, given = shape.parse(row), {role: references_in(row[role]) for role in roles}
    columns = example.columns
    if any(cells.label_of(columns.get(name)) == "false" for name in VERDICT_NAMES if name not in shape.roles):
        own = []  # Its reply is marked as a bad one.
    elif example.completion is not None:
        own = [reply_text(example.completion)]
    else:
        verl = columns.get("reward_model")
        own = given.get("answer") or (references_in(verl.get("ground_truth")) if isinstance(verl, dict) else [])
        if not own and "finish_reason" not in columns:  # With that column, its completion is an earlier sample.
            own = given.get("reply", [])
    references = list(dict.fromkeys([*own, *given.get("references", ())]))
    return example._replace(columns=columns | {REFERENCES: references})
