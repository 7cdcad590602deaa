"""Joint samples: the same environment steps for every agent.

The view is applied to the joint stream, which has a row for each environment step. A step for which
some agent's rows are not all there is not drawn.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, NoReturn

import numpy as np

from trajectory_tools.schema.rows import LAST
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Trajectory, Transition, named_tuple
from trajectory_tools.store.anchors import WHOLE, Reach
from trajectory_tools.store.filters import EpisodeFilter
from trajectory_tools.store.gather import Span
from trajectory_tools.store.index import RowIndex
from trajectory_tools.store.store import Store, locked
from trajectory_tools.views import stacking
from trajectory_tools.views.alignment import Alignment, agents_view
from trajectory_tools.views.chunks import Chunk
from trajectory_tools.views.reader import Batch, FutureInfo, Gathered, Reader
from trajectory_tools.views.view import AnyView, View

_TRIES = 20
_CELLS_AT_ONCE = 1 << 21
_EPISODES_AT_ONCE = 256


class JointInfo(NamedTuple):
    """What comes with one agent's part of an `aligned` batch, or with all of a stacked one.

    When stacked, the fields that differ between agents have an axis of agents, as the items do. A
    view with `goal=` or `returns=` adds the last three fields of `FutureInfo`.

    Attributes:
        ids: The ids of the environment steps, for `AgentBuffers.update_priorities`.
        probabilities, weights: As in `Info`.
        mask: False on padding, and where the agent is absent.
        present: `[B]`, whether the agent has any part in the item.
        state: The global state, shaped as the view shapes observations, or `()` if there is none.
        next_state: For `Transitions`, the global state at the later step. Otherwise `()`.
    """

    ids: Array
    probabilities: Array
    weights: Array
    mask: Array
    present: Array
    state: Any
    next_state: Any


JointFutureInfo = named_tuple("JointFutureInfo", (*JointInfo._fields, *FutureInfo._fields[4:]))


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
        chosen: Sequence[Hashable],
        stack: bool = False,
    ) -> None:
        if joint is None or joint.ring is None:
            raise ValueError(
                "aligned=True needs to know which rows share an environment step. Give it all the "
                "AgentBuffers that a MultiAgentDriver filled from several agents, or their files."
            )
        self._agents_view, self._stacks = agents_view(view), stack
        self._agents = {agent: Reader(store, self._agents_view) for agent, store in agents.items()}
        numbers = {agent: number for number, agent in enumerate(agents)}
        self._chosen = {agent: numbers[agent] for agent in chosen}
        first = self._agents[chosen[0]].store.known_ring().layout
        self._picks = view.picks(view.field_numbers(first), view.time_axis(1))
        steps_view = dataclasses.replace(view, fields=None)
        if not isinstance(self._picks, Trajectory | Transition | Chunk):
            steps_view = _States(steps_view)
        super().__init__(joint, steps_view, episodes)
        self._looks_ahead = False  # The agents do.
        self.stores = [joint, *agents.values()]
        if stack:
            stacking.refuse_unequal({agent: self._agents[agent] for agent in chosen})

    def _lock_all(self) -> AbstractContextManager[None]:
        """Takes in agents that have joined since. Their rows are needed to tell whole steps."""
        if len(self.store.agents) > len(self._agents):
            newcomers = {
                agent: Reader(store, self._agents_view)
                for agent, store in list(self.store.agents.items())
                if agent not in self._agents and store.ring is not None
            }
            self.stores += [reader.store for reader in newcomers.values()]
            self._agents = self._agents | newcomers
        return locked(self.stores)

    def _aligned(self, anchors: Array) -> Alignment:
        index = self.store.known_ring().index
        return Alignment.of(index, self.view, anchors, list(self._agents.values()))

    def are_valid(self, ids: Array) -> Array:
        with self._lock_all():
            is_valid = super().are_valid(ids)
            candidates = np.flatnonzero(is_valid)
            cells = (self.reach.behind + 1 + self.reach.ahead) * len(self._agents)
            at_once = max(_CELLS_AT_ONCE // cells, 1)
            if self.reach.at_end == WHOLE:
                at_once = _EPISODES_AT_ONCE
            for start in range(0, len(candidates), at_once):
                some = candidates[start : start + at_once]
                is_valid[some] = self._aligned(ids[some]).is_complete
            return is_valid

    def ids(self) -> Array:
        ids = super().ids()
        return ids[self.are_valid(ids)]

    def count(self) -> int:
        return len(self.ids())

    def draw(self, count: int, random: Array | None = None) -> Batch:
        with self._lock_all():
            ids, probabilities, weights = self.choose(count, random)
            alignment = self._aligned(ids)
            if alignment.is_complete.all():
                return self._assemble(super().read(ids, probabilities, weights), alignment, random)
            self._draw_again(np.flatnonzero(~alignment.is_complete), ids, probabilities, random)
            if self.store.settings is not None:
                beta = self.store.settings.current_beta()
                weights = (probabilities.min() / probabilities) ** beta
            return self.read(ids, probabilities, weights, random)

    def _draw_again(
        self, places: Array, ids: Array, probabilities: Array, random: Array | None
    ) -> None:
        """Replaces the anchors in these places with ones that have all their agents' rows."""
        tries, any_was_complete = 0, len(places) < len(ids)
        while len(places):
            tries += 1
            if tries == _TRIES and not any_was_complete and not self._any_can_be_drawn():
                self.refuse_empty()
            if random is None or len(random) == 1:
                ids[places], probabilities[places], _ = self.choose(len(places), random)
            else:  # Each item goes on with its own state.
                states = random[places]
                ids[places], probabilities[places], _ = self.choose(len(places), states)
                random[places] = states
            is_complete = self._aligned(ids[places]).is_complete
            any_was_complete |= bool(is_complete.any())
            places = places[~is_complete]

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

    def read(
        self, anchors: Array, probabilities: Array, weights: Array, random: Array | None = None
    ) -> Batch:
        steps = super().read(anchors, probabilities, weights)
        return self._assemble(steps, self._aligned(anchors), random)

    def _assemble(self, batch: Batch, alignment: Alignment, random: Array | None) -> Batch:
        steps, info = batch
        if isinstance(steps, Transition):
            states = steps.time_step.observation, steps.next_time_step.observation
        else:
            states = steps.observation, ()
        readers = [self._agents[agent] for agent in self._chosen]
        grids = list(map(alignment.grid, self._chosen.values(), readers))
        present = alignment.present()[list(self._chosen.values())]

        def finished(gathered: Gathered, present: Array) -> tuple[Any, JointInfo]:
            items, _, mask, *future = gathered
            shared = info.ids, info.probabilities, info.weights
            info_type = JointFutureInfo if future else JointInfo
            return items, info_type(*shared, mask, present, *states, *future)

        if not self._stacks:
            pairs = map(finished, self._gather_each(readers, grids, random), present)
            items, infos = zip(*pairs)
            return dict(zip(self._chosen, items)), dict(zip(self._chosen, infos))
        if stacking.can_gather_at_once(readers):
            gathered = _with_absences(stacking.gather_at_once(readers, grids))
        else:
            gathered = stacking.interleave(self._gather_each(readers, grids, random))
        gathered = stacking.with_agent_axis(gathered, len(readers), self._picks)
        return finished(gathered, np.ascontiguousarray(present.T))

    def _gather_each(
        self, readers: list[Reader], grids: list[Array], random: Array | None
    ) -> list[Gathered]:
        """All agents get the same random numbers, so their goals lie at one step where they can."""
        random = self.store.random if random is None else random
        start, found = random.copy(), []
        for reader, grid in zip(readers, grids):
            random[...] = start
            found.append(_with_absences(reader.gather(reader.store.known_ring(), grid, random)))
        return found


def _with_absences(gathered: Gathered) -> Gathered:
    """An absent agent has zeros, and the step type LAST, which stock agents give no loss."""
    items, ids, *_ = gathered
    if ids.min(initial=0) < 0:
        if isinstance(items, Transition):
            items.time_step.step_type[ids < 0] = items.next_time_step.step_type[ids < 0] = LAST
        elif isinstance(items, Trajectory):
            items.step_type[ids < 0] = LAST
    return gathered


def check_stacking(aligned: bool, stack: bool) -> None:
    if stack and not aligned:
        raise ValueError("stack=True is for agents at the same steps. Pass aligned=True too.")
