"""The HTTP routes of policies."""

import secrets
from collections import deque
from collections.abc import Callable
from typing import Any

from regraft.chats import is_begun, read_chat
from regraft.engine.sampling import Request
from regraft.errors import DataError, SettingsError
from regraft.policy.answers import ChatAnswer, TextAnswer
from regraft.policy.bodies import ChatBody, TextBody
from regraft.policy.model import Decoding, Policy, own_seeds
from regraft.tasks.routes import Body, Client, Generating
from regraft.tokens import Chat, Tokens


class Completions(Generating):
    routes, body, field = ("/v1/chat/completions", "/v1/completions"), ChatBody, "messages"
    model: Policy

    def form(self, route: str) -> tuple[type[Body], str]:
        return (self.body, self.field) if route == self.routes[0] else (TextBody, "prompt")

    def count(self, body: ChatBody | TextBody) -> int:
        return max(body.n, len(body.messages)) if isinstance(body, ChatBody) else body.n * len(body.prompt)

    def start(self, client: Client) -> list[Request]:
        body = client.body
        asked = body.model_dump(include={"temperature", "top_p", "top_k", "min_p", "stop"})
        asked["max_new_tokens"] = getattr(body, "max_completion_tokens", None) or body.max_tokens
        decoding = Decoding.parse(dict(self.options.rollout) | {k: own for k, own in asked.items() if own is not None})
        prompts = [self._chat(body)] if isinstance(body, ChatBody) else body.prompt
        encoded = [self._tokens(prompt, decoding) for prompt in prompts]
        seed = secrets.randbits(63) if body.seed is None else body.seed % (1 << 64)
        seeds = own_seeds((prompt for prompt in prompts for _ in range(body.n)), seed)
        alternatives = body.top_logprobs if isinstance(body, ChatBody) else body.logprobs or 0
        requests = self.model.requests([own for own in encoded for _ in range(body.n)], decoding, seeds, alternatives)
        if isinstance(body, ChatBody):
            ChatAnswer(self.model, self.name, client, requests, decoding.stop).chat = prompts[0]
        else:
            TextAnswer(self.model, self.name, client, requests, decoding.stop)
        client.send(sum(own.cut for own in encoded))
        return requests

    def run(self, waiting: Callable[[], deque[Request]]) -> None:
        self.model.sampler.serve(waiting)

    def _chat(self, body: ChatBody) -> Chat:
        if body.top_logprobs and not body.logprobs:
            raise SettingsError("top_logprobs needs logprobs to be true.")
        if body.tools and body.tool_choice == "auto" and not body.parallel_tool_calls:
            raise SettingsError("parallel_tool_calls=false is not supported: the model decides how many it makes.")
        options = body.chat_template_kwargs | body.model_dump(include={"reasoning_effort"}, exclude_none=True)
        if body.reasoning_effort and "reasoning_effort" not in self.model.dialogues.template.source:
            raise SettingsError("reasoning_effort has no effect with this model's chat template.")
        chat = read_chat(body.messages, body.tools if body.tool_choice == "auto" else None, options)
        if body.continue_final_message not in (None, is_begun(chat)) or body.add_generation_prompt == is_begun(chat):
            raise DataError("A last message of the assistant is always continued, and any other is always answered.")
        return chat

    def _tokens(self, prompt: Any, decoding: Decoding) -> Tokens:
        if isinstance(prompt, str) or isinstance(prompt[0], dict):
            return self.model.dialogues.prompts([prompt], decoding.max_new_tokens)[0]
        size, limit = self.model.engine.trunk.vocabulary, self.model.max_length
        if not all(0 <= token < size for token in prompt):
            raise DataError(f"Token ids must be from 0 to {size - 1}.")
        if len(prompt) >= limit:
            raise DataError(f"{len(prompt)} token ids leave no room within model.max_length={limit}.")
        return Tokens(tuple(prompt))
