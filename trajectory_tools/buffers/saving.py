"""The format of a saved buffer: a sequence of named byte arrays of bounded size.

The first is a JSON header, and the others are each store's rows, as `saved_rows.py` lays them out.
`saveable.py` puts them in a zip file or a checkpoint. Version 1 had no episode metadata. Version 3
adds compressed fields, and a save without any is still written as version 2.
"""

import base64
import contextlib
import json
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.buffers import saved_frames, saved_rows
from trajectory_tools.formats import names
from trajectory_tools.formats.tfrecord import sidecar
from trajectory_tools.schema import recorded
from trajectory_tools.store.anchor_columns import AnchorColumns
from trajectory_tools.store.priorities import Priorities
from trajectory_tools.store.ring import Ring
from trajectory_tools.store.store import Store, locked

VERSION = 3
_UNCOMPRESSED_VERSION = 2
HEADER = "header.json"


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


def chunks(stores: Mapping[Hashable, Store]) -> Generator[tuple[str, bytes], None, None]:
    with locked(stores.values()):
        headers = [_header(agent, store) for agent, store in stores.items()]
        is_compressed = any("compressed" in header for header in headers)
        version = VERSION if is_compressed else _UNCOMPRESSED_VERSION
        yield HEADER, json.dumps({"version": version, "stores": headers}).encode()
        for number, store in enumerate(stores.values()):
            if store.ring is not None:
                for name, chunk in saved_rows.chunks(store.ring, store.priorities):
                    yield f"{number}/{name}", chunk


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
        if columns := saved_frames.columns_of(store.ring):
            header["compressed"] = [
                (field, saved_frames.period_lengths(store.ring, column))
                for field, column in columns.items()
            ]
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
                _adopt(store, read.ring, read.priorities)
            store.random[0] = read.random
            for width, columns in read.anchor_columns.by_width.items():
                store.anchor_columns.by_width.setdefault(width, set()).update(columns)
            if store.settings and read.beta is not None:
                if isinstance(store.settings.beta, int | float):
                    store.settings.beta = read.beta


def _adopt(store: Store, ring: Ring, priorities: Priorities | None) -> None:
    """The save and the buffer may be from before and after a policy that records more."""
    wide = None if store.ring is None else recorded.joined(store.ring.layout, ring.layout)
    store.adopt(ring, priorities)
    if wide is not None and wide.difference(ring.layout):
        store.widen(wide)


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
        difference = store.ring.layout.difference(layout)
        if difference and not recorded.joined(store.ring.layout, layout):
            store.refuse(f"{saved.path} has another spec: {difference}. Restore into a new buffer.")
    with saved.checked():
        ring, priorities = None, None
        if layout is not None:
            ring, priorities = saved_rows.restore(
                store, layout, header, lambda key: saved.read(prefix + key), saved.size
            )
        random = np.uint64(header["random"])
        return _Contents(ring, priorities, random, _anchor_columns(header), header["beta"])


def _anchor_columns(header: dict[str, Any]) -> AnchorColumns:
    if "anchor_is_last" in header:  # Version 1.
        pairs = [(width, [width - 1 if last else 0]) for width, last in header["anchor_is_last"]]
    else:
        pairs = header["anchor_columns"]
    return AnchorColumns({width: set(columns) for width, columns in pairs})
