"""Reads a cell that holds a prompt or an answer, as plain text or as a chat."""

from typing import Any

from regraft.io import cells
from regraft.io.cells import BadRow
from regraft.tokens import Chat, Dialogue

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
PROMPT_NAMES, COMPLETION_NAMES, CHAT_NAMES = ("prompt",), ("completion", "response"), ("messages", "conversations")


def join(prompt: Dialogue, answer: Dialogue) -> Dialogue:
    """Text is joined as it is, with nothing between. If either is a chat, so is the result."""
    if isinstance(prompt, str) and isinstance(answer, str):
        return prompt + answer
    return as_chat(prompt, "user") + as_chat(answer, "assistant")


def as_chat(dialogue: Dialogue, role: str) -> Chat:
    return [{"role": role, "content": dialogue}] if isinstance(dialogue, str) else dialogue


def dialogue(value: Any, role: str, may_be_empty: bool = False) -> Dialogue:
    value = cells.structured(value)
    if not isinstance(value, list):
        return cells.text(value, role, may_be_empty)
    if not value:
        raise BadRow(f"{role} is an empty chat")
    return [_message(message, role) for message in value]


def prompt_of(value: Any, chat: bool) -> Dialogue:
    prompt = dialogue(value, "prompt")
    return as_chat(prompt, "user") if chat else prompt


def _message(message: Any, role: str) -> dict[str, Any]:
    if isinstance(message, dict) and {"from", "value"} <= message.keys():
        message = {"role": SHAREGPT_ROLES.get(str(message["from"]), message["from"]), "content": message["value"]}
    if isinstance(message, dict) and message.get("tool_calls") and message.get("content") is None:
        message = message | {"content": ""}
    if not (isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
        raise BadRow(f"each message of {role} needs a role and a content that are text, unlike {message!r:.60}")
    return {key: value for key, value in message.items() if value is not None}  # Arrow fills absent keys with null.
