"""`chat`: a conversation in the terminal."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from regraft.core.errors import DataError, SettingsError
from regraft.core.files import read_json
from regraft.core.progress import log, printable, to_stdout
from regraft.core.tokens import Chat
from regraft.data.chats import read_chat
from regraft.generation.policy import Policy, SeededDecoding, prompt_seeds
from regraft.inference.loading import ModelRequest
from regraft.models.options import LoadOptions


class ChatOptions(LoadOptions):
    system: str | None = Field(None, description="A system prompt.")
    tools: str | None = Field(None, description="A JSON file of tools. After a call, you type its result.")
    rollout: SeededDecoding = SeededDecoding()


def chat(name: str, assignments: Sequence[str]) -> None:
    request = ModelRequest(name, assignments, lambda kind: ChatOptions)
    if (kind := request.kind.model_type.kind) != "policy":
        raise SettingsError(f"chat needs a language model, and this one is of task={kind}.")
    options = request.options
    tools = read_json(Path(options.tools).expanduser()) if options.tools else None
    model, calls = request.open(), list[dict[str, Any]]()
    opening: Chat = [{"role": "system", "content": options.system}] if options.system else []
    messages = list(opening)
    log.info("Type a message. /new begins again, and Ctrl-D ends.")
    while (line := _ask(f"{calls[0]['function']['name']} gives> " if calls else "> ")) is not None:
        if line.strip() == "/new":
            messages, calls = list(opening), []
        elif calls:
            call = calls.pop(0)
            tool_name = call["function"]["name"]
            messages.append({"role": "tool", "name": tool_name, "tool_call_id": call["id"], "content": line})
        elif line.strip():
            messages.append({"role": "user", "content": line})
        if messages and messages[-1]["role"] in ("user", "tool") and not calls:
            try:
                messages.append(_reply(model, read_chat(messages, tools), options.rollout))
                calls = list(messages[-1].get("tool_calls", ()))
            except DataError as error:
                if not sys.stdin.isatty():
                    raise
                log.warning("%s /new begins again.", error)
                messages.pop()


def _ask(prompt: str) -> str | None:
    try:
        return input(prompt if sys.stdin.isatty() else "")
    except EOFError:
        return None


def _reply(model: Policy, chat: Chat, decoding: SeededDecoding) -> dict[str, Any]:
    """Sample the next message, and print it as its tokens come."""
    [prompt], shown = model.dialogues.prompts([chat]), ""
    [request] = model.requests([prompt], decoding, prompt_seeds([chat], model.seed_or_new(decoding.seed)))

    def show(is_done: bool) -> dict[str, Any]:
        nonlocal shown
        text = model.decode_completion(prompt.ids, request.sample.ids, decoding.stop, is_reply=True, is_done=is_done)
        message = model.reader.message(chat, text, is_done=is_done)
        calls = (call["function"] for call in message.get("tool_calls", ()))
        lines = [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False, default=str)})" for call in calls]
        thought = f"Thinking: {message['reasoning_content']}" if message.get("reasoning_content") else ""
        text = "\n\n".join(filter(None, [thought, message["content"], *lines]))
        with to_stdout():
            print(printable(text[len(shown) :]), end="\n" if is_done else "")
        shown = max(shown, text, key=len)
        return message

    request.on_token = lambda: None if request.is_done else show(is_done=False)
    [sample] = model.new_sampler().sample([request])
    message = show(is_done=True)
    if not sample.ended:
        is_full = len(request.tokens.ids) == model.dialogues.max_decoder_length
        log.warning("The reply is unfinished: %s.", "the context is full" if is_full else "see rollout.max_new_tokens")
    return message
