"""`UserError`, the one exception for what a user can mend: how its messages are made, and which ones to retry."""

import difflib
import errno
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from open_llama.credentials import masked

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

PAUSES = (1, 2, 4, 8, 16)  # seconds between tries. The Hub's client has made its own tries before each.
STREAM_PAUSES = (*PAUSES, 30, 60, 60, 60, 60)  # five minutes in all, while the other ranks wait for up to thirty
_LONGEST_PAUSE = 900  # that a server can ask for. The Hub counts requests in windows of 300 seconds.
_NETWORK_LIBRARIES = ("httpx", "httpcore", "aiohttp", "botocore", "urllib3", "requests", "ssl", "socket")
_MAX_LISTED_KEYS = 16


class UserError(ValueError):
    """A mistake in the input. The message names the key or the file; commands print it and exit with status 2."""

    def __init__(self, message: object) -> None:
        super().__init__(masked(str(message)))  # it may quote a URL from a flag, a stored run or a library


@contextmanager
def as_user_error(subject: str) -> Iterator[None]:
    """Turn any exception of the body into a `UserError` whose message opens with `subject`.

    Loaders raise dozens of unrelated types for a bad name, a damaged file or a lost network, so this catches all.
    Keep its body to the library call.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{subject}: {_one_line(error)}") from error


@contextmanager
def under_key(key: str) -> Iterator[None]:
    """Prefix a `UserError` of the body with the config key or flag that led to it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{key}: {error}") from None


def unknown_key(path: str, key: str, known: Iterable[str]) -> str:
    """Return the message for an unknown `key` under the dotted `path`, with a near match or else the known keys."""
    prefix, known = f"{path}." if path else "", list(known)
    message = f"{prefix}{key}: unknown key"
    if near := near_matches(key, known):
        return f"{message}; did you mean {' or '.join(prefix + each for each in near)}?"
    return f"{message}; the keys here are {', '.join(known)}" if len(known) <= _MAX_LISTED_KEYS else message


def near_matches(name: str, known: Iterable[str]) -> list[str]:
    """Return the known name that `name` misspells, or else the two at most that it shortens by whole words."""
    name, known = name.lower().replace("-", "_"), sorted(known)
    misspelt = difflib.get_close_matches(name, known, n=1, cutoff=0.8)  # any lower, and num_tokens is near hub_token
    misspelt += [each for each in known if sorted(each.lower()) == sorted(name)]  # two swapped letters in a short name
    longer = [each for each in known if set(name.split("_")) < set(each.split("_"))]
    return misspelt[:1] or (longer if len(longer) <= 2 else [])


def folder_or_hub_name(key: str, name: str) -> str:
    """Return `name` as a Hugging Face loader takes it. A file is refused, and so is a path that leads nowhere."""
    path = os.path.expanduser(name)
    if os.path.isfile(path):
        raise UserError(f"{key}: {name} is a file; give a folder or a name on the Hub")
    if name.startswith(("https://huggingface.co/", "https://hf.co/")):
        raise UserError(f"{key}: give the name on the Hub, as ACCOUNT/NAME, and not the address {name}")
    only_a_path = name.startswith((".", "/", "~")) or name.endswith("/") or name.count("/") > 1
    if only_a_path and not os.path.isdir(path):
        raise UserError(f"{key}: {_no_folder(name)}")
    return path


@contextmanager
def from_folder_or_hub(key: str, name: str, failure: str = "cannot load") -> Iterator[str]:
    """Yield `name` for a Hugging Face loader, and report a failure of the body as a mistake in `key`.

    A name such as `runs/mine` may mean a folder or a repository. If there is no such folder, the loaders ask the Hub
    and blame it alone. This names the missing folder first.
    """
    path, subject = folder_or_hub_name(key, name), f"{key}: {failure} {name}"
    with as_user_error(subject):
        try:
            yield path
        except Exception as error:
            if isinstance(error, UserError) or os.path.isdir(path) or not (reason := _why_not_on_hub(error)):
                raise
            raise UserError(f"{subject}: {_no_folder(name)}. If it is a name on the Hub: {reason}") from error


