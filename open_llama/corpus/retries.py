"""Trying again after a fault of the network."""

import errno
import logging
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from open_llama.errors import UserError

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

PAUSES = (1, 2, 4, 8, 16)  # seconds. The Hub's client has had its own tries before each.
STREAM_PAUSES = (*PAUSES, 30, 60, 60, 60, 60)  # five minutes: the other ranks wait for thirty
_NETWORK_LIBRARIES = ("httpx", "httpcore", "aiohttp", "botocore", "urllib3", "requests", "ssl", "socket")


def retried(work: Callable[[], Result]) -> Result:
    for pause in PAUSES:
        try:
            return work()
        except UserError as error:
            if not may_pass(error):
                raise
            pause_after(error, pause)
    return work()


def pause_after(error: UserError, seconds: float) -> None:
    logger.warning("%s; trying again in %g s", error, seconds)
    time.sleep(seconds)


def may_pass(error: BaseException) -> bool:
    """Whether a dropped connection or a busy server lies behind it. A refusal, a full disk or a bad row stays."""
    for cause in _causes(error):
        status = getattr(getattr(cause, "response", None), "status_code", None) or getattr(cause, "status", None)
        if isinstance(status, int):
            return status in (408, 429) or status >= 500
        if type(cause).__name__ == "OfflineModeIsEnabled" or getattr(cause, "errno", None) == errno.ENOSPC:
            return False
    return any(
        isinstance(cause, ConnectionError | TimeoutError) or type(cause).__module__.startswith(_NETWORK_LIBRARIES)
        for cause in _causes(error)
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
