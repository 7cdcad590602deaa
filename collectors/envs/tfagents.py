"""Adapters for TF-Agents environments, with one agent or with dicts by agent name."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs.local import Adapter, Batched, Single
from trajectory_tools.collectors.envs.steps import Actions, Traits
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.rows import FIRST, LAST, LONE_AGENT, MID
from trajectory_tools.schema.specs import Layout


def adapt(env: Any, agents: Sequence[Hashable] | None) -> Adapter:
    if hasattr(env, "pyenv") and type(env).__name__ == "TFPyEnvironment":
        env = env.pyenv  # Spares a round trip through TensorFlow on every step.
        if type(env).__name__ == "BatchedPyEnvironment" and env.batch_size == 1:
            (env,) = env.envs
    team = _Team(env, agents)
    return _Many(env, team) if env.batched else _One(env, team)


class _Team:
    """Splits time steps by agent, and joins actions."""

    def __init__(self, env: Any, agents: Sequence[Hashable] | None) -> None:
        self.observed, self.acted = env.time_step_spec().observation, env.action_spec()
        self.outer: tuple[int, ...] = (int(env.batch_size),) if env.batched else ()
        by_name = all(isinstance(spec, Mapping) for spec in (self.observed, self.acted))
        by_name = by_name and set(self.observed) == set(self.acted)
        if agents and not (by_name and set(agents) == set(self.observed)):
            raise ValueError(f"agents={agents} must be the keys of both observations and actions")
        self.guessed = agents is None
        self.names = list(self.observed if by_name and agents is None else agents or ())
        self.agents = self.names or [LONE_AGENT]
        self._is_tf = any(kind.__name__ == "TFEnvironment" for kind in type(env).__mro__)

    def declare(self, adapter: Adapter, seed: int | None) -> None:
        for agent in self.agents:
            if agent not in adapter.owner.specs:
                specs = (self.observed, self.acted)
                adapter.owner.declare(agent, *(s[agent] if self.names else s for s in specs))
        if seed is not None:
            _seed(adapter.env, seed)

    def join(self, actions: list[Any]) -> Any:
        action = dict(zip(self.names, actions)) if self.names else actions[0]
        if self._is_tf:
            import tensorflow as tf  # Already loaded: the environment is made of it.

            return map_leaves(tf.constant, action)
        return action

    def split(self, step: Any) -> list[tuple[Any, Any, Any, Any]]:
        """Each agent's step type, reward, discount and observation."""
        kinds, discounts = (
            self._each("step_type", step.step_type),
            self._each("discount", step.discount),
        )
        rewards = self._each("reward", step.reward)
        if self.guessed and len(self.names) > 1 and rewards[0] is rewards[1] and np.any(kinds[0]):
            raise ValueError(
                f"observations and actions are dicts of {self.names}, but the reward is one "
                f"number. Pass agents={self.names} if they are agents that share it, or "
                "agents=() if they are the parts of one agent."
            )
        observations = [step.observation[a] for a in self.names] or [step.observation]
        return list(zip(kinds, rewards, discounts, observations))

    def _each(self, name: str, value: Any) -> list[Any]:
        if isinstance(value, Mapping) and self.names:
            return [np.asarray(value[agent]).reshape(self.outer) for agent in self.names]
        value = np.asarray(value)
        if value.shape == self.outer:
            return [value] * len(self.agents)
        if value.shape != (*self.outer, len(self.agents)):
            raise ValueError(
                f"the {name} has shape {value.shape}; expected {self.outer}, or one entry for each "
                f"of the agents {self.agents} on a last axis"
            )
        return list(value.T)


def _seed(env: Any, seed: int) -> None:
    """Copy i gets `seed + i`, if it can be seeded at all."""
    kinds = {kind.__name__ for kind in type(env).__mro__}
    if "BatchedPyEnvironment" in kinds:
        for i, member in enumerate(env.envs):
            _seed(member, seed + i)
    # A ParallelPyEnvironment's process dies if it is asked for a seed that it cannot take.
    elif hasattr(env, "seed") and "ParallelPyEnvironment" not in kinds:
        with contextlib.suppress(NotImplementedError):
            env.seed(seed)


