"""Queries that a language model writes for documents: here, or behind an OpenAI-compatible server."""

import json
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPException
from typing import Any

import xxhash

from regraft.core.errors import ServerError, SettingsError, summarize
from regraft.core.progress import track
from regraft.data.store import chunks
from regraft.generation.client import FIRST_PAUSE, Refused, call
from regraft.generation.policy import Policy
from regraft.models.by_name import locate, open_frozen
from regraft.models.load_plan import Placement
from regraft.retrieval.mining import MineOptions, is_url
from regraft.retrieval.vector_cache import DiskCache

KEY_VARIABLE = "REGRAFT_QUERIES_API_KEY"  # REGRAFT_API_KEY is for the user's own servers, and this may be anyone's.
DOCUMENT_CHARACTERS, TOKENS, TEMPERATURE = 2000, 48, 0.7
SERVER_TOKENS = 1024  # Its model may think first.
AT_ONCE, TIMEOUT, RETRIES = 16, 120, 4
DRESSING = re.compile(r"^([\s*\"'#>•]|- |\d{1,2}[.)] |(search )?(query|question)\**:)*|[\s*\"']*$", re.IGNORECASE)
PREAMBLE = re.compile(r".*:|(sure|certainly|of course|okay)[!,.].*|", re.IGNORECASE)

Write = Callable[[list[str], int], list[str]]  # From prompts and a seed, a reply to each.


class QueryGenerator:
    """What it writes is kept in the cache, so a command that fails or is stopped has not paid in vain."""

    def __init__(self, options: MineOptions, placement: Placement) -> None:
        name, world = str(options.queries), placement.world
        self.prompt, self.seed = str(options.queries_prompt), options.seed or 0
        if is_url(name):
            url = name.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1"
            model = options.queries_model or world.on_main(partial(_only_model, url))
            self.write: Write = lambda prompts, seed: world.on_main(partial(_on_server, url, model, prompts, seed))
            identity = f"{url} {model}"
        else:
            source = locate(name)
            self.write = partial(_here, open_frozen(Policy, source, placement, "queries"))
            identity = f"{source.name} {source.fingerprint}"
        self.cache = DiskCache(world, "queries-" + xxhash.xxh3_128_hexdigest(identity.encode(errors="replace")))

    def __call__(self, documents: list[str], counts: list[int]) -> list[list[str]]:
        found: list[dict[str, None]] = [{} for _ in documents]
        with track("Writing queries", sum(counts)) as advance:
            for turn in range(max(counts)):
                seed = self.seed * 1000 + turn
                for numbers in chunks((i for i, count in enumerate(counts) if count > turn), AT_ONCE):
                    prompts = [self.prompt.replace("{text}", documents[i][:DOCUMENT_CHARACTERS]) for i in numbers]
                    keys = [xxhash.xxh3_128_digest(json.dumps([seed, own]).encode()) for own in prompts]
                    replies = self.cache.get_or_compute(
                        dict(zip(keys, prompts, strict=True)), partial(self._encoded, seed)
                    )
                    for number, key in zip(numbers, keys, strict=True):
                        found[number][_query_in(replies[key].decode())] = None
                    advance(len(numbers), "")
        return [list(filter(None, own)) for own in found]

    def _encoded(self, seed: int, prompts: list[str]) -> list[bytes]:
        return [own.encode(errors="replace") for own in self.write(prompts, seed)]


def _query_in(reply: str) -> str:
    """Its first line, after any thought or preamble."""
    lines = (DRESSING.sub("", line) for line in re.sub(r"(?s)<think>.*?(</think>|$)", "", reply).splitlines())
    return next((line for line in lines if not PREAMBLE.fullmatch(line)), "")


def _chat(prompt: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}]


def _here(model: Policy, prompts: list[str], seed: int) -> list[str]:
    return model.generate(map(_chat, prompts), max_new_tokens=TOKENS, temperature=TEMPERATURE, seed=seed)


def _on_server(url: str, model: str, prompts: list[str], seed: int) -> list[str]:
    def reply(prompt: str) -> str:
        body = {"model": model, "messages": _chat(prompt), "temperature": TEMPERATURE, "seed": seed}
        body["max_tokens"] = SERVER_TOKENS
        return str(_ask(url, "/chat/completions", body, lambda own: own["choices"][0]["message"]["content"] or ""))

    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(reply, prompts))


def _only_model(url: str) -> str:
    names = _ask(url, "/models", None, lambda own: [str(model["id"]) for model in own["data"]])
    if len(names) != 1:
        raise SettingsError(f"{url} has {len(names)} models. Pick one with queries_model=NAME: {', '.join(names):.300}")
    return str(names[0])


def _ask(url: str, route: str, body: dict[str, Any] | None, read: Callable[[Any], Any]) -> Any:
    for attempt in range(RETRIES + 1):
        try:
            answer = call(url + route, body, TIMEOUT, KEY_VARIABLE)
            break
        except (Refused, OSError, HTTPException, ValueError) as error:
            if attempt == RETRIES or not getattr(error, "may_pass", not isinstance(error, ValueError)):
                raise ServerError(f"{url}{route} gives no answer ({summarize(error)}).") from None
            time.sleep(FIRST_PAUSE * 2**attempt)
    try:
        return read(json.loads(answer))
    except (KeyError, IndexError, TypeError, ValueError):
        raise ServerError(f"{url}{route} does not answer as OpenAI's API does: {answer!r:.200}") from None
