"""Fetches files from the hub. Only a 404 means that a file is absent; any other failure is raised with its cause."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as client
from huggingface_hub import constants, errors

from regraft.core.errors import ModelError, RunError, summarize
from regraft.core.files import cache_home, read_json, write_json

FORMAT = 1  # Of the cached lists of files.


class HubError(ModelError):
    pass


class NotCached(HubError):
    """Raised offline, when the cache does not know whether the file exists."""


def fetch(name: str, path: str, revision: str | None) -> Path | None:
    """The file's path in the cache, or None if the repository has no such file."""
    is_commit = bool(re.fullmatch("[0-9a-f]{40}", revision or ""))  # A commit's files cannot change.
    offline = constants.is_offline_mode()
    try:
        if (is_commit or offline) and (cached := client.try_to_load_from_cache(name, path, revision=revision)):
            return Path(cached) if isinstance(cached, str) else None
        if is_commit and offline and path not in (list_files(name, str(revision)) or [path]):
            return None
        return Path(client.hf_hub_download(name, path, revision=revision))
    except Exception as error:  # The hub's client has no common base for its errors.
        if _find_cause(error, errors.OfflineModeIsEnabled):
            raise NotCached(f"HF_HUB_OFFLINE is set, and the cache has no {path} of {name}.") from error
        # The status decides, since a mirror may send a 404 without the hub's error code.
        if _status(error) != 404 or isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
            raise HubError(f"Cannot fetch {path} of {name}: {_explain(error, revision)}") from error
    if is_commit:
        with suppress(OSError):  # Record the absence for offline use. The client does not, after a mirror's 404.
            mark = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", ".no_exist", str(revision), path)
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    return None


def list_files(name: str, commit: str) -> list[str] | None:
    """The repository's files, or None if neither the cache nor the hub lists them, as some mirrors do not."""
    with suppress(errors.CachedRepoTreeNotFoundError):  # `hf download` leaves one.
        return [file.path for file in client.get_cached_repo_tree(name, revision=commit)]
    cached = cache_home() / f"hub-files-{FORMAT}" / f"{name.replace('/', '--')}-{commit}.json"
    with suppress(ModelError):
        return list(read_json(cached))
    try:
        names = client.list_repo_files(name, revision=commit)
    except Exception:  # Files are then fetched one by one, and `fetch` reports any failure.
        return None
    with suppress(RunError):
        write_json(cached, names)
    return names


def is_cached(name: str, path: str, revision: str) -> bool:
    return isinstance(client.try_to_load_from_cache(name, path, revision=revision), str)


def _explain(error: BaseException, revision: str | None) -> str:
    status = _status(error)
    if _find_cause(error, errors.GatedRepoError):
        return "the model is gated. Accept its terms on the hub, and log in with `hf auth login` or set HF_TOKEN."
    if _find_cause(error, errors.RevisionNotFoundError):
        return f"the hub has no revision {revision!r} of it. See model.revision."
    if _find_cause(error, errors.RepositoryNotFoundError):
        return "it is neither a folder nor a model that the hub gives. For a private one, set HF_TOKEN."
    if status in (401, 403):
        return f"it is neither a folder nor a model that the hub gives: access is denied ({status}). See HF_TOKEN."
    if status == 429:
        return "the hub's rate limit is reached (429). Try again later, or set HF_TOKEN for a higher one."
    if status:
        return f"the hub {'is unavailable' if status >= 500 else 'refuses it'} ({status}). Try again later."
    if isinstance(error, errors.LocalEntryNotFoundError) or type(error).__module__.startswith("http"):
        cause = summarize(error.__cause__ or error)
        return f"the hub cannot be reached ({cause}). To use the cache alone, set HF_HUB_OFFLINE=1."
    return summarize(error)


def _status(error: BaseException) -> int | None:
    cause = _find_cause(error, errors.HfHubHTTPError)
    return cause.response.status_code if cause else None


def _find_cause(error: BaseException | None, error_type: type) -> Any:
    """The first error of that type in the chain of causes, or None."""
    while error is not None and not isinstance(error, error_type):
        error = error.__cause__
    return error
