"""Columns: the values of each field, by row id."""

import abc
from collections.abc import Collection, Mapping

import numpy as np

from trajectory_tools.schema.specs import Array, Layout, Spec, text_bytes
from trajectory_tools.store.native import reserve
from trajectory_tools.store.scratch_file import ForkGuard
from trajectory_tools.store.targets import Targets

NO_OFFSETS = np.empty(0, np.int64)


class Column(abc.ABC):
    """One field whose values differ in the room that they take."""

    @abc.abstractmethod
    def write(self, first_id: int, values: Array) -> None:
        """Takes the values of rows that are about to be added. They disturb no row that is held."""

    @abc.abstractmethod
    def gather(self, ids: Array) -> Array:
        """The values of these rows, in a new array."""

    @abc.abstractmethod
    def release(self, oldest: int) -> None:
        """Frees the rows before this one."""

    @abc.abstractmethod
    def nbytes(self, oldest: int, written: int) -> int:
        """The memory that these rows take outside their slots."""


class EncodedColumn(Column):
    """Numbers that must be decoded. A batch asks once for each row, however often it holds it."""

    spec: Spec

    @abc.abstractmethod
    def decode(self, ids: Array, targets: Targets) -> None:
        """Fills in one target for each row."""

    def gather(self, ids: Array) -> Array:
        values = np.empty((ids.size, *self.spec.shape), self.spec.dtype)
        self.decode(ids.ravel(), Targets.of(values))
        return values.reshape(*ids.shape, *self.spec.shape)


class ObjectColumn(Column):
    """Strings, or anything else that holds Python objects."""

    def __init__(self, spec: Spec) -> None:
        self._held = (0, spec.zeros((0,)))  # The id of the first, and the values.
        self._spec, self._oldest = spec, 0

    def write(self, first_id: int, values: Array) -> None:
        start, array = self._held
        if first_id + len(values) > start + len(array):
            kept = array[self._oldest - start : first_id - start]
            array = self._spec.zeros((2 * len(kept) + len(values),))
            array[: len(kept)] = kept
            start = self._oldest
            self._held = start, array
        array[first_id - start : first_id - start + len(values)] = values

    def gather(self, ids: Array) -> Array:
        start, array = self._held
        return array[ids - start]  # type: ignore[no-any-return]

    def release(self, oldest: int) -> None:
        if oldest > self._oldest:
            start, array = self._held
            array[self._oldest - start : oldest - start] = self._spec.zeros((1,))
            self._oldest = oldest

    def nbytes(self, oldest: int, written: int) -> int:
        start, array = self._held
        held = array[oldest - start : written - start]
        return held.nbytes + text_bytes(held)


def packed_offsets(layout: Layout, unpacked: Collection[int] = ()) -> list[int]:
    """Where each field starts in a packed row, and where the last ends. Strings are never in it."""
    sizes = [
        0 if spec.is_text or field in unpacked else spec.nbytes
        for field, spec in enumerate(layout.specs)
    ]
    return [0, *np.cumsum(sizes).tolist()]


class Columns:
    """All fields of a ring.

    Small ones are *packed* side by side in each row's slot, so that one compiled loop copies them
    all with one read from memory. Strings, and the fields that are `given`, each have a `Column`.
    """

    def __init__(
        self,
        layout: Layout,
        capacity: int,
        directory: str | None = None,
        given: Mapping[int, Column] = {},
    ) -> None:
        self.layout = layout
        strings = {field: ObjectColumn(layout.specs[field]) for field in layout.text_fields}
        self.unpacked: dict[int, Column] = {**strings, **given}
        self.offsets = packed_offsets(layout, self.unpacked)
        self.sizes = np.diff(self.offsets)
        self.packed = reserve((capacity, self.offsets[-1]), np.uint8, directory)
        self.guard = None if directory is None else ForkGuard()

    @property
    def is_one_array(self) -> bool:
        """Whether `packed` has every value."""
        return not self.unpacked and len(self.packed) > 0

    def span(self, field: int) -> slice:
        """Of its bytes in a packed row."""
        return slice(self.offsets[field], self.offsets[field + 1])

    def packed_for(self, grid: Array) -> tuple[Array, Array]:
        """Packed rows that include a grid's, and if they are not the ring's, each cell's offset."""
        return self.packed, NO_OFFSETS

    def stage(self, first_id: int, leaves: list[Array]) -> list[Array]:
        """Writes the unpacked fields, and returns the others."""
        if self.guard is not None:
            self.guard.before_writing(first_id + len(leaves[0]))
        if not self.unpacked:
            return leaves
        for field, column in self.unpacked.items():
            column.write(first_id, leaves[field])
        return [leaf for field, leaf in enumerate(leaves) if field not in self.unpacked]

    def gather(self, ids: Array, fields: list[int] | None = None) -> list[Array]:
        """The values of these rows, for some fields or all."""
        packed, slots = self._packed_rows(ids)
        whole_rows = packed.take(slots, axis=0) if fields is None else None
        leaves = []
        for field in range(len(self.sizes)) if fields is None else fields:
            if field in self.unpacked:
                leaves.append(self.unpacked[field].gather(ids))
                continue
            span, spec = self.span(field), self.layout.specs[field]
            raw = packed[slots, span] if whole_rows is None else whole_rows[:, span]
            leaves.append(raw.view(spec.dtype).reshape(len(ids), *spec.shape))
        return leaves

    def _packed_rows(self, ids: Array) -> tuple[Array, Array]:
        """Packed rows that include these, and the slot of each."""
        return self.packed, ids % len(self.packed)

    def release(self, oldest: int) -> None:
        for column in self.unpacked.values():
            column.release(oldest)
