"""One agent's rows: a ring with its lock, its priorities and the indexes built on it."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from trajectory_tools.disk import paths
from trajectory_tools.schema import episode_ids, metadata, recorded
from trajectory_tools.schema.rows import ENDS, FIRST, STARTS, Block, label, unnumbered
from trajectory_tools.schema.specs import Array, Layout, Nest
from trajectory_tools.store import step_fields
from trajectory_tools.store.anchor_columns import AnchorColumns, anchors_in
from trajectory_tools.store.anchors import Anchors, Reach
from trajectory_tools.store.columns import Columns
from trajectory_tools.store.compressed import CompressedColumn, compressible_fields
from trajectory_tools.store.filters import EpisodeFilter
from trajectory_tools.store.futures import Futures, Returns
from trajectory_tools.store.index import RowIndex
from trajectory_tools.store.lookup import Lookup
from trajectory_tools.store.native import random_state
from trajectory_tools.store.priorities import Priorities, Prioritized
from trajectory_tools.store.ring import Ring

MOST_VIEWS = 4096
_MOST_GAMMAS = 8
_NEVER = 1 << 62
_MOST_INDEXED_ROWS = 1 << 30  # Summed over views. Each takes one to three bytes.


class Lease:
    """Batches drawn ahead of their use. The store voids them once they are out of date."""

    alive: Array
    void = False


class Store:
    def __init__(
        self,
        capacity: int,
        seed: int | None = 0,
        settings: Prioritized | None = None,
        directory: str | os.PathLike[str] | None = None,
        agent: Hashable = None,
        compress: bool = False,
    ) -> None:
        if not isinstance(compress, bool | np.bool_):
            raise TypeError(f"compress must be True or False, found {compress!r}")
        if settings is not None and not isinstance(settings, Prioritized):
            raise TypeError(f"priorities must be None or a Prioritized, found {settings!r}")
        self.capacity, self.settings, self.agent = capacity, settings, agent
        self.compress, self.directory = bool(compress), None
        if directory is not None:
            self.directory = paths.resolve_local(directory, "a buffer's directory")
        self.lock = threading.RLock()
        self.random = random_state(seed)
        self.first_episode_id = episode_ids.first_id()
        self.ring: Ring | None = None
        self.priorities: Priorities | None = None
        self.anchor_columns = AnchorColumns()
        self.readers: dict[Hashable, Any] = {}  # For `sample`, which keeps them between calls.
        self._anchors: dict[tuple[Reach, EpisodeFilter], Anchors] = {}
        self._lookup: Lookup | None = None
        self._futures: Futures | None = None
        self._returns: dict[float, Returns] = {}
        self.agents: dict[Hashable, Store] = {}  # Of a live joint stream: all that may join it.
        self.joint: Callable[[], Store | None] = lambda: None  # The other way, weakly.
        self._leases = weakref.WeakKeyDictionary[Lease, int]()  # The row that ends each.
        self._leases_end = _NEVER
        self._batch_info, self._batch_lane = unnumbered(np.arange(0)), 0

    def __len__(self) -> int:
        return 0 if self.ring is None else len(self.ring)

    def refuse(self, reason: object) -> NoReturn:
        raise ValueError(f"{label(self.agent)}{reason}") from None

    def new_ring(self, layout: Layout) -> Ring:
        compressed = {
            field: CompressedColumn(layout.specs[field], self.capacity, self.directory)
            for field in (compressible_fields(layout) if self.compress else [])
        }
        columns = Columns(layout, self.capacity, self.directory, compressed)
        return Ring(RowIndex(self.capacity, self.first_episode_id), columns)

    def declare(self, layout: Layout) -> Ring:
        """Makes the ring for this layout, or checks that the ring has it."""
        with self.lock:
            if self.ring is None:
                try:
                    self.adopt(self.new_ring(layout))
                except ValueError as error:
                    self.refuse(error)
            ring = self.known_ring()
            if difference := ring.layout.difference(layout):
                self.refuse(f"{difference}. Rows of another spec need a buffer of their own.")
            return ring

    def adopt(self, ring: Ring, priorities: Priorities | None = None) -> None:
        if self.settings is not None and priorities is None:
            priorities = Priorities(ring.index, self.settings.alpha)
        self.ring, self.priorities = ring, priorities
        self._forget()

    def widen(self, layout: Layout, log_probs: Callable[[Array], Array] | None = None) -> None:
        """Changes to a layout that records more. `log_probs` gives those of rows by their ids."""
        with self.lock:
            ring = self.known_ring()

            def added(ids: Array) -> dict[str, Array]:
                found = np.full(len(ids), np.nan) if log_probs is None else log_probs(ids)
                actions = ring.read(ids, ring.layout.only("action"))
                return recorded.stand_ins(actions, ring.layout, layout, found.view)

            self.ring = ring.widened(layout, self.directory, added)
            self.readers, self._returns = {}, {}
            if (joint := self.joint()) is not None:
                joint.readers = {}

    def known_ring(self) -> Ring:
        if self.ring is None:
            self.refuse(
                "the buffer is empty and has no spec yet. Add rows, pass data_spec, or construct "
                "the driver first."
            )
        return self.ring

    def flatten(self, rows: Any) -> tuple[Ring, list[Array]]:
        """Checks rows. The first ones that pass set the spec, if there is none."""
        try:
            if self.ring is not None:
                return self.ring, self.ring.layout.flatten(rows)
            layout = Layout.of(rows)
            leaves = layout.flatten(rows)
        except ValueError as error:
            self.refuse(error)
        return self.declare(layout), leaves

    def add_batch(self, rows: Any) -> None:
        with self.lock:
            self.add_lanes(*self.flatten(rows))

    def add_lanes(self, ring: Ring, leaves: list[Array]) -> None:
        """Extends each lane of `add_batch` by one checked row. Call with the lock held."""
        if len(leaves[0]) != len(self._batch_info):
            self._change_lanes(ring, leaves)
        try:
            written = ring.append(leaves, self._batch_info, self._batch_lane)
        except ValueError as error:
            self.refuse(error)
        self._end_leases(written)

    def _change_lanes(self, ring: Ring, leaves: list[Array]) -> None:
        count, before = len(leaves[0]), len(self._batch_info)
        step_types = [leaves[field] for field in ring.layout.under("step_type")]
        all_start = count and step_types and (step_types[0] == FIRST).all()
        if before and not all_start:
            self.refuse(
                f"expected {before} rows, one for each environment as before, found {count}. "
                "Their number may change only after clear(), or when all start a new episode."
            )
        self._batch_lane = ring.index.first_lane("batches", count)
        self._batch_info = unnumbered(np.arange(count))

    def episode_block(self, rows: Any, values: Mapping[str, Nest] | None) -> Block:
        """Checks rows that are one whole episode, and its metadata."""
        ring, leaves = self.flatten(rows)
        block = Block(ring.layout, leaves, unnumbered(np.zeros(len(leaves[0]), int)), "episodes")
        try:
            step_types = step_fields.step_types(block)
            if step_fields.step_type_fields(ring.layout) and not step_fields.is_regular(step_types):
                step_fields.refuse_illegal(step_types)
                step_fields.refuse_contradiction(step_types)
                block = step_fields.without_padding(block, step_types[0])
            if values is not None:
                block = block._replace(metadata={0: metadata.flattened(values)})
        except ValueError as error:
            self.refuse(error)
        block.row_info["flags"][:1] |= STARTS
        block.row_info["flags"][-1:] |= ENDS
        return block

    def add_block(self, block: Block) -> None:
        with self.lock:
            self._end_leases(self.declare(block.layout).append_block(block))

    def add_payload(self, payload: Array, row_info: Array, writer: str, lanes: int) -> None:
        """Numbered rows, for a ring that `takes_payload`. Call with the lock held."""
        ring = self.known_ring()
        first_lane = ring.index.first_lane(writer, lanes)
        self._end_leases(ring.append_payload(payload, row_info, first_lane))

    def clear(self) -> None:
        with self.lock:
            if self.ring is not None:
                self.ring.clear()
            self._forget()

    def _forget(self) -> None:
        self.readers, self._anchors, self._lookup = {}, {}, None
        self._futures, self._returns = None, {}
        self._batch_info = self._batch_info[:0]
        self._end_leases()

    def lease(self, lease: Lease) -> None:
        """Lets batches stand until 1% more rows have come, or the store is cleared or restored."""
        with self.lock:
            written = 0 if self.ring is None else self.ring.index.written
            self._leases[lease] = end = written + len(self) // 100
            self._leases_end = min(self._leases_end, end)

    def _end_leases(self, written: int = _NEVER) -> None:
        """Those that end before this many rows are written; by default, all."""
        if written <= self._leases_end:
            return
        for lease, end in list(self._leases.items()):
            if written > end:
                lease.void = True
                lease.alive[1:] = False  # The first batch may be on its way.
                del self._leases[lease]
        self._leases_end = min(self._leases.values(), default=_NEVER)

    def anchors(self, reach: Reach, episodes: EpisodeFilter) -> Anchors:
        """Updated only here, so that idle views cost nothing. Call with the lock held."""
        anchors = self._anchors.get((reach, episodes))
        if anchors is None:
            most = min(max(_MOST_INDEXED_ROWS // (len(self) + 1), 64), MOST_VIEWS)
            while len(self._anchors) >= most:
                del self._anchors[next(iter(self._anchors))]
            anchors = Anchors(self.known_ring().index, reach, episodes, self.priorities)
            self._anchors[reach, episodes] = anchors
        if self.priorities is not None:
            self.priorities.catch_up()
        anchors.catch_up()
        return anchors

    def find(self, episodes: Array, steps: Array, guess: Array | None = None) -> Array:
        """The ids of the rows for these environment steps. Call with the lock held."""
        if self._lookup is None:
            self._lookup = Lookup(self.known_ring().index)
        return self._lookup.find(episodes, steps, guess)

    def futures(self) -> Futures:
        """Call with the lock held."""
        if self._futures is None:
            self._futures = Futures(self.known_ring().index)
        self._futures.catch_up()
        return self._futures

    def returns(self, gamma: float) -> Returns:
        """Call with the lock held."""
        futures, returns = self.futures(), self._returns.get(gamma)
        if returns is None:
            if len(self._returns) == _MOST_GAMMAS:
                del self._returns[next(iter(self._returns))]
            returns = self._returns[gamma] = Returns(self.known_ring(), futures, gamma)
        returns.catch_up()
        return returns

    def update_priorities(self, ids: Array, priorities: Array, column: int | None = None) -> None:
        """`column` is the one of `ids` that holds the anchors, if the caller knows it."""
        if self.settings is None:
            self.refuse("this buffer has no priorities. Make it with priorities=tt.Prioritized().")
        if ids.dtype.kind not in "iu" and ids.size:
            self.refuse(f"ids must be the integers from info.ids, found {ids.dtype}")
        count = len(ids) if ids.ndim else 1
        if ids.ndim > 2 or priorities.size != count:
            self.refuse(
                f"expected one priority for each of {count} items, found shape "
                f"{priorities.shape}. Reduce errors over time, by their mean or maximum."
            )
        with self.lock:
            if self.priorities is None:
                return
            try:
                ids, priorities = ids.astype(np.int64, copy=False), priorities.astype(np.float64)
                if ids.ndim == 2:
                    column = self.anchor_columns.find(ids) if column is None else column
                    index = self.known_ring().index
                    ids, priorities = anchors_in(ids, priorities.ravel(), column, index)
                self.priorities.update(ids.ravel(), priorities.ravel())
            except ValueError as error:
                self.refuse(error)


@contextlib.contextmanager
def locked(stores: Iterable[Store]) -> Iterator[None]:
    """Holds several locks, always taken in the same order."""
    with contextlib.ExitStack() as stack:
        for store in sorted(stores, key=id):
            stack.enter_context(store.lock)
        yield
