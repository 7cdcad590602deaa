"""A view bound to a store: draws its items, or fetches chosen ones."""

import warnings
from typing import Any, NamedTuple, NoReturn

import numpy as np

from trajectory_tools.schema.display import counted
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.rows import LONE_AGENT, label
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.store.anchor_columns import SLIDING
from trajectory_tools.store.anchors import WHOLE, Anchors
from trajectory_tools.store.filters import ALL_EPISODES, EpisodeFilter
from trajectory_tools.store.gather import IDS, MASK, Pick, Plan, Span
from trajectory_tools.store.native import kernel
from trajectory_tools.store.ring import Ring
from trajectory_tools.store.store import Store, locked
from trajectory_tools.views import foresight
from trajectory_tools.views.view import AnyView, checked_reach

_MOST_PLANS = 256


class Info(NamedTuple):
    """What comes with a batch of items. In tf.data its fields are tensors.

    Attributes:
        ids: The id of each row, for `ReplayBuffer.update_priorities`. It is `[B, T]` for items that
            are a `Trajectory [B, T]`, and otherwise `[B]`.
        probabilities: `[B]`, the chance of drawing each item.
        weights: `[B]`, importance weights for the loss. They are 1 without priorities.
        mask: Shaped like `ids`, and false on padding.
    """

    ids: Array
    probabilities: Array
    weights: Array
    mask: Array


# A class apart, because even empty fields make tf.data's `next` a fifth slower.
class FutureInfo(NamedTuple):
    """The `Info` of a view that has `goal=` or `returns=`. What it did not ask for is `()`.

    Attributes:
        ids, probabilities, weights, mask: As in `Info`.
        goal: `[B, ...]`, the observations that a `Goal` chose.
        goal_distance: `[B]`, the number of steps from each item's action to its goal.
        returns: The discounted reward from each row to its episode's end. It is shaped like `mask`,
            and is 0 where that is false.
    """

    ids: Array
    probabilities: Array
    weights: Array
    mask: Array
    goal: Any
    goal_distance: Any
    returns: Any


Batch = tuple[Any, Any]
"""Items and their info, or a dict of each by agent."""
Gathered = tuple[Any, ...]
"""Items, ids and mask; and for a view that looks ahead, the last three fields of `FutureInfo`."""


