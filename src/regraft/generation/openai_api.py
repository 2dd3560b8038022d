"""Asks an OpenAI-compatible server that may be anyone's, such as one that writes queries or judges replies."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from regraft.core.errors import ServerError, SettingsError, summarize
from regraft.generation.http_client import RequestFailed, request, with_retries

TIMEOUT, RETRIES = 120, 4


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def api_url(url: str) -> str:
    """The URL that the routes follow. It gets `/v1` unless it ends in a version, or as Gemini's `/v1beta/openai`."""
    url = url.rstrip("/").removesuffix("/chat/completions")
    return url if re.search(r"[^/]/v\d\w*(/openai)?$", url) else f"{url}/v1"


def only_model(url: str, key_variable: str, setting: str, retries: int = RETRIES) -> str:
    """The name of the server's one model. `setting` is what picks one where there are several."""
    names = ask(f"{url}/models", None, key_variable, lambda found: [str(m["id"]) for m in found["data"]], retries)
    if len(names) != 1:
        raise SettingsError(f"{url} has {len(names)} models. Pick one with {setting}: {', '.join(names):.300}")
    return str(names[0])


def ask(
    url: str, body: dict[str, Any] | None, key_variable: str, extract: Callable[[Any], Any], retries: int = RETRIES
) -> Any:
    try:
        content = with_retries(partial(request, url, body, TIMEOUT, key_variable), retries)
    except RequestFailed as error:
        raise ServerError(f"{url} gives no answer ({summarize(error)}).") from None
    try:
        return extract(json.loads(content))
    except (KeyError, IndexError, TypeError, ValueError):
        raise ServerError(f"{url} does not answer as OpenAI's API does: {content!r:.200}") from None
