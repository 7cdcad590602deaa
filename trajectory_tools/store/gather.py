"""From a grid of row ids to arrays."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import optree

from trajectory_tools.schema.specs import Array, Spec
from trajectory_tools.store.columns import EncodedColumn
from trajectory_tools.store.decoding import decode_picks
from trajectory_tools.store.grids import ABSENT
from trajectory_tools.store.helper import meanwhile
from trajectory_tools.store.index import OLDEST, WRITTEN, slot_of
from trajectory_tools.store.native import (
    address,
    copy,
    long_kernel,
    memzero,
    prefetch,
    recycled,
)
from trajectory_tools.store.ring import Ring

# What a pick takes from each cell.
REPEAT = 0  # The field, also on padding.
BLANK = 1  # The field, but zeros on padding.
ZEROS = 2
IDS = 3  # The row's id; -1 if absent.
MASK = 4  # Whether the cell is a real row.

_ALIGNMENT = 64  # TensorFlow takes arrays on this boundary without a copy.
_CACHE_LINE = 64
_PREFETCHED_BYTES = 256  # Of each field. The processor fetches the rest of a long one by itself.
_SHARED_BYTES = 2 << 20  # From here on, a second thread earns its keep.
_TILE = 64  # Cells fetched from memory ahead of their copy.
_SPEC_OF_MODE = {IDS: Spec((), np.dtype(np.int64)), MASK: Spec((), np.dtype(bool))}
_NOT_HELD = -1


class Span(NamedTuple):
    """`length` rows, from `offset` rows after the anchor. With no length, one row and no axis."""

    offset: int
    length: int | None = None


@dataclasses.dataclass(frozen=True)
class Pick:
    """One output: a field of the rows in a span."""

    field: int
    span: Span
    mode: int = REPEAT


class _Copy(NamedTuple):
    """A pick as the compiled loop reads it."""

    source: int  # Within a packed row.
    size: int
    column: int
    width: int
    mode: int
    target: int  # Within the outputs.


class Plan:
    """Gathers a nest of picks from grids of one shape, into one allocation.

    Encoded fields get another, so that keeping a batch's ids does not keep its frames.
    """

    def __init__(self, ring: Ring, picks: Any, shape: tuple[int, ...], anchor: int) -> None:
        """`anchor` is the column that the picks' offsets count from."""
        leaves: list[Pick]
        leaves, self._tree = optree.tree_flatten(picks)
        (count, columns), self._sizes = shape, [0, 0]
        self._arrays: list[tuple[tuple[int, ...], np.dtype[Any], bool, int]] = []
        self._texts: list[tuple[int, Pick, slice]] = []
        encoded: dict[EncodedColumn, list[_Copy]] = {}
        copies: list[_Copy] = []
        for position, pick in enumerate(leaves):
            _check_bounds(pick, len(ring.layout.specs), columns, anchor)
            column, width = anchor + pick.span.offset, pick.span.length or 1
            mode, copied_by = pick.mode, copies
            unpacked = None if mode in _SPEC_OF_MODE else ring.columns.unpacked.get(pick.field)
            if isinstance(unpacked, EncodedColumn):
                copied_by = encoded.setdefault(unpacked, [])
            elif unpacked is not None:
                self._texts.append((position, pick, slice(column, column + width)))
                mode = IDS  # Its column looks them up afterwards.
            spec = _SPEC_OF_MODE.get(mode) or ring.layout.specs[pick.field]
            outer = (count,) if pick.span.length is None else (count, width)
            source, is_encoded = ring.columns.offsets[pick.field], copied_by is not copies
            target = self._sizes[is_encoded]
            self._arrays.append((outer + spec.shape, spec.dtype, is_encoded, target))
            copied_by.append(_Copy(source, spec.nbytes, column, width, mode, target))
            self._sizes[is_encoded] += -(-count * width * spec.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._copies = np.array(copies, np.int64)
        self._encoded = [
            (column, np.array([_encoded_pick(one) for one in its_copies], np.int64))
            for column, its_copies in encoded.items()
        ]
        self._lines = _cache_lines(copies)

    def run(self, ring: Ring, grid: Array, offsets: Array | None = None) -> Any:
        """`offsets` say how far each cell's row lies from the ring's, if it is in another ring."""
        raw, count = _allocate(self._sizes[0]), len(grid)
        packed = ring.columns.packed
        if offsets is None:
            packed, offsets = ring.columns.packed_for(grid)
        shared = (grid, self._copies, self._lines, packed, offsets, ring.index.counters, raw)
        if len(raw) >= _SHARED_BYTES:
            second_half = meanwhile(_gather, count // 2, count, *shared)
            start = min(_gather(0, count // 2, *shared), second_half())
        else:
            start = _gather(0, count, *shared)
        if start == _NOT_HELD:
            raise ValueError("the view's grid names a row that is not held. Widen its reach.")
        memories = [raw[start:]]
        if self._encoded:
            raw = _allocate(self._sizes[1])
            memories.append(raw[-raw.ctypes.data % _ALIGNMENT :])
        for column, picks in self._encoded:
            decode_picks(column, picks, grid, memories[1])
        ring.check_after_reading()
        leaves = [np.ndarray(shape, dtype, memories[i], at) for shape, dtype, i, at in self._arrays]
        for position, pick, columns in self._texts:
            cells = grid[:, columns].reshape(leaves[position].shape)
            leaves[position] = _strings(ring, pick, leaves[position], cells)
        return self._tree.unflatten(leaves)


def _allocate(size: int) -> Array:
    """With room to be aligned."""
    size += _ALIGNMENT
    return recycled(size) if size >= _SHARED_BYTES else np.empty(size, np.uint8)


def _encoded_pick(one: _Copy) -> tuple[int, int, int, int]:
    lowest = {REPEAT: ABSENT + 1, BLANK: 0, ZEROS: np.iinfo(np.int64).max}[one.mode]
    return one.column, one.width, lowest, one.target


def _strings(ring: Ring, pick: Pick, ids: Array, cells: Array) -> Array:
    column = ring.columns.unpacked[pick.field]
    is_wanted = ids >= 0 if pick.mode == REPEAT else cells >= 0
    if pick.mode == ZEROS:
        is_wanted[...] = False
    if is_wanted.all():
        return column.gather(ids)
    values = ring.layout.specs[pick.field].zeros(ids.shape)
    values[is_wanted] = column.gather(ids[is_wanted])
    return values


def _check_bounds(pick: Pick, fields: int, columns: int, anchor: int) -> None:
    """The compiled loop trusts the plan."""
    if not isinstance(pick, Pick) or not isinstance(pick.span, Span):
        raise TypeError(f"expected what pick(field, Span(...)) returns, found {pick!r}")
    if pick.mode not in (REPEAT, BLANK, ZEROS, IDS, MASK):
        raise ValueError(f"a pick's mode must be REPEAT, BLANK or ZEROS, found {pick.mode!r}")
    first = pick.span.offset
    last = first if pick.span.length is None else first + pick.span.length - 1
    if not -anchor <= first <= last < columns - anchor:
        raise ValueError(
            f"the view picks the rows from {first} to {last}, counted from its anchor, but it "
            f"reaches only from {-anchor} to {columns - anchor - 1}"
        )
    if not 0 <= pick.field < fields:
        raise ValueError(f"the view picks field {pick.field}, of rows that have {fields}")


def _cache_lines(copies: list[_Copy]) -> Array:
    """Offsets in a row that touch each cache line of the small fields, and the start of others."""
    offsets: list[int] = []
    for source, size in sorted({(one.source, one.size) for one in copies if one.mode <= BLANK}):
        if size:
            stop = source + min(size, _PREFETCHED_BYTES)
            offsets += [*range(source, stop, _CACHE_LINE), stop - 1]
    # An offset between two neighbours at most a line apart adds no line of its own.
    kept = offsets[:1]
    for offset, following in zip(offsets[1:], [*offsets[2:], 1 << 62]):
        if following - kept[-1] > _CACHE_LINE:
            kept.append(offset)
    return np.array(kept, np.int64)


@long_kernel
def _gather(
    begin: int,
    end: int,
    grid: Array,
    copies: Array,
    lines: Array,
    packed: Array,
    offsets: Array,
    counters: Array,
    raw: Array,
) -> int:
    """Fills in the items from `begin` up to `end`. Returns where in `raw` the outputs start.

    Unsigned indices spare Numba's test for negative ones.
    """
    capacity, row_bytes = packed.shape
    oldest, held = counters[OLDEST], np.uintp(counters[WRITTEN] - counters[OLDEST])
    origin = oldest - oldest % max(capacity, 1)
    start = -address(raw) % _ALIGNMENT
    words = raw[start : start + len(raw) - _ALIGNMENT].view(np.int64)
    columns = grid.shape[1]
    tile = max(_TILE // max(columns, 1), 1)
    cells = grid.reshape(-1)
    rows = np.empty(end * columns, np.int64)  # The address of each cell's row.
    ready = begin * columns
    for first in range(begin, end, tile):
        stop = min(first + tile, end)
        while ready < min(stop + tile, end) * columns:
            cell = cells[ready]
            rows[ready] = 0
            if cell != ABSENT:
                row = max(cell, ~cell)
                if len(offsets):
                    rows[ready] = address(packed) + offsets[ready]
                elif np.uintp(row - oldest) < held:
                    rows[ready] = address(packed) + slot_of(row, origin, capacity) * row_bytes
                else:
                    return _NOT_HELD
                for line in range(len(lines)):
                    prefetch(rows[ready] + lines[line])
            ready += 1
        for pick in range(len(copies)):
            source, size, column = copies[pick, 0], copies[pick, 1], copies[pick, 2]
            width, mode = copies[pick, 3], copies[pick, 4]
            at = start + copies[pick, 5] + first * width * size
            target = address(raw) + at
            if mode == ZEROS:
                memzero(target, (stop - first) * width * size)
                continue
            lowest = 0 if mode == BLANK else ABSENT + 1
            for item in range(first, stop):
                base = np.uintp(item * columns + column)
                if mode == MASK:
                    for j in range(width):
                        raw[np.uintp(at + j)] = cells[base + np.uintp(j)] >= 0
                    at += width
                elif mode == IDS:
                    word = (at - start) >> 3
                    for j in range(width):
                        cell = cells[base + np.uintp(j)]
                        words[np.uintp(word + j)] = -1 if cell == ABSENT else max(cell, ~cell)
                    at += 8 * width
                else:
                    for j in range(width):
                        if cells[base + np.uintp(j)] >= lowest:
                            copy(target, rows[base + np.uintp(j)] + source, size)
                        else:
                            memzero(target, size)
                        target += size
    return start
