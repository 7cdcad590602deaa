"""Lays the rows of some ticks out as `Transition [copies, T]`."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import optree

from trajectory_tools.collectors.envs.steps import AgentSpec, Copies, join_records
from trajectory_tools.collectors.row_maker import Joined
from trajectory_tools.schema.rows import ACTS, JOINT, LAST, Block, by_lane, concatenate
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.schema.trajectories import PolicyStep, TimeStep, Transition


class RolloutInfo(NamedTuple):
    """What comes with the items of `MultiAgentDriver.rollout`.

    Attributes:
        mask: False where the agent did not act. The step type there is LAST.
        state: The environment's global state at each action, or `()` if there is none.
        next_state: The global state at each action's outcome.
    """

    mask: Array
    state: Any
    next_state: Any


class _Actions(NamedTuple):
    rows: Block  # Those that hold a real action.
    outcomes: Array  # The record that each led to.


class RolloutLog:
    def __init__(self, copies: Copies, length: int, earlier: Mapping[Hashable, Array]) -> None:
        """`earlier` has the joint records of the moves that await their outcome."""
        self._copies, self._shape = copies, (copies.size, length)
        self._earlier = {agent: records.copy() for agent, records in earlier.items()}
        self._parts: dict[Hashable, list[tuple[Block, Array]]] = {}

    def add(self, agent: Hashable, joined: Joined) -> None:
        outcomes = joined.outcomes(self._copies.specs[agent])
        self._parts.setdefault(agent, []).append((joined.block(), outcomes))

    def _actions(self, agent: Hashable) -> _Actions:
        blocks, outcomes = zip(*self._parts[agent])
        rows = concatenate(list(blocks))
        (acts,) = (rows.row_info["flags"] & ACTS).nonzero()
        return _Actions(rows.take(acts), join_records(list(outcomes))[acts])

    def by_agent(
        self, agents: list[Hashable] | None = None
    ) -> tuple[dict[Hashable, Transition], dict[Hashable, RolloutInfo]]:
        """By default for those that took part. Any other is shaped like the first of those."""
        self._read_joint_stream()
        present = [agent for agent in self._parts if agent is not JOINT]
        items, infos = {}, {}
        for agent in present if agents is None else agents:
            like = agent if agent in self._parts else present[0]
            items[agent], infos[agent] = self._laid_out(like, is_absent=agent not in self._parts)
        return items, infos

    def _read_joint_stream(self) -> None:
        """It has a row for each tick of each copy, which gives each step its column."""
        rows, outcomes = self._actions(JOINT)
        lanes, spec = rows.row_info["lane"], self._copies.specs[JOINT]
        order, firsts, counts = by_lane(rows)
        columns = np.empty(len(lanes), np.int64)
        columns[order] = np.arange(len(lanes)) - firsts.repeat(counts)
        self._episodes, some = np.unique(rows.row_info["episode"], return_index=True)
        self._column_of_step_zero = (columns - rows.row_info["step"])[some]
        self.state = self._spread(rows.layout.unflatten(rows.leaves).observation, (lanes, columns))
        self.next_state = self._spread(spec.observations(outcomes), (lanes, columns))

    @property
    def is_turn_based(self) -> bool:
        return self._copies.traits.turn_based

    def _spread(self, nest: Any, cells: tuple[Array, Array], filler: int = 0) -> Any:
        def spread(values: Array) -> Array:
            grid = np.full(self._shape + values.shape[1:], filler, values.dtype)
            grid[cells] = values
            return grid

        return optree.tree_map(spread, nest)

    def _laid_out(self, agent: Hashable, is_absent: bool) -> tuple[Transition, RolloutInfo]:
        (block, outcomes), spec = self._actions(agent), self._copies.specs[agent]
        if is_absent:
            block, outcomes = block.take(slice(0)), outcomes[:0]
        rows, lanes = block.layout.unflatten(block.leaves), block.row_info["lane"]
        zero = self._column_of_step_zero[np.searchsorted(self._episodes, block.row_info["episode"])]
        columns = zero + block.row_info["step"]
        is_carried = columns < 0
        cells = lanes, np.maximum(columns, 0)
        mask = self._spread(np.ones(len(lanes), bool), cells)
        items = Transition(
            TimeStep(
                step_type=self._spread(rows.step_type, cells, LAST),
                reward=np.zeros(self._shape, np.float32),
                discount=np.zeros(self._shape, np.float32),
                observation=self._spread(rows.observation, cells),
            ),
            PolicyStep(
                action=self._spread(rows.action, cells),
                state=(),
                info=self._spread(_with_next_infos(rows.policy_info, spec, outcomes), cells),
            ),
            TimeStep(
                step_type=self._spread(rows.next_step_type, cells, LAST),
                reward=self._spread(rows.reward, cells),
                discount=self._spread(rows.discount, cells),
                observation=self._spread(spec.observations(outcomes), cells),
            ),
        )
        for step in (items.time_step, items.next_time_step):
            _allow_everything(step.observation, spec, ~mask)
        state = optree.tree_map(lambda leaf: leaf[cells], self.state)
        if agent in self._earlier:
            earlier = self._copies.specs[JOINT].observations(self._earlier[agent])
            for now, then in zip(optree.tree_leaves(state), optree.tree_leaves(earlier)):
                now[is_carried] = then[lanes[is_carried]]
        reached = lanes, zero + outcomes["step"] - 1
        next_state = optree.tree_map(lambda leaf: leaf[reached], self.next_state)
        return items, RolloutInfo(mask, *self._spread((state, next_state), cells))


def _with_next_infos(policy_info: Any, spec: AgentSpec, outcomes: Array) -> Any:
    """Adds the kept infos of each outcome, under the names that `Transitions` gives them."""
    extras = spec.extras.unflatten([outcomes[name] for name in spec.extra_fields])
    if "has_info" not in extras:
        return policy_info
    return policy_info | {"next_info": extras["info"], "has_next_info": extras["has_info"]}


def _allow_everything(observation: Any, spec: AgentSpec, where: Array) -> None:
    """An action mask of zeros would give a masked softmax NaN, which no weight of zero removes."""
    leaves = dict(zip(spec.observation_fields, spec.observation.leaves(observation)))
    for name, values in spec.everything_legal().items():
        leaves[name][where] = values


def stacked(log: RolloutLog, agents: list[Hashable]) -> tuple[Transition, RolloutInfo]:
    """Agents that move together share the state. In turns, each has its own moments."""
    items, infos = log.by_agent(agents)
    (first, layout), *others = ((agent, Layout.of(one, 2)) for agent, one in items.items())
    for agent, other in others:
        if difference := layout.difference(other):
            raise ValueError(
                f"stack=True needs agents with equal specs, and {agent!r} differs from {first!r}: "
                f"{difference}. Choose a team with the driver's record=[...]."
            )
    pairs: list[Any] = list(zip(items.values(), infos.values()))
    joined: Any = optree.tree_map(lambda *leaves: np.stack(leaves, axis=2), *pairs)
    transitions, info = joined
    if not log.is_turn_based:
        info = info._replace(state=log.state, next_state=log.next_state)
    return transitions, info
