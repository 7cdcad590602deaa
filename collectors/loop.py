"""The loop behind every driver: ticks, up to a limit."""

import contextlib
import math
import time
from collections.abc import Generator, Hashable

import numpy as np

from trajectory_tools.collectors import tables
from trajectory_tools.collectors.envs.batch import Environment
from trajectory_tools.collectors.envs.steps import ACTING, IDLE, WAITING, Tick, under_way
from trajectory_tools.collectors.policies.bound import ActingContext
from trajectory_tools.collectors.progress import Progress, StopFlag, deferred_interrupt
from trajectory_tools.collectors.results import Result
from trajectory_tools.collectors.roster import Roster
from trajectory_tools.collectors.seeding import Purpose, Seeding
from trajectory_tools.collectors.tables import Records
from trajectory_tools.schema.rows import JOINT
from trajectory_tools.schema.specs import Array

_FLUSH_SECONDS = 0.05
_FLUSH_BYTES = 2 << 20
_FLUSH_BYTES_AN_AGENT = 32 << 10  # A flush costs each agent as much as a tick does.


class EnvironmentLoop:
    def __init__(self, env: Environment, roster: Roster, seeding: Seeding) -> None:
        self.env, self.roster, self.seeding = env, roster, seeding
        self.recorder, self._policy, self._copies = roster.recorder, roster.policy, env.copies
        self.steps = 0
        self.states_acted_on: dict[Hashable, Array] = {}
        """In a turn-based game: the joint record of each agent's latest move in each copy."""
        self._token = object()  # Stands for this loop, which the environment must not keep alive.
        self._reset()

    def set_steps(self, steps: int) -> None:
        """A run that is resumed by hand must not play its first episodes again."""
        if steps > self.seeding.position and not self._has_ticked:
            self.seeding.position = steps
            self.env.request_reset()
        self.steps = steps

    def restart(self, seeding: Seeding, steps: int) -> None:
        self.seeding, self.steps = seeding, steps
        self.env.request_reset()

    def cut_episodes_under_way(self) -> None:
        if any(under_way(records).any() for records in self._acting.values()):
            self.env.request_reset()

    def take_result(self, steps_before: int) -> Result:
        """The episodes that have ended since the last result."""
        finished = self.recorder.take_finished()
        return Result(self.steps - steps_before, finished, tuple(self._policy.players))

    def run(
        self,
        steps: int | None,
        episodes: int | None,
        stop: StopFlag | None,
        deterministic: bool,
        progress: bool | None,
    ) -> Result:
        before, bar = self.steps, Progress(steps, episodes, progress)
        self.recorder.take_finished()  # Those of a run that failed.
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

    def ticks(
        self, steps: int | None, episodes: int | None, stop: StopFlag | None, deterministic: bool
    ) -> Generator[int, None, None]:
        """Ticks until a limit is reached, yielding how many episodes have ended."""
        self.resume()
        self._policy.expect_changes()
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
                self.resume()
                active = None if counted is None or counted.all() else counted
                if active is not None and not self._copies.traits.pausable:
                    ran_unrecorded = True
                ended_copies = self.tick(active, deterministic)
                ended += len(ended_copies)
                if counted is not None and len(ended_copies):
                    counted[ended_copies[unstarted:]] = False
                    unstarted = max(unstarted - len(ended_copies), 0)
                logged_bytes += self.roster.tick_bytes
                most_bytes = max(_FLUSH_BYTES, _FLUSH_BYTES_AN_AGENT * len(self.recorder.makers))
                if logged_bytes > most_bytes or time.monotonic() > due:
                    self.flush(counted)
                    logged_bytes, due = 0, time.monotonic() + _FLUSH_SECONDS
                yield ended
        finally:
            self.flush(counted if ran_unrecorded else None)
            if ran_unrecorded:
                self.env.request_reset()

    def resume(self) -> None:
        """Starts afresh if a tick was broken off, or if someone else has used the environment."""
        if not self.env.is_claimed_by(self._token):
            self._reset()

    def _reset(self) -> None:
        self.recorder.cut()
        self.recorder.number_from(*self.seeding.numbers(Purpose.EPISODE_IDS, 1))
        self.roster.dismiss_latecomers()
        self.states_acted_on.clear()
        self.env_seeds = self.seeding.numbers(Purpose.ENVIRONMENT, self._copies.size)
        self._acting = self._observe(self._copies.reset(self.env_seeds), None)
        self._policy.seed(self.seeding.sequence(Purpose.POLICIES))
        self._has_ticked = False
        self.env.claim(self._token)

    def tick(self, active: Array | None, deterministic: bool) -> Array:
        """Steps the `active` copies, or all. Returns the copies whose episodes ended."""
        self.env.request_reset()  # Withdrawn by the claim below, once the tick is whole.
        pausable, makers = self._copies.traits.pausable, self.recorder.makers
        logged = shown = acting = self._acting
        if active is not None and pausable:
            logged = tables.with_status(acting, ~active, WAITING)
            shown = {
                agent: records
                for agent, records in logged.items()
                if (records["status"] == ACTING).any()
            }
        elif active is not None:
            logged = tables.with_status(acting, ~active, IDLE)
        chosen = self._policy.act(shown, ActingContext(self.steps, deterministic))
        for agent, records in logged.items():
            makers[agent].log(records, chosen.get(agent))
        if self._copies.traits.turn_based and self._copies.specs[JOINT].observation.specs:
            self._note_states(shown)
        self._acting, self._has_ticked = {}, True
        actions = {agent: leaves[: makers[agent].action_leaves] for agent, leaves in chosen.items()}
        taken = len(tables.copies_with_records(acting, active))
        self.seeding.position += taken
        tick = self._copies.step(actions, active if pausable else None)
        self.steps += taken
        following = self._observe(tick, active)
        if active is not None and pausable:
            tables.carry_over(acting, following, ~active)
        self._acting = following
        self.env.claim(self._token)
        return tables.copies_with_records(tick.final, active)

    def _note_states(self, shown: Records) -> None:
        for agent, records in shown.items():
            moves = records["status"] == ACTING
            self.states_acted_on.setdefault(agent, shown[JOINT].copy())[moves] = shown[JOINT][moves]

    def _observe(self, tick: Tick, active: Array | None) -> Records:
        """Logs the final steps of a tick, and returns those to act on."""
        for agent in self.roster.follow(tick):
            self.states_acted_on.pop(agent, None)
        final = tick.final if active is None else tables.with_status(tick.final, ~active, IDLE)
        for agent, records in final.items():
            self.recorder.makers[agent].log(records)
        return tick.acting

    def flush(self, counted: Array | None = None) -> None:
        upcoming = self._acting
        if counted is not None and not self._copies.traits.pausable:
            upcoming = tables.with_status(upcoming, ~counted, IDLE)
        self._policy.expect_changes()
        try:
            self.recorder.flush(upcoming)
        except BaseException:  # Some rows may be lost, so no episode may carry on past them.
            self.recorder.cut(rows_were_lost=True)
            self.env.request_reset()
            self._acting = {}
            raise
        self.roster.forget_those_gone()
