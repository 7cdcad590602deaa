"""Proportional priorities: an item is drawn in proportion to its anchor's priority ** alpha."""

import dataclasses
from collections.abc import Callable
from typing import SupportsFloat

import numpy as np

from trajectory_tools.schema.specs import Array
from trajectory_tools.store import sumtree
from trajectory_tools.store.native import address, kernel, prefetch, reserve
from trajectory_tools.store.ring import OLDEST, WRITTEN, Ring, slot_of

_FLOAT32 = np.finfo(np.float32)
_TINY, _HUGE = float(_FLOAT32.tiny), float(_FLOAT32.max)


@dataclasses.dataclass
class Prioritized:
    """Settings of prioritised replay.

    `beta` is read for every batch. To anneal it, assign to it, or give a `tf.Variable` or a
    function of no arguments. Weights are `(N * probability) ** -beta` over the batch's largest.
    """

    alpha: float = 0.6
    beta: SupportsFloat | Callable[[], SupportsFloat] = 0.4

    def __post_init__(self) -> None:
        if not 0 <= self.alpha < np.inf:
            raise ValueError(f"alpha must be a number from 0 up, found {self.alpha}")
        self.current_beta()

    def current_beta(self) -> float:
        beta = float(self.beta() if callable(self.beta) else self.beta)
        if not 0 <= beta < np.inf:
            raise ValueError(f"beta must be a number from 0 up, found {beta}")
        return beta


class Priorities:
    """`priority ** alpha` for each slot of a ring."""

    def __init__(self, ring: Ring, alpha: float) -> None:
        self.ring, self.alpha = ring, float(alpha)
        self.values = reserve((sumtree.padded(ring.capacity),), np.float32)
        self.highest = 1.0
        self.seen = 0

    def catch_up(self) -> None:
        """Gives new rows the highest priority so far."""
        ring = self.ring
        if self.seen != ring.written:
            for span in ring.spans(max(self.seen, ring.oldest), ring.written):
                self.values[span] = self.highest
            self.seen = ring.written

    def update(self, ids: Array, priorities: Array) -> Array:
        """Sets the priorities of those `ids` that are still held, and returns their slots."""
        self.catch_up()
        slots, highest, bad = _update(
            ids, priorities, self.alpha, self.values, self.ring.capacity, self.ring.counters
        )
        if bad >= 0:
            raise ValueError(
                f"priorities must be finite and not negative, found {priorities[bad]} at position "
                f"{bad}. Nothing was changed. Pass the absolute value of a TD error."
            )
        self.highest = max(self.highest, highest)
        return slots

    def weigh(self, slots: Array, total: float, beta: float) -> tuple[Array, Array, Array]:
        """The ids, probabilities and importance weights of drawn slots."""
        return _weigh(slots, total, beta, self.values, self.ring.capacity, self.ring.oldest)


@kernel
def _update(
    ids: Array, priorities: Array, alpha: float, values: Array, capacity: int, counters: Array
) -> tuple[Array, float, int]:
    oldest, written = counters[OLDEST], counters[WRITTEN]
    origin = oldest - oldest % capacity
    slots = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        if not 0 <= priorities[i] <= _HUGE:
            return slots, 0.0, i
        prefetch(address(values) + 4 * slot_of(ids[i], origin, capacity))
    count, highest = 0, 0.0
    for i in range(len(ids)):
        if oldest <= ids[i] < written:
            slot = slots[count] = slot_of(ids[i], origin, capacity)
            value = np.float32(priorities[i]) ** np.float32(alpha)
            values[slot] = min(max(value, _TINY), _HUGE) if priorities[i] else 0
            count, highest = count + 1, max(highest, values[slot])
    return slots[:count], highest, -1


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
