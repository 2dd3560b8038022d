"""`chat`: a conversation in the terminal."""

import json
import mimetypes
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

from regraft.core.errors import DataError, SettingsError
from regraft.core.files import read_json
from regraft.core.media import KINDS, NOUNS, Media, MediaKind
from regraft.core.progress import log, printable, to_stdout
from regraft.core.tokens import Chat
from regraft.data.cells import BadRow
from regraft.data.chats import read_chat
from regraft.data.media.cells import read_media
from regraft.data.media.chats import with_content
from regraft.data.sources import is_path
from regraft.generation.policy import Policy, prompt_seeds
from regraft.generation.settings import SeededDecoding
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
    messages, attached = list(opening), list[Media]()
    attaching = " /attach FILE adds to the next message." if model.backbone.media_kinds else ""
    log.info("Type a message.%s /new begins again, and Ctrl-D ends.", attaching)
    while (line := _ask(f"{calls[0]['function']['name']} gives> " if calls else "> ")) is not None:
        command, _, argument = line.strip().partition(" ")
        if command == "/attach":
            try:
                attached.append(_read_attachment(argument.strip(), model.backbone.media_kinds))
            except BadRow as problem:
                if not sys.stdin.isatty():
                    raise DataError(f"{problem}.") from None
                log.warning("%s.", problem)
            continue
        if line.strip() == "/new":
            messages, calls = list(opening), []
        elif calls:
            call = calls.pop(0)
            result = {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"]}
            messages.append(with_content(result, [*attached, line]))
        elif line.strip() or attached:
            messages.append(with_content({"role": "user"}, [*attached, line]))
        attached = []
        if messages and messages[-1]["role"] in ("user", "tool") and not calls:
            try:
                messages.append(_reply(model, read_chat(messages, tools), options.rollout))
                calls = list(messages[-1].get("tool_calls", ()))
            except DataError as error:
                if not sys.stdin.isatty():
                    raise
                log.warning("%s /new begins again.", error)
                messages.pop()
    if attached:
        log.warning("No message followed /attach, so nothing was sent.")


def _read_attachment(name: str, kinds: Sequence[MediaKind]) -> Media:
    if not is_path(name):
        with suppress(ValueError):  # A terminal quotes the name of a file that is dropped on it.
            [name] = shlex.split(name)
    guessed = (mimetypes.guess_type(name)[0] or "").partition("/")[0]
    kind = next((kind for kind in KINDS if kind == guessed), kinds[0] if kinds else "image")
    if kind not in kinds:
        raise BadRow(f"This model takes no {NOUNS[kind]}s")
    if (media := read_media(name, kind, "/attach", Path())) is None:
        raise BadRow("/attach needs the name of a file")
    return replace(media, source=media.read_bytes())  # Later turns need it too, whatever becomes of the file.


def _ask(prompt: str) -> str | None:
    try:
        return input(prompt if sys.stdin.isatty() else "")
    except EOFError:
        return None


def _reply(model: Policy, chat: Chat, decoding: SeededDecoding) -> dict[str, Any]:
    """Sample the next message, and print it as its tokens come."""
    [prompt], shown = model.dialogues.prompts([chat]), ""
    seeds = prompt_seeds([chat], model.seed_or_new(decoding.seed))
    [request] = model.requests([prompt], decoding, seeds, grammars=model.grammars([chat], decoding))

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
