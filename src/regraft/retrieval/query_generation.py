"""Queries that a language model writes for documents, in this process or on an OpenAI-compatible server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import xxhash

from regraft.core.errors import DataError
from regraft.core.progress import track
from regraft.core.tokens import Dialogue
from regraft.data.store import chunks, content_hash
from regraft.generation.openai_api import api_url, ask, is_url, only_model
from regraft.generation.policy import Policy
from regraft.models.by_name import locate, open_frozen
from regraft.models.load_plan import Placement
from regraft.retrieval.mining import MineOptions
from regraft.retrieval.vector_cache import DiskCache

KEY_VARIABLE = "REGRAFT_QUERIES_API_KEY"  # REGRAFT_API_KEY is for the user's own servers, and this may be anyone's.
DOCUMENT_CHARACTERS, TOKENS, TEMPERATURE = 2000, 48, 0.7
SERVER_TOKENS = 1024  # A server's model may reason first.
BATCH_SIZE = 16
PROBE = "Write one short question about anything you like."
DECORATION = re.compile(r"^([\s*\"'#>•]|- |\d{1,2}[.)] |(search )?(query|question)\**:)*|[\s*\"']*$", re.IGNORECASE)
PREAMBLE = re.compile(r".*:|(sure|certainly|of course|okay)[!,.].*|", re.IGNORECASE)


class QueryGenerator:
    """Replies are cached on disk, so a command that fails or is stopped need not pay for them again.

    A server does not say which weights it has. So its replies are kept only until the command has finished, and are
    used again only if it still gives the same greedy reply to a probe.
    """

    def __init__(self, options: MineOptions, placement: Placement) -> None:
        name, world = str(options.queries), placement.world
        self.prompt, self.seed = str(options.queries_prompt), options.seed or 0
        self._world, self._policy = world, None
        if is_url(name):
            self._url = api_url(name)
            find_name = partial(only_model, self._url, KEY_VARIABLE, "queries_model=NAME")
            self._server_model = options.queries_model or world.on_main(find_name)
            probe_reply = world.on_main(partial(self._ask_server, 0, [{"role": "user", "content": PROBE}], 0))
            identity: list[object] = [self._url, self._server_model, probe_reply]
        else:
            source = locate(name)
            self._policy = open_frozen(Policy, source, placement, "queries")
            identity = [source.files_identity, self._policy.backbone.precision, TOKENS, TEMPERATURE]
        self.cache = DiskCache(world, f"queries-{content_hash(identity)}")

    def __call__(self, documents: list[str], counts: list[int]) -> list[list[str]]:
        """For each document, up to its count of distinct queries."""
        queries: list[list[str]] = [[] for _ in documents]
        with track("Writing queries", sum(counts)) as advance:
            for draw in range(max(counts)):
                seed = self.seed * 1000 + draw
                for indices in chunks((i for i, count in enumerate(counts) if count > draw), BATCH_SIZE):
                    prompts = [self._prompt_for(documents[i][:DOCUMENT_CHARACTERS]) for i in indices]
                    keys = [xxhash.xxh3_128_digest(json.dumps([seed, prompt]).encode()) for prompt in prompts]
                    replies = self.cache.get_or_compute(keys, prompts, partial(self._generate, seed))
                    for index, reply in zip(indices, replies, strict=True):
                        if (query := _query_in(reply.decode())) and query not in queries[index]:
                            queries[index].append(query)
                    advance(len(indices), "")
        return queries

    def finish(self) -> None:
        """Call this once the rows are written."""
        if self._policy is None and self._world.is_main:
            self.cache.path.unlink(missing_ok=True)

    def _prompt_for(self, document: str) -> str:
        """The prompt with as much of the document's start as a local model has room for."""
        prompt = self.prompt.replace("{text}", document)
        if self._policy is not None and document:
            try:
                self._policy.dialogues.prompts([_as_input(self._policy, prompt)])
            except DataError:
                return self._prompt_for(document[: len(document) * 3 // 4])
        return prompt

    def _generate(self, seed: int, prompts: list[str]) -> list[bytes]:
        if self._policy is not None:
            inputs = [_as_input(self._policy, prompt) for prompt in prompts]
            replies = self._policy.generate(inputs, max_new_tokens=TOKENS, temperature=TEMPERATURE, seed=seed)
        else:
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
            with ThreadPoolExecutor(BATCH_SIZE) as pool:
                replies = self._world.on_main(lambda: list(pool.map(partial(self._ask_server, seed), chats)))
        return [reply.encode(errors="replace") for reply in replies]

    def _ask_server(self, seed: int, chat: list[dict[str, str]], temperature: float = TEMPERATURE) -> str:
        settings = {"model": self._server_model, "temperature": temperature, "seed": seed, "max_tokens": SERVER_TOKENS}
        url, body = f"{self._url}/chat/completions", settings | {"messages": chat}
        return str(ask(url, body, KEY_VARIABLE, lambda response: response["choices"][0]["message"]["content"] or ""))


def _as_input(policy: Policy, prompt: str) -> Dialogue:
    """A chat, except for an encoder-decoder with no chat template, which was trained on bare texts."""
    is_bare = policy.dialogues.has_sources and not policy.backbone.tokenizer.chat_template
    return prompt if is_bare else [{"role": "user", "content": prompt}]


def _query_in(reply: str) -> str:
    """The first line after any reasoning or preamble, without bullets, quotes or a label."""
    lines = (DECORATION.sub("", line) for line in re.sub(r"(?s)<think>.*?(</think>|$)", "", reply).splitlines())
    return next((line for line in lines if not PREAMBLE.fullmatch(line)), "")
