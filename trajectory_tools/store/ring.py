"""The ring: the newest rows of one agent, as a row index, columns and episodes' metadata."""

import collections
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.rows import STARTS, UNNUMBERED, Block
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.store import step_fields
from trajectory_tools.store.columns import Columns, EncodedColumn
from trajectory_tools.store.index import WRITTEN, RowIndex, add_row, make_room
from trajectory_tools.store.native import address, copy, kernel, long_kernel

_ILLEGAL = -1
_COPIED_BYTES = 8 << 20  # At a time.
_MOST_JOINED_BYTES = 256 << 10


class HeldMetadata(NamedTuple):
    values: Metadata
    stop: int  # An id past the last row of its episode.


class Ring:
    """Its owner does the locking."""

    def __init__(self, index: RowIndex, columns: Columns) -> None:
        layout = columns.layout
        if not layout.specs:
            raise ValueError("a row needs at least one field")
        self.layout, self.index, self.columns = layout, index, columns
        self.metadata = collections.OrderedDict[int, HeldMetadata]()  # By episode, oldest first.
        self._positions = step_fields.byte_positions(layout, self.columns.offsets)

    def __len__(self) -> int:
        return len(self.index)

    @property
    def nbytes(self) -> int:
        """Of the values held, as `read` gives them."""
        held, total = (self.index.oldest, self.index.written), len(self) * self.columns.offsets[-1]
        for column in self.columns.unpacked.values():
            if isinstance(column, EncodedColumn):
                total += len(self) * column.spec.nbytes
            else:
                total += column.nbytes(*held)
        return total

    @property
    def stored_bytes(self) -> int:
        """Of the values as they are held, which may be compressed."""
        held = self.index.oldest, self.index.written
        unpacked = sum(column.nbytes(*held) for column in self.columns.unpacked.values())
        return len(self) * self.columns.offsets[-1] + unpacked

    def append(self, leaves: list[Array], row_info: Array, first_lane: int) -> int:
        """Adds checked rows in one compiled call, which Ctrl-C cannot split. Returns `written`."""
        staged = self.columns.stage(self.index.written, leaves)
        is_long = len(row_info) * self.columns.offsets[-1] > _MOST_JOINED_BYTES
        if is_long and not row_info["flags"][0] & UNNUMBERED:
            staged = [np.ascontiguousarray(leaf) for leaf in staged]
            return self._append_by(_append_from, self._addresses(staged), row_info, first_lane)
        written = self._append_by(_append_joined, _joined(staged), row_info, first_lane)
        if written == _ILLEGAL:
            step_fields.refuse_illegal(step_fields.step_types(Block(self.layout, leaves, row_info)))
        return written

    def takes_payload(self, layout: Layout) -> bool:
        """Whether the bytes of such rows, field after field, need no staging."""
        if self.columns.unpacked or self.columns.guard is not None:
            return False
        return layout.names == self.layout.names and not self.layout.difference(layout)

    def append_payload(self, payload: bytes | Array, row_info: Array, first_lane: int) -> int:
        return self._append_by(_append_joined, payload, row_info, first_lane)

    def _append_by(
        self, loop: Callable[..., int], values: bytes | Array, row_info: Array, first_lane: int
    ) -> int:
        index, columns = self.index, self.columns
        written = loop(
            values,
            row_info,
            first_lane,
            columns.packed,
            columns.sizes,
            self._positions,
            index.links,
            index.entries,
            index.lanes,
            index.counters,
        )
        if columns.unpacked or self.metadata:
            self.release(index.oldest)
        return written

    def _addresses(self, staged: list[Array]) -> Array:
        """Of each field's values, or zero if it is not packed."""
        addresses, sizes = np.zeros(len(self.columns.sizes), np.intp), self.columns.sizes
        addresses[sizes > 0] = [leaf.ctypes.data for leaf in staged if leaf.size]
        return addresses

    def append_block(self, block: Block) -> int:
        first_lane = self.index.first_lane(block.writer, block.lanes)
        leaves = self.layout.arranged(block.leaves, block.layout)
        if block.metadata and block.size:
            self._hold(block)
        return self.append(leaves, block.row_info, first_lane)

    def _hold(self, block: Block) -> None:
        flags, by_episode = block.row_info["flags"][0], block.metadata
        if flags & UNNUMBERED:
            by_episode = {self.index.next_episode_id: block.metadata[0]} if flags & STARTS else {}
        for episode, values in by_episode.items():
            self.metadata[episode] = HeldMetadata(values, self.index.written + block.size)
            self.metadata.move_to_end(episode)

    def release(self, oldest: int) -> None:
        """Frees what the rows before this one hold outside their slots."""
        self.columns.release(oldest)
        while self.metadata and next(iter(self.metadata.values())).stop <= oldest:
            self.metadata.popitem(last=False)

    def widened(
        self, layout: Layout, directory: str | None, added: Callable[[Array], Mapping[str, Array]]
    ) -> "Ring":
        """The same rows under the same ids, with more fields of numbers. It replaces this ring."""
        old, index = self.columns, self.index
        places = [layout.names.index(name) for name in self.layout.names]
        given = {places[field]: column for field, column in old.unpacked.items()}
        new = Columns(layout, index.capacity, directory, given)
        step = _COPIED_BYTES // layout.row_bytes + 1
        for start in range(index.oldest, index.written, step):
            ids = np.arange(start, min(start + step, index.written))
            slots = ids % index.capacity
            for field, place in enumerate(places):
                new.packed[slots, new.span(place)] = old.packed[slots, old.span(field)]
            for name, values in added(ids).items():
                raw = np.ascontiguousarray(values).reshape(len(ids), -1).view(np.uint8)
                new.packed[slots, new.span(layout.names.index(name))] = raw
        ring = Ring(index, new)
        ring.metadata = self.metadata
        return ring

    def clear(self) -> None:
        self.index.clear()
        self.release(self.index.oldest)

    def read(self, ids: Array, layout: Layout | None = None) -> Block:
        """Rows that another ring would join as this one did. A `layout` has only some fields."""
        fields = None if layout is None else [self.layout.names.index(n) for n in layout.names]
        leaves, row_info = self.columns.gather(ids, fields), self.index.row_info(ids)
        self.check_after_reading()
        return Block(
            layout or self.layout,
            leaves,
            row_info,
            lanes=self.index.lane_count,
            metadata=self._metadata_of(row_info["episode"]),
        )

    def _metadata_of(self, episodes: Array) -> Mapping[int, Metadata]:
        if not self.metadata:
            return {}
        distinct = np.unique(episodes).tolist()
        return {key: self.metadata[key].values for key in distinct if key in self.metadata}

    def check_after_reading(self) -> None:
        if self.columns.guard is not None:
            self.columns.guard.after_reading(self.index.oldest + self.index.capacity)


