"""Buffers and files as one kind of thing: loading, and reading rows in order."""

import inspect
import os
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from trajectory_tools.buffers.agent_buffers import AgentBuffers
from trajectory_tools.buffers.replay_buffer import ReplayBuffer
from trajectory_tools.buffers.saveable import Saveable
from trajectory_tools.formats.series import Chain, Series
from trajectory_tools.formats.tfrecord import records
from trajectory_tools.schema.rows import BREAK
from trajectory_tools.schema.specs import Array
from trajectory_tools.sources.files import Files, Location
from trajectory_tools.store.priorities import Prioritized
from trajectory_tools.store.store import Store

Source = ReplayBuffer | Mapping[Any, ReplayBuffer] | Files | Location


def resolve(source: Source, **options: Any) -> Files | dict[Hashable, Store]:
    """The files or the stores of a source. `options` are those of `Files`."""
    if not isinstance(source, Files | Saveable | Mapping):
        return Files(source, **options)
    refuse_options(options)
    if isinstance(source, Files):
        return source
    if isinstance(source, Saveable):
        stores = source.stores()
    elif all(isinstance(buffer, ReplayBuffer) for buffer in source.values()):
        stores = {agent: buffer.store for agent, buffer in source.items()}
    else:
        raise TypeError("a mapping is a source only if its values are tt.ReplayBuffer")
    if not stores:
        raise ValueError("the buffers are empty and know no agent yet. Construct the driver first.")
    return stores


def refuse_options(options: Mapping[str, Any]) -> None:
    """For a source that is not a path, where they would have no effect."""
    if unknown := options.keys() - inspect.signature(Files).parameters.keys():
        raise TypeError(f"unexpected argument {', '.join(sorted(unknown))}")
    if options:
        raise TypeError(
            f"unexpected argument {', '.join(options)}. The options of tt.Files apply only where "
            "the source is a path; otherwise use tt.Files(path, ...) as the source."
        )


def series_of(source: Source, **options: Any) -> dict[Hashable, Series]:
    """The rows of each agent, and of the joint stream if there is one."""
    return as_series(resolve(source, **options))


def as_series(found: Files | dict[Hashable, Store]) -> dict[Hashable, Series]:
    if isinstance(found, Files):
        return found.series
    return {agent: _Stored(store) for agent, store in found.items()}


class _Stored(Series):
    def __init__(self, store: Store) -> None:
        self._store, self.layout = store, store.known_ring().layout

    @property
    def rows(self) -> int:  # type: ignore[override]
        return len(self._store)

    def chains(self, whole_streams: bool, repair: bool = True) -> list[Chain]:
        with self._store.lock:
            ring = self._store.known_ring()
            ids = ring.in_stream_order(np.arange(ring.oldest, ring.written))
            edges = np.flatnonzero(np.diff(ring.books(ids)["lane"])) + 1
        return [self._read(part) for part in np.split(ids, edges) if len(part)]

    def _read(self, ids: Array) -> Chain:
        step = max(records.CHUNK_BYTES // (self.layout.row_bytes + 64), 1)
        gap = False
        for start in range(0, len(ids), step):
            with self._store.lock:
                ring, part = self._store.known_ring(), ids[start : start + step]
                held = part[(part >= ring.oldest) & (part < ring.written)]
                block = ring.read(held)
            gap |= len(held) < len(part)  # Overwritten since reading began.
            if len(held):
                block.marks["lane"] = 0
                block.marks["flags"][0] |= BREAK * gap
                gap = False
                yield block._replace(lanes=1)


def load(
    path: Files | Location,
    *,
    capacity: int | None = None,
    seed: int | None = 0,
    priorities: Prioritized | None = None,
    directory: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """Reads files into `AgentBuffers` if they hold several agents, and else a `ReplayBuffer`.

    The capacity is just enough, unless a larger one is given. `seed`, `priorities` and `directory`
    are those of the buffer; `options`, such as `salvage`, those of `Files`.
    """
    if isinstance(path, Files):
        refuse_options(options)
    files = path if isinstance(path, Files) else Files(path, **options)
    buffers = load_all(files.series, capacity, seed, priorities=priorities, directory=directory)
    return buffers if len(files.agents) > 1 else buffers[files.agents[0]]


def load_all(
    found: Mapping[Hashable, Series],
    capacity: int | None = None,
    seed: int | None = 0,
    **options: Any,
) -> AgentBuffers:
    needed = max(1, *(series.rows for series in found.values()))
    if capacity is not None and capacity < needed:
        raise ValueError(
            f"the files hold {needed:,} rows, and a capacity of {capacity:,} would lose some. "
            "Raise it, or stream the files with datasets.sample."
        )
    buffers = AgentBuffers(capacity or needed, seed, **options)
    for agent, series in found.items():
        store, chains = buffers.store_for(agent), series.chains(whole_streams=True)
        store.declare(series.layout)
        for lane, chain in enumerate(chains):
            for block in chain:
                block.marks["lane"] = lane
                store.add_block(block._replace(writer="files", lanes=len(chains)))
        if store.known_ring().oldest or (series.rows and not len(store)):
            store.refuse("the files have changed since they were opened. Open them again.")
    return buffers
