"""Who takes part: keeps the policies and the recorder in step as agents come, go and change."""

from collections.abc import Collection, Hashable

import numpy as np

from trajectory_tools.collectors import tables
from trajectory_tools.collectors.envs.steps import IDLE, Copies, Tick
from trajectory_tools.collectors.observers import Observers
from trajectory_tools.collectors.policies import bound, infos
from trajectory_tools.collectors.policies.multi_agent import Assignment, MultiAgentPolicy
from trajectory_tools.collectors.recorder import EpisodeRecorder
from trajectory_tools.schema.rows import JOINT, naming
from trajectory_tools.schema.specs import Array


class Roster:
    """Agents that are known at the start stay. A *latecomer* is let go when it is in no copy."""

    def __init__(
        self,
        copies: Copies,
        assignment: Assignment,
        observers: Observers,
        recorded: Collection[Hashable] | None,
        jit: bool | None,
    ) -> None:
        self._copies, self._observers, self._recorded = copies, observers, recorded
        self.policy = MultiAgentPolicy(assignment, copies.size, jit)
        self.recorder = EpisodeRecorder(observers, copies.size)
        self.tick_bytes = 0
        self._latecomers: dict[Hashable, Array] = {}  # The copies that each is in.
        self._gone: set[Hashable] = set()  # Their last rows may await a flush.

    def follow(self, tick: Tick) -> list[Hashable]:
        """Admits the agents that are new in a tick, and returns those that have left."""
        players = self.policy.players
        if not self.recorder.makers:
            self._admit(list(self._copies.specs))
        elif len(self._copies.specs) > len(players) + 1:
            seen = {**tick.final, **tick.acting}
            new = [agent for agent in seen if agent not in players and agent is not JOINT]
            self._admit(new)
            self._latecomers |= {agent: np.zeros(self._copies.size, bool) for agent in new}
        if self._recorded is not None:
            tables.count_only(tick, self._recorded)
        return self._leavers(tick) if self._latecomers else []

    def _admit(self, agents: list[Hashable]) -> None:
        specs = self._copies.specs
        self.policy.add({agent: specs[agent] for agent in agents if agent is not JOINT})
        self._gone -= set(agents)
        for agent in agents:
            self._declare(agent)

    def _declare(self, agent: Hashable) -> None:
        """Makes room in the agent's rows for all that its policies report."""
        spec, maker = self._copies.specs[agent], self.recorder.makers.get(agent)
        is_recorded = self._recorded is None or agent is JOINT or agent in self._recorded
        info = infos.NO_INFO
        if agent is not JOINT and is_recorded:
            reported = self.policy.reported(agent)
            with naming(agent):
                info = infos.union(reported if maker is None else [maker.info, *reported])
        if maker is None:
            self.tick_bytes += self._copies.size * spec.dtype.itemsize
            self.recorder.declare(agent, spec, info, is_recorded)
        elif info is not maker.info:
            self.recorder.widen(agent, spec, info)
        if agent is not JOINT:
            self.policy.store(agent, info)
            if self.policy.players[agent].policy is not None:
                self._observers.always_random.pop(agent, None)
            elif maker is None:
                self._observers.always_random[agent] = spec

    def _leavers(self, tick: Tick) -> list[Hashable]:
        left = []
        for agent, is_in in self._latecomers.items():
            if agent in tick.final:
                is_in &= tick.final[agent]["status"] == IDLE
            if agent in tick.acting:
                is_in |= tick.acting[agent]["status"] != IDLE
            if agent in tick.final and not is_in.any():
                left.append(agent)
        for agent in left:
            self._dismiss(agent)
        return left

    def _dismiss(self, agent: Hashable) -> None:
        del self._latecomers[agent]
        self.policy.remove(agent)
        self._gone.add(agent)

    def dismiss_latecomers(self) -> None:
        for agent in list(self._latecomers):
            self._dismiss(agent)

    def forget_those_gone(self) -> None:
        """Call it after a flush."""
        for agent in self._gone:
            self.tick_bytes -= self._copies.size * self._copies.specs[agent].dtype.itemsize
            self.recorder.forget(agent)
            self._observers.always_random.pop(agent, None)
        self._gone.clear()

    def assign(self, assignment: Assignment) -> None:
        """Gives agents other policies, from their next action on. Call it after a flush."""
        before = self.policy.assignment
        changed = [
            agent
            for agent, player in self.policy.players.items()
            if bound.identity(assignment.of(agent)) != bound.identity(player.policy)
        ]
        unstarted = {agent: self.policy.players[agent].has_not_acted for agent in changed}
        try:
            self._seat_again(changed, assignment)
        except Exception:
            self._seat_again(changed, before)  # Each gets its own seat back, with its state.
            for agent in changed:
                self.policy.players[agent].has_not_acted = unstarted[agent]
            raise
        for agent in changed:
            self.policy.take_over(agent)

    def _seat_again(self, agents: list[Hashable], assignment: Assignment) -> None:
        self.policy.assignment = assignment
        for agent in agents:
            if agent in self.policy.players:
                self.policy.remove(agent)
        for agent in agents:  # One by one, so that each call can be used without the others.
            self._admit([agent])
