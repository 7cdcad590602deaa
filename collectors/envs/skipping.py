"""Frame skip: several ticks of the inner copies, merged into one."""

from collections.abc import Hashable, Sequence

import numpy as np

from trajectory_tools.collectors.envs.steps import IDLE, Actions, AgentSpec, Copies, Tick, under_way
from trajectory_tools.collectors.envs.wrapping import WrappedCopies, with_observation
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.rows import FIRST, JOINT
from trajectory_tools.schema.specs import Array, Spec


class SkippingCopies(WrappedCopies):
    def __init__(self, inner: Copies, frames: int, record: bool) -> None:
        super().__init__(inner)
        self._frames, self._record = frames, record
        self._steps = np.zeros(self.size, np.int32)

    def reset(self, seeds: Sequence[int] | None) -> Tick:
        self._steps[:] = 0
        return self._merge([self._inner.reset(seeds)])

    def step(self, actions: Actions, active: Array | None) -> Tick:
        going = np.ones(self.size, bool) if active is None else active.copy()
        self._steps[going] += 1
        ticks: list[Tick] = []
        while len(ticks) < self._frames and going.any():
            ticks.append(self._inner.step(actions, going))
            for records in ticks[-1].acting.values():  # An agent that starts has no action yet.
                going &= (records["status"] == IDLE) | (records["step_type"] != FIRST)
        return self._merge(ticks)

    def _outer_spec(self, inner: AgentSpec) -> AgentSpec:
        if not self._record:
            return inner
        frames = self._frames
        skipped = {
            "mask": Spec((frames,), np.dtype(bool)),
            "observation": map_leaves(
                lambda spec: Spec((frames, *spec.shape), spec.dtype), inner.observation.spec
            ),
            "reward": Spec((frames,), np.dtype(np.float32)),
        }
        extras = inner.extras.spec | {"skipped": skipped}
        return AgentSpec(inner.observation.spec, inner.action.spec, extras)

    def _merge(self, ticks: list[Tick]) -> Tick:
        self._learn_specs(self._outer_spec)
        merged = Tick({}, {})
        for agent in {agent: None for tick in ticks for table in tick for agent in table}:
            self._merge_agent(agent, ticks, merged)
        self._renumber(merged)
        return merged

    def _merge_agent(self, agent: Hashable, ticks: list[Tick], merged: Tick) -> None:
        """Keeps the agent's latest record in each copy, with the rewards of all its frames."""
        inner, outer = self._inner.specs[agent], self.specs[agent]
        frames = np.zeros((self.size, self._frames), inner.dtype)
        final, acting = np.zeros((2, self.size), inner.dtype)
        for frame, tick in enumerate(ticks):
            for table, latest in ((tick.final, final), (tick.acting, acting)):
                if agent in table:
                    records = table[agent]
                    present, earned = records["status"] != IDLE, under_way(records)
                    acting["status"][present] = IDLE
                    latest[present] = records[present]
                    frames[earned, frame] = records[earned]
        took_place = frames["status"] != IDLE
        for table, records in ((merged.final, final), (merged.acting, acting)):
            acted = under_way(records)
            for name in ("reward", "raw_reward"):
                records[name][acted] = frames[name][acted].sum(axis=1)
            discounts = frames["discount"].prod(axis=1, where=took_place)
            records["discount"][acted] = discounts[acted]
            if outer is not inner:
                records = with_observation(records, inner, outer, inner.observations(records))
                observations = [frames[name] for name in inner.observation_fields]
                skipped = [took_place, *observations, frames["reward"]]
                for index, leaf in zip(outer.extras.under("skipped"), skipped):
                    records[outer.extra_fields[index]][acted] = leaf[acted]
            if records["status"].any():
                table[agent] = records

    def _renumber(self, merged: Tick) -> None:
        """Numbers the merged steps, and counts the agents in each anew."""
        for records in merged.final.values():
            records["step"] = self._steps
        finishing, acting = self._count_agents(merged.final), self._count_agents(merged.acting)
        if JOINT in merged.final:
            merged.final[JOINT]["peers"] = finishing
            ended = merged.final[JOINT]["status"] != IDLE
            self._steps[ended] = 0
            finishing[ended] = 0  # They belong to the episode before.
        for records in merged.acting.values():
            records["step"] = self._steps
        merged.acting[JOINT]["peers"] = acting + finishing

    def _count_agents(self, table: dict[Hashable, Array]) -> Array:
        counts = np.zeros(self.size, int)
        for agent, records in table.items():
            if agent is not JOINT:
                counts += records["status"] != IDLE
        return counts
