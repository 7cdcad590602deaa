"""The format of a saved buffer: a sequence of named byte arrays of bounded size.

The first is a JSON header, and the others are each store's arrays in chunks. `saveable.py` puts
them in a zip file or a checkpoint. Version 1 had no episode metadata.
"""

import base64
import contextlib
import json
import math
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.formats import names
from trajectory_tools.formats.tfrecord import sidecar
from trajectory_tools.schema import episode_ids, metadata
from trajectory_tools.schema.specs import TEXT, Array, Layout
from trajectory_tools.store.anchor_columns import AnchorColumns
from trajectory_tools.store.columns import packed_offsets
from trajectory_tools.store.priorities import Priorities
from trajectory_tools.store.ring import HeldMetadata, Ring
from trajectory_tools.store.store import Store, locked

VERSION = 2
HEADER = "header.json"
CHUNK_BYTES = 8 << 20
_CHUNK_ROWS_OF_TEXT = 4096
_CHUNK_EPISODES = 64


class Saved(NamedTuple):
    """A save that is open for reading."""

    path: str
    read: Callable[[str], bytes]
    size: int  # Of all its arrays.

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        try:
            yield
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise damaged(self.path, error) from error


def damaged(path: str, cause: object) -> ValueError:
    return ValueError(f"{path} is damaged, or is not a saved buffer: {cause}")


class _Contents(NamedTuple):
    """One store of a save, read in full."""

    ring: Ring | None
    priorities: Priorities | None
    random: np.uint64
    anchor_columns: AnchorColumns
    beta: float | None


