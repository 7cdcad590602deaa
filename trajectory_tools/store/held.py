"""A column of values that are held in memory as their files encode them."""

import math

import numpy as np

from trajectory_tools.schema.rows import Block
from trajectory_tools.schema.specs import STRING_OVERHEAD, Array, Spec
from trajectory_tools.store import encoded
from trajectory_tools.store.columns import EncodedColumn, ObjectColumn
from trajectory_tools.store.encoded import ENCODED, Containers
from trajectory_tools.store.targets import Targets


class HeldColumn(EncodedColumn):
    """It is written `ENCODED` leaves."""

    def __init__(self, spec: Spec, containers: Containers) -> None:
        self.spec, self._containers = spec, containers
        self._values = ObjectColumn(Spec((), ENCODED))

    def write(self, first_id: int, values: Array) -> None:
        self._values.write(first_id, values)

    def decode(self, ids: Array, targets: Targets) -> None:
        encoded.decode(self._containers, self._values.gather(ids), targets)

    def release(self, oldest: int) -> None:
        self._values.release(oldest)

    def nbytes(self, oldest: int, written: int) -> int:
        return int(_sizes(self._values.gather(np.arange(oldest, written))).sum())


def sizes(block: Block, fields: list[int]) -> Array:
    """The memory that each row takes in these fields, which are strings or encoded."""
    return np.sum([_sizes(block.leaves[field]) for field in fields], axis=0)  # type: ignore[no-any-return]


def _sizes(leaf: Array) -> Array:
    strings = leaf["bytes"] if leaf.dtype == ENCODED else leaf
    lengths = np.fromiter((len(string or b"") for string in strings.flat), np.int64, strings.size)
    overhead = STRING_OVERHEAD + 2 * leaf.itemsize  # The array of them has room to grow.
    return (lengths + overhead).reshape(len(leaf), math.prod(leaf.shape[1:])).sum(axis=1)  # type: ignore[no-any-return]