class Reader:
    """Every method takes the store's lock, so that a batch is never torn by a write."""

    def __init__(self, store: Store, view: AnyView, episodes: EpisodeFilter = ALL_EPISODES) -> None:
        self.store, self.view, self.episodes = store, view, episodes
        self.stores = [store]
        self.reach = checked_reach(view)
        self._looks_ahead = view.waits_for_end
        self._plans: dict[tuple[int, ...], Plan] = {}
        self._planned_for: Layout | None = None
        self._first_layout: Layout | None = None

    def anchors(self) -> Anchors:
        """Call with the lock held."""
        return self.store.anchors(self.reach, self.episodes)

    def ids(self) -> Array:
        """The anchor of every item, in stream order."""
        with self.store.lock:
            self._warn_of_outgrown()
            return self.store.known_ring().index.in_stream_order(self.anchors().ids())

    def count(self) -> int:
        """Of its items."""
        with self.store.lock:
            return self.anchors().count

    def are_valid(self, ids: Array) -> Array:
        """Which of these rows anchor an item now."""
        with self.store.lock:
            index, anchors = self.store.known_ring().index, self.anchors()
            is_valid: Array = (ids >= index.oldest) & (ids < index.written)
            is_valid &= anchors.valid[ids % index.capacity] != 0
            return is_valid

    def choose(self, count: int, random: Array | None) -> tuple[Array, Array, Array]:
        """Random anchors, with their probabilities and weights. Call with the lock held."""
        store, anchors = self.store, self.anchors()
        random = store.random if random is None else random
        if not anchors.count:
            self.refuse_empty()
        self._warn_of_outgrown()
        if store.priorities is None or store.settings is None:
            return anchors.draw_evenly(count, random), *_equal_chances(count, anchors.count)
        tree = anchors.tree()
        total = tree.total
        if not total:
            store.refuse(f"all {anchors.count} items of {self.view} have priority zero")
        slots = tree.draw(count, random)
        return store.priorities.weigh(slots, total, store.settings.current_beta())

    def draw(self, count: int, random: Array | None = None) -> Batch:
        with self.store.lock:
            return self.read(*self.choose(count, random), random)

    def fetch(self, ids: Array, among: int, random: Array | None = None) -> Batch:
        """The items of valid anchors, as if drawn evenly from `among` items."""
        with locked(self.stores):
            return self.read(ids, *_equal_chances(len(ids), among), random)

    def read(
        self, anchors: Array, probabilities: Array, weights: Array, random: Array | None = None
    ) -> Batch:
        """`random` is for goals."""
        ring = self.store.known_ring()
        items, ids, *others = self.gather(ring, self.view.grid(ring.index, anchors), random)
        if self.store.settings is not None and ids.ndim == 2 and len(ids):
            self.store.anchor_columns.note(ids, anchor_column(self.view, ids.shape[1]))
        info_type = FutureInfo if self._looks_ahead else Info
        return items, info_type(ids, probabilities, weights, *others)

    def gather(
        self, ring: Ring, grid: Array, random: Array | None = None, offsets: Array | None = None
    ) -> Gathered:
        """`offsets` say where each cell's row lies, if not all are in this ring."""
        if ring.layout is not self._planned_for:
            self._plans, self._planned_for = {}, ring.layout
        plan = self._plans.get(grid.shape)
        if plan is None:
            if len(self._plans) == _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[grid.shape] = self._plan(ring, grid.shape)
        if self._looks_ahead:
            random = self.store.random if random is None else random
            return foresight.gather(self.view, self.store, plan, grid, self.reach.behind, random)
        items, ids, mask = plan.run(ring, grid, offsets)
        return self.view.finish(items, ring.index, grid), ids, mask

    def _plan(self, ring: Ring, shape: tuple[int, ...]) -> Plan:
        (count, columns), anchor = shape, self.reach.behind
        time_axis = self.view.time_axis(columns)
        anchor_column(self.view, columns)
        # A dataset keeps the fields that it was made with, although its buffer may gain others.
        first = self._first_layout = self._first_layout or ring.layout
        fields = self.view.field_numbers(first)
        if first.names != ring.layout.names:
            fields = map_leaves(lambda field: ring.layout.names.index(first.names[field]), fields)
        items = self.view.picks(fields, time_axis)
        picks = items, Pick(0, time_axis, IDS), Pick(0, time_axis, MASK)
        if not self._looks_ahead:
            return Plan(ring, picks, shape, anchor)
        goals = foresight.picks(self.view, ring.layout, Span(columns - anchor))
        return Plan(ring, (*picks, goals), (count, columns + 1), anchor)

    def selected_layout(self) -> Layout:
        """Of the fields that the view keeps."""
        layout = self.store.known_ring().layout
        return Layout(map_leaves(layout.specs.__getitem__, self.view.field_numbers(layout)))

    def refuse_empty(self) -> NoReturn:
        index = self.store.known_ring().index
        if not len(index):
            found = "the source is empty"
        elif self.episodes == ALL_EPISODES:
            found = f"the source holds {counted(len(index), 'row')}"
        else:
            found = "this selection, side of a split or worker's share of the episodes has none"
        is_full = len(index) == index.capacity and index.oldest
        fix = f"Raise the capacity of {index.capacity:,}" if is_full else "Collect more first"
        if self.store.agent not in (None, LONE_AGENT):
            fix += ", or sample only the other agents with agents=[...]"
        needs = self.view.needs() + ", in an episode that has ended" * self.view.waits_for_end
        self.store.refuse(f"no valid item for {self.view}. It needs {needs}; {found}. {fix}.")

    def _warn_of_outgrown(self) -> None:
        if self.reach.at_end == WHOLE and self.store.known_ring().index.has_outgrown_episodes:
            warnings.warn(
                f"{label(self.store.agent)}some episodes outgrew the capacity of "
                f"{self.store.capacity:,} rows and are left out, which favours short ones. "
                "Raise the capacity.",
                stacklevel=2,
            )


def anchor_column(view: AnyView, width: int) -> int:
    """Where the anchors are in a view's `info.ids`."""
    offset, length = view.time_axis(width)
    if not 0 <= -offset < min(length or 1, width):
        raise ValueError(f"the ids of {view}, of width {width}, do not include its anchor")
    return SLIDING if view.slides else -offset


@kernel
def _equal_chances(count: int, among: int) -> tuple[Array, Array]:
    return np.full(count, 1 / max(among, 1), np.float32), np.ones(count, np.float32)
