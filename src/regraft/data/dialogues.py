"""Reads the cells that hold a prompt or an answer, as plain text or as a chat."""

from collections.abc import Mapping
from typing import Any

from regraft.core.tokens import Chat, Dialogue
from regraft.data import cells, chats
from regraft.data.cells import BadRow, Cell
from regraft.data.whole_numbers import mark_whole_floats, with_typed_calls

PROMPT_NAMES, COMPLETION_NAMES = ("prompt",), ("completion", "response")
CHAT_NAMES = ("messages", "conversations", "conversation")
# The columns that belong to a row's conversation, wherever it has one.
CONTEXT_NAMES = {
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
}
CONTEXT_NAMES |= {name: (name,) for name in ("chat_template_kwargs", "enable_thinking")}
PROMPT_LIKE = r"prompt|question|query|instruction|input|context|problem|passage|choices"


def join(prompt: Dialogue, answer: Dialogue) -> Dialogue:
    """Text is joined as it is, with nothing between. If either is a chat, so is the result."""
    if isinstance(prompt, str) and isinstance(answer, str):
        return prompt + answer
    return chats.append_answer(as_chat(prompt, "user"), as_chat(answer, "assistant"))


def with_declared_numbers(dialogue: Dialogue, prompt: Dialogue) -> Dialogue:
    """With the numbers in its calls as the tools of the `prompt` declare them."""
    if isinstance(dialogue, str) or isinstance(prompt, str):
        return dialogue
    return with_typed_calls(dialogue, chats.template_inputs_of(prompt).get("tools", []))


def as_chat(dialogue: Dialogue, role: str) -> Chat:
    return [{"role": role, "content": dialogue}] if isinstance(dialogue, str) else dialogue


def read_dialogue(value: Any, role: str, may_be_empty: bool = False) -> Dialogue:
    """A text that spells a chat is one. Any other stays text, even if it spells a list."""
    read = _value(value)
    if isinstance(value, str) and isinstance(read, dict):
        # Only a table has no other way to write a message. Elsewhere this is an answer in JSON.
        is_message = chats.looks_like_chat([read]) and read.keys() & {"content", "value", "tool_calls"}
        if not (isinstance(value, Cell) and (is_message or chats.looks_like_chat(read.get("messages")))):
            return cells.text(value, role)
    if isinstance(read, dict) and "messages" in read:  # As the input of OpenAI's preferences is.
        return chats.read_chat(read["messages"], read.get("tools"))
    read = [read] if chats.looks_like_chat([read]) else read
    if not (chats.looks_like_chat(read) or isinstance(value, list)):
        return cells.text(value, role, may_be_empty)
    if not read:
        raise BadRow(f"{role} is an empty chat")
    try:
        return chats.read_chat(read)
    except chats.BadChat as error:
        raise BadRow(f"in {role}, {error}") from None


def read_prompt(value: Any, chat: bool, role: str = "prompt") -> Dialogue:
    prompt = read_dialogue(value, role)
    return as_chat(prompt, "user") if chat else prompt


def read_instruction(row: Mapping[str, Any]) -> Chat:
    """Alpaca's, whose input follows it. Either may be missing."""
    parts = [read_dialogue(row[role], role) for role in ("instruction", "input") if not cells.is_blank(row[role])]
    if not parts:
        raise BadRow("instruction is missing or empty")
    return as_chat(parts[0] if len(parts) == 1 else "\n\n".join(map(str, parts)), "user")


def with_context(prompt: Dialogue, row: Mapping[str, Any]) -> Dialogue:
    """After the row's system prompt and history, and with its tools. With any of those, it is a chat."""
    given = {role: _value(row[role]) for role in CONTEXT_NAMES if not cells.is_blank(row.get(role))}
    if not (given := {role: value for role, value in given.items() if value not in ([], {})}):
        return prompt
    if prompt == "":
        raise BadRow(f"{min(given)} needs a prompt to go with; name it with data.columns.prompt=COLUMN")
    chat = as_chat(prompt, "user")
    own = chat[:1] if chat and chat[0]["role"] in ("system", "developer") else []
    said = [cells.text(row["system"], "system")] if "system" in given else []
    said = list(dict.fromkeys([*said, *(message["content"] for message in own)]))
    system = [{"role": "system", **(own[0] if own else {}), "content": "\n\n".join(said)}] if said else []
    options = given.get("chat_template_kwargs")
    chat = chats.with_template_inputs(
        system + _history(given.get("history", [])) + chat[len(own) :], given.get("tools"), options
    )
    thinking = (
        {"enable_thinking": bool(cells.number(row["enable_thinking"], "enable_thinking"))}
        if "enable_thinking" in given
        else None
    )
    return chats.with_template_inputs(chat, None, thinking)


def _history(turns: Any) -> Chat:
    if chats.looks_like_chat(turns):
        return chats.read_chat(turns)
    if not (isinstance(turns, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in turns)):
        raise BadRow("history must be a list of [question, answer] pairs, or be named in data.unused")
    roles = ("user", "assistant")
    return [
        {"role": r, "content": cells.text(text, "history", True)}
        for pair in turns
        for r, text in zip(roles, pair, strict=True)
    ]


def _value(cell: Any) -> Any:
    """In any kind of file, these cells may be spelled out as text."""
    value = cells.parse_collection(Cell(cell) if isinstance(cell, str) else cell, nested=True)
    return cells.without_arrow_nulls(mark_whole_floats(value))
