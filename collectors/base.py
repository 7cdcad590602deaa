"""What the local driver and Ray's share: evaluation, and their state in a checkpoint."""

import abc
import contextlib
import json
import types
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Self

import tensorflow as tf

from trajectory_tools.collectors.envs.batch import Environment
from trajectory_tools.collectors.envs.make import EnvSource, make_env
from trajectory_tools.collectors.loop import EnvironmentLoop
from trajectory_tools.collectors.observers import Observers
from trajectory_tools.collectors.policies.binding import PolicyLike
from trajectory_tools.collectors.policies.bound import Policy
from trajectory_tools.collectors.policies.multi_agent import Assignment, Policies
from trajectory_tools.collectors.policies.parameter_noise import ParameterNoise
from trajectory_tools.collectors.policies.pool import Pool
from trajectory_tools.collectors.results import Result
from trajectory_tools.collectors.roster import Roster
from trajectory_tools.collectors.seeding import Purpose, Seeding
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.rows import choose_agents

_VERSION = 1  # Of what a checkpoint holds.


class Driver(tf.train.experimental.PythonState):  # type: ignore[misc]
    """In a `tf.train.Checkpoint` it keeps its steps, and with them its schedules, and its seed.

    Environments are not saved. A restored driver cuts its open episodes and starts new ones, which
    the checkpoint decides and which the run has not played before.
    """

    def __init__(self, env: Environment | EnvSource, jit_compile: bool | None) -> None:
        self.env: Environment = env if isinstance(env, Environment) else make_env(env)
        self._jit_compile = jit_compile
        self._evaluations = 0
        self._saved_scales: dict[str, float] = {}
        self._twin: Environment | None = None
        self._evaluation_loop: EnvironmentLoop | None = None

    @property
    @abc.abstractmethod
    def steps(self) -> int: ...

    @property
    @abc.abstractmethod
    def _assignment(self) -> Assignment: ...

    @property
    @abc.abstractmethod
    def _seeding(self) -> Seeding: ...

    @abc.abstractmethod
    def _restart(self, seeding: Seeding, steps: int) -> None: ...

    @property
    def seed(self) -> int:
        """The seed that was given, or else the one that was drawn."""
        return self._seeding.seed

    def _by_agent(self) -> Mapping[Hashable, PolicyLike]:
        return types.MappingProxyType({one: self._assignment.of(one) for one in self.env.agents})

    def _check_agents(self, agents: list[Hashable]) -> None:
        known = self.env.agents
        if unknown := [agent for agent in agents if agent not in known]:
            raise ValueError(f"expected some of the agents {known}, found {unknown[0]!r}")

    def _recorded(self, record: Collection[Hashable] | None) -> list[Hashable] | None:
        if record is None:
            return None
        if not isinstance(record, Collection) or isinstance(record, str):
            raise TypeError(f"record takes a list of agents, found {record!r}")
        return choose_agents(self.env.agents, record)

    def evaluate(
        self,
        episodes: int = 10,
        *,
        policies: Policies = None,
        env: Environment | EnvSource | None = None,
        seed: int | None = None,
        deterministic: bool = True,
        progress: bool | None = None,
    ) -> Result:
        """Plays fresh episodes without exploration, in copies of their own.

        Nothing is stored. The training episodes, `steps` and the random state stay as they were.

        Args:
            episodes: The number of episodes.
            policies: Other policies for this call: one for all agents, or a mapping for some. A
                None in the mapping acts at random.
            env: An environment with the same spaces to play in. By default the driver makes a
                second set of its own copies.
            seed: Gives the same episodes at each call. By default each call has others.
            deterministic: False keeps sampling and exploration on.
            progress: Whether to show a bar, as for `run`.

        Returns:
            The episodes, with each agent's `returns`.
        """
        episodes = whole_number("episodes", episodes)
        changes = policies if isinstance(policies, Mapping) else {}
        self._check_agents(list(changes))
        assignment = self._assignment.with_changes(changes)
        if policies is not None and not isinstance(policies, Mapping):
            assignment = Assignment(policies)
        with self._evaluation_env(env) as own:
            scales = [(noise, noise.scale) for noise in self._adaptive_noises().values()]
            try:
                loop = self._loop_for_evaluation(own, assignment, seed)
                return loop.run(None, episodes, None, deterministic, progress)
            finally:
                for noise, scale in scales:
                    noise.scale = scale

    @contextlib.contextmanager
    def _evaluation_env(self, given: Environment | EnvSource | None) -> Iterator[Environment]:
        with contextlib.ExitStack() as stack:
            if given is None:
                env = self._twin = self._twin or self.env.twin()
            elif isinstance(given, Environment):
                env = given
            elif isinstance(given, str):
                env = stack.enter_context(make_env(given))
            else:
                env = make_env(given)
            if given is not None:
                self.env.check_stand_in(env)
            self.env.sync_twin(env)
            yield env

    def _loop_for_evaluation(
        self, env: Environment, assignment: Assignment, seed: int | None
    ) -> EnvironmentLoop:
        """It is kept for the next call, with its traces."""
        loop = self._evaluation_loop
        if seed is None:
            seeding = Seeding(self.seed).branch(Purpose.EVALUATION, 1 + self._evaluations)
            self._evaluations += 1
        else:
            seeding = Seeding.of(seed).branch(Purpose.EVALUATION, 0)
        if loop is None or loop.env is not env:
            nobody = Observers(None, (), env.copies.traits.several_agents)
            roster = Roster(env.copies, assignment, nobody, (), self._jit_compile)
            loop = self._evaluation_loop = EnvironmentLoop(env, roster, seeding)
        loop.roster.assign(assignment)
        loop.restart(seeding, self.steps)
        return loop

    def _adaptive_noises(self) -> dict[str, ParameterNoise]:
        """By the agent that has each, and by its place in the agent's policy."""
        found: dict[str, ParameterNoise] = {}
        seen = set()
        for agent, policy in self._by_agent().items():
            if id(policy) not in seen:
                seen.add(id(policy))
                found |= dict(_noises_in(policy, repr(agent)))
        return found

    def _restore_noise_scales(self) -> None:
        """A policy that was saved may come only after the restore, by `set_policy`."""
        if self._saved_scales:
            for path, noise in self._adaptive_noises().items():
                noise.scale = self._saved_scales.pop(path, noise.scale)

    def serialize(self) -> str:
        """For `tf.train.Checkpoint`."""
        if tf.inside_function():
            raise ValueError(
                "a trace would freeze the driver's state. Save it outside tf.function."
            )
        state = {
            "version": _VERSION,
            "steps": self.steps,
            "seed": self.seed,
            "position": self._seeding.position,
            "evaluations": self._evaluations,
            "noise_scales": {path: one.scale for path, one in self._adaptive_noises().items()},
        }
        return json.dumps(state, default=float)

    def deserialize(self, string_value: str | bytes) -> None:
        """For `tf.train.Checkpoint`."""
        state = json.loads(string_value)
        if not isinstance(state, dict) or state.get("version") != _VERSION:
            raise ValueError("the checkpoint holds no driver here, or that of a later release")
        self._restart(Seeding(state["seed"], state["position"]), state["steps"])
        self._evaluations = state["evaluations"]
        self._saved_scales = state["noise_scales"]
        self._restore_noise_scales()

    def close(self) -> None:
        """Closes the environment and its workers."""
        if self._twin is not None:
            self._twin.close()
        self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _noises_in(policy: PolicyLike, path: str) -> Iterator[tuple[str, ParameterNoise]]:
    if isinstance(policy, ParameterNoise):
        yield path, policy
    elif isinstance(policy, Pool):
        for index, member in enumerate(policy.policies):
            yield from _noises_in(member, f"{path}/{index}")
    elif isinstance(policy, Policy) and hasattr(policy, "policy"):
        yield from _noises_in(policy.policy, path)
