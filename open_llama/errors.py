"""The one exception for mistakes that a user can mend."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """Bad input. The message names the key or the file; commands print it and exit with status 2."""


def unknown_key(path: str, key: str, known: Iterable[str]) -> str:
    """The message for `key` under the dotted `path`, with the nearest known key."""
    prefix = f"{path}." if path else ""
    nearest = difflib.get_close_matches(key, list(known), n=1, cutoff=0.4)
    return f"{prefix}{key}: unknown key" + (f"; did you mean {prefix}{nearest[0]}?" if nearest else "")


@contextmanager
def blame(subject: str) -> Iterator[None]:
    """Report what a library raises while it opens something that the user named as a mistake in `subject`.

    Loaders raise dozens of unrelated types for a bad name, a damaged file or a lost network, so this catches all.
    Keep its body to the library call.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        raise UserError(f"{subject}: {reason}") from error
