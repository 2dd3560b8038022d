"""The answer to one request, in OpenAI's form: sent whole at its end, or piece by piece as tokens come."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar

from regraft.core.tokens import Chat, common_prefix
from regraft.data.chats import ends_in_prefill
from regraft.generation.policy import Policy
from regraft.generation.sampling import Request, Sample
from regraft.inputs.tool_calls import strip_partial_marker
from regraft.serve.routes.base import Client

LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class Answer(ABC):
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # What it is called when whole, and what a piece is.

    def __init__(self, model: Policy, name: str, client: Client, requests: list[Request], stops: Sequence[str]) -> None:
        self.model, self.client, self.body, self.requests, self.stops = model, client, client.body, requests, stops
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        self._choices: dict[int, dict[str, Any]] = {}
        self._sent: list[dict[str, str]] = [{} for _ in requests]
        for index, request in enumerate(requests):
            request.has_ended = partial(self._after_token, index, request.has_ended)

    @abstractmethod
    def choice(self, index: int, is_done: bool, start: int) -> dict[str, Any]:
        """What is new of one row. `start` is the place of its first token that was not sent."""

    def text(self, request: Request, is_done: bool, is_reply: bool) -> str:
        """An unfinished one lacks half a character, and what could grow into a stop text."""
        text = self.model.decode_completion(request.prompt, request.sample.ids, self.stops, is_reply)
        return text if is_done else strip_partial_marker(text.rstrip("\ufffd"), self.stops)

    def unsent(self, index: int, key: str, text: str) -> str:
        sent = self._sent[index].get(key, "")
        self._sent[index][key] = max(sent, text, key=len)
        return text[common_prefix(sent, text) :]

    def spelled(self, token: int) -> str:
        decode, anchor = self.model.backbone.tokenizer.decode, self.requests[0].prompt[0]
        return str(decode([anchor, token])).removeprefix(decode([anchor]))  # With any space that it begins with.

    def _after_token(self, index: int, has_ended: Callable[[Sample], bool], sample: Sample) -> bool:
        try:
            return self.client.is_gone or self._send_news(index, has_ended, sample)
        except Exception as error:  # So that it fails alone, and not with its whole batch.
            self.client.send(error)
            self.client.is_gone = True
            return True

    def _send_news(self, index: int, has_ended: Callable[[Sample], bool], sample: Sample) -> bool:
        request, streams = self.requests[index], self.body.stream
        sample.ended = has_ended(sample)
        if request.is_done or streams:
            start = len(sample.ids) - 1 if streams else 0
            reason = sample.finish_reason if request.is_done else None
            choice = {"index": index, "finish_reason": reason, **self.choice(index, request.is_done, start)}
            if self.body.return_token_ids:
                choice |= {"token_ids": sample.ids[start:], "prompt_token_ids": None if start else request.prompt}
            if streams:
                self._stream({"choices": [choice]})
            if request.is_done:
                self._choices[index] = choice
        if len(self._choices) == len(self.requests):
            self._finish()
        return sample.ended

    def _finish(self) -> None:
        read = sum(len(request.prompt) for request in self.requests[:: self.body.n])
        made = sum(len(request.sample.ids) for request in self.requests)
        usage = {"usage": {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}}
        if self.body.stream:
            if self.body.stream_options.include_usage:
                self._stream({"choices": [], **usage})
            self.client.send("data: [DONE]\n\n")
        else:
            choices = [self._choices[index] for index in sorted(self._choices)]
            self.client.send(self._head | {"object": self.objects[0], "choices": choices, **usage})
        self.client.send(None)

    def _stream(self, event: dict[str, Any]) -> None:
        self.client.send(f"data: {json.dumps(self._head | {'object': self.objects[1]} | event)}\n\n")


class ChatAnswer(Answer):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    chat: Chat

    def choice(self, index: int, is_done: bool, start: int) -> dict[str, Any]:
        request, body = self.requests[index], self.body
        text = self.text(request, is_done, not ends_in_prefill(self.chat))
        found = self.model.reader.message(self.chat, text, bool(body.tools) and body.tool_choice != "none", is_done)
        texts = {key: self.unsent(index, key, found[key]) for key in ("content", "reasoning_content") if key in found}
        message: dict[str, Any] = ({} if start else {"role": "assistant"}) | texts
        choice = {"delta" if body.stream else "message": message, "logprobs": self._logprobs(request.sample, start)}
        if calls := found.get("tool_calls"):
            message["content"] = message["content"] or ("" if body.stream else None)
            message["tool_calls"] = [
                _as_text(call) | ({"index": n} if body.stream else {}) for n, call in enumerate(calls)
            ]
        return choice | ({"finish_reason": "tool_calls"} if calls else {})

    def _logprobs(self, sample: Sample, start: int) -> dict[str, Any] | None:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            text = self.spelled(token)
            return {
                "token": text,
                "logprob": max(logprob, LEAST_LOGPROB),
                "bytes": None if "\ufffd" in text else [*text.encode()],
            }

        def at(place: int) -> dict[str, Any]:
            others = [entry(*own) for own in sample.alternatives[place]] if sample.alternatives else []
            return entry(sample.ids[place], sample.full_logprobs[place]) | {"top_logprobs": others}

        end = len(sample.ids) - (sample.ids[-1] in self.model.end_tokens)
        return {"content": list(map(at, range(start, end)))} if self.body.logprobs else None


class TextAnswer(Answer):
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")

    def choice(self, index: int, is_done: bool, start: int) -> dict[str, Any]:
        request, logprobs = self.requests[index], None
        if self.body.logprobs is not None:
            sample = request.sample
            tokens, before = list(map(self.spelled, sample.ids[start:])), len(self._sent[index].get("text", ""))
            others = [{self.spelled(i): max(p, LEAST_LOGPROB) for i, p in own} for own in sample.alternatives[start:]]
            logprobs = {
                "tokens": tokens,
                "token_logprobs": sample.full_logprobs[start:],
                "top_logprobs": others or None,
            }
            logprobs["text_offset"] = [*accumulate(map(len, tokens[:-1]), initial=before)]
        return {"text": self.unsent(index, "text", self.text(request, is_done, False)), "logprobs": logprobs}


def _as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {
        "function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}
    }
