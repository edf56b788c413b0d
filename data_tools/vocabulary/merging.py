"""Continuing BPE (arXiv:2512.03989): the next merges, from text that the existing ones have been applied to."""

import heapq
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Places = NDArray[np.int32]
GAP = -1  # stands between words, and at both ends of the text
MIN_OCCURRENCES = 2


class Merge(NamedTuple):
    gain: float
    left: int
    right: int


def merges(tokens: Places, first_id: int, gain: Callable[[int, int, Places], float]) -> Iterator[Merge]:
    """The best merge, again and again. The n-th makes the token `first_id + n`, and `tokens` is used up.

    `gain` is what joining a pair at these places is worth. It may only fall as places go, and 0 rules the pair out.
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
        joined = _apart(places, following) if left == right else places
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


def _apart(places: Places, following: Places) -> Places:
    """In a run of one token, every second pair from the left."""
    index = np.arange(len(places))
    opens_run = np.ones(len(places), dtype=bool)
    opens_run[1:] = following[places[:-1]] != places[1:]
    return places[(index - np.maximum.accumulate(index * opens_run)) % 2 == 0]
