"""Joint samples: the same environment steps for every agent.

The view is applied to the joint stream, which has a row for each environment step. Each agent's
rows are then looked up by (episode, step). A step is drawn only if as many rows are found as the
joint stream counted, so an evicted or unfinished row never passes for an absence.
"""

import dataclasses
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from trajectory_tools.schema.rows import ACTS, LAST
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Trajectory, Transition
from trajectory_tools.store.anchors import CROSS, WHOLE, Reach
from trajectory_tools.store.filters import EpisodeFilter
from trajectory_tools.store.gather import Span
from trajectory_tools.store.grids import ABSENT
from trajectory_tools.store.index import RowIndex
from trajectory_tools.store.native import kernel
from trajectory_tools.store.store import Store, locked
from trajectory_tools.views.reader import Batch, Reader
from trajectory_tools.views.view import AnyView, View

_TRIES = 20
_CELLS_AT_ONCE = 1 << 20
_EPISODES_AT_ONCE = 256


class JointInfo(NamedTuple):
    """What comes with one agent's part of a joint batch. Only the masks differ between agents."""

    ids: Array  # Of environment steps, for `AgentBuffers.update_priorities`.
    probabilities: Array
    weights: Array
    mask: Array  # False on padding, and where the agent is absent.
    present: Array  # [B]: whether the agent has any part in the item.
    state: Any  # The global state, shaped as the view shapes observations; () if there is none.
    next_state: Any  # For `Transitions`; otherwise ().


@dataclasses.dataclass(frozen=True, repr=False)
class _States(View[Trajectory]):
    """The steps on the time axis of a view whose own items have no `observation`."""

    view: AnyView

    def reach(self) -> Reach:
        return self.view.reach()

    def needs(self) -> str:
        return self.view.needs()

    def grid(self, index: RowIndex, anchors: Array) -> Array:
        return self.view.grid(index, anchors)

    def time_axis(self, columns: int) -> Span:
        return self.view.time_axis(columns)

    @property
    def is_ragged(self) -> bool:
        return self.view.is_ragged

    def __repr__(self) -> str:
        return repr(self.view)


