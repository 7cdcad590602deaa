"""A column that keeps its values losslessly compressed.

Each value is compressed by itself, so that any can be read without its neighbours. What values have
in common is in a dictionary of some earlier ones. A *period* is the consecutive rows that share a
dictionary, which goes when they have gone.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trajectory_tools.schema.specs import Array, Layout, Spec
from trajectory_tools.store.byte_log import ByteLog
from trajectory_tools.store.codec import LONG_BYTES, Codec, longest_frame
from trajectory_tools.store.columns import EncodedColumn
from trajectory_tools.store.encoded import is_large
from trajectory_tools.store.helper import on_all_cores
from trajectory_tools.store.native import kernel
from trajectory_tools.store.targets import Targets

REVIEW_ROWS = 1024
"""How often a new dictionary is tried."""

_DICTIONARY_BYTES = 1 << 20
_SAMPLE_ROWS = 32  # In a dictionary at most, and in its trial.
_CODEC_BYTES = 200_000  # What zstandard takes beside the dictionary.
_PIECE_BYTES = 1 << 20
_MORE_THAN_ANY_TARGET = 1 << 40


class Period(NamedTuple):
    first_id: int
    codec: Codec


def compressible_fields(layout: Layout) -> list[int]:
    """The large ones, but for those that the episode rule reads from the packed row."""
    ruled = [*layout.under("step_type"), *layout.under("next_step_type"), *layout.under("discount")]
    large = [field for field, spec in enumerate(layout.specs) if is_large(spec)]
    return [field for field in large if field not in ruled]


class CompressedColumn(EncodedColumn):
    """No step of a write disturbs a row that is held, and the next write undoes what is left."""

    def __init__(self, spec: Spec, capacity: int, directory: str | None = None) -> None:
        self.spec, self._size, self._capacity = spec, spec.nbytes, capacity
        # A full ring, and as many rows on their way in.
        self._log = ByteLog(2 * capacity * longest_frame(self._size), directory)
        # A row's id, and where in the log it and the later ones start. Each ends at the next.
        self._edges = (0, np.zeros(1, np.int64))
        self._oldest = 0
        self._periods = [Period(0, Codec(self._size))]
        self._compressor = (self._periods[0].codec, self._periods[0].codec.compressor())

    def write(self, first_id: int, values: Array) -> None:
        self.release(first_id - self._capacity)  # In case Ctrl-C kept the ring from doing so.
        while self._periods[-1].first_id > first_id:
            self._periods.pop()
        if not len(values):
            return
        stop, first_readable = first_id + len(values), self._oldest
        if len(values) > self._capacity:  # The first ones are evicted as they come.
            self._add_edges(first_id, [0] * (len(values) - self._capacity))
            values = values[-self._capacity :]
            first_id = first_readable = stop - self._capacity
        lines = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
        start, most = first_id, max(_PIECE_BYTES // self._size, 1)
        while start < stop:
            if start % REVIEW_ROWS == 0:
                self._review(max(first_readable, start - self._capacity), start)
            end = min(stop, start + most, start + REVIEW_ROWS - start % REVIEW_ROWS)
            codec = self._periods[-1].codec
            if self._compressor[0] is not codec:
                self._compressor = codec, codec.compressor()
            compress = self._compressor[1].compress
            frames = [compress(lines[row - first_id].data) for row in range(start, end)]
            self.write_frames(start, frames)
            start = end

    def write_frames(self, first_id: int, frames: Sequence[bytes]) -> None:
        """Takes values that the newest period's codec has compressed."""
        position = self._add_edges(first_id, list(map(len, frames)))
        self._log.write(position, b"".join(frames))

    def _add_edges(self, first_id: int, lengths: list[int]) -> int:
        """Returns where the first of these rows starts."""
        base, edges = self._edges
        if first_id + len(lengths) >= base + len(edges):
            kept = edges[self._oldest - base : first_id - base + 1]
            base, edges = self._oldest, np.zeros(len(kept) * 9 // 8 + len(lengths), np.int64)
            edges[: len(kept)] = kept
            self._edges = base, edges
        at = first_id - base
        position: int = edges.item(at)
        edges[at : at + len(lengths) + 1] = list(itertools.accumulate(lengths, initial=position))
        return position

    def _review(self, start: int, stop: int) -> None:
        """Changes the dictionary if, on these rows, the change would have paid for itself twice."""
        start = max(start, self._periods[-1].first_id)
        count = min(max(_DICTIONARY_BYTES // self._size, 1), _SAMPLE_ROWS)
        if stop - start < count + _SAMPLE_ROWS:
            return
        price = 2 * (count * self._size + _CODEC_BYTES)
        if self._position(stop) - self._position(start) < price:
            return
        # At random, because any stride might meet only one of several environments.
        ids = start + np.random.default_rng(stop).choice(stop - start, count + _SAMPLE_ROWS, False)
        codec = Codec(self._size, self.gather(ids[:count]).tobytes())
        compressor, tried = codec.compressor(), ids[count:]
        after = sum(len(compressor.compress(self.gather(one).tobytes())) for one in tried[:, None])
        before = sum(self._position(row + 1) - self._position(row) for row in tried.tolist())
        if after < 0.85 * before and (before - after) / len(tried) * (stop - start) > price:
            self._compressor = codec, compressor
            self.start_period(stop, codec)

    def start_period(self, first_id: int, codec: Codec) -> None:
        earlier = [period for period in self._periods if period.first_id < first_id]
        self._periods = [*earlier, Period(first_id, codec)]

    def _position(self, row: int) -> int:
        base, edges = self._edges
        return edges.item(row - base)

    def decode(self, ids: Array, targets: Targets) -> None:
        periods, is_shared = self._periods, self._size >= LONG_BYTES
        most = max(_PIECE_BYTES // self._size, 1) if is_shared else len(ids)
        first_ids = np.array([period.first_id for period in periods])
        starts, stops, spans, pieces = _arrange(
            ids, targets.starts, first_ids, *self._edges, self._size, most
        )
        frames, memory = self._log.read(starts, stops), targets.memory
        tasks = [
            functools.partial(
                periods[period].codec.decompress, frames[start:stop], memory, spans[first:end]
            )
            for period, start, stop, first, end in pieces.tolist()
        ]
        if is_shared:
            on_all_cores(tasks)
        else:
            for task in tasks:
                task()

    def periods(self, oldest: int, written: int) -> list[tuple[range, Codec]]:
        """The periods of these rows, and which of them each has."""
        firsts = [min(max(period.first_id, oldest), written) for period in self._periods]
        spans = map(range, firsts, [*firsts[1:], written])
        return [(rows, period.codec) for rows, period in zip(spans, self._periods) if rows]

    def frames(self, rows: range, most_bytes: int) -> Iterator[tuple[Array, Array]]:
        """The lengths and the bytes of these rows as they are held, at least one at a time."""
        base, edges = self._edges
        edges = edges[rows.start - base : rows.stop - base + 1]
        while len(edges) > 1:
            count = max(int(edges.searchsorted(edges[0] + most_bytes, "right")) - 1, 1)
            yield np.diff(edges[: count + 1]), self._log.read(edges[:1], edges[count : count + 1])
            edges = edges[count:]

    def release(self, oldest: int) -> None:
        oldest = max(oldest, self._oldest)  # An earlier call may not have finished.
        base, edges = self._edges
        if oldest >= base + len(edges):  # A new column, whose first rows will come from a save.
            self._edges = oldest, np.zeros(1, np.int64)
        self._oldest = oldest
        self._log.release(self._position(oldest))
        while len(self._periods) > 1 and self._periods[1].first_id <= oldest:
            self._periods = self._periods[1:]

    def nbytes(self, oldest: int, written: int) -> int:
        dictionaries = sum(period.codec.nbytes for period in self._periods)
        frames = self._position(written) - self._position(oldest)
        return frames + dictionaries + self._edges[1].nbytes


@kernel
def _arrange(
    ids: Array, targets: Array, first_ids: Array, base: int, edges: Array, size: int, most: int
) -> tuple[Array, Array, Array, Array]:
    """Orders rows by period, so that a few calls decompress them all.

    Returns where their frames start and stop in the log; the *spans* of the targets' memory that
    they fill in turn, neighbours joined; and *pieces* of at most `most` rows. A piece is its
    period, where its frames start and stop once joined, and where its spans do.
    """
    periods = np.searchsorted(first_ids, ids, side="right") - 1
    order = np.argsort(periods * _MORE_THAN_ANY_TARGET + targets)
    starts, stops = edges[ids[order] - base], edges[ids[order] - base + 1]
    spans, pieces = np.empty((len(ids), 2), np.int64), np.empty((len(ids), 5), np.int64)
    span, piece, rows, joined = -1, -1, 0, 0
    for i in range(len(order)):
        period, target = periods[order[i]], targets[order[i]]
        if piece < 0 or period != pieces[piece, 0] or rows == most:
            piece, rows = piece + 1, 0
            pieces[piece, 0], pieces[piece, 1], pieces[piece, 3] = period, joined, span + 1
        if rows == 0 or target != spans[span, 1]:
            span += 1
            spans[span, 0] = target
        rows, joined = rows + 1, joined + stops[i] - starts[i]
        spans[span, 1], pieces[piece, 2], pieces[piece, 4] = target + size, joined, span + 1
    return starts, stops, spans[: span + 1], pieces[: piece + 1]