def _joined(leaves: list[Array]) -> bytes:
    try:
        return b"".join(leaves)
    except (TypeError, ValueError):  # Strided, or of a dtype that exports no buffer.
        return b"".join([leaf.tobytes() for leaf in leaves])


@kernel
def _append_joined(
    payload: bytes | Array,
    row_info: Array,
    first_lane: int,
    packed: Array,
    sizes: Array,
    positions: Array,
    links: Array,
    entries: Array,
    lanes: Array,
    counters: Array,
) -> int:
    """`payload` has the values field after field. For a few rows that is the fastest way in."""
    count, values = len(row_info), np.frombuffer(payload, np.uint8)
    if count and len(positions) and row_info[0].flags & UNNUMBERED:
        if not step_fields.are_legal(values, count, positions):
            return _ILLEGAL
    addresses, at = np.empty(len(sizes), np.intp), address(values)
    for field in range(len(sizes)):
        addresses[field], at = at, at + count * sizes[field]
    return _append_from(
        addresses, row_info, first_lane, packed, sizes, positions, links, entries, lanes, counters
    )


@long_kernel
def _append_from(
    addresses: Array,
    row_info: Array,
    first_lane: int,
    packed: Array,
    sizes: Array,
    positions: Array,
    links: Array,
    entries: Array,
    lanes: Array,
    counters: Array,
) -> int:
    capacity, row_bytes = packed.shape
    slot = counters[WRITTEN] % capacity
    for i in range(len(row_info)):
        make_room(slot, links, entries, lanes, counters)
        offset = 0
        for field in range(len(sizes)):
            size = sizes[field]
            copy(address(packed) + slot * row_bytes + offset, addresses[field] + i * size, size)
            offset += size
        step, told = step_fields.of_packed_row(packed, slot, positions), row_info[i]
        add_row(slot, first_lane + told.lane, told, step, links, entries, lanes, counters)
        slot = slot + 1 if slot + 1 < capacity else 0
    return counters[WRITTEN]  # type: ignore[no-any-return]
