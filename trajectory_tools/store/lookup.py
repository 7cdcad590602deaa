"""Finds an agent's row for an environment step: a hash table on (episode, step)."""

import numpy as np

from trajectory_tools.schema.specs import Array
from trajectory_tools.store.grids import ABSENT
from trajectory_tools.store.index import OLDEST, WRITTEN, RowIndex, slot_of
from trajectory_tools.store.native import address, inline, kernel, prefetch, reserve, scramble


class Lookup:
    """It holds slots plus one. Stale ones fail the comparison with the index, and do no harm."""

    def __init__(self, index: RowIndex) -> None:
        self._index = index
        self._table = np.zeros(1, np.int32)
        self._seen = self._filled = 0

    def find(self, episodes: Array, steps: Array, guess: Array | None = None) -> Array:
        """The id of the row for each key, or ABSENT. A `guess` that is all right is returned.

        Agents that are always there together have the same ids, and so need no table.
        """
        index = self._index
        if guess is not None and _are_at(guess, episodes, steps, index.entries, index.counters):
            return guess
        if self._seen != index.written:
            start = max(self._seen, index.oldest)
            self._filled += index.written - start
            if 2 * self._filled >= len(self._table):
                self._table = reserve((1 << (3 * len(index) + 8).bit_length(),), np.int32)
                start, self._filled = index.oldest, len(index)
            _insert(start, index.written, self._table, index.entries)
            self._seen = index.written
        found = _find(episodes.ravel(), steps.ravel(), self._table, index.entries, index.counters)
        return found.reshape(episodes.shape)


@inline
def _home(episode: int, step: int, size: int) -> int:
    key = scramble(np.uint64(episode)) + np.uint64(step)
    return int(np.int64(scramble(key) & np.uint64(size - 1)))


@kernel
def _are_at(ids: Array, episodes: Array, steps: Array, entries: Array, counters: Array) -> bool:
    oldest, capacity = counters[OLDEST], len(entries)
    origin, rows = oldest - oldest % capacity, ids.ravel()
    for row in rows:
        if not oldest <= row < counters[WRITTEN]:
            return False
        prefetch(address(entries) + entries.itemsize * slot_of(row, origin, capacity))
    for row, episode, step in zip(rows, episodes.ravel(), steps.ravel()):
        entry = entries[slot_of(row, origin, capacity)]
        if entry.episode != episode or entry.step != step:
            return False
    return True


@kernel
def _insert(start: int, stop: int, table: Array, entries: Array) -> None:
    for row in range(start, stop):
        slot = row % len(entries)
        at = _home(entries[slot].episode, entries[slot].step, len(table))
        while table[at]:
            at = (at + 1) & (len(table) - 1)
        table[at] = slot + 1


@kernel
def _find(episodes: Array, steps: Array, table: Array, entries: Array, counters: Array) -> Array:
    """Each loop fetches from memory what the next one reads."""
    oldest, capacity = counters[OLDEST], len(entries)
    origin, found = oldest - oldest % capacity, np.empty(len(episodes), np.int64)
    for i in range(len(episodes)):
        found[i] = _home(episodes[i], steps[i], len(table))
        prefetch(address(table) + 4 * found[i])
    for i in range(len(episodes)):
        prefetch(address(entries) + entries.itemsize * (table[found[i]] - 1))
    for i in range(len(episodes)):
        at, found[i] = found[i], ABSENT
        while table[at]:
            slot = table[at] - 1
            if entries[slot].episode == episodes[i] and entries[slot].step == steps[i]:
                row = origin + slot if origin + slot >= oldest else origin + slot + capacity
                found[i] = row if row < counters[WRITTEN] else ABSENT
                break
            at = (at + 1) & (len(table) - 1)
    return found