def _arrays(ring: Ring, priorities: Priorities | None) -> Iterator[tuple[str, Array]]:
    """The held rows of each array, as views of bounded size."""
    index = ring.index
    arrays = {"data": ring.columns.packed, "links": index.links, "book": index.entries}
    if priorities is not None:
        arrays["priorities"] = priorities.values
    for name, array in arrays.items():
        rows = max(CHUNK_BYTES // max(array[0:1].nbytes, 1), 1)
        for number, span in enumerate(index.spans(index.oldest, index.written, rows)):
            yield f"{name}/{number}", array[span]


def _text_chunks(ring: Ring) -> Iterator[tuple[int, Array]]:
    """The number of each chunk of a text field, and the ids of its rows."""
    start = ring.index.oldest
    for number, span in enumerate(ring.index.spans(start, ring.index.written, _CHUNK_ROWS_OF_TEXT)):
        ids = np.arange(start, start + span.stop - span.start)
        yield number, ids
        start += len(ids)


def chunks(stores: Mapping[Hashable, Store]) -> Generator[tuple[str, bytes], None, None]:
    with locked(stores.values()):
        headers = [_header(agent, store) for agent, store in stores.items()]
        yield HEADER, json.dumps({"version": VERSION, "stores": headers}).encode()
        for number, store in enumerate(stores.values()):
            if store.ring is not None:
                for name, chunk in _chunks_of(store.ring, store.priorities):
                    yield f"{number}/{name}", chunk


def _chunks_of(ring: Ring, priorities: Priorities | None) -> Iterator[tuple[str, bytes]]:
    for name, chunk in _arrays(ring, priorities):
        yield name, chunk.tobytes()
    ring.check_after_reading()
    for field, column in ring.columns.unpacked.items():
        for number, ids in _text_chunks(ring):
            texts = column.gather(ids).ravel().tolist()
            lengths = np.array([len(text) for text in texts], np.int64)
            yield f"text{field}/{number}", b"".join([lengths.tobytes(), *texts])
    lines = [
        (episode, held.stop - ring.index.oldest, held.values)
        for episode, held in ring.metadata.items()
    ]
    for start in range(0, len(lines), _CHUNK_EPISODES):
        some = lines[start : start + _CHUNK_EPISODES]
        encoded = [(episode, stop, metadata.to_json(values)) for episode, stop, values in some]
        yield f"metadata/{start // _CHUNK_EPISODES}", json.dumps(encoded).encode()


def _header(agent: Hashable, store: Store) -> dict[str, Any]:
    settings = store.settings
    header = {
        "agent": names.to_json(agent),
        "capacity": store.capacity,
        "alpha": None if settings is None else float(settings.alpha),
        "beta": None if settings is None else settings.current_beta(),
        "random": store.random.item(),
        "anchor_columns": [
            (width, sorted(columns)) for width, columns in store.anchor_columns.by_width.items()
        ],
    }
    if store.ring is not None:
        header["spec"] = base64.b64encode(sidecar.encode(store.ring.layout.spec)).decode()
        header["ring"] = store.ring.index.state()
        header["episodes_with_metadata"] = len(store.ring.metadata)
    if store.priorities is not None:
        store.priorities.catch_up()
        header["highest"] = float(store.priorities.highest)
    return header


def restore(
    saved: Saved,
    held: Mapping[Hashable, Store],
    stores_for: Callable[[list[Hashable]], list[Store]],
) -> None:
    """Replaces the contents of the stores that are `held`, once everything has been read."""
    with saved.checked():
        fields = json.loads(saved.read(HEADER))
        is_newer = fields["version"] > VERSION
    if is_newer:
        raise ValueError(
            f"{saved.path} has format version {fields['version']}, and this release reads up to "
            f"{VERSION}. Upgrade trajectory-tools."
        )
    with saved.checked():
        agents = [names.from_json(header["agent"]) for header in fields["stores"]]
    stores = stores_for(agents)
    with locked({*held.values(), *stores}):
        contents = [
            _read_store(store, header, saved, f"{number}/")
            for number, (store, header) in enumerate(zip(stores, fields["stores"]))
        ]
        for store in held.values():
            store.clear()
        for store, read in zip(stores, contents):
            if read.ring is not None:
                store.adopt(read.ring, read.priorities)
            store.random[0] = read.random
            for width, columns in read.anchor_columns.by_width.items():
                store.anchor_columns.by_width.setdefault(width, set()).update(columns)
            if store.settings and read.beta is not None:
                if isinstance(store.settings.beta, int | float):
                    store.settings.beta = read.beta


def _read_store(store: Store, header: dict[str, Any], saved: Saved, prefix: str) -> _Contents:
    alpha = None if store.settings is None else store.settings.alpha
    with saved.checked():
        settings = [
            ("capacity", store.capacity, header["capacity"]),
            ("priorities with alpha", alpha, header["alpha"]),
        ]
        layout = sidecar.decode(base64.b64decode(header["spec"])) if "spec" in header else None
    for name, ours, theirs in settings:
        if ours != theirs:
            store.refuse(
                f"{saved.path} has {name} {theirs}, and this buffer {ours}. Make them equal."
            )
    if layout is not None and store.ring is not None:
        if difference := store.ring.layout.difference(layout):
            store.refuse(f"{saved.path} has another spec: {difference}. Restore into a new buffer.")
    with saved.checked():
        ring, priorities = None, None
        if layout is not None:
            ring, priorities = _read_rows(store, layout, header, saved, prefix)
        random = np.uint64(header["random"])
        return _Contents(ring, priorities, random, _anchor_columns(header), header["beta"])


def _anchor_columns(header: dict[str, Any]) -> AnchorColumns:
    if "anchor_is_last" in header:  # Version 1.
        pairs = [(width, [width - 1 if last else 0]) for width, last in header["anchor_is_last"]]
    else:
        pairs = header["anchor_columns"]
    return AnchorColumns({width: set(columns) for width, columns in pairs})


def _read_rows(
    store: Store, layout: Layout, header: dict[str, Any], saved: Saved, prefix: str
) -> tuple[Ring, Priorities | None]:
    written, oldest = header["ring"]["counters"][:2]
    if (written - oldest) * layout.row_bytes > saved.size:
        raise ValueError(f"it claims {written - oldest:,} rows of {layout.row_bytes:,} bytes")
    ring = store.new_ring(layout if store.ring is None else store.ring.layout)
    index = ring.index
    index.set_state(header["ring"], None if store.ring is None else store.ring.index)
    ring.release(index.oldest)
    priorities = None if store.settings is None else Priorities(index, store.settings.alpha)

    # The buffer may have the same fields in another order.
    sources = ring.layout.arranged(list(range(len(layout.specs))), layout)
    offsets = packed_offsets(layout)
    for name, chunk in _arrays(ring, priorities):
        values = np.frombuffer(saved.read(prefix + name), chunk.dtype).reshape(chunk.shape)
        if name.startswith("data/") and sources != sorted(sources):
            values = np.hstack([values[:, offsets[i] : offsets[i + 1]] for i in sources])
        chunk[...] = values
    index.check_links()
    if "anchor_is_last" in header:  # Version 1, in which each run that was loaded counted from -1.
        origin = episode_ids.digest(header["random"], written) // 2 + 1
        for span in index.spans(index.oldest, index.written, CHUNK_BYTES):
            entries = index.entries[span]
            origins = origin + entries["lane"].astype(np.int64)
            entries["episode"] = episode_ids.with_origin(entries["episode"], origins)
    for field, column in ring.columns.unpacked.items():
        for number, ids in _text_chunks(ring):
            raw = saved.read(f"{prefix}text{sources[field]}/{number}")
            column.write(int(ids[0]), _texts(raw, (len(ids), *ring.layout.specs[field].shape)))
    for start in range(0, header.get("episodes_with_metadata", 0), _CHUNK_EPISODES):
        raw = saved.read(f"{prefix}metadata/{start // _CHUNK_EPISODES}")
        for episode, stop, text in json.loads(raw):
            ring.metadata[episode] = HeldMetadata(metadata.from_json(text), index.oldest + stop)
    if priorities is not None:
        priorities.highest, priorities.rows_seen = header["highest"], index.written
    return ring, priorities


def _texts(raw: bytes, shape: tuple[int, ...]) -> Array:
    lengths = np.frombuffer(raw, np.int64, math.prod(shape))
    ends = (lengths.nbytes + np.cumsum(lengths)).tolist()
    texts = [raw[end - length : end] for end, length in zip(ends, lengths.tolist())]
    return np.array(texts, TEXT).reshape(shape)
