"""One store's rows in a save: its index, priorities, fields and metadata, in chunks."""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from trajectory_tools.buffers import saved_frames
from trajectory_tools.schema import episode_ids, metadata
from trajectory_tools.schema.specs import TEXT, Array, Layout
from trajectory_tools.store.codec import MOST_COMPRESSION
from trajectory_tools.store.columns import packed_offsets
from trajectory_tools.store.compressed import compressible_fields
from trajectory_tools.store.index import RowIndex
from trajectory_tools.store.priorities import Priorities
from trajectory_tools.store.ring import HeldMetadata, Ring
from trajectory_tools.store.store import Store

CHUNK_BYTES = 8 << 20
_CHUNK_ROWS_OF_TEXT = 4096
_CHUNK_EPISODES = 64

Read = Callable[[str], bytes]


def _rows_in_chunk(row_bytes: int) -> int:
    return max(CHUNK_BYTES // max(row_bytes, 1), 1)


def _spans(index: RowIndex, most_rows: int) -> Iterator[tuple[int, range, slice]]:
    """The number of each chunk, and the ids and the slots of its rows."""
    start = index.oldest
    for number, slots in enumerate(index.spans(start, index.written, most_rows)):
        ids = range(start, start + slots.stop - slots.start)
        yield number, ids, slots
        start = ids.stop


def _bookkeeping(index: RowIndex, priorities: Priorities | None) -> dict[str, Array]:
    arrays = {"links": index.links, "book": index.entries}
    if priorities is not None:
        arrays["priorities"] = priorities.values
    return arrays


def _views(index: RowIndex, arrays: dict[str, Array]) -> Iterator[tuple[str, Array]]:
    """The held rows of each array, in chunks."""
    for name, array in arrays.items():
        for number, _, slots in _spans(index, _rows_in_chunk(array[0:1].nbytes)):
            yield f"{name}/{number}", array[slots]


def chunks(ring: Ring, priorities: Priorities | None) -> Iterator[tuple[str, bytes]]:
    arrays = {"data": ring.columns.packed, **_bookkeeping(ring.index, priorities)}
    for name, view in _views(ring.index, arrays):
        yield name, view.tobytes()
    ring.check_after_reading()
    for field in ring.layout.text_fields:
        for number, ids, _ in _spans(ring.index, _CHUNK_ROWS_OF_TEXT):
            texts = ring.columns.unpacked[field].gather(np.array(ids)).ravel().tolist()
            lengths = np.array([len(text) for text in texts], np.int64)
            yield f"text{field}/{number}", b"".join([lengths.tobytes(), *texts])
    for field, column in saved_frames.columns_of(ring).items():
        for name, chunk in saved_frames.chunks(ring, column, CHUNK_BYTES):
            yield f"compressed{field}/{name}", chunk
    lines = [
        (episode, held.stop - ring.index.oldest, held.values)
        for episode, held in ring.metadata.items()
    ]
    for start in range(0, len(lines), _CHUNK_EPISODES):
        some = lines[start : start + _CHUNK_EPISODES]
        encoded = [(episode, stop, metadata.to_json(values)) for episode, stop, values in some]
        yield f"metadata/{start // _CHUNK_EPISODES}", json.dumps(encoded).encode()


def restore(
    store: Store, layout: Layout, header: dict[str, Any], read: Read, saved_bytes: int
) -> tuple[Ring, Priorities | None]:
    """A new ring of the store's kind, from rows that were saved with this layout."""
    written, oldest = header["ring"]["counters"][:2]
    compressed: dict[int, list[int]] = dict(header.get("compressed", []))
    if not set(compressed) <= set(compressible_fields(layout)):
        raise ValueError(f"its fields {list(compressed)} cannot all have been compressed")
    shrunk = sum(layout.specs[field].nbytes for field in compressed)
    if (written - oldest) * (layout.row_bytes - shrunk + shrunk // MOST_COMPRESSION) > saved_bytes:
        raise ValueError(f"it claims {written - oldest:,} rows of {layout.row_bytes:,} bytes")
    is_new = store.ring is None or store.ring.layout.difference(layout)
    ring = store.new_ring(layout if is_new else store.known_ring().layout)
    index = ring.index
    index.set_state(header["ring"], None if store.ring is None else store.ring.index)
    ring.release(index.oldest)
    priorities = None if store.settings is None else Priorities(index, store.settings.alpha)

    for name, view in _views(index, _bookkeeping(index, priorities)):
        view[...] = np.frombuffer(read(name), view.dtype).reshape(view.shape)
    index.check_links()
    if "anchor_is_last" in header:  # Version 1, in which each run that was loaded counted from -1.
        origin = episode_ids.digest(header["random"], written) // 2 + 1
        for span in index.spans(index.oldest, index.written, CHUNK_BYTES):
            entries = index.entries[span]
            origins = origin + entries["lane"].astype(np.int64)
            entries["episode"] = episode_ids.with_origin(entries["episode"], origins)
    _restore_fields(ring, layout, compressed, read)
    for start in range(0, header.get("episodes_with_metadata", 0), _CHUNK_EPISODES):
        for episode, stop, text in json.loads(read(f"metadata/{start // _CHUNK_EPISODES}")):
            ring.metadata[episode] = HeldMetadata(metadata.from_json(text), index.oldest + stop)
    if priorities is not None:
        priorities.highest, priorities.rows_seen = header["highest"], index.written
    return ring, priorities


def _restore_fields(
    ring: Ring, layout: Layout, compressed: dict[int, list[int]], read: Read
) -> None:
    """The ring may have the same fields in another order, and compress others than the save."""
    sources = ring.layout.arranged(list(range(len(layout.specs))), layout)
    offsets, packed = packed_offsets(layout, compressed), {}
    for field, source in enumerate(sources):
        spec = layout.specs[source]
        if source in compressed:
            saved_frames.restore(ring, field, compressed[source], read, f"compressed{source}/")
        elif spec.is_text:
            for number, ids, _ in _spans(ring.index, _CHUNK_ROWS_OF_TEXT):
                texts = _texts(read(f"text{source}/{number}"), (len(ids), *spec.shape))
                ring.columns.unpacked[field].write(ids.start, texts)
        else:
            packed[field] = slice(*offsets[source : source + 2])

    columns = ring.columns
    for number, ids, slots in _spans(ring.index, _rows_in_chunk(offsets[-1])):
        rows = np.frombuffer(read(f"data/{number}"), np.uint8).reshape(len(ids), offsets[-1])
        for field, span in packed.items():
            if field in columns.unpacked:
                spec = ring.layout.specs[field]
                values = rows[:, span].view(spec.dtype).reshape(len(ids), *spec.shape)
                columns.unpacked[field].write(ids.start, values)
            else:
                columns.packed[slots, columns.span(field)] = rows[:, span]


def _texts(raw: bytes, shape: tuple[int, ...]) -> Array:
    lengths = np.frombuffer(raw, np.int64, math.prod(shape))
    ends = (lengths.nbytes + np.cumsum(lengths)).tolist()
    texts = [raw[end - length : end] for end, length in zip(ends, lengths.tolist())]
    return np.array(texts, TEXT).reshape(shape)
