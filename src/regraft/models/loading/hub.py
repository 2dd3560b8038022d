"""A file from the hub. Only its "not found" means that the file is absent; any other failure is told as what it is."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import (
    constants,
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    list_repo_files,
    try_to_load_from_cache,
)

from regraft.core.errors import ModelError, RunError, summarize
from regraft.core.files import cache_home, read_json, write_json

FORMAT = 1  # Of the cached lists of files.


class HubError(ModelError):
    pass


class NotCached(HubError):
    """Offline, and the cache knows neither the file nor its absence."""


def fetch(name: str, path: str, revision: str | None) -> Path | None:
    is_commit = bool(re.fullmatch("[0-9a-f]{40}", revision or ""))  # A commit's files cannot change.
    try:
        if (is_commit or constants.is_offline_mode()) and (
            known := try_to_load_from_cache(name, path, revision=revision)
        ):
            return Path(known) if isinstance(known, str) else None
        if is_commit and constants.is_offline_mode() and path not in (list_files(name, str(revision)) or [path]):
            return None
        return Path(hf_hub_download(name, path, revision=revision))
    except Exception as error:  # The hub's client has no common base for its errors.
        if any(isinstance(own, errors.OfflineModeIsEnabled) for own in _causes(error)):
            raise NotCached(f"HF_HUB_OFFLINE is set, and the cache has no {path} of {name}.") from error
        # A mirror may say 404 and no more.
        if _status(error) != 404 or isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
            raise HubError(f"Cannot fetch {path} of {name}: {explain(error, revision)}") from error
    if is_commit:
        with suppress(OSError):  # As the client notes it for the hub itself, so that it is known offline.
            mark = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", ".no_exist", str(revision), path)
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    return None


def list_files(name: str, commit: str) -> list[str] | None:
    """None if neither the cache nor the hub tells. A mirror may serve files and no lists."""
    with suppress(errors.CachedRepoTreeNotFoundError):  # `hf download` leaves one.
        return [file.path for file in get_cached_repo_tree(name, revision=commit)]
    cached = cache_home() / f"hub-files-{FORMAT}" / f"{name.replace('/', '--')}-{commit}.json"
    with suppress(ModelError):
        return list(read_json(cached))
    try:
        names = list_repo_files(name, revision=commit)
    except Exception:  # Each file is then asked for by itself, which tells any failure as what it is.
        return None
    with suppress(RunError):
        write_json(cached, names)
    return names


def is_cached(name: str, path: str, revision: str) -> bool:
    return isinstance(try_to_load_from_cache(name, path, revision=revision), str)


def explain(error: BaseException, revision: str | None) -> str:
    status, causes = _status(error), list(_causes(error))
    if any(isinstance(own, errors.GatedRepoError) for own in causes):
        return "the model is gated. Accept its terms on the hub, and log in with `hf auth login` or set HF_TOKEN."
    if any(isinstance(own, errors.RevisionNotFoundError) for own in causes):
        return f"the hub has no revision {revision!r} of it. See model.revision."
    if any(isinstance(own, errors.RepositoryNotFoundError) for own in causes):
        return "it is neither a folder nor a model that the hub gives. For a private one, set HF_TOKEN."
    if status in (401, 403):
        return f"it is neither a folder nor a model that the hub gives: access is denied ({status}). See HF_TOKEN."
    if status == 429:
        return "the hub's rate limit is reached (429). Try again later, or set HF_TOKEN for a higher one."
    if status:
        return f"the hub {'is unavailable' if status >= 500 else 'refuses it'} ({status}). Try again later."
    if isinstance(error, errors.LocalEntryNotFoundError) or type(error).__module__.startswith("http"):
        cause = summarize(causes[min(1, len(causes) - 1)])
        return f"the hub cannot be reached ({cause}). To use the cache alone, set HF_HUB_OFFLINE=1."
    return summarize(error)


def _status(error: BaseException) -> int | None:
    return next((own.response.status_code for own in _causes(error) if isinstance(own, errors.HfHubHTTPError)), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
