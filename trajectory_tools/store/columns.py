"""Columns: the values of each field, by row id."""

from typing import Protocol

import numpy as np

from trajectory_tools.schema.specs import TEXT, Array, Layout, Spec, text_bytes
from trajectory_tools.store.native import reserve
from trajectory_tools.store.scratch_file import ForkGuard


class Column(Protocol):
    """One field whose values differ in size."""

    def write(self, first_id: int, values: Array) -> None:
        """Takes the values of rows that are about to be added. They disturb no row that is held."""

    def gather(self, ids: Array) -> Array:
        """The values of these rows, in a new array."""

    def release(self, oldest: int) -> None:
        """Frees the rows before this one."""

    def nbytes(self, oldest: int, written: int) -> int:
        """The memory that these rows take beyond their spec's `nbytes`."""


class TextColumn:
    def __init__(self, spec: Spec) -> None:
        self._held = (0, np.empty((0, *spec.shape), TEXT))  # The id of the first, and the values.
        self._oldest = 0

    def write(self, first_id: int, values: Array) -> None:
        start, array = self._held
        if first_id + len(values) > start + len(array):
            kept = array[self._oldest - start : first_id - start]
            array = np.full((2 * len(kept) + len(values), *array.shape[1:]), b"", TEXT)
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
            array[self._oldest - start : oldest - start] = b""
            self._oldest = oldest

    def nbytes(self, oldest: int, written: int) -> int:
        start, array = self._held
        return text_bytes(array[oldest - start : written - start])


def packed_offsets(layout: Layout) -> list[int]:
    """Where each field starts in a packed row, and where the last ends."""
    sizes = [0 if spec.is_text else spec.nbytes for spec in layout.specs]
    return [0, *np.cumsum(sizes).tolist()]


class Columns:
    """All fields of a ring.

    Those of fixed size are *packed* side by side in each row's slot, so that one compiled loop
    copies them all with one read from memory. Each of the others has a `Column`.
    """

    def __init__(self, layout: Layout, capacity: int, directory: str | None) -> None:
        self._layout = layout
        self.offsets = packed_offsets(layout)
        self.sizes = np.diff(self.offsets)
        self.packed = reserve((capacity, self.offsets[-1]), np.uint8, directory)
        self.guard = None if directory is None else ForkGuard()
        self.unpacked: dict[int, Column] = {
            field: TextColumn(spec) for field, spec in enumerate(layout.specs) if spec.is_text
        }

    def stage(self, first_id: int, leaves: list[Array]) -> bytes:
        """Writes the unpacked fields, and returns the bytes of the others, field after field."""
        if self.guard is not None:
            self.guard.before_writing(first_id + len(leaves[0]))
        if self.unpacked:
            for field, column in self.unpacked.items():
                column.write(first_id, leaves[field])
            leaves = [leaf for field, leaf in enumerate(leaves) if field not in self.unpacked]
        try:
            return b"".join(leaves)  # type: ignore[arg-type]
        except (TypeError, ValueError):  # Strided, or of a dtype that exports no buffer.
            return b"".join([leaf.tobytes() for leaf in leaves])

    def gather(self, ids: Array, fields: list[int] | None = None) -> list[Array]:
        """The values of these rows, for some fields or all."""
        slots = ids % len(self.packed)
        whole_rows = self.packed.take(slots, axis=0) if fields is None else None
        leaves = []
        for field in range(len(self.sizes)) if fields is None else fields:
            if field in self.unpacked:
                leaves.append(self.unpacked[field].gather(ids))
                continue
            span, spec = slice(*self.offsets[field : field + 2]), self._layout.specs[field]
            raw = self.packed[slots, span] if whole_rows is None else whole_rows[:, span]
            leaves.append(raw.view(spec.dtype).reshape(len(ids), *spec.shape))
        return leaves

    def release(self, oldest: int) -> None:
        for column in self.unpacked.values():
            column.release(oldest)
