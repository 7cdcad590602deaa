"""`MultiAgentDriver`: steps environments with policies, and stores what happens."""

import contextlib
import math
import time
from collections.abc import Generator, Hashable, Iterator, Sequence
from typing import Self

import numpy as np

from trajectory_tools.collectors.envs.batch import Environment
from trajectory_tools.collectors.envs.make import EnvSource, make_env
from trajectory_tools.collectors.envs.steps import ACTING, IDLE, WAITING, Tick, under_way
from trajectory_tools.collectors.observers import Observers, Target
from trajectory_tools.collectors.policies.bound import ActingContext
from trajectory_tools.collectors.policies.multi_agent import MultiAgentPolicy, Policies
from trajectory_tools.collectors.progress import (
    Progress,
    StopFlag,
    checked_limit,
    checked_limits,
    deferred_interrupt,
)
from trajectory_tools.collectors.recorder import EpisodeRecorder
from trajectory_tools.collectors.results import Episode, Result
from trajectory_tools.schema.rows import JOINT
from trajectory_tools.schema.specs import Array, Layout

_FLUSH_SECONDS = 0.05
_FLUSH_BYTES = 2 << 20
_NO_COPIES = np.empty(0, np.intp)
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
        env: Environment | EnvSource,
        policies: Policies = None,
        buffers: Target | None = None,
        observers: Target | Sequence[Target] = (),
        seed: int | None = 0,
        *,
        deterministic: bool = False,
        jit_compile: bool | None = None,
    ) -> None:
        self.env: Environment = env if isinstance(env, Environment) else make_env(env)
        self.buffers, self.deterministic = buffers, deterministic
        self.steps = 0  # Taken so far. Schedules follow it; set it when resuming.
        self._copies = self.env.copies
        self._observers = Observers(buffers, observers, self._copies.traits.several_agents)
        self._policy = MultiAgentPolicy(policies, self._copies.size, seed, jit_compile)
        self._recorder = EpisodeRecorder(self._observers, self._copies.size, seed)
        self._seed = seed
        self._token = object()  # Stands for this driver, which the environment must not keep alive.
        self._reset()
        self._observers.check_agents(self.env.agents)

    def collect_step(self) -> Result:
        """One tick of every copy."""
        before = self.steps
        self._resume()
        self._tick(None, self.deterministic)
        self._flush()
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
        steps, episodes = checked_limits(steps, episodes, stop)
        before, bar = self.steps, Progress(steps, episodes, progress)
        self._recorder.take_finished()  # Those of a run that failed.
        with (
            deferred_interrupt() as interrupted,
            contextlib.closing(bar),
            contextlib.closing(self.ticks(steps, episodes, stop, deterministic)) as ticks,
        ):
            for ended in ticks:
                bar.update(self.steps - before, ended)
                if interrupted.is_set():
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
        count = checked_limit("episodes", count)
        if any(under_way(records).any() for records in self._acting.values()):
            self.env.request_reset()
        self._recorder.take_finished()  # Those of a run that failed.
        self._recorder.keeps_rows = True
        yielded = 0
        try:
            with contextlib.closing(self.ticks(None, count, stop, deterministic)) as ticks:
                for ended in ticks:
                    if ended > yielded:
                        self._flush()
                        yielded = ended
                        yield from self._recorder.take_finished()
        finally:
            self._recorder.keeps_rows = False

    def close(self) -> None:
        """Closes the environment and its workers."""
        self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def take_result(self, steps_before: int) -> Result:
        """The episodes that have ended since the last result. `ticks` and this make up `run`."""
        return Result(self.steps - steps_before, self._recorder.take_finished())

    def ticks(
        self,
        steps: int | None,
        episodes: int | None,
        stop: StopFlag | None,
        deterministic: bool | None,
    ) -> Generator[int, None, None]:
        """Ticks until a limit is reached, yielding how many episodes have ended."""
        self._resume()
        if deterministic is None:
            deterministic = self.deterministic
        last_step = math.inf if steps is None else self.steps + steps
        # Episodes are counted as they start: counting them as they end would favour short ones.
        counted, unstarted = None, 0
        if episodes is not None:
            counted = np.arange(self._copies.size) < episodes
            unstarted = max(episodes - self._copies.size, 0)
        ended = logged_bytes = 0
        ran_unrecorded = False  # Copies that cannot pause move on, although they are not counted.
        due = time.monotonic() + _FLUSH_SECONDS
        try:
            while self.steps < last_step and ended != episodes:
                if stop is not None and stop.is_set():
                    break
                self._resume()
                active = None if counted is None or counted.all() else counted
                if active is not None and not self._copies.traits.pausable:
                    ran_unrecorded = True
                ended_copies = self._tick(active, deterministic)
                ended += len(ended_copies)
                if counted is not None and len(ended_copies):
                    counted[ended_copies[unstarted:]] = False
                    unstarted = max(unstarted - len(ended_copies), 0)
                logged_bytes += self._tick_bytes
                if logged_bytes > _FLUSH_BYTES or time.monotonic() > due:
                    self._flush(counted)
                    logged_bytes, due = 0, time.monotonic() + _FLUSH_SECONDS
                yield ended
        finally:
            self._flush(counted if ran_unrecorded else None)
            if ran_unrecorded:
                self.env.request_reset()

    def _resume(self) -> None:
        """Starts afresh if a tick was broken off, or if someone else has used the environment."""
        if not self.env.is_claimed_by(self._token):
            self._reset()

    def _reset(self) -> None:
        self._recorder.cut()
        self._acting = self._observe(
            self._copies.reset(
                None if self._seed is None else range(self._seed, self._seed + self._copies.size)
            ),
            None,
        )
        self.env.claim(self._token)

    def _tick(self, active: Array | None, deterministic: bool) -> Array:
        """Steps the `active` copies, or all. Returns the copies whose episodes ended."""
        self.env.request_reset()  # Withdrawn by the claim below, once the tick is whole.
        self._seed = None
        pausable, makers = self._copies.traits.pausable, self._recorder.makers
        logged = shown = acting = self._acting
        if active is not None and pausable:
            logged = _with_status(acting, ~active, WAITING)
            shown = {
                agent: records
                for agent, records in logged.items()
                if (records["status"] == ACTING).any()
            }
        elif active is not None:
            logged = _with_status(acting, ~active, IDLE)
        chosen = self._policy.act(shown, ActingContext(self.steps, deterministic))
        for agent, records in logged.items():
            makers[agent].log(records, chosen.get(agent))
        self._acting = {}
        actions = {agent: leaves[: makers[agent].action_leaves] for agent, leaves in chosen.items()}
        tick = self._copies.step(actions, active if pausable else None)
        self.steps += len(_copies_with_records(acting, active))
        following = self._observe(tick, active)
        if active is not None and pausable:
            _carry_over(acting, following, ~active)
        self._acting = following
        self.env.claim(self._token)
        return _copies_with_records(tick.final, active)

    def _observe(self, tick: Tick, active: Array | None) -> Records:
        """Logs the final steps of a tick, and returns those to act on."""
        makers = self._recorder.makers
        if len(self._copies.specs) != len(makers):
            self._add_new_agents()
        final = tick.final if active is None else _with_status(tick.final, ~active, IDLE)
        for agent, records in final.items():
            makers[agent].log(records)
        return tick.acting

    def _add_new_agents(self) -> None:
        specs = self._copies.specs
        new = {agent: spec for agent, spec in specs.items() if agent not in self._recorder.makers}
        self._policy.add_agents({agent: spec for agent, spec in new.items() if agent is not JOINT})
        for agent, spec in new.items():
            self._recorder.add_agent(agent, spec, self._policy.infos.get(agent, Layout(())))
        self._tick_bytes = self._copies.size * sum(spec.dtype.itemsize for spec in specs.values())

    def _flush(self, counted: Array | None = None) -> None:
        upcoming = self._acting
        if counted is not None and not self._copies.traits.pausable:
            upcoming = _with_status(upcoming, ~counted, IDLE)
        try:
            self._recorder.flush(upcoming)
        except BaseException:  # Some rows may be lost, so no episode may carry on past them.
            self._recorder.cut(rows_were_lost=True)
            self.env.request_reset()
            self._acting = {}
            raise


def _copies_with_records(table: Records, active: Array | None) -> Array:
    """The indices of the active copies that have a step in the table."""
    if JOINT not in table:
        return _NO_COPIES
    status = table[JOINT]["status"]
    (indices,) = (status if active is None else active & (status != IDLE)).nonzero()
    return indices


def _with_status(table: Records, copies: Array, status: int) -> Records:
    """A new table in which the records of these copies are WAITING or IDLE instead."""
    changed = {agent: records.copy() for agent, records in table.items()}
    for records in changed.values():
        records["status"][copies & (records["status"] != IDLE)] = status
    return changed


def _carry_over(before: Records, after: Records, paused: Array) -> None:
    """Paused copies have still to act on the steps that they had."""
    for agent, records in before.items():
        if records["status"][paused].any():
            after.setdefault(agent, np.zeros_like(records))[paused] = records[paused]
