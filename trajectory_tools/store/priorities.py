"""Proportional priorities: an item is drawn in proportion to its anchor's priority ** alpha."""

import dataclasses
from collections.abc import Callable
from typing import SupportsFloat

import numpy as np

from trajectory_tools.schema.specs import Array
from trajectory_tools.store import sumtree
from trajectory_tools.store.index import OLDEST, WRITTEN, RowIndex, slot_of
from trajectory_tools.store.native import address, kernel, prefetch, reserve

_FLOAT32 = np.finfo(np.float32)
_TINY, _HUGE = float(_FLOAT32.tiny), float(_FLOAT32.max)


@dataclasses.dataclass
class Prioritized:
    """For a buffer's `priorities=`: the settings of proportional prioritised replay.

    New items get the highest priority so far, which at first is 1. `ReplayBuffer.update_priorities`
    changes it.

    Args:
        alpha: An item is drawn in proportion to its priority to this power. 0 draws evenly.
        beta: `info.weights` are `(N * probability) ** -beta`, over the largest in the batch. It is
            read for every batch. To anneal it, assign to it, or give a `tf.Variable` or a function
            of no arguments.
    """

    alpha: float = 0.6
    beta: SupportsFloat | Callable[[], SupportsFloat] = 0.4

    def __post_init__(self) -> None:
        if not 0 <= self.alpha < np.inf:
            raise ValueError(f"alpha must be a number from 0 up, found {self.alpha}")
        self.current_beta()

    def current_beta(self) -> float:
        """Returns the value that `beta` has now, as a float."""
        beta = float(self.beta() if callable(self.beta) else self.beta)
        if not 0 <= beta < np.inf:
            raise ValueError(f"beta must be a number from 0 up, found {beta}")
        return beta


class Priorities:
    """`priority ** alpha` for each slot of a row index."""

    def __init__(self, index: RowIndex, alpha: float) -> None:
        self._index, self._alpha = index, float(alpha)
        self.values = reserve((sumtree.padded(index.capacity),), np.float32)
        self.highest = 1.0
        self.rows_seen = 0
        # The slots of the latest updates, from which each view repairs its tree when next used.
        self._journal = reserve((max(index.capacity // 16, 4096),), np.int64)
        self._updates = np.zeros(1, np.int64)

    @property
    def updates(self) -> int:
        return self._updates.item()

    def slots_updated_since(self, updates: int) -> Array | None:
        """None if that is too long ago."""
        size, count = len(self._journal), self.updates - updates
        if count > size:
            return None
        start = updates % size
        if start + count <= size:
            return self._journal[start : start + count]
        return np.concatenate([self._journal[start:], self._journal[: start + count - size]])

    def catch_up(self) -> None:
        """Gives new rows the highest priority so far."""
        index = self._index
        if self.rows_seen != index.written:
            for span in index.spans(max(self.rows_seen, index.oldest), index.written):
                self.values[span] = self.highest
            self.rows_seen = index.written

    def update(self, ids: Array, priorities: Array) -> None:
        """Sets the priorities of those `ids` that are still held."""
        self.catch_up()
        highest, bad = _update(
            ids,
            priorities,
            self._alpha,
            self.values,
            self._journal,
            self._updates,
            self._index.capacity,
            self._index.counters,
        )
        if bad >= 0:
            raise ValueError(
                f"priorities must be finite and not negative, found {priorities[bad]} at position "
                f"{bad}. Nothing was changed. Pass the absolute value of a TD error."
            )
        self.highest = max(self.highest, highest)

    def weigh(self, slots: Array, total: float, beta: float) -> tuple[Array, Array, Array]:
        """The ids, probabilities and importance weights of drawn slots."""
        return _weigh(slots, total, beta, self.values, self._index.capacity, self._index.oldest)


@kernel
def _update(
    ids: Array,
    priorities: Array,
    alpha: float,
    values: Array,
    journal: Array,
    updates: Array,
    capacity: int,
    counters: Array,
) -> tuple[float, int]:
    """Returns the highest value that it set, and the position of a bad priority or else -1."""
    oldest, written = counters[OLDEST], counters[WRITTEN]
    origin = oldest - oldest % capacity
    for i in range(len(ids)):
        if not 0 <= priorities[i] <= _HUGE:
            return 0.0, i
        prefetch(address(values) + 4 * slot_of(ids[i], origin, capacity))
    highest, at = 0.0, updates[0] % len(journal)
    for i in range(len(ids)):
        if oldest <= ids[i] < written:
            slot = journal[at] = slot_of(ids[i], origin, capacity)
            value = np.float32(priorities[i]) ** np.float32(alpha)
            values[slot] = min(max(value, _TINY), _HUGE) if priorities[i] else 0
            highest = max(highest, values[slot])
            at = at + 1 if at + 1 < len(journal) else 0
            updates[0] += 1
    return highest, -1


@kernel
def _weigh(
    slots: Array, total: float, beta: float, values: Array, capacity: int, oldest: int
) -> tuple[Array, Array, Array]:
    origin = oldest - oldest % capacity
    ids = np.empty(len(slots), np.int64)
    probabilities, weights = np.empty(len(slots), np.float32), np.empty(len(slots), np.float32)
    lowest = np.float32(np.inf)
    for slot in slots:
        lowest = min(lowest, values[slot])
    for i, slot in enumerate(slots):
        ids[i] = origin + slot if origin + slot >= oldest else origin + slot + capacity
        probabilities[i] = values[slot] / total
        weights[i] = (lowest / values[slot]) ** np.float32(beta)
    return ids, probabilities, weights