def _filler(layout: Layout, outer: tuple[int, ...]) -> Any:
    """An action within bounds for an agent that has finished; the environment ignores it."""
    specs = layout.specs
    lows = [0 if s.minimum is None else np.clip(0, s.minimum, s.maximum) for s in specs]
    return layout.unflatten([np.full(outer + s.shape, x, s.dtype) for s, x in zip(specs, lows)])


class _One(Single):
    def __init__(self, env: Any, team: _Team) -> None:
        super().__init__(env)
        self._team, self.traits = team, Traits(several_agents=bool(team.names))

    def reset(self, seed: int | None) -> None:
        self._team.declare(self, seed)
        self._live: set[Hashable] = set()
        self.begin()
        self._take(self.env.reset())

    def step(self, actions: Actions) -> None:
        chosen = [
            map_leaves(np.asarray, self.owner.action(agent, actions, self.index))
            if agent in self._live
            else _filler(self.owner.specs[agent].action, ())
            for agent in self._team.agents
        ]
        self._take(self.env.step(self._team.join(chosen)))

    def _take(self, step: Any) -> None:
        for agent, (kind, reward, discount, seen) in zip(self._team.agents, self._team.split(step)):
            if agent in self._live and kind == FIRST:
                raise ValueError(f"agent {agent!r}: the environment restarted without a LAST step")
            if agent in self._live:
                self.put(agent, int(kind), reward, discount, seen, None)
            elif kind != LAST:
                self.put(agent, FIRST, reward if self.steps else 0.0, 1, seen, None)
            self._live.discard(agent) if kind == LAST else self._live.add(agent)
        if not self._live and not self.steps:
            raise ValueError("the environment's reset() returned a LAST step")
        self.commit(not self._live)


class _Many(Batched):
    """A copy that has ended rests for a tick, in which the environment restarts it."""

    def __init__(self, env: Any, team: _Team) -> None:
        super().__init__(env, team.outer[0])
        self._team = team
        self.traits = Traits(several_agents=bool(team.names), pausable=False)
        self._live = np.zeros((len(team.agents), self.size), bool)
        self._all = np.ones(self.size, bool)

    def reset(self, seed: int | None) -> None:
        self._team.declare(self, seed)
        self._live[:] = False
        self._take(self.env.reset())

    def step(self, actions: Actions) -> None:
        chosen = [
            self.owner.action(agent, actions, self.where)
            if agent in actions
            else _filler(self.owner.specs[agent].action, (self.size,))
            for agent in self._team.agents
        ]
        self._take(self.env.step(self._team.join(chosen)))
        if not self._live.any():
            self._take(self.env.reset())

    def _take(self, step: Any) -> None:
        parts = self._team.split(step)
        kinds, was = np.array([part[0] for part in parts]), self._live
        if (was & (kinds == MID)).all():  # By far the most common tick.
            for agent, (_, reward, discount, seen) in zip(self._team.agents, parts):
                self.put(agent, self._all, MID, reward, discount, seen)
            return self.commit(self._all, over=False)
        resting: Any = ~was.any(axis=0)
        now = self._live = kinds != LAST
        if (was & (kinds == FIRST)).any() or not (kinds == FIRST).any(axis=0)[resting].all():
            raise ValueError(
                "a batched environment must return FIRST from the step after LAST, and only then. "
                "Make each copy restart itself, as with handle_auto_reset=True."
            )
        self.begin(resting)
        for i, (agent, (_, reward, discount, seen)) in enumerate(zip(self._team.agents, parts)):
            if (ends := was[i] & ~now[i]).any():
                self.put(agent, ends, LAST, reward, discount, seen)
            if now[i].any():
                self.put(
                    agent, now[i], was[i], reward * ~resting, np.where(was[i], discount, 1), seen
                )
        going = now.any(axis=0)
        for which, over in ((~going, True), (going, False)):
            if which.any():
                self.commit(which, over)
