"""Requests to the Hugging Face Hub, each with a timeout, retries and an error that names the cause.

`snapshot_download` has no timeout, and silently takes a cached commit when the Hub answers 429.
"""

__lazy_modules__ = ["httpx2", "huggingface_hub", "tenacity"]

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx2
import tenacity
from huggingface_hub import HfApi, constants, errors

from spellscope.errors import SpellscopeError
from spellscope.store import read_json, write_json, write_text

_ATTEMPTS = 5
_FIRST_WAIT_SECONDS = 1.0
_MAX_WAIT_SECONDS = 300  # the Hub's rate limits reset within this
_DOWNLOAD_THREADS = 8
_logger = logging.getLogger(__name__)


class HubOfflineError(SpellscopeError):
    """This host has no route to the Hub, or HF_HUB_OFFLINE is set."""


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _get_response(error: BaseException | None) -> "httpx2.Response | None":
    http_errors = (e for e in _iterate_causes(error) if isinstance(e, errors.HfHubHTTPError))
    return next((http_error.response for http_error in http_errors), None)


def _is_offline(error: BaseException) -> bool:
    offline = (errors.OfflineModeIsEnabled, httpx2.ConnectError, httpx2.ConnectTimeout)
    return any(isinstance(cause, offline) for cause in _iterate_causes(error))


def _is_transient(error: BaseException) -> bool:
    if (response := _get_response(error)) is not None:
        return response.status_code in (408, 429) or response.status_code >= 500
    is_transport = any(isinstance(e, httpx2.TransportError) for e in _iterate_causes(error))
    return is_transport and not _is_offline(error)


def _get_wait_seconds(state: "tenacity.RetryCallState") -> float:
    """Back off exponentially, or for as long as the Hub's `Retry-After` asks."""
    response = _get_response(state.outcome.exception() if state.outcome else None)
    requested = response.headers.get("Retry-After", "") if response is not None else ""
    backoff = _FIRST_WAIT_SECONDS * 2 ** (state.attempt_number - 1)
    return min(int(requested) if requested.isdecimal() else backoff, _MAX_WAIT_SECONDS)


def _describe_error(error: Exception, revision: str) -> str:
    """Name the cause without the error's own text, which can hold a signed URL."""
    messages: dict[type | tuple[type, ...], str] = {
        errors.GatedRepoError: "it is gated: accept its licence, then run `hf auth login`",
        errors.RevisionNotFoundError: f"it has no revision {revision!r}",
        errors.RepositoryNotFoundError: "no folder or Hub model has this name (or it is private: "
        "run `hf auth login`)",
        errors.HFValidationError: "it is neither a folder nor a Hub name",
        errors.OfflineModeIsEnabled: "HF_HUB_OFFLINE is set, and the cache lacks it",
        (httpx2.ConnectError, httpx2.ConnectTimeout): "this host cannot connect to the Hub",
        httpx2.TimeoutException: "the Hub did not answer within HF_HUB_DOWNLOAD_TIMEOUT "
        f"({constants.HF_HUB_DOWNLOAD_TIMEOUT} s). Try again later",
        httpx2.TransportError: "the connection was cut repeatedly. Try again later",
    }
    for error_type, message in messages.items():
        if any(isinstance(cause, error_type) for cause in _iterate_causes(error)):
            return message
    if (response := _get_response(error)) is not None:
        meaning = "is limiting this host's requests" if response.status_code == 429 else "failed"
        hint = ". Try again later" if _is_transient(error) else ""
        return f"the Hub {meaning} (HTTP {response.status_code}){hint}"
    return getattr(error, "strerror", None) or type(error).__name__


def _request[Result](repository: str, revision: str, send: Callable[[], Result]) -> Result:
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(_ATTEMPTS),
        wait=_get_wait_seconds,
        reraise=True,
    )
    try:
        return retrying(send)
    except (OSError, httpx2.HTTPError, errors.HFValidationError) as error:
        error_type = HubOfflineError if _is_offline(error) else SpellscopeError
        raise error_type(f"Cannot get {repository}: {_describe_error(error, revision)}.") from None


def _is_commit(revision: str) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision) is not None


def _get_cache_directory(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def _get_listing_path(repository: str, commit: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "spellscope", repository, f"{commit}.json")


def get_snapshot_directory(repository: str, commit: str) -> Path:
    return _get_cache_directory(repository) / "snapshots" / commit


def _fetch_listing(repository: str, revision: str) -> tuple[str, list[str]]:
    """Return the commit of `revision`, and the names of its top-level files."""
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    info = _request(
        repository,
        revision,
        lambda: HfApi().model_info(repository, revision=revision, timeout=timeout),
    )
    assert info.sha is not None
    names = [file.rfilename for file in info.siblings or [] if "/" not in file.rfilename]
    with suppress(OSError):  # a shared cache can be read-only
        write_json(_get_listing_path(repository, info.sha), names)
    return info.sha, names


def resolve_commit(repository: str, revision: str) -> str:
    """Return the commit that `revision` names now. Only an offline host takes it from the cache."""
    if _is_commit(revision):
        return revision
    reference = _get_cache_directory(repository) / "refs" / revision
    try:
        commit, _ = _fetch_listing(repository, revision)
    except HubOfflineError:
        if not reference.is_file():
            raise
        commit = reference.read_text().strip()
        _logger.warning("Offline: %s@%s is the cached commit %s.", repository, revision, commit)
        return commit
    with suppress(OSError):
        write_text(reference, commit)
    return commit


def list_files(repository: str, commit: str) -> list[str] | None:
    """Return a commit's top-level files, or None on an offline host that has never listed them."""
    with suppress(OSError, ValueError):
        return read_json(_get_listing_path(repository, commit))
    try:
        return _fetch_listing(repository, commit)[1]
    except HubOfflineError:
        if not get_snapshot_directory(repository, commit).is_dir():
            raise
        return None


def download_files(repository: str, commit: str, names: Iterable[str]) -> None:
    """Download those of `names` that are not in the cache."""
    directory = get_snapshot_directory(repository, commit)

    def download(name: str) -> None:
        _request(
            repository, commit, lambda: HfApi().hf_hub_download(repository, name, revision=commit)
        )

    with ThreadPoolExecutor(_DOWNLOAD_THREADS) as pool:
        list(pool.map(download, [name for name in names if not (directory / name).is_file()]))
