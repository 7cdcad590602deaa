"""One agent's rows: a ring with its lock, its priorities and the indexes built on it."""

import contextlib
import os
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from trajectory_tools.disk import paths
from trajectory_tools.schema.rows import FIRST, Block, label, unnumbered, whole_episode
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.store.anchors import Anchors, Rule
from trajectory_tools.store.lookup import Lookup
from trajectory_tools.store.native import random_state
from trajectory_tools.store.priorities import Priorities, Prioritized
from trajectory_tools.store.ring import Ring

_NEVER = 1 << 62
_MOST_INDEXES = 16
_OTHER_END = 1 << 62  # See `tag`.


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
    ) -> None:
        if settings is not None and not isinstance(settings, Prioritized):
            raise TypeError(f"priorities must be None or a Prioritized, found {settings!r}")
        self.capacity, self.settings, self.agent = int(capacity), settings, agent
        self.directory = None
        if directory is not None:
            self.directory = paths.resolve_local(directory, "a buffer's directory")
        self.lock = threading.RLock()
        self.random = random_state(seed)
        self.ring: Ring | None = None
        self.priorities: Priorities | None = None
        self.anchor_is_last: dict[int, bool] = {}
        self.readers: dict[Any, Any] = {}
        self._anchors: dict[Rule, Anchors] = {}
        self._lookup: Lookup | None = None
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._leases_end = _NEVER
        self._batch: tuple[Array, int] = (unnumbered(np.arange(0)), 0)  # Marks and first lane.

    def __len__(self) -> int:
        return 0 if self.ring is None else len(self.ring)

    def refuse(self, reason: object) -> NoReturn:
        raise ValueError(f"{label(self.agent)}{reason}") from None

    def declare(self, layout: Layout) -> Ring:
        """Makes the ring for this layout, or checks that the ring has it."""
        with self.lock:
            if self.ring is None:
                try:
                    self.adopt(Ring(layout, self.capacity, self.directory))
                except ValueError as error:
                    self.refuse(error)
            assert self.ring is not None
            if difference := self.ring.layout.difference(layout):
                self.refuse(f"{difference}. Rows of another spec need a buffer of their own.")
            return self.ring

    def adopt(self, ring: Ring, priorities: Priorities | None = None) -> None:
        if self.settings is not None and priorities is None:
            priorities = Priorities(ring, self.settings.alpha)
        self.ring, self.priorities = ring, priorities
        self._forget()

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
        if len(leaves[0]) != len(self._batch[0]):
            self._change_lanes(ring, leaves)
        if ring.append(leaves, *self._batch) > self._leases_end:
            self._end_leases()

    def _change_lanes(self, ring: Ring, leaves: list[Array]) -> None:
        count, before = len(leaves[0]), len(self._batch[0])
        kinds = [leaves[i] for i in ring.layout.under("step_type")]
        if before and not (count and kinds and (kinds[0] == FIRST).all()):
            self.refuse(
                f"expected {before} rows, one for each environment as before, found {count}. "
                "Their number may change only after clear(), or when all start a new episode."
            )
        self._batch = unnumbered(np.arange(count)), ring.first_lane("batches", count)

    def add_episode(self, rows: Any) -> None:
        with self.lock:
            ring, leaves = self.flatten(rows)
            self.add_block(Block(ring.layout, leaves, whole_episode(len(leaves[0])), "episodes", 1))

    def add_block(self, block: Block) -> None:
        with self.lock:
            ring = self.declare(block.layout)
            first_lane = ring.first_lane(block.writer, block.lanes)
            leaves = ring.layout.arranged(block.leaves, block.layout)
            if ring.append(leaves, block.marks, first_lane) > self._leases_end:
                self._end_leases()

    def clear(self) -> None:
        with self.lock:
            if self.ring is not None:
                self.ring.clear()
            self._forget()

    def _forget(self) -> None:
        self.readers, self._anchors, self._lookup = {}, {}, None
        self._batch = (self._batch[0][:0], 0)
        self._end_leases()

    def lease(self, lease: Lease) -> None:
        """Lets batches stand until 1% more rows have come, or the store is cleared or restored."""
        with self.lock:
            written = 0 if self.ring is None else self.ring.written
            self._leases.add(lease)
            self._leases_end = min(self._leases_end, written + len(self) // 100)

    def _end_leases(self) -> None:
        for lease in list(self._leases):
            lease.void = True
            lease.alive[1:] = False  # The first batch may be on its way.
        self._leases.clear()
        self._leases_end = _NEVER

    def anchors(self, rule: Rule) -> Anchors:
        """The up-to-date index of a rule. Call with the lock held."""
        if rule not in self._anchors:
            if len(self._anchors) == _MOST_INDEXES:
                del self._anchors[next(iter(self._anchors))]
            values = None if self.priorities is None else self.priorities.values
            self._anchors[rule] = Anchors(self.known_ring(), rule, values)
        if self.priorities is not None:
            self.priorities.catch_up()
        anchors = self._anchors[rule]
        anchors.catch_up()
        return anchors

    def find(self, episodes: Array, steps: Array) -> Array:
        """The ids of the rows for these environment steps. Call with the lock held."""
        if self._lookup is None:
            self._lookup = Lookup(self.known_ring())
        return self._lookup.find(episodes, steps)

    def tag(self, ids: Array, anchor_is_last: bool) -> None:
        """Lets `update_priorities` tell which end of a window's ids is its anchor.

        The first view sampled at each width sets the default. If a view that is anchored at the
        other end has the same width, a high bit in its first id says so.
        """
        if self.anchor_is_last.setdefault(ids.shape[1], anchor_is_last) != anchor_is_last:
            ids[:, 0] |= _OTHER_END

    def update_priorities(self, ids: Array, priorities: Array) -> None:
        if self.settings is None:
            self.refuse("this buffer has no priorities. Make it with priorities=tt.Prioritized().")
        if ids.dtype.kind not in "iu" and ids.size:
            self.refuse(f"ids must be the integers from info.ids, found {ids.dtype}")
        ids = ids.astype(np.int64, copy=False)
        if ids.ndim == 2:
            other = ids[:, 0] >= _OTHER_END
            last = other != self.anchor_is_last.get(ids.shape[1], False)
            ids = np.where(last, ids[:, -1], ids[:, 0])
        if ids.ndim > 1 or priorities.size != ids.size:
            self.refuse(
                f"expected one priority for each of {ids.size} items, found shape "
                f"{priorities.shape}. Reduce errors over time, by their mean or maximum."
            )
        with self.lock:
            if self.priorities is None:
                return
            try:
                slots = self.priorities.update(
                    ids.ravel() & ~_OTHER_END, priorities.astype(np.float64).ravel()
                )
            except ValueError as error:
                self.refuse(error)
            for anchors in self._anchors.values():
                anchors.repair(slots)


@contextlib.contextmanager
def locked(stores: Iterable[Store]) -> Iterator[None]:
    """Holds several locks, always taken in the same order."""
    with contextlib.ExitStack() as stack:
        for store in sorted(stores, key=id):
            stack.enter_context(store.lock)
        yield
