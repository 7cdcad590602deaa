"""TF-Agents' own policies, live or loaded from a SavedModel."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from trajectory_tools.collectors import tf_agents_internals
from trajectory_tools.collectors.ancestry import class_names
from trajectory_tools.collectors.envs.steps import ACTING, AgentSpec
from trajectory_tools.collectors.policies import contents
from trajectory_tools.collectors.policies.bound import ActingContext, BoundPolicy
from trajectory_tools.collectors.policies.determinism import RandomSources
from trajectory_tools.collectors.policies.rewriting import inlined
from trajectory_tools.schema import trajectories
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.rows import FIRST
from trajectory_tools.schema.specs import Array, Layout

_EXPLORERS = {"EpsilonGreedyPolicy", "BoltzmannPolicy", "GaussianPolicy", "OUNoisePolicy"}


class StockPolicy(Protocol):
    """A `TFPolicy`, a `PyPolicy`, or what `PolicySaver` saved."""

    @property
    def action(self) -> Callable[..., object]: ...

    @property
    def get_initial_state(self) -> Callable[..., object]: ...


def is_stock(policy: Any) -> bool:
    return hasattr(policy, "action") and hasattr(policy, "get_initial_state")


def bind(policy: Any, spec: AgentSpec, size: int, random: np.random.Generator) -> BoundPolicy:
    classes = class_names(policy)
    if "PyTFEagerPolicyBase" in classes:
        return _BoundTFPolicy(tf_agents_internals.policy_inside_eager(policy), spec, size, random)
    if "PyPolicy" in classes:
        return _BoundPyPolicy(policy, spec, size, random)
    return _BoundTFPolicy(policy, spec, size, random)


def _greedy(policy: Any) -> Any:
    while class_names(policy) & _EXPLORERS:
        policy = tf_agents_internals.policy_inside_explorer(policy)
    if not hasattr(policy, "info_spec") or "RandomTFPolicy" in class_names(policy):
        return policy  # A SavedModel, or a policy that has no better action.
    return trajectories.tf_agents.policies.greedy_policy.GreedyPolicy(policy)


@dataclasses.dataclass(frozen=True)
class Strength:
    """The epsilon or temperature of a stock policy, as a number or a function of nothing."""

    policy: Any
    attribute: str

    @property
    def is_schedule(self) -> bool:
        return callable(vars(self.policy)[self.attribute])

    def read(self) -> Array:
        value = vars(self.policy)[self.attribute]
        return np.array(value() if callable(value) else value, np.float32)

    def write(self, value: object) -> None:
        """A schedule stays one, and gives this value."""
        vars(self.policy)[self.attribute] = (lambda: value) if self.is_schedule else value


def strengths(policy: Any) -> list[Strength]:
    """Those that are not variables, which are among its weights."""
    found = {}
    for part in contents.parts(policy):
        if attribute := tf_agents_internals.strength_attribute(part.value):
            value = vars(part.value)[attribute]
            if value is not None and not contents.is_variable(value):
                found[id(part.value)] = Strength(part.value, attribute)
    return list(found.values())


@contextlib.contextmanager
def _replaced(settings: list[Strength], tensors: list[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for setting, tensor in zip(settings, tensors):
            attributes = vars(setting.policy)
            stack.callback(attributes.update, {setting.attribute: attributes[setting.attribute]})
            setting.write(tensor)
        yield


def _eager(policy: Any) -> Any:
    from tf_agents.policies.py_tf_eager_policy import PyTFEagerPolicy

    return PyTFEagerPolicy(policy)


def _where(condition: Any, chosen: Any, other: Any) -> Any:
    return tf.where(tf.reshape(condition, [-1] + [1] * (other.shape.rank - 1)), chosen, other)


def _check_spec(name: str, ours: Layout, theirs: Layout) -> None:
    """Dtypes may differ, since values are cast."""
    same_shapes = [spec.shape for spec in ours.specs] == [spec.shape for spec in theirs.specs]
    if not same_shapes or ours.names != theirs.names:
        raise ValueError(
            f"the policy's {name} spec is not the environment's: "
            f"{ours.difference(theirs)}. Build it from env.{name}_spec(agent)."
        )


class _BoundTFPolicy(BoundPolicy):
    def __init__(
        self, policy: Any, spec: AgentSpec, size: int, random: np.random.Generator
    ) -> None:
        super().__init__(spec, size, random)
        self._policy = self.traced = policy
        self._schedules = [setting for setting in strengths(policy) if setting.is_schedule]
        self.is_baseline = "RandomTFPolicy" in class_names(policy)
        self._observed = spec.observation
        if hasattr(policy, "time_step_spec"):
            self._observed = Layout(policy.time_step_spec.observation)
            _check_spec("observation", spec.observation, self._observed)
            _check_spec("action", spec.action, Layout(policy.action_spec))
        # State goes through tf.nest, which gives a policy back its lists as lists.
        self._state = [leaf.numpy() for leaf in tf.nest.flatten(policy.get_initial_state(size))]
        self.info = Layout(policy.info_spec) if hasattr(policy, "info_spec") else self._saved_info()
        self._chosen = len(spec.action.specs) + len(self.info.specs)
        self.graph = self._graph

    def _saved_info(self) -> Layout:
        """A SavedModel has no specs, so it is called once."""
        records = np.zeros(self.size, self.spec.dtype)
        steps = {name: tf.constant(records[name]) for name in self.spec.dtype.names or ()}
        try:
            state = self._policy.get_initial_state(self.size)
            step = self._policy.action(self._time_step(steps), state)
        except (ValueError, TypeError) as error:
            raise ValueError(
                "the saved policy does not take this environment's observations, "
                f"{map_leaves(str, self.spec.observation.spec)}, in batches of {self.size}"
            ) from error
        return Layout.of(step.info)

    def _time_step(self, steps: dict[str, Any]) -> Any:
        fields = zip(self.spec.observation_fields, self._observed.specs)
        leaves = [tf.cast(steps[name], spec.dtype) for name, spec in fields]
        observation = self._observed.unflatten(leaves)
        reward = tf.where(steps["step_type"] == FIRST, 0.0, tf.cast(steps["reward"], tf.float32))
        return trajectories.TimeStep(steps["step_type"], reward, steps["discount"], observation)

    def inputs(self, steps: Array, context: ActingContext) -> list[Array]:
        return [steps, *self._state, *map(Strength.read, self._schedules)]

    def _act(self, time_step: Any, state: Any, deterministic: bool) -> Any:
        if not hasattr(self._policy, "info_spec"):
            return self._policy.action(time_step, state)
        if deterministic:
            # A policy that only defines its action has no distribution to take the mode of.
            with contextlib.suppress(NotImplementedError):
                return inlined(_greedy(self._policy).action)(time_step, state)
        return inlined(self._policy.action)(time_step, state)

    def _graph(self, tensors: list[Any], deterministic: bool) -> list[Any]:
        steps, *others = tensors
        kept, settings = others[: len(self._state)], others[len(self._state) :]
        initial = self._policy.get_initial_state(self.size)
        state = [
            _where(steps["step_type"] == FIRST, *pair)
            for pair in zip(tf.nest.flatten(initial), kept)
        ]
        with _replaced(self._schedules, settings):
            step = self._act(
                self._time_step(steps), tf.nest.pack_sequence_as(initial, state), deterministic
            )
        specs = self.spec.action.specs + self.info.specs
        leaves = self.spec.action.leaves(step.action)
        if len(tf.nest.flatten(step.info)) == len(self.info.specs):
            leaves += self.info.leaves(step.info)
        else:  # Without its exploration the policy reports less.
            leaves += [tf.zeros((self.size, *spec.shape)) for spec in self.info.specs]
        chosen = [
            tf.reshape(tf.cast(leaf, spec.dtype), (self.size, *spec.shape))
            for leaf, spec in zip(leaves, specs)
        ]
        after = [tf.reshape(new, old.shape) for new, old in zip(tf.nest.flatten(step.state), kept)]
        return chosen + [_where(steps["status"] == ACTING, *pair) for pair in zip(after, kept)]

    def choose(self, steps: Array, outputs: list[Array], context: ActingContext) -> list[Array]:
        self._state = outputs[self._chosen :]
        return outputs[: self._chosen]


class _BoundPyPolicy(BoundPolicy):
    """A `PyPolicy`, called with one stream at a time."""

    def __init__(
        self, policy: Any, spec: AgentSpec, size: int, random: np.random.Generator
    ) -> None:
        super().__init__(spec, size, random)
        self._policy, self.info = policy, Layout(policy.info_spec)
        self._states: list[Any] = [()] * size
        self._greedy = policy
        while "EpsilonGreedyPolicy" in class_names(self._greedy):
            self._greedy = tf_agents_internals.policy_inside_python_explorer(self._greedy)
        self.is_baseline = "RandomPyPolicy" in class_names(self._greedy)
        self._random_sources = RandomSources(self._greedy)
        if "PyTFEagerPolicyBase" in class_names(self._greedy):
            inner = _greedy(tf_agents_internals.policy_inside_eager(self._greedy))
            self._greedy = _eager(inner)

    def choose(self, steps: Array, outputs: list[Array], context: ActingContext) -> list[Array]:
        policy = self._greedy if context.deterministic else self._policy
        specs = self.spec.action.specs + self.info.specs
        leaves = [np.zeros((self.size, *spec.shape), spec.dtype) for spec in specs]
        for stream in np.flatnonzero(steps["status"] == ACTING):
            record = steps[stream]
            if record["step_type"] == FIRST:
                self._states[stream] = self._policy.get_initial_state()
            reward = np.float32(0 if record["step_type"] == FIRST else record["reward"])
            seen = map_leaves(np.array, self.spec.observations(record))
            time_step = trajectories.TimeStep(record["step_type"], reward, record["discount"], seen)
            with self._random_sources.unused_if(context.deterministic and not self.is_baseline):
                action, self._states[stream], info = policy.action(time_step, self._states[stream])
            values = self.spec.action.leaves(action)
            if len(tf.nest.flatten(info)) == len(self.info.specs):  # A greedy form reports less.
                values += self.info.leaves(info)
            for leaf, value in zip(leaves, values):
                leaf[stream] = value
        return leaves
