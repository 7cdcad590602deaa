"""`MultiAgentDriver`: steps environments with policies, and stores what happens."""

import contextlib
import time
from collections.abc import Generator, Hashable, Iterator
from typing import Any, Self

import numpy as np

from trajectory_tools.collectors.envs.batch import Environment
from trajectory_tools.collectors.envs.make import make_env
from trajectory_tools.collectors.envs.steps import ACTING, IDLE, WAITING, Tick
from trajectory_tools.collectors.ledger import Ledger
from trajectory_tools.collectors.observers import Outlets
from trajectory_tools.collectors.policies.seats import Moment
from trajectory_tools.collectors.policies.team import Team
from trajectory_tools.collectors.progress import (
    Progress,
    StopFlag,
    check_limits,
    deferred_interrupt,
)
from trajectory_tools.collectors.results import Episode, Result
from trajectory_tools.schema.rows import FIRST, JOINT
from trajectory_tools.schema.specs import Array, Layout

_SETTLE_SECONDS = 0.05
_SETTLE_BYTES = 2 << 20
Records = dict[Hashable, Array]


class MultiAgentDriver:
    """Collects from all copies of an environment, with one compiled call a tick for all policies.

    Args:
        env: From `make_env`, or anything that it takes.
        policies: None for random legal actions, one policy for all agents, or a mapping by agent.
            A policy is a TF-Agents policy, one of ours, a model, or a function from a batch of
            observations to a batch of actions.
        buffers: `AgentBuffers`, any mapping of objects with `add_batch`, or None.
        observers: A `TFRecordWriter`, or TF-Agents observers in a dict by agent, or a list of both.
        seed: Copy i is reset with `seed + i`. It also seeds every random choice of the policies.
        deterministic: Turns sampling and exploration off.
        jit_compile: Whether the policies go through XLA; by default, if they can.
    """

    def __init__(
        self,
        env: Any,
        policies: Any = None,
        buffers: Any = None,
        observers: Any = (),
        seed: int | None = 0,
        *,
        deterministic: bool = False,
        jit_compile: bool | None = None,
    ) -> None:
        self.env: Environment = env if isinstance(env, Environment) else make_env(env)
        self.buffers, self.deterministic = buffers, deterministic
        self.steps = 0  # Taken so far. Schedules follow it; set it when resuming.
        self._copies = self.env.copies
        self._outlets = Outlets(buffers, observers, self._copies.traits.several_agents)
        self._team = Team(policies, self._copies.size, seed, jit_compile)
        self._ledger = Ledger(self._outlets, self._copies.size, seed)
        self._seed, self._token = seed, object()
        self._reset()
        self._outlets.check_agents(self.env.agents)

    def collect_step(self) -> Result:
        """One tick of every copy."""
        before = self.steps
        self._resume()
        self._tick(None, self.deterministic)
        self._settle()
        return self.take_result(before)

    def run(
        self,
        steps: int | None = None,
        episodes: int | None = None,
        *,
        stop: StopFlag | None = None,
        deterministic: bool | None = None,
        progress: bool | None = None,
    ) -> Result:
        """Carries on from where the last run stopped, up to the first limit that is reached.

        Args:
            steps: Environment steps, summed over copies, rounded up to whole ticks.
            episodes: Exactly this many end: the first to start, those under way included.
            stop: An event that ends the run at the next tick.
            deterministic: Overrides the driver's setting for this run.
            progress: Whether to show a bar; by default, once the run has taken a second.
        """
        check_limits(steps, episodes, stop)
        before, bar = self.steps, Progress(steps, episodes, progress)
        self._ledger.finished = []
        with (
            deferred_interrupt() as interrupted,
            contextlib.closing(bar),
            contextlib.closing(self.ticks(steps, episodes, stop, deterministic)) as ticks,
        ):
            for ended in ticks:
                bar.update(self.steps - before, ended)
                if interrupted:
                    break
        return self.take_result(before)

    def episodes(
        self,
        count: int | None = None,
        *,
        stop: StopFlag | None = None,
        deterministic: bool | None = None,
    ) -> Iterator[Episode]:
        """Yields whole episodes with their rows: `count` of them, or without end.

        Episodes that an earlier run left under way are cut.
        """
        check_limits(0, count, stop)
        if any((own["kind"][own["live"] != IDLE] != FIRST).any() for own in self._acting.values()):
            self.env.user = None
        ledger, yielded = self._ledger, 0
        ledger.keeps_rows, ledger.finished = True, []
        try:
            with contextlib.closing(self.ticks(None, count, stop, deterministic)) as ticks:
                for ended in ticks:
                    if ended > yielded:
                        self._settle()
                        finished, ledger.finished, yielded = ledger.finished, [], ended
                        yield from finished
        finally:
            ledger.keeps_rows = False

    def close(self) -> None:
        """Closes the environment and its workers."""
        self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def take_result(self, steps_before: int) -> Result:
        """The episodes that have ended since the last result. `ticks` and this make up `run`."""
        finished, self._ledger.finished = tuple(self._ledger.finished), []
        return Result(self.steps - steps_before, finished)

    def _resume(self) -> None:
        """Starts afresh if a tick was broken off, or if someone else has used the environment."""
        if self.env.user is not self._token:
            self._reset()

    def _reset(self) -> None:
        self._ledger.cut()
        self._acting = self._observe(self._copies.reset(self._seed), None)
        self.env.user = self._token

    def ticks(
        self, steps: int | None, episodes: int | None, stop: StopFlag | None, greedy: bool | None
    ) -> Generator[int, None, None]:
        """Ticks until a limit is reached, yielding how many episodes have ended."""
        self._resume()
        greedy = self.deterministic if greedy is None else greedy
        end, size = np.inf if steps is None else self.steps + steps, self._copies.size
        # Episodes are counted as they start: counting them as they end would favour short ones.
        counted = None if episodes is None else np.arange(size) < episodes
        unstarted, ended, logged, dropped = max(int(episodes or 0) - size, 0), 0, 0, False
        due = time.monotonic() + _SETTLE_SECONDS
        try:
            while (
                self.steps < end and ended != episodes and not (stop is not None and stop.is_set())
            ):
                self._resume()
                active = None if counted is None or counted.all() else counted
                dropped |= active is not None and not self._copies.traits.pausable
                over = self._tick(active, greedy)
                ended += len(over)
                if counted is not None and len(over):
                    counted[over[unstarted:]] = False
                    unstarted = max(unstarted - len(over), 0)
                logged += self._tick_bytes
                if logged > _SETTLE_BYTES or time.monotonic() > due:
                    self._settle(counted)
                    logged, due = 0, time.monotonic() + _SETTLE_SECONDS
                yield ended
        finally:
            self._settle(counted if dropped else None)
            if dropped:  # Copies that cannot wait have moved on unrecorded.
                self.env.user = None

    def _tick(self, active: Array | None, deterministic: bool) -> Any:
        """Steps the `active` copies, or all. Returns the copies whose episodes ended."""
        self.env.user, self._seed = None, None  # Until the tick is whole.
        pausable, makers = self._copies.traits.pausable, self._ledger.makers
        logged = shown = acting = self._acting
        if active is not None:
            logged = _marked(acting, ~active, WAITING if pausable else IDLE)
            if pausable:
                shown = {a: own for a, own in logged.items() if (own["live"] == ACTING).any()}
        chosen = self._team.act(shown, Moment(self.steps, deterministic))
        for agent, records in logged.items():
            makers[agent].log(records, chosen.get(agent))
        self._acting = {}
        actions = {agent: leaves[: makers[agent].actions] for agent, leaves in chosen.items()}
        tick = self._copies.step(actions, active if pausable else None)
        if JOINT in acting:
            live = acting[JOINT]["live"]
            self.steps += int(np.count_nonzero(live if active is None else live * active))
        following = self._observe(tick, active)
        if active is not None and pausable:
            for agent, records in acting.items():
                if records["live"][~active].any():
                    following.setdefault(agent, np.zeros_like(records))[~active] = records[~active]
        self._acting, self.env.user = following, self._token
        if JOINT not in tick.final:
            return ()
        return np.flatnonzero(tick.final[JOINT]["live"] * (True if active is None else active))

    def _observe(self, tick: Tick, active: Array | None) -> Records:
        specs, makers = self._copies.specs, self._ledger.makers
        if len(specs) != len(makers):
            new = {agent: spec for agent, spec in specs.items() if agent not in makers}
            self._team.admit({agent: spec for agent, spec in new.items() if agent is not JOINT})
            for agent, spec in new.items():
                self._ledger.admit(agent, spec, self._team.infos.get(agent, Layout(())))
            self._tick_bytes = self._copies.size * sum(s.dtype.itemsize for s in specs.values())
        for agent, records in (
            tick.final if active is None else _marked(tick.final, ~active, IDLE)
        ).items():
            makers[agent].log(records)
        return tick.acting

    def _settle(self, counted: Array | None = None) -> None:
        upcoming = self._acting
        if counted is not None and not self._copies.traits.pausable:
            upcoming = _marked(upcoming, ~counted, IDLE)
        try:
            self._ledger.settle(upcoming)
        except BaseException:  # Some rows may be lost, so no episode may carry on past them.
            self._ledger.cut(intact=False)
            self.env.user, self._acting = None, {}
            raise


def _marked(table: Records, which: Array, live: int) -> Records:
    """A copy in which the live records of these copies are WAITING or IDLE instead."""
    marked = {agent: records.copy() for agent, records in table.items()}
    for records in marked.values():
        records["live"][which & (records["live"] != IDLE)] = live
    return marked
