"""A sum tree with eight children a node, over the leaves `priority * valid`.

All views of a store share the priorities, and each has its own `valid` and inner nodes. A node is
always summed afresh from its children, so no error builds up over updates.
"""

import numpy as np

from trajectory_tools.schema.specs import Array
from trajectory_tools.store.native import address, inline, kernel, prefetch, reserve, uniform

FAN = 8


def padded(count: int) -> int:
    return -(-count // FAN) * FAN


class SumTree:
    def __init__(self, weights: Array, valid: Array) -> None:
        """Starts with sums of zero. Both arrays have a `padded` length, and are not copied."""
        starts, count = [0], len(valid)  # Of each level of inner nodes, lowest first.
        while len(starts) == 1 or count > FAN:
            count = padded(count // FAN)
            starts.append(starts[-1] + count)
        starts.append(starts[-1] + 1)  # The root.
        self._nodes = reserve((starts[-1],), np.float64)
        self._arrays = weights, valid, self._nodes, np.array(starts, np.int64)

    @property
    def total(self) -> float:
        return self._nodes.item(-1)  # type: ignore[no-any-return]

    def repair(self, slots: Array) -> None:
        """Recomputes the nodes above these leaves."""
        _repair(slots, *self._arrays)

    def draw(self, count: int, random: Array) -> Array:
        """Slots, in proportion to their leaves."""
        return _draw(count, random, *self._arrays)


@inline
def _sum_leaves(node: int, priority: Array, valid: Array) -> float:
    total = 0.0
    for child in range(node * FAN, node * FAN + FAN):
        total += np.float64(priority[np.uintp(child)]) * valid[np.uintp(child)]
    return total


@inline
def _sum_nodes(first: int, nodes: Array) -> float:
    total = 0.0
    for child in range(first, first + FAN):
        total += nodes[np.uintp(child)]
    return total


@kernel
def _repair(slots: Array, priority: Array, valid: Array, nodes: Array, starts: Array) -> None:
    for slot in slots:
        prefetch(address(valid) + slot)
        prefetch(address(nodes) + slot // FAN * 8)
    for slot in slots:
        nodes[slot >> 3] = _sum_leaves(slot >> 3, priority, valid)
    for level in range(1, len(starts) - 1):
        below, here = starts[level - 1], starts[level]
        count = (here - below) // FAN
        whole = count <= len(slots)
        for i in range(count if whole else len(slots)):
            node = i if whole else slots[i] >> (3 * level + 3)
            nodes[here + node] = _sum_nodes(below + node * FAN, nodes)


@kernel
def _draw(
    count: int, state: Array, priority: Array, valid: Array, nodes: Array, starts: Array
) -> Array:
    """Goes down a level at a time, so that the memory reads of all draws overlap."""
    at = np.zeros(count, np.int64)
    rest = np.empty(count)
    for i in range(count):
        rest[i] = uniform(state, i) * nodes[-1]
    sums = np.zeros(FAN + 1)
    for level in range(len(starts) - 3, -2, -1):
        for i in range(count):
            first = at[i] * FAN
            child, total = 0, 0.0
            for j in range(FAN):
                if level >= 0:
                    total += nodes[np.uintp(starts[level] + first + j)]
                else:
                    total += np.float64(priority[np.uintp(first + j)]) * valid[np.uintp(first + j)]
                sums[j + 1] = total
                child += total <= rest[i]
            if child == FAN:  # Rounding overshot: take the last child that has any weight.
                child -= 1
                while child > 0 and sums[child] == total:
                    child -= 1
            rest[i] -= sums[child]
            at[i] = first + child
            if level > 0:
                prefetch(address(nodes) + (starts[level - 1] + at[i] * FAN) * 8)
            elif level == 0:
                prefetch(address(priority) + at[i] * FAN * priority.itemsize)
                prefetch(address(valid) + at[i] * FAN)
    return at
