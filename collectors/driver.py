"""`MultiAgentDriver`: steps environments with policies, and stores what happens."""

import contextlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Literal, overload

from trajectory_tools.collectors.base import Driver
from trajectory_tools.collectors.envs.batch import Environment
from trajectory_tools.collectors.envs.make import EnvSource
from trajectory_tools.collectors.loop import EnvironmentLoop
from trajectory_tools.collectors.observers import Observers, Target
from trajectory_tools.collectors.policies.binding import PolicyLike
from trajectory_tools.collectors.policies.multi_agent import Assignment, Policies
from trajectory_tools.collectors.progress import (
    StopFlag,
    checked_limit,
    checked_limits,
    deferred_interrupt,
)
from trajectory_tools.collectors.results import Episode, Result
from trajectory_tools.collectors.rollouts import RolloutInfo, RolloutLog, stacked
from trajectory_tools.collectors.roster import Roster
from trajectory_tools.collectors.seeding import Seeding
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.trajectories import Transition


class MultiAgentDriver(Driver):
    """Steps all copies of an environment with the agents' policies, and stores what happens.

    It serves one agent as well as many. It is a context manager, and a `tf.train.Checkpoint` keeps
    its steps and its seed.

    Args:
        env: The result of `make_env`, or anything that it takes.
        policies: None for random legal actions, one policy for all agents, or a mapping by agent. A
            policy is a TF-Agents policy, one of ours such as `Actor`, a model, or a function from a
            batch of observations to a batch of actions.
        buffers: `AgentBuffers`, a mapping by agent of objects with `add_batch`, or None.
        observers: A `TFRecordWriter`, or TF-Agents observers in a dict by agent, or a list of both.
        seed: Decides the episodes and the policies' draws. Without it, each run differs.
        record: The agents whose rows are kept; by default all. Results have every agent's return.
        deterministic: Turns sampling and exploration off.
        jit_compile: Whether the policies go through XLA; by default, if they can.

    Attributes:
        env: The `Environment`.
        rollout_result: A `Result` with the episodes that ended in the last `rollout`.

    Example:
        >>> env = collectors.make_env("CartPole-v1", num_envs=4)
        >>> driver = collectors.MultiAgentDriver(env, None, tt.AgentBuffers(capacity=10_000))
        >>> driver.run(episodes=8).returns["agent"].shape
        (8,)
    """

    def __init__(
        self,
        env: Environment | EnvSource,
        policies: Policies = None,
        buffers: Target | None = None,
        observers: Target | Sequence[Target] = (),
        seed: int | None = None,
        *,
        record: Collection[Hashable] | None = None,
        deterministic: bool = False,
        jit_compile: bool | None = None,
    ) -> None:
        super().__init__(env, jit_compile)
        self.buffers, self.deterministic = buffers, deterministic
        self.rollout_result = Result(0, ())  # The episodes that ended in the last rollout.
        copies, self._record = self.env.copies, self._recorded(record)
        targets = Observers(buffers, observers, copies.traits.several_agents)
        roster = Roster(copies, Assignment(policies), targets, self._record, jit_compile)
        self._loop = EnvironmentLoop(self.env, roster, Seeding.of(seed))
        targets.check_agents(self.env.agents)

    @property
    def steps(self) -> int:
        """The steps so far, which schedules follow. To resume without a checkpoint, set it."""
        return self._loop.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._loop.set_steps(whole_number("steps", int(steps), least=0, most=None))

    @property
    def env_seeds(self) -> list[int]:
        """The seed with which the driver last reset each copy."""
        return list(self._loop.env_seeds)

    @property
    def policies(self) -> Mapping[Hashable, PolicyLike]:
        """Each agent's policy, in a read-only mapping. `set_policy` changes one."""
        return self._by_agent()

    @policies.setter
    def policies(self, _: object) -> None:
        raise AttributeError("policies cannot be assigned. Use driver.set_policy(agent, policy).")

    @property
    def record(self) -> tuple[Hashable, ...]:
        """The agents whose rows are kept. They are fixed when the driver is made."""
        return tuple(self._record or self.env.agents)

    def set_policy(self, agent: Hashable, policy: PolicyLike) -> None:
        """Gives an agent another policy from its next action on, in episodes under way too.

        Args:
            agent: The agent's name.
            policy: Any policy, or None for random actions. One that the driver has had before is
                not traced again.
        """
        self._check_agents([agent])
        self._loop.resume()
        self._loop.flush()
        self._loop.roster.assign(self._assignment.with_changes({agent: policy}))
        self._restore_noise_scales()

    def collect_step(self) -> Result:
        """Takes one step in every copy, and returns a `Result` with any episodes that ended."""
        loop, before = self._loop, self.steps
        loop.resume()
        loop.tick(None, self.deterministic)
        loop.flush()
        return loop.take_result(before)

    def run(
        self,
        steps: int | None = None,
        episodes: int | None = None,
        *,
        stop: StopFlag | None = None,
        deterministic: bool | None = None,
        progress: bool | None = None,
    ) -> Result:
        """Collects from where the last run stopped, up to the first limit that is reached.

        Args:
            steps: Environment steps, summed over the copies, and rounded up to a step of each.
            episodes: Exactly this many end: the first to start, those under way included.
            stop: A threading or multiprocessing event. Setting it ends the run.
            deterministic: Overrides the driver's setting for this run.
            progress: Whether to show a bar. By default a terminal or notebook gets one after 1 s.

        Returns:
            The steps that were taken, and the episodes that ended.

        Raises:
            ValueError: None of `steps`, `episodes` and `stop` is given.
        """
        steps, episodes = checked_limits(steps, episodes, stop)
        return self._loop.run(steps, episodes, stop, self._setting(deterministic), progress)

    def episodes(
        self,
        count: int | None = None,
        *,
        stop: StopFlag | None = None,
        deterministic: bool | None = None,
    ) -> Iterator[Episode]:
        """Plays whole episodes. Those that an earlier run left under way are cut.

        Args:
            count: The number of episodes. By default there is no end.
            stop, deterministic: As for `run`.

        Yields:
            Each `Episode` as it ends, with its `rows`. Buffers and observers get those too.
        """
        count, loop = checked_limit("episodes", count), self._loop
        loop.cut_episodes_under_way()
        loop.recorder.take_finished()  # Those of a run that failed.
        loop.recorder.keeps_rows = True
        yielded = 0
        try:
            ticks = loop.ticks(None, count, stop, self._setting(deterministic))
            with contextlib.closing(ticks):
                for ended in ticks:
                    if ended > yielded:
                        loop.flush()
                        yielded = ended
                        yield from loop.recorder.take_finished()
        finally:
            loop.recorder.keeps_rows = False

    @overload
    def rollout(
        self, length: int, *, stack: Literal[False] = False
    ) -> tuple[dict[Hashable, Transition], dict[Hashable, RolloutInfo]]: ...

    @overload
    def rollout(self, length: int, *, stack: Literal[True]) -> tuple[Transition, RolloutInfo]: ...

    def rollout(
        self, length: int, *, stack: bool = False
    ) -> tuple[Transition | dict[Hashable, Transition], RolloutInfo | dict[Hashable, RolloutInfo]]:
        """Collects the next steps of every copy as arrays, for an on-policy learner.

        At an episode's end `next_time_step` holds the final observation. Consecutive calls lose and
        repeat no step. In a turn-based game, a move whose outcome comes after the rollout's end is
        in the first column of the next rollout.

        Args:
            length: The number of steps to take in each copy.
            stack: Gives `[copies, length, agents]`, in the order of `record`, in place of dicts.

        Returns:
            A NumPy `Transition [copies, length]` and a `RolloutInfo`, each in a dict by agent.
        """
        length, loop = whole_number("length", length), self._loop
        loop.resume()
        loop.recorder.take_finished()  # Those of a run that failed.
        before, log = self.steps, RolloutLog(self.env.copies, length, loop.states_acted_on)
        with (
            deferred_interrupt() as interrupted,
            loop.recorder.logging_to(log),
            contextlib.closing(loop.ticks(None, None, interrupted, self.deterministic)) as ticks,
        ):
            for _ in zip(range(length), ticks):
                pass
        self.rollout_result = loop.take_result(before)
        if not stack:
            return log.by_agent()
        return stacked(log, list(self.record))

    def _setting(self, deterministic: bool | None) -> bool:
        return self.deterministic if deterministic is None else deterministic

    @property
    def _assignment(self) -> Assignment:
        return self._loop.roster.policy.assignment

    @property
    def _seeding(self) -> Seeding:
        return self._loop.seeding

    def _restart(self, seeding: Seeding, steps: int) -> None:
        self._loop.restart(seeding, steps)
