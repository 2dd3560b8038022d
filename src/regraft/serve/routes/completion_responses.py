"""The response to one request, in OpenAI's form: sent whole at its end, or streamed as tokens come."""

import asyncio
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar

import xxhash
from starlette.responses import Response

from regraft.core.media import vocabulary_ids
from regraft.core.tokens import common_prefix
from regraft.data.chats import ends_in_prefill
from regraft.generation.policy import Policy
from regraft.generation.sampling import Sample, SampleRequest, Seed
from regraft.serve.routes.echo import score_prompts

MIN_LOGPROB = -9999.0  # JSON has no infinity.


class Ticket:
    """One HTTP request. The model's thread sends events through it to the event loop."""

    model: Policy  # The route sets this, `rows` and `prompts` when it starts the request.
    weight_version: str

    def __init__(self, body: Any) -> None:
        self.body, self.is_cancelled, self.is_answered = body, False, False
        self.rows: list[SampleRequest] = []  # One for each choice.
        self.prompts: list[Any] = []  # As they were read: one chat, or texts and lists of token ids.
        self._events: asyncio.Queue[Any] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def send(self, event: dict[str, Any] | Response | str | Exception | None) -> None:
        """Send a whole response, or an error. A stream is "" to begin, server-sent events, and None to end."""
        self.is_answered = not isinstance(event, str)
        if not self.is_cancelled:
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def receive(self) -> Any:
        if isinstance(event := await self._events.get(), Exception):
            raise event
        return event


class CompletionResponse(ABC):
    """Builds a ticket's response as its rows are sampled: a chunk per token if streaming, else one at the end."""

    id_prefix: ClassVar[str]
    object_type: ClassVar[str]
    chunk_type: ClassVar[str]

    def __init__(self, ticket: Ticket, model_name: str, stops: Sequence[str]) -> None:
        self.ticket, self.model, self.body, self.rows = ticket, ticket.model, ticket.body, ticket.rows
        self.prompts, self.stops = ticket.prompts, stops
        self._anchor = vocabulary_ids(self.rows[0].prompt.ids)[0]
        self.header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}
        self._finished_choices: dict[int, dict[str, Any]] = {}
        self._sent_texts: list[dict[str, str]] = [{} for _ in self.rows]
        for index, row in enumerate(self.rows):
            row.on_token = partial(self._on_token, index)

    @abstractmethod
    def choice(self, index: int, start: int) -> dict[str, Any]:
        """The text and logprobs of `choices[index]`, from token `start` on. Earlier tokens were already streamed."""

    def text(self, row: SampleRequest, is_reply: bool) -> str:
        return self.model.decode_completion(row.prompt.ids, row.sample.ids, self.stops, is_reply, row.is_done)

    def take_delta(self, index: int, key: str, text: str) -> str:
        sent = self._sent_texts[index].get(key, "")
        self._sent_texts[index][key] = max(sent, text, key=len)
        return text[common_prefix(sent, text) :]

    def token_text(self, token: int) -> str:
        """A token's text, decoded after another token so that a leading space is kept."""
        decode, anchor = self.model.backbone.tokenizer.decode, self._anchor
        return str(decode([anchor, token])).removeprefix(decode([anchor]))

    def _on_token(self, index: int) -> None:
        try:
            if not self.ticket.is_cancelled and (self.body.stream or self.rows[index].is_done):
                self._send_choice(index)
        except Exception as error:  # Fail only this request, not the rest of its batch.
            self.ticket.send(error)
            self.ticket.is_cancelled = True
        self.rows[index].cancelled = self.ticket.is_cancelled

    def _send_choice(self, index: int) -> None:
        row = self.rows[index]
        start = max(len(row.sample.ids) - 1, 0) if self.body.stream else 0
        finish_reason = row.sample.finish_reason if row.is_done else None
        choice = {"index": index, "finish_reason": finish_reason, **self.choice(index, start)}
        if self.body.return_token_ids:
            choice |= {
                "token_ids": row.sample.ids[start:],
                "prompt_token_ids": None if start else self._prompt_ids(row),
            }
        if self.body.return_weight_versions and row.is_done:
            choice["weight_versions"] = [
                {"version": self.ticket.weight_version, "start": 0, "end": len(row.sample.ids)}
            ]
        if self.body.stream:
            self.send_delta(choice)
        if row.is_done:
            self._finished_choices[index] = choice
        if len(self._finished_choices) == len(self.rows):
            n_prompt = sum(len(self._prompt_ids(row)) for row in self.rows[:: self.body.n])
            choices = [self._finished_choices[index] for index in range(len(self.rows))]
            self.finish(choices, n_prompt, sum(len(row.sample.ids) for row in self.rows))

    def _prompt_ids(self, row: SampleRequest) -> list[int]:
        """For an encoder-decoder, its source and any start of the reply that the client gave."""
        source = () if row.prompt.source is None else row.prompt.source.ids
        return vocabulary_ids(source + row.prompt.ids[len(self.model.dialogues.decoder_prompt) :])

    def send_delta(self, choice: dict[str, Any]) -> None:
        self._send_chunk({"choices": [choice]})

    def finish(self, choices: list[dict[str, Any]], n_prompt: int, n_sampled: int) -> None:
        usage = {"prompt_tokens": n_prompt, "completion_tokens": n_sampled, "total_tokens": n_prompt + n_sampled}
        if self.body.stream:
            if self.body.stream_options.include_usage:
                self._send_chunk({"choices": [], "usage": usage})
            self.ticket.send("data: [DONE]\n\n")
            self.ticket.send(None)
        else:
            self.ticket.send(self.header | {"object": self.object_type, "choices": choices, "usage": usage})

    def _send_chunk(self, chunk: dict[str, Any]) -> None:
        self.ticket.send(f"data: {json.dumps(self.header | {'object': self.chunk_type} | chunk)}\n\n")


