"""A view bound to a store: draws its items, or fetches chosen ones."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.schema.rows import LONE_AGENT, label
from trajectory_tools.schema.specs import Array
from trajectory_tools.store.anchors import CROSS, WHOLE, Share
from trajectory_tools.store.gather import IDS, MASK, Pick, Plan
from trajectory_tools.store.native import kernel
from trajectory_tools.store.ring import OUTGROWN, Ring
from trajectory_tools.store.store import Store, locked
from trajectory_tools.views.view import View

EVERYTHING = Share()


class Info(NamedTuple):
    """What comes with a batch of items."""

    ids: Any  # The id of each row, shaped like the items' outer axes.
    probabilities: Any  # [B]: the chance of drawing each item.
    weights: Any  # [B]: importance weights; 1 without priorities.
    mask: Any  # Shaped like `ids`; false on padding.


Batch = Any
"""`(items, info)`."""


class Reader:
    """Every method takes the store's lock, so that a batch is never torn by a write."""

    def __init__(self, store: Store, view: View, share: Share = EVERYTHING) -> None:
        if not isinstance(view, View):
            raise TypeError(f"expected a view such as tt.Windows(4), found {view!r}")
        self.store, self.view = store, view
        self.stores = [store]
        self.rule = view.rule()._replace(share=share)
        if self.rule.end == CROSS and share[:2] != EVERYTHING[:2]:
            raise ValueError("Rollouts cross episodes, so they cannot be split by episode")
        self._plans: dict[tuple[int, ...], Plan] = {}

    def ids(self) -> Array:
        """The anchor of every item, in stream order."""
        with self.store.lock:
            self._warn_of_outgrown()
            return self.store.known_ring().in_stream_order(self.store.anchors(self.rule).ids())

    def are_valid(self, ids: Array) -> Array:
        """Which of these rows anchor an item now."""
        with self.store.lock:
            ring, anchors = self.store.known_ring(), self.store.anchors(self.rule)
            held: Array = (ids >= ring.oldest) & (ids < ring.written)
            held &= anchors.valid[ids % ring.capacity] != 0
            return held

    def choose(self, count: int, random: Array | None) -> tuple[Array, Array, Array]:
        """Random anchors, with their probabilities and weights. Call with the lock held."""
        store = self.store
        anchors = store.anchors(self.rule)
        random = store.random if random is None else random
        if not anchors.count:
            self.refuse_empty()
        self._warn_of_outgrown()
        if store.priorities is None or store.settings is None:
            return anchors.draw(count, random), *_equal_chances(count, anchors.count)
        total = anchors.total_priority
        if not total:
            store.refuse(f"all {anchors.count} items of {self.view} have priority zero")
        slots = anchors.draw_by_priority(count, random)
        return store.priorities.weigh(slots, total, store.settings.current_beta())

    def draw(self, count: int, random: Array | None = None) -> Batch:
        with self.store.lock:
            return self.read(*self.choose(count, random))

    def fetch(self, ids: Array, among: int) -> Batch:
        """The items of valid anchors, as if drawn evenly from `among` items."""
        with locked(self.stores):
            return self.read(ids, *_equal_chances(len(ids), among))

    def read(self, anchors: Array, probabilities: Array, weights: Array) -> Batch:
        ring = self.store.known_ring()
        items, ids, mask = self.gather(ring, self.view.grid(ring, anchors))
        if self.store.settings is not None and ids.ndim == 2 and len(ids):
            self.store.tag(ids, self.view.anchor_is_last)
        return items, Info(ids, probabilities, weights, mask)

    def gather(self, ring: Ring, grid: Array) -> tuple[Any, Array, Array]:
        """The items, ids and mask of a grid."""
        plan = self._plans.get(grid.shape)
        if plan is None:
            if len(self._plans) > 64:
                self._plans.clear()
            count, columns = grid.shape
            outer = self.view.outer(columns)
            picks = (
                self.view.picks(ring.layout, columns),
                Pick(0, *outer, IDS),
                Pick(0, *outer, MASK),
            )
            plan = self._plans[grid.shape] = Plan(ring, picks, count)
        items, ids, mask = plan.run(ring, grid)
        return self.view.finish(items, ring, grid), ids, mask

    def refuse_empty(self) -> None:
        ring = self.store.known_ring()
        found = (
            f"none of the {len(ring):,} rows held is that" if len(ring) else "the source is empty"
        )
        if self.rule.share != EVERYTHING:
            found += " in this share of the episodes"
        full = len(ring) == ring.capacity and ring.oldest
        fix = f"Raise the capacity of {ring.capacity:,}" if full else "Collect more first"
        if self.store.agent not in (None, LONE_AGENT):
            fix += ", or sample only the other agents with agents=[...]"
        self.store.refuse(
            f"no valid item for {self.view}: it needs {self.view.needs()}, and {found}. {fix}."
        )

    def _warn_of_outgrown(self) -> None:
        if self.rule.end == WHOLE and self.store.known_ring().counters[OUTGROWN]:
            warnings.warn(
                f"{label(self.store.agent)}some episodes outgrew the capacity of "
                f"{self.store.capacity:,} rows and are left out, which favours short ones. "
                "Raise the capacity.",
                stacklevel=2,
            )


@kernel
def _equal_chances(count: int, among: int) -> tuple[Array, Array]:
    return np.full(count, 1 / max(among, 1), np.float32), np.ones(count, np.float32)
