"""The format of a saved buffer: a sequence of named byte arrays of bounded size.

The first is a JSON header, and the others are each store's arrays in chunks. `saveable.py` puts
them in a zip file or a checkpoint.
"""

import base64
import contextlib
import json
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.formats import names
from trajectory_tools.formats.tfrecord import sidecar
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.store.priorities import Priorities
from trajectory_tools.store.ring import Ring, field_offsets
from trajectory_tools.store.store import Store, locked

VERSION = 1
HEADER = "header.json"
CHUNK_BYTES = 8 << 20
_CHUNK_ROWS_OF_TEXT = 4096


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
    anchor_is_last: dict[int, bool]
    beta: float | None


def _arrays(ring: Ring, priorities: Priorities | None) -> Iterator[tuple[str, Array]]:
    """The held rows of each array, as views of bounded size."""
    arrays = {"data": ring.data, "links": ring.links, "book": ring.book}
    arrays |= {f"text{i}": texts for i, texts in ring.texts.items()}
    if priorities is not None:
        arrays["priorities"] = priorities.values
    for name, array in arrays.items():
        rows = max(CHUNK_BYTES // max(array[0:1].nbytes, 1), 1)
        rows = _CHUNK_ROWS_OF_TEXT if array.dtype.hasobject else rows
        for number, span in enumerate(ring.spans(ring.oldest, ring.written, rows)):
            yield f"{name}/{number}", array[span]


def chunks(stores: Mapping[Hashable, Store]) -> Generator[tuple[str, bytes], None, None]:
    with locked(stores.values()):
        headers = [_header(agent, store) for agent, store in stores.items()]
        yield HEADER, json.dumps({"version": VERSION, "stores": headers}).encode()
        for number, store in enumerate(stores.values()):
            for name, chunk in (
                _arrays(store.ring, store.priorities) if store.ring is not None else ()
            ):
                if chunk.dtype.hasobject:
                    texts = chunk.ravel().tolist()
                    lengths = np.array([len(text) for text in texts], np.int64)
                    yield f"{number}/{name}", b"".join([lengths.tobytes(), *texts])
                else:
                    yield f"{number}/{name}", chunk.tobytes()
            if store.ring is not None:
                store.ring.check_after_reading()


def _header(agent: Hashable, store: Store) -> dict[str, Any]:
    settings = store.settings
    header = {
        "agent": names.to_json(agent),
        "capacity": store.capacity,
        "alpha": None if settings is None else float(settings.alpha),
        "beta": None if settings is None else settings.current_beta(),
        "random": store.random.item(),
        "anchor_is_last": list(store.anchor_is_last.items()),
    }
    if store.ring is not None:
        header["spec"] = base64.b64encode(sidecar.encode(store.ring.layout.spec)).decode()
        header["ring"] = store.ring.state()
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
        for store, own in zip(stores, contents):
            if own.ring is not None:
                store.adopt(own.ring, own.priorities)
            store.random[0], store.anchor_is_last = own.random, own.anchor_is_last
            if store.settings and own.beta is not None:
                if isinstance(store.settings.beta, int | float):
                    store.settings.beta = own.beta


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
        random, anchors = np.uint64(header["random"]), dict(header["anchor_is_last"])
        return _Contents(ring, priorities, random, anchors, header["beta"])


def _read_rows(
    store: Store, layout: Layout, header: dict[str, Any], saved: Saved, prefix: str
) -> tuple[Ring, Priorities | None]:
    written, oldest = header["ring"]["counters"][:2]
    if (written - oldest) * layout.row_bytes > saved.size:
        raise ValueError(f"it claims {written - oldest:,} rows of {layout.row_bytes:,} bytes")
    ring = Ring(
        layout if store.ring is None else store.ring.layout, store.capacity, store.directory
    )
    ring.set_state(header["ring"], store.ring)
    priorities = None if store.settings is None else Priorities(ring, store.settings.alpha)

    # The buffer may have the same fields in another order.
    sources = ring.layout.arranged(list(range(len(layout.specs))), layout)
    offsets = field_offsets(layout)
    arrays = {f"text{i}": f"text{source}" for i, source in enumerate(sources)}
    for name, chunk in _arrays(ring, priorities):
        array, _, number = name.partition("/")
        raw = saved.read(f"{prefix}{arrays.get(array, array)}/{number}")
        if chunk.dtype.hasobject:
            lengths = np.frombuffer(raw, np.int64, chunk.size)
            ends = (lengths.nbytes + np.cumsum(lengths)).tolist()
            chunk.flat[:] = np.array([raw[e - n : e] for e, n in zip(ends, lengths)], object)
            continue
        values = np.frombuffer(raw, chunk.dtype).reshape(chunk.shape)
        if array == "data" and sources != sorted(sources):
            values = np.hstack([values[:, offsets[i] : offsets[i + 1]] for i in sources])
        chunk[...] = values
    ring.check_links()
    if priorities is not None:
        priorities.highest, priorities.seen = header["highest"], ring.written
    return ring, priorities