class ChatResponse(CompletionResponse):
    id_prefix, object_type, chunk_type = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def choice(self, index: int, start: int) -> dict[str, Any]:
        row, body, chat = self.rows[index], self.body, self.prompts[0]
        text, may_call = self.text(row, not ends_in_prefill(chat)), bool(body.tools) and body.tool_choice != "none"
        parsed = self.model.reader.message(chat, text, may_call, row.is_done)
        message: dict[str, Any] = {} if start else {"role": "assistant"}
        for key in ("content", "reasoning_content"):
            if key in parsed:
                message[key] = self.take_delta(index, key, parsed[key])
        choice: dict[str, Any] = {"delta" if body.stream else "message": message}
        choice["logprobs"] = self._logprobs(row.sample, start) if body.logprobs else None
        if calls := [_as_sent(call, (*row.seed, i)) for i, call in enumerate(parsed.get("tool_calls", ()))]:
            message["content"] = message["content"] or ("" if body.stream else None)
            message["tool_calls"] = [call | {"index": i} for i, call in enumerate(calls)] if body.stream else calls
            choice["finish_reason"] = "tool_calls"
        return choice

    def _logprobs(self, sample: Sample, start: int) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            text = self.token_text(token)
            utf8 = None if "\ufffd" in text else list(text.encode())
            return {"token": text, "logprob": max(logprob, MIN_LOGPROB), "bytes": utf8}

        content, end = [], len(sample.ids) - 1 if sample.ids[-1] in self.model.end_tokens else len(sample.ids)
        for position in range(start, end):
            top = [entry(*pair) for pair in sample.top_logprobs[position]] if sample.top_logprobs else []
            content.append(entry(sample.ids[position], sample.full_logprobs[position]) | {"top_logprobs": top})
        return {"content": content}


class TextResponse(CompletionResponse):
    id_prefix, object_type, chunk_type = "cmpl", "text_completion", "text_completion"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.body.echo and self.body.logprobs is not None:
            self._prompt_scores = score_prompts(self.model, [row.prompt for row in self.rows], self.body.logprobs)

    def choice(self, index: int, start: int) -> dict[str, Any]:
        row, echoed, logprobs = self.rows[index], self._echoed(index) if self.body.echo else "", None
        if self.body.logprobs is not None:
            logprobs = self._logprobs(row.sample, start, len(self._sent_texts[index].get("text", echoed)))
            if self.body.echo and not start:  # The first token has no logprob.
                first = self.model.backbone.tokenizer.decode(row.prompt.ids[:1])
                scores = self._logprobs(self._prompt_scores[row.prompt], 0, len(first))
                heads = {"tokens": first, "token_logprobs": None, "top_logprobs": None, "text_offset": 0}
                logprobs = {key: [head, *scores[key], *logprobs[key]] for key, head in heads.items()}
            if not self.body.logprobs:
                logprobs["top_logprobs"] = None
        return {"text": self.take_delta(index, "text", echoed + self.text(row, is_reply=False)), "logprobs": logprobs}

    def _echoed(self, index: int) -> str:
        prompt = self.prompts[index // self.body.n]
        return prompt if isinstance(prompt, str) else str(self.model.backbone.tokenizer.decode(prompt))

    def _logprobs(self, sample: Sample, start: int, offset: int) -> dict[str, Any]:
        tokens = list(map(self.token_text, sample.ids[start:]))
        top = [
            {self.token_text(token): max(logprob, MIN_LOGPROB) for token, logprob in pairs}
            for pairs in sample.top_logprobs[start:]
        ]
        return {
            "tokens": tokens,
            "token_logprobs": [max(logprob, MIN_LOGPROB) for logprob in sample.full_logprobs[start:]],
            "top_logprobs": top,
            "text_offset": list(accumulate(map(len, tokens), initial=offset))[:-1],
        }


def _as_sent(call: dict[str, Any], seed: Seed) -> dict[str, Any]:
    """Its id comes from the seed, since some templates write it into the next prompt."""
    call_id = xxhash.xxh3_64_hexdigest(repr(seed).encode())[:9]
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"id": call_id, "function": call["function"] | {"arguments": arguments}}
