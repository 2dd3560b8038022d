"""Chats to text, through the tokenizer's own template."""

from typing import Any

from regraft.backbone.text.tokenizer import find_frame
from regraft.errors import DataError, summarize
from regraft.progress import log
from regraft.tokens import Chat

# For a base model, whose tokenizer has none. It is saved with the model.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token or '' }}{% endif %}"
    "{% if not loop.last or add_generation_prompt %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def render(tokenizer: Any, chat: Chat, for_reply: bool = False) -> str:
    """The text of a chat, with whatever special tokens its template writes. `for_reply` opens the next turn."""
    if not tokenizer.chat_template:
        log.warning("The tokenizer has no chat template, so chats are written as 'User: ...' and 'Assistant: ...'.")
        opening = "".join(tokenizer.convert_ids_to_tokens(list(find_frame(tokenizer, False).before)))
        tokenizer.chat_template = opening + PLAIN_TEMPLATE
    try:
        return str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=for_reply))
    except Exception as error:  # A template is a program, and raises what it likes.
        roles = ", ".join(str(message.get("role")) for message in chat)
        raise DataError(f"The chat template refuses a chat of {roles:.100}: {summarize(error)}") from error
