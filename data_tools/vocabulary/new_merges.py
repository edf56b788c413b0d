"""Continuing BPE (arXiv:2512.03989): learning further merges from text to which the existing ones have been applied."""

import heapq
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Places = NDArray[np.int32]  # indices into the text's tokens
GAP = -1  # stands between words, and at both ends of the text
MIN_OCCURRENCES = 2


class Merge(NamedTuple):
    gain: float
    left: int
    right: int


def merges(tokens: Places, first_id: int, gain: Callable[[int, int, Places], float]) -> Iterator[Merge]:
    """Yield the best merge, again and again. The n-th makes the token `first_id + n`. `tokens` is overwritten.

    `gain` says what joining a pair at some places is worth. It must not rise as places go, and 0 rules the pair out.
    """
    following = np.arange(1, len(tokens) + 1, dtype=np.int32)
    preceding = following - 2
    # A pair's places are all known once its later token is made, and can only become fewer. So the queue holds upper
    # bounds, and only the pair at its head is ever counted again.
    queue: list[tuple[float, int, int, Places]] = []

    def enqueue(places: Places) -> None:
        places = places[(tokens[places] != GAP) & (tokens[following[places]] != GAP)]
        pairs = tokens[places].astype(np.int64) << 32 | tokens[following[places]]
        order = np.argsort(pairs, kind="stable")
        pairs, places = pairs[order], places[order]
        edges = np.flatnonzero(np.diff(pairs, prepend=-1, append=-1))
        for index in np.flatnonzero(np.diff(edges) >= MIN_OCCURRENCES):
            (left, right), found = divmod(int(pairs[edges[index]]), 1 << 32), places[edges[index] : edges[index + 1]]
            if worth := gain(left, right, found):
                heapq.heappush(queue, (-worth, left, right, found))

    enqueue(np.arange(len(tokens) - 1, dtype=np.int32))
    new = first_id
    while queue:
        bound, left, right, places = heapq.heappop(queue)
        places = places[(tokens[places] == left) & (tokens[following[places]] == right)]
        joined = _without_overlaps(places, following) if left == right else places
        worth = gain(left, right, joined)
        if worth < -bound:
            if worth:
                heapq.heappush(queue, (-worth, left, right, places))
            continue
        yield Merge(worth, left, right)
        tokens[joined], tokens[following[joined]] = new, GAP
        following[joined] = following[following[joined]]
        preceding[following[joined]] = joined
        new += 1
        enqueue(np.union1d(preceding[joined], joined))


def _without_overlaps(places: Places, following: Places) -> Places:
    """Return the places at which a token can be joined with itself: in a run of it, every second from the left."""
    index = np.arange(len(places))
    opens_run = np.ones(len(places), dtype=bool)
    opens_run[1:] = following[places[:-1]] != places[1:]
    return places[(index - np.maximum.accumulate(index * opens_run)) % 2 == 0]
