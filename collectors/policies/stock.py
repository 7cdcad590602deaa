"""TF-Agents' own policies, live or loaded from a SavedModel."""

from typing import Any

import numpy as np
import optree
import tensorflow as tf

from trajectory_tools.collectors.envs.steps import ACTING, AgentSpec
from trajectory_tools.collectors.policies.rewriting import inlined
from trajectory_tools.collectors.policies.seats import Moment, Seats
from trajectory_tools.schema import trajectories
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.rows import FIRST
from trajectory_tools.schema.specs import Array, Layout

_EXPLORERS = ("EpsilonGreedyPolicy", "BoltzmannPolicy", "GaussianPolicy", "OUNoisePolicy")


def is_stock(policy: Any) -> bool:
    return hasattr(policy, "action") and hasattr(policy, "get_initial_state")


def bind(policy: Any, spec: AgentSpec, size: int, random: np.random.Generator) -> Seats:
    kinds = {kind.__name__ for kind in type(policy).__mro__}
    if "PyTFEagerPolicyBase" in kinds:
        return _GraphSeats(policy._policy, spec, size, random)
    return (_PythonSeats if "PyPolicy" in kinds else _GraphSeats)(policy, spec, size, random)


def _greedy(policy: Any) -> Any:
    while type(policy).__name__ in _EXPLORERS:
        policy = getattr(policy, "wrapped_policy", None) or policy._wrapped_policy
    if not hasattr(policy, "info_spec") or type(policy).__name__ == "RandomTFPolicy":
        return policy  # A SavedModel, or a policy that has no better action.
    return trajectories.tf_agents.policies.greedy_policy.GreedyPolicy(policy)


def _where(condition: Any, chosen: Any, other: Any) -> Any:
    return tf.where(tf.reshape(condition, [-1] + [1] * (other.shape.rank - 1)), chosen, other)


class _GraphSeats(Seats):
    def __init__(
        self, policy: Any, spec: AgentSpec, size: int, random: np.random.Generator
    ) -> None:
        super().__init__(spec, size, random)
        self._policy = policy
        self._observed = spec.observation
        if hasattr(policy, "time_step_spec"):
            self._observed = Layout(policy.time_step_spec.observation)
            for name, ours, theirs in (
                ("observation", spec.observation, self._observed),
                ("action", spec.action, Layout(policy.action_spec)),
            ):
                if [s.shape for s in ours.specs] != [
                    s.shape for s in theirs.specs
                ] or ours.names != theirs.names:
                    raise ValueError(
                        f"the policy's {name} spec is not the environment's: "
                        f"{ours.difference(theirs)}. Build it from env.{name}_spec(agent)."
                    )
        self._state = [x.numpy() for x in tf.nest.flatten(policy.get_initial_state(size))]
        if hasattr(policy, "info_spec"):
            self.info = Layout(policy.info_spec)
        else:
            steps = map_leaves(tf.constant, self._fields(np.zeros(size, spec.dtype)))
            try:
                step = policy.action(self._time_step(steps), policy.get_initial_state(size))
            except (ValueError, TypeError) as error:
                raise ValueError(
                    "the saved policy does not take this environment's observations, "
                    f"{map_leaves(str, spec.observation.spec)}, in batches of {size}"
                ) from error
            self.info = Layout.of(step.info)
        self._chosen = len(spec.action.specs) + len(self.info.specs)
        self.graph = self._graph

    @staticmethod
    def _fields(steps: Array) -> dict[str, Array]:
        return {name: steps[name] for name in steps.dtype.names or ()}

    def _time_step(self, steps: dict[str, Any]) -> Any:
        leaves = zip(self.spec.observation_fields, self._observed.specs)
        observation = self._observed.unflatten([tf.cast(steps[n], s.dtype) for n, s in leaves])
        reward = tf.where(steps["kind"] == FIRST, 0.0, tf.cast(steps["reward"], tf.float32))
        return trajectories.TimeStep(steps["kind"], reward, steps["discount"], observation)

    def inputs(self, steps: Array, moment: Moment) -> list[Array]:
        return [steps, *self._state]

    def _graph(self, tensors: list[Any], deterministic: bool) -> list[Any]:
        steps, *kept = tensors
        initial = self._policy.get_initial_state(self.size)
        state = [
            _where(steps["kind"] == FIRST, *pair) for pair in zip(tf.nest.flatten(initial), kept)
        ]
        policy = _greedy(self._policy) if deterministic else self._policy
        action = inlined(policy.action) if hasattr(policy, "info_spec") else policy.action
        step = action(self._time_step(steps), tf.nest.pack_sequence_as(initial, state))
        specs = self.spec.action.specs + self.info.specs
        leaves = self.spec.action.leaves(step.action)
        if len(tf.nest.flatten(step.info)) == len(self.info.specs):
            leaves += self.info.leaves(step.info)
        else:  # Without its exploration the policy reports less.
            leaves += [tf.zeros((self.size, *spec.shape)) for spec in self.info.specs]
        chosen = [
            tf.reshape(tf.cast(x, s.dtype), (self.size, *s.shape)) for x, s in zip(leaves, specs)
        ]
        after = [tf.reshape(new, old.shape) for new, old in zip(tf.nest.flatten(step.state), kept)]
        return chosen + [_where(steps["live"] == ACTING, *pair) for pair in zip(after, kept)]

    def choose(self, steps: Array, outputs: list[Array], moment: Moment) -> list[Array]:
        self._state = outputs[self._chosen :]
        return outputs[: self._chosen]


class _PythonSeats(Seats):
    """A `PyPolicy`, called with one seat at a time."""

    def __init__(
        self, policy: Any, spec: AgentSpec, size: int, random: np.random.Generator
    ) -> None:
        super().__init__(spec, size, random)
        self._policy, self.info = policy, Layout(policy.info_spec)
        self._states: list[Any] = [()] * size

    def choose(self, steps: Array, outputs: list[Array], moment: Moment) -> list[Array]:
        specs = self.spec.action.specs + self.info.specs
        leaves = [np.zeros((self.size, *spec.shape), spec.dtype) for spec in specs]
        for seat in np.flatnonzero(steps["live"] == ACTING):
            record = steps[seat]
            if record["kind"] == FIRST:
                self._states[seat] = self._policy.get_initial_state()
            reward = np.float32(record["reward"] * (record["kind"] != FIRST))
            seen = optree.tree_map(np.array, self.spec.observations(record))
            time_step = trajectories.TimeStep(record["kind"], reward, record["discount"], seen)
            action, self._states[seat], info = self._policy.action(time_step, self._states[seat])
            for leaf, value in zip(
                leaves, self.spec.action.leaves(action) + self.info.leaves(info)
            ):
                leaf[seat] = value
        return leaves