class JointReader(Reader):
    def __init__(
        self,
        joint: Store | None,
        agents: Mapping[Hashable, Store],
        view: AnyView,
        episodes: EpisodeFilter,
        chosen: Collection[Hashable],
    ) -> None:
        if joint is None or joint.ring is None:
            raise ValueError(
                "aligned=True needs to know which rows share an environment step. Give it all the "
                "AgentBuffers that a MultiAgentDriver filled from several agents, or their files."
            )
        self._agents = {agent: Reader(store, view) for agent, store in agents.items()}
        steps_view = dataclasses.replace(view, fields=None)
        fields = steps_view.field_numbers(next(iter(agents.values())).known_ring().layout)
        if not isinstance(steps_view.picks(fields, Span(0)), Trajectory | Transition):
            steps_view = _States(steps_view)
        super().__init__(joint, steps_view, episodes)
        self.stores = [joint, *agents.values()]
        self._chosen = chosen
        self._by_step = self.reach.at_end in (WHOLE, CROSS)  # Columns are environment steps.

    def _rows(self, anchors: Array) -> tuple[Array, dict[Hashable, Array]]:
        """Which anchors have all their agents' rows, and the ids of those rows."""
        index = self.store.known_ring().index
        cells = self.view.grid(index, anchors) if self._by_step else anchors[:, None]
        entries = index.at(np.maximum(cells, 0))
        missing = np.where(cells >= 0, entries["peers"].astype(np.int64), 0)
        episodes, steps = entries["episode"].copy(), np.where(cells >= 0, entries["step"], -1)
        rows = {}
        for agent, reader in self._agents.items():
            ids = rows[agent] = reader.store.find(episodes, steps)
            if self._by_step:
                missing -= ids != ABSENT
            else:
                agent_entries = reader.store.known_ring().index.entries
                _count_anchors(ids[:, 0], missing[:, 0], agent_entries, reader.anchors().valid)
        return np.logical_not(missing.any(axis=1)), rows

    def are_valid(self, ids: Array) -> Array:
        with locked(self.stores):
            is_valid = super().are_valid(ids)
            candidates = np.flatnonzero(is_valid)
            at_once = max(_CELLS_AT_ONCE // (self.reach.ahead + 1), 1)
            if self.reach.at_end == WHOLE:
                at_once = _EPISODES_AT_ONCE
            for start in range(0, len(candidates), at_once):
                some = candidates[start : start + at_once]
                is_valid[some], _ = self._rows(ids[some])
            return is_valid

    def ids(self) -> Array:
        ids = super().ids()
        return ids[self.are_valid(ids)]

    def draw(self, count: int, random: Array | None = None) -> Batch:
        with locked(self.stores):
            ids, probabilities, weights = self.choose(count, random)
            is_complete, rows = self._rows(ids)
            if is_complete.all():
                return self._assemble(super().read(ids, probabilities, weights), rows)
            self._draw_again(np.flatnonzero(~is_complete), ids, probabilities, random)
            if self.store.settings is not None:
                beta = self.store.settings.current_beta()
                weights = (probabilities.min() / probabilities) ** beta
            return self.read(ids, probabilities, weights)

    def _draw_again(
        self, places: Array, ids: Array, probabilities: Array, random: Array | None
    ) -> None:
        """Replaces the anchors in these places with ones that have all their agents' rows."""
        tries, any_was_complete = 0, len(places) < len(ids)
        has_own_states = random is not None and len(random) > 1
        while len(places):
            tries += 1
            if tries == _TRIES and not any_was_complete and not self._any_can_be_drawn():
                self.refuse_empty()
            states = random[places] if random is not None and has_own_states else random
            ids[places], probabilities[places], _ = self.choose(len(places), states)
            if random is not None and has_own_states:
                random[places] = states
            is_complete, _ = self._rows(ids[places])
            places, any_was_complete = places[~is_complete], any_was_complete or is_complete.any()

    def count(self) -> int:
        return len(self.ids())

    def _any_can_be_drawn(self) -> bool:
        ids, priorities = self.ids(), self.store.priorities
        if priorities is None:
            return len(ids) > 0
        return bool(priorities.values[ids % self.store.capacity].any())

    def refuse_empty(self) -> NoReturn:
        if not self.anchors().count:
            super().refuse_empty()
        raise ValueError(
            f"no valid joint item for {self.view}: no environment step has a valid item for every "
            f"agent that took part, among {list(self._agents)}. Give the whole source."
        )

    def read(self, anchors: Array, probabilities: Array, weights: Array) -> Batch:
        _, rows = self._rows(anchors)
        return self._assemble(super().read(anchors, probabilities, weights), rows)

    def _assemble(self, batch: Batch, rows: dict[Hashable, Array]) -> Batch:
        steps, info = batch
        if isinstance(steps, Transition):
            state, next_state = steps.time_step.observation, steps.next_time_step.observation
        else:
            state, next_state = steps.observation, ()
        items, infos = {}, {}
        for agent in self._chosen:
            items[agent], mask = self._read_agent(self._agents[agent], rows[agent])
            present = (rows[agent] != ABSENT).any(axis=1)
            infos[agent] = JointInfo(
                info.ids, info.probabilities, info.weights, mask, present, state, next_state
            )
        return items, infos

    def _read_agent(self, reader: Reader, ids: Array) -> tuple[Any, Array]:
        """An absent agent gets zeros, and the step type LAST, which stock agents give no loss."""
        ring, grid = reader.store.known_ring(), ids
        if ids.min(initial=0) != ABSENT:
            if not self._by_step:
                grid = reader.view.grid(ring.index, ids[:, 0])
            items, _, mask = reader.gather(ring, grid)
            return items, mask
        if not self._by_step:
            is_present = ids[:, 0] != ABSENT
            lines = reader.view.grid(ring.index, ids[is_present, 0])
            grid = np.full((len(ids), lines.shape[1]), ABSENT)
            grid[is_present] = lines
        items, found, mask = reader.gather(ring, grid)
        if isinstance(items, Transition):
            items.time_step.step_type[found < 0] = items.next_time_step.step_type[found < 0] = LAST
        elif isinstance(items, Trajectory):
            items.step_type[found < 0] = LAST
        return items, mask


@kernel
def _count_anchors(ids: Array, missing: Array, entries: Array, valid: Array) -> None:
    """Counts each row that is a valid anchor or a boundary row. The latter is an absence."""
    for i in range(len(ids)):
        if ids[i] != ABSENT:
            slot = ids[i] % len(entries)
            if entries[slot].flags & ACTS:
                missing[i] -= valid[slot]
            else:
                missing[i] -= 1
                ids[i] = ABSENT
