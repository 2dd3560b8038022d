"""The HTTP routes of policies."""

import secrets
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from regraft.core.errors import DataError, SettingsError
from regraft.core.tokens import Chat, Tokens
from regraft.data.chats import ends_in_prefill, read_chat
from regraft.generation.policy import Decoding, Policy, prompt_seeds
from regraft.generation.sampling import Request
from regraft.serve.routes.base import Body, Client, Generating
from regraft.serve.routes.completion_requests import ChatBody, LoadBody, TextBody, UnloadBody
from regraft.serve.routes.completion_responses import ChatAnswer, TextAnswer
from regraft.serve.routes.loaded_adapters import LoadedAdapters

ADAPTER_ROUTES: dict[str, type[Body]] = {"/v1/load_lora_adapter": LoadBody, "/v1/unload_lora_adapter": UnloadBody}


class Completions(Generating):
    routes: tuple[str, ...] = ("/v1/chat/completions", "/v1/completions")
    body, field = ChatBody, "messages"
    model: Policy

    def __init__(self, model: Policy, name: str, options: Any) -> None:
        super().__init__(model, name, options)
        self._adapters = LoadedAdapters(model, name, options.serve.adapters) if options.serve.adapters else None
        self.routes += tuple(ADAPTER_ROUTES if self._adapters else ())
        self._asked = model  # By the request that started last, whose rows are those that wait.

    def names(self) -> list[str]:
        return list(self._adapters.models) if self._adapters else [self.name]

    def form(self, route: str) -> tuple[type[Body], str]:
        if route in ADAPTER_ROUTES:
            return ADAPTER_ROUTES[route], "lora_name"
        return (self.body, self.field) if route == self.routes[0] else (TextBody, "prompt")

    def count(self, body: ChatBody | TextBody | UnloadBody) -> int:
        if isinstance(body, UnloadBody):
            return 1
        return max(body.n, len(body.messages)) if isinstance(body, ChatBody) else body.n * len(body.prompt)

    def start(self, client: Client) -> list[Request]:
        body = client.body
        if isinstance(body, UnloadBody):
            self._change_adapters(client)
            return []
        model, name = (self._adapters.find(body.model), body.model) if self._adapters else (self.model, None)
        asked = body.model_dump(include={"temperature", "top_p", "top_k", "min_p", "stop"})
        asked["max_new_tokens"] = getattr(body, "max_completion_tokens", None) or body.max_tokens
        decoding = Decoding.parse(dict(self.options.rollout) | {k: own for k, own in asked.items() if own is not None})
        prompts = [self._chat(body)] if isinstance(body, ChatBody) else body.prompt
        encoded = [self._tokens(prompt) for prompt in prompts]
        seed = secrets.randbits(63) if body.seed is None else body.seed % (1 << 64)
        seeds = prompt_seeds((prompt for prompt in prompts for _ in range(body.n)), seed)
        alternatives = body.top_logprobs if isinstance(body, ChatBody) else body.logprobs or 0
        rows = [own for own in encoded for _ in range(body.n)]
        requests = self.model.requests(rows, decoding, seeds, alternatives, body.stop_token_ids)
        if isinstance(body, ChatBody):
            ChatAnswer(self.model, name or self.name, client, requests, decoding.stop).chat = prompts[0]
        else:
            TextAnswer(self.model, name or self.name, client, requests, decoding.stop)
        client.send(0)  # No prompt is cut.
        self._asked = model
        return requests

    def run(self, waiting: Callable[[], deque[Request]]) -> None:
        """A batch is of one model. Requests keep their order, so one for another model waits until it has ended."""

        def waiting_for(model: Policy) -> deque[Request]:
            rows = waiting()
            return rows if self._asked is model else deque()

        while waiting():
            self._asked.sampler.serve(partial(waiting_for, self._asked))

    def _change_adapters(self, client: Client) -> None:
        assert self._adapters is not None
        if isinstance(body := client.body, LoadBody):
            self._adapters.load(body.lora_name, body.lora_path, body.load_inplace)
        else:
            self._adapters.unload(body.lora_name)
        for event in (0, {"lora_name": body.lora_name, "loaded": isinstance(body, LoadBody)}, None):
            client.send(event)

    def _chat(self, body: ChatBody) -> Chat:
        if body.top_logprobs and not body.logprobs:
            raise SettingsError("top_logprobs needs logprobs to be true.")
        if body.tools and body.tool_choice == "auto" and not body.parallel_tool_calls:
            raise SettingsError("parallel_tool_calls=false is not supported: the model decides how many it makes.")
        options = body.chat_template_kwargs | body.model_dump(include={"reasoning_effort"}, exclude_none=True)
        if body.reasoning_effort and "reasoning_effort" not in self.model.dialogues.template.source:
            raise SettingsError("reasoning_effort has no effect with this model's chat template.")
        chat = read_chat(body.messages, body.tools if body.tool_choice == "auto" else None, options)
        if body.continue_final_message not in (
            None,
            ends_in_prefill(chat),
        ) or body.add_generation_prompt == ends_in_prefill(chat):
            raise DataError("A last message of the assistant is always continued, and any other is always answered.")
        return chat

    def _tokens(self, prompt: Any) -> Tokens:
        if isinstance(prompt, str) or isinstance(prompt[0], dict):
            return self.model.dialogues.prompts([prompt])[0]
        size, limit = self.model.engine.trunk.vocab_size, self.model.max_length
        if not all(0 <= token < size for token in prompt):
            raise DataError(f"Token ids must be from 0 to {size - 1}.")
        if len(prompt) >= limit:
            raise DataError(f"{len(prompt)} token ids leave no room for a reply in the context of {limit:,} tokens.")
        return Tokens(tuple(prompt))
