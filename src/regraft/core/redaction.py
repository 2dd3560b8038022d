"""Keeps keys and passwords out of files, reports, trackers and messages.

A secret is known by its name (an option, an environment variable, or a constant in a user's module), by its position
(a URL's password, a bearer token), or by its provider's prefix.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

HIDDEN = "<secret>"
REFERENCE = re.compile(r"\$\{(REGRAFT_\w+)\}")  # In a recipe, it stands for that environment variable.
SECRET_NAME = re.compile(
    r"(.*_)?(api_?keys?|(api|access|auth|bearer|hf|refresh|session)_?token|(access|private|secret)_?key|"
    r"secret|[a-z]*password|passwd|passphrase|authorization|credentials?|cookie)"
)
# An `answer_key` or an `eos_token` is no secret, so under these names only a random-looking value is one.
MAYBE_SECRET_NAME = re.compile(r"(.*_)?(keys?|token|auth|pwd|pass|sig|signature)")
RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w.~+/=-]{12,}|[A-Za-z]{24,}")
MIN_SECRET_LENGTH = 6  # Anything shorter would also occur in ordinary words.
PROVIDERS = r"sk-|sk_(?:live|test)_|hf_|gsk_|xai-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AIza|AKIA"
PATTERNS = (
    re.compile(rf"(?<![\w-])(?=[\w-]*[\dA-Z])((?:{PROVIDERS})[\w-]{{16,}})"),
    re.compile(r"://[^\s/:@]*:([^\s/@]+)@"),
    re.compile(r"://((?=[\w.~-]*\d)[\w.~-]{16,})@"),  # A token in the place of a user's name, as git takes it.
    re.compile(r"://[^\s/]{0,253}(?:hooks\.[^\s/]{1,253}|/api/webhooks)/([\w/-]{16,})"),  # A webhook's path is its key.
    re.compile(r"(?i)\b(?:bearer|basic) ((?=[\w.~+/=-]*\d)[\w.~+/=-]{8,})"),
)
ASSIGNMENT = re.compile(r"""(?i)(?:key|token|secret|password|sig)["']? ?[:=] ?["']?([\w.~+/=-]{12,})""")

_remembered: set[str] = set()


def remember(values: Any) -> None:
    """Record the secrets among these nested values, so that they are hidden in any later text."""

    def remember_text(text: str, path: tuple[str, ...]) -> str:
        _remembered.update(_secrets_of(text, path))
        return text

    _map_texts(values, remember_text)


def hide(text: str, known_only: bool = False) -> str:
    """Replace the secrets in `text`. With `known_only`, what merely looks like a key is kept."""
    secrets = {*_remembered, *(value.strip() for name, value in os.environ.items() if _is_secret_variable(name, value))}
    secrets |= {escaped for secret in secrets for escaped in (repr(secret)[1:-1], json.dumps(secret)[1:-1])}
    for secret in sorted(secrets if known_only else {*secrets, *_find_secrets(text)}, key=len, reverse=True):
        text = text.replace(secret, HIDDEN) if len(secret) >= MIN_SECRET_LENGTH else text
    return text if known_only else PATTERNS[1].sub(lambda url: url[0].replace(f":{url[1]}@", f":{HIDDEN}@"), text)


def hide_all(values: Any) -> Any:
    """`hide` for every text in nested lists and dicts."""
    return _map_texts(values, lambda text, path: hide(text))


def with_references(recipe: Any) -> Any:
    """Replace each secret with `${REGRAFT_<its setting>}`, so that a stored recipe is the same for any key."""

    def replace(text: str, path: tuple[str, ...]) -> str:
        variable = re.sub(r"\W+", "_", "_".join(("regraft", *path)), flags=re.ASCII).upper()
        for number, secret in enumerate(_secrets_of(text, path)):
            reference = f"${{{variable}_{number + 1}}}" if number else f"${{{variable}}}"
            is_password = f":{secret}@" in text
            text = text.replace(f":{secret}@", f":{reference}@") if is_password else text.replace(secret, reference)
        return text

    return _map_texts(recipe, replace)


def resolve_references(recipe: Any) -> Any:
    """Replace each `${REGRAFT_...}` with its value. Raises LookupError with the setting and the variable."""

    def resolve(text: str, path: tuple[str, ...]) -> str:
        for variable in REFERENCE.findall(text):
            if not os.environ.get(variable):
                raise LookupError(".".join(path), variable)
            _remembered.add(os.environ[variable])
        return REFERENCE.sub(lambda reference: os.environ[reference[1]], text)

    return _map_texts(recipe, resolve)


def _secrets_of(text: str, path: tuple[str, ...]) -> list[str]:
    """The whole text if its name says so, or else the secrets within it."""
    if REFERENCE.fullmatch(text):
        return []
    name = next((key for key in reversed(path) if not key.isdigit()), "")
    if text in _remembered or _is_named_secret(name, text):
        return [text]
    secrets = [*_find_secrets(text), *(secret for secret in _remembered if len(secret) >= 12 and secret in text)]
    return [secret for secret in dict.fromkeys(secrets) if not REFERENCE.search(secret)]


def _find_secrets(text: str) -> Iterator[str]:
    for pattern in PATTERNS:
        yield from pattern.findall(text)
    yield from filter(RANDOM.fullmatch, ASSIGNMENT.findall(text))


def _is_named_secret(name: str, value: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    if SECRET_NAME.fullmatch(name):
        return value.strip() not in ("", "EMPTY")  # vLLM's examples give that for no key.
    return bool(MAYBE_SECRET_NAME.fullmatch(name) and RANDOM.fullmatch(value.strip()))


@lru_cache(maxsize=1024)
def _is_secret_variable(name: str, value: str) -> bool:
    """Whether an environment variable holds a secret. One that holds a path, such as PWD, does not."""
    return _is_named_secret(name, value) and not os.path.exists(value)  # noqa: PTH110 - Path raises on long texts.


def _map_texts(value: Any, transform: Callable[[str, tuple[str, ...]], str], path: tuple[str, ...] = ()) -> Any:
    """Apply `transform` to each text in nested dicts and lists, with the keys and indices that lead to it."""
    if isinstance(value, str):
        return transform(value, path)
    if type(value) is int and path and SECRET_NAME.fullmatch(path[-1].lower()):  # YAML reads a PIN as a number.
        changed = transform(str(value), path)
        return value if changed == str(value) else changed
    if type(value) is dict:
        return {key: _map_texts(child, transform, (*path, str(key))) for key, child in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_texts(child, transform, (*path, str(index))) for index, child in enumerate(value))
    return value
