"""Finds an agent's row for an environment step: a hash table on (episode, step)."""

import numpy as np

from trajectory_tools.schema.specs import Array
from trajectory_tools.store.gather import ABSENT
from trajectory_tools.store.native import inline, kernel, reserve, scramble
from trajectory_tools.store.ring import OLDEST, WRITTEN, Ring


class Lookup:
    """Entries are slots plus one. Stale ones fail the comparison with the book, and do no harm."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._table = np.zeros(1, np.int32)
        self._seen = self._entries = 0

    def find(self, episodes: Array, steps: Array) -> Array:
        """The id of the row for each key, or ABSENT."""
        ring = self._ring
        if self._seen != ring.written:
            start = max(self._seen, ring.oldest)
            self._entries += ring.written - start
            if 2 * self._entries >= len(self._table):
                self._table = reserve((1 << (3 * len(ring) + 8).bit_length(),), np.int32)
                start, self._entries = ring.oldest, len(ring)
            _insert(start, ring.written, self._table, ring.book)
            self._seen = ring.written
        found = _find(episodes.ravel(), steps.ravel(), self._table, ring.book, ring.counters)
        return found.reshape(episodes.shape)


@inline
def _home(episode: int, step: int, size: int) -> int:
    key = scramble(np.uint64(episode)) + np.uint64(step)
    return int(np.int64(scramble(key) & np.uint64(size - 1)))


@kernel
def _insert(start: int, stop: int, table: Array, book: Array) -> None:
    for row in range(start, stop):
        slot = row % len(book)
        at = _home(book[slot].episode, book[slot].step, len(table))
        while table[at]:
            at = (at + 1) & (len(table) - 1)
        table[at] = slot + 1


@kernel
def _find(episodes: Array, steps: Array, table: Array, book: Array, counters: Array) -> Array:
    oldest = counters[OLDEST]
    found = np.full(len(episodes), ABSENT)
    for i in range(len(episodes)):
        at = _home(episodes[i], steps[i], len(table))
        while table[at]:
            slot = table[at] - 1
            if book[slot].episode == episodes[i] and book[slot].step == steps[i]:
                row = oldest + (slot - oldest) % len(book)
                found[i] = row if row < counters[WRITTEN] else ABSENT
                break
            at = (at + 1) & (len(table) - 1)
    return found