def _no_folder(name: str) -> str:
    """Return the message for a missing folder, with where it was looked for and a similar folder beside it."""
    path = os.path.expanduser(name)
    message = f"there is no folder {name}" + ("" if os.path.isabs(path) else f" in {os.getcwd()}")
    parent, last = os.path.split(os.path.normpath(path))
    with suppress(OSError):
        folders = [entry.name for entry in os.scandir(parent or ".") if entry.is_dir()]
        if near := near_matches(last, folders):
            message += f" (did you mean {os.path.join(parent, near[0])}?)"
    return message


def _why_not_on_hub(error: BaseException) -> str | None:
    """Return why the Hub gave no repository, or None if `error` is about something else, such as its content."""
    from huggingface_hub import constants

    kinds = {type(cause).__name__ for cause in _causes(error)}  # by name, since these libraries are slow to import
    if "GatedRepoError" in kinds:
        return None
    if kinds & {"HFValidationError", "HfUriError"}:
        return "those have the form ACCOUNT/NAME, without spaces"
    if "RepositoryNotFoundError" in kinds or "doesn't exist on the Hub" in str(error):  # `datasets` hides the cause
        return "there is no such repository, or it is private and needs `hf auth login`"
    if constants.HF_HUB_OFFLINE and kinds & {"OfflineModeIsEnabled", "LocalEntryNotFoundError", "ConnectionError"}:
        return "it is not in the cache, and offline mode (HF_HUB_OFFLINE) is on"
    if is_transient(error):
        failure = next(filter(_is_network_fault, _causes(error)), error)
        return f"it is not in the cache, and the Hub cannot be reached ({_one_line(failure)})"
    return "it is not in the cache, and the Hub does not give it" if "LocalEntryNotFoundError" in kinds else None


def retried(work: Callable[[], Result], only_if_asked: bool = False) -> Result:
    """Return the result of `work`, trying it again after each of `PAUSES` while its `UserError` is transient.

    With `only_if_asked`, it waits only for a server that says how long to wait.
    """
    for pause in PAUSES:
        try:
            return work()
        except UserError as error:
            if not is_transient(error) or (only_if_asked and _asked_pause(error) is None):
                raise
            pause_after(error, pause)
    return work()


def pause_after(error: UserError, seconds: float) -> None:
    """Wait so many seconds, or as long as the server has asked if that is longer."""
    if asked := _asked_pause(error):
        seconds = max(seconds, min(asked, _LONGEST_PAUSE) + 1)
    logger.warning("%s; trying again in %g s", error, seconds)
    time.sleep(seconds)


def _asked_pause(error: BaseException) -> int | None:
    """Return the seconds that the headers of a 429 ask for: the Hub's `RateLimit`, or else `Retry-After`."""
    for cause in _causes(error):
        if _status(cause) == 429:
            headers = getattr(getattr(cause, "response", cause), "headers", None) or {}
            found = re.search(r";\s*t=(\d+)", headers.get("RateLimit", ""))
            found = found or re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
            return int(found[1]) if found else 0
    return None


def _status(error: BaseException) -> object:
    return getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)


def is_transient(error: BaseException) -> bool:
    """Return whether a dropped connection or a busy server caused `error`, so that another try may succeed."""
    for cause in _causes(error):
        if isinstance(status := _status(cause), int):
            return status in (408, 429) or status >= 500
        if type(cause).__name__ == "OfflineModeIsEnabled" or getattr(cause, "errno", None) == errno.ENOSPC:
            return False
    return any(map(_is_network_fault, _causes(error)))


def _is_network_fault(error: BaseException) -> bool:
    return isinstance(error, ConnectionError | TimeoutError) or type(error).__module__.startswith(_NETWORK_LIBRARIES)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _one_line(error: BaseException) -> str:
    reason = " ".join(masked(str(error)).split())[:400] or type(error).__name__
    return f"{reason} not found" if isinstance(error, KeyError) else reason  # whose message is only the key
