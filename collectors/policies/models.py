"""What actors and critics share: a model, with its history, its state and what it records."""

import abc
import copy
import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.collectors.envs.steps import AgentSpec
from trajectory_tools.collectors.policies import bound, calling, contents, outputs
from trajectory_tools.collectors.policies.bound import ActingContext, BoundPolicy, Policy
from trajectory_tools.collectors.policies.calling import Model
from trajectory_tools.collectors.policies.determinism import RandomSources
from trajectory_tools.collectors.policies.distributions import (
    Categorical,
    Distribution,
    Given,
    joint_log_prob,
)
from trajectory_tools.collectors.policies.outputs import ASIDE, Meanings, Sorted
from trajectory_tools.schema import nests
from trajectory_tools.schema.arguments import MOST_STEPS, Padding, check_padding, whole_number
from trajectory_tools.schema.specs import Array, Layout, Nest, Spec
from trajectory_tools.views import frames

Reading = dict[tuple[str, int], Any]
"""A model's outputs, by their meaning and the leaf of the action or state that they are for."""
VALUE, LOG_PROB = ("value", 0), ("log_prob", 0)
_NUMBER = Spec((), np.dtype(np.float32))


@dataclasses.dataclass(frozen=True, eq=False)
class ModelPolicy(Policy):
    """Calls `model` with a batch of observations, as they are stored. `Actor` has the arguments."""

    model: Model
    _: dataclasses.KW_ONLY
    outputs: Meanings | None = None
    initial_state: Nest | None = None
    record: bool = False
    history: int | None = None
    pad: Padding = "repeat"
    join_channels: bool = False
    compile: bool | None = None

    def __post_init__(self) -> None:
        if not callable(self.model):
            raise TypeError(f"expected a model or a function, found {self.model!r}")
        if callable(self.initial_state):
            raise TypeError("initial_state is one agent's state, such as np.zeros(64)")
        if isinstance(self.initial_state, list) and np.isscalar(next(iter(self.initial_state), ())):
            object.__setattr__(self, "initial_state", np.array(self.initial_state))
        calling.refuse_hidden_state(self.model)
        check_padding(self.pad)
        if self.history is not None or self.join_channels:
            history = whole_number("history", self.history, most=MOST_STEPS)
            object.__setattr__(self, "history", history)

    def identity(self) -> Hashable:
        settings = {**vars(self), "model": id(self.model), "initial_state": None}
        state = [
            id(leaf) if contents.is_variable(leaf) else np.asarray(leaf).tobytes()
            for _, leaf in nests.walk(self.initial_state)
        ]
        return type(self), repr(settings), *state

    def bind(self, spec: AgentSpec, size: int, random: np.random.Generator) -> "BoundModelPolicy":
        return BoundModelPolicy(self, spec, size, random)

    @property
    def samples(self) -> bool:
        return False

    @abc.abstractmethod
    def read(self, result: Sorted, spec: AgentSpec, deterministic: bool) -> Reading:
        """The arrays or tensors to keep of what the model returned, but for its state."""

    @abc.abstractmethod
    def distributions(self, reading: Reading, spec: AgentSpec, steps: Array) -> list[Distribution]:
        """One for each leaf of the action. It may add a value to the reading."""

    @abc.abstractmethod
    def recorded(self, reading: Reading) -> list[str]:
        """Which of `log_prob` and `value` apply."""


class BoundModelPolicy(BoundPolicy):
    def __init__(
        self, policy: ModelPolicy, spec: AgentSpec, size: int, random: np.random.Generator
    ) -> None:
        super().__init__(spec, size, random)
        self.policy, self.traced = policy, policy.model
        self._frames = [
            np.zeros((size, policy.history or 0, *leaf.shape), leaf.dtype)
            for leaf in spec.observation.specs
        ]
        self._state_layout = Layout.of(nests.map_leaves(_as_state, policy.initial_state), 0)
        self._initial = [leaf for _, leaf in nests.walk(policy.initial_state)]
        self._state = [np.repeat(_as_state(leaf)[None], size, axis=0) for leaf in self._initial]
        if calling.is_tensorflow(policy.model) if policy.compile is None else policy.compile:
            self.graph = self.evaluate
        else:
            self._random_sources = RandomSources(policy.model)
        self._keys: list[tuple[str, int]] = []  # Those of the model's reading.
        self._decisive: list[int] = []  # The places of those that decide the action.
        self._lone_output: object = None  # The kind of array that was last read, if it was alone.
        if policy.record:
            self.info = self._recorded_layout()

    def sibling(self) -> "BoundModelPolicy":
        sibling = copy.copy(self)
        sibling._frames = [past.copy() for past in self._frames]
        sibling._state = [state.copy() for state in self._state]
        return sibling

    def _recorded_layout(self) -> Layout:
        """Calls the model once, on zeros, to learn what it returns."""
        steps = np.zeros(self.size, self.spec.dtype)
        for name, values in self.spec.everything_legal().items():
            steps[name] = values
        leaves = self.inputs(steps, ActingContext(0, False))
        if self.graph is None:
            with np.errstate(all="ignore"):
                self.evaluate(leaves, False)
        else:
            specs = [tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in leaves]
            tf.function(self.evaluate, autograph=False).get_concrete_function(specs, False)
        info: dict[str, Any] = dict.fromkeys(
            self.policy.recorded(dict.fromkeys(self._keys)), _NUMBER
        )
        if self._initial:
            info["state"] = self._state_layout.spec
        if any(leaf.dtype.kind == "f" for leaf in self.spec.action.specs):
            unbounded = [Spec(leaf.shape, leaf.dtype) for leaf in self.spec.action.specs]
            info["raw_action"] = self.spec.action.unflatten(unbounded)
        return Layout(info or ())

    def inputs(self, steps: Array, context: ActingContext) -> list[Array]:
        leaves = [steps[name] for name in self.spec.observation_fields]
        if self.policy.history is not None:
            acting, starting = bound.acting(steps), bound.starting(steps)
            for past, leaf in zip(self._frames, leaves):
                past[starting] = leaf[starting, None] if self.policy.pad == "repeat" else 0
                past[acting, :-1] = past[acting, 1:]
                past[acting, -1] = leaf[acting]
            joins = self.policy.join_channels
            leaves = [frames.join_channels(past) if joins else past for past in self._frames]
        if self._state and (starting := bound.starting(steps)).any():
            for state, initial in zip(self._state, self._initial):
                state[starting] = _as_state(initial)  # It may be a variable that is learnt.
        self._seen = leaves + self._state
        return self._seen

    def evaluate(self, leaves: list[Any], deterministic: bool) -> list[Any]:
        """From the leaves of the observation and the state to the values of a reading."""
        policy, count = self.policy, len(self.spec.observation_fields)
        observation = self.spec.observation.unflatten(leaves[:count])
        state = self._state_layout.unflatten(leaves[count:]) if self._initial else None
        try:
            result = calling.call(policy.model, observation, state, self.graph is not None)
        except Exception as error:
            error.add_note(calling.what_was_given(observation, state))
            raise
        if result.__class__ is np.ndarray and (result.dtype, result.shape[1:]) == self._lone_output:
            return [result]
        if self.graph is None:
            result = calling.as_arrays(result)
        found = outputs.by_meaning(
            result, policy.outputs, policy.model, self.spec.action, self._state_layout
        )
        next_state = self._next_state(found.named.pop("state", None))
        reading = policy.read(found, self.spec, deterministic)
        reading |= {("state", i): leaf for i, leaf in enumerate(next_state)}
        self._keys[:] = reading  # In place, for its siblings.
        values = [calling.widened(output) for output in reading.values()]
        self._decisive[:] = [i for i, (meaning, _) in enumerate(reading) if meaning not in ASIDE]
        is_lone = self.graph is None and len(values) == 1 and values[0] is result
        self._lone_output = (result.dtype, result.shape[1:]) if is_lone else None
        return values

    def _next_state(self, returned: Any) -> list[Any]:
        leaves = [leaf for _, leaf in nests.walk(returned)]
        expected = [spec.shape for spec in self._state_layout.specs]
        if leaves and not expected:
            raise ValueError("the model returns a state. Pass initial_state= to have it carried.")
        if [tuple(leaf.shape)[1:] for leaf in leaves] != expected:
            raise ValueError(
                f"expected a next state shaped like initial_state, {expected} after the batch "
                f"axis, found {outputs.describe(returned)}. initial_state has no batch axis."
            )
        for leaf, spec in zip(leaves, self._state_layout.specs):
            if "float" in leaf.dtype.name and spec.dtype.kind != "f":
                raise ValueError(
                    f"initial_state is {spec.dtype}, and the next state {leaf.dtype.name}. Give it "
                    "floats, as np.zeros(n) does."
                )
        return leaves

    def for_acting(self, values: list[Any]) -> list[Any]:
        """Those values of a reading that decide the action."""
        return [values[place] for place in self._decisive]

    def _on_host(self, acting: Array, deterministic: bool) -> list[Array]:
        """A plain function sees only the streams that act."""
        count = int(np.count_nonzero(acting))
        seen = [leaf[acting] for leaf in self._seen]
        with self._random_sources.unused_if(deterministic):
            results = self.evaluate(seen, deterministic)
        values = []
        for leaf in map(np.asarray, results):
            if leaf.shape[:1] != (count,):
                raise ValueError(
                    f"the policy got a batch of {count} observations, and returned shape "
                    f"{leaf.shape}. It must return one result for each."
                )
            values.append(np.zeros((self.size, *leaf.shape[1:]), leaf.dtype))
            values[-1][acting] = leaf
        return values

    def choose(self, steps: Array, outputs: list[Array], context: ActingContext) -> list[Array]:
        if self.graph is None:
            outputs = self._on_host(bound.acting(steps), context.deterministic)
        for output in self.for_acting(outputs):
            if output.dtype.kind == "f" and np.isnan(output).any():
                if np.isnan(output[bound.acting(steps)]).any():
                    raise ValueError("the model returned NaN. Its training has probably diverged.")
        reading = dict(zip(self._keys, outputs))
        self._distributions = self.policy.distributions(reading, self.spec, steps)
        random = self.random if self.policy.samples and not context.deterministic else None
        self._raw = [distribution.choose(random) for distribution in self._distributions]
        leaves = bound.within_bounds(self._raw, self.spec)
        if self.info.specs:
            leaves += self._record(reading)
        for i, state in enumerate(self._state):
            acting = bound.acting(steps)
            state[acting] = reading["state", i][acting]
        return leaves

    def _record(self, reading: Reading) -> list[Array]:
        """The leaves of the info, whose keys are in sorted order."""
        leaves = []
        if "log_prob" in self.info.spec:
            log_prob = reading.get(LOG_PROB)
            if log_prob is None:
                log_prob = joint_log_prob(self._distributions, self._raw)
            leaves.append(log_prob.reshape(self.size).astype(np.float32))
        if "raw_action" in self.info.spec:
            leaves += self._raw
        leaves += [state.copy() for state in self._state]
        if "value" in self.info.spec:
            leaves.append(reading[VALUE].reshape(self.size).astype(np.float32))
        return leaves

    def log_prob(self, steps: Array, action: list[Array]) -> Array:
        if LOG_PROB in self._keys and self.policy.record:
            raise ValueError(
                "the model draws its own action, so the log_prob of another is not known. Return "
                "logits or a mean and a deviation, or do without the exploration or record=True."
            )
        if self.policy.samples or any(isinstance(one, Given) for one in self._distributions):
            return joint_log_prob(self._distributions, action)
        is_chosen = [(a == b).reshape(self.size, -1).all(axis=1) for a, b in zip(action, self._raw)]
        return np.where(np.all(is_chosen, axis=0), 0.0, -np.inf)

    def categoricals(self) -> list[Categorical]:
        if any(meaning == "ranking" for meaning, _ in self._keys):
            raise ValueError(
                "cannot tell whether the model returns values, logits or probabilities. Make it a "
                'Critic, or an Actor with outputs="logits" or outputs="probabilities".'
            )
        found = [one for one in self._distributions if isinstance(one, Categorical)]
        return found if len(found) == len(self._distributions) else super().categoricals()


def _as_state(value: Any) -> Array:
    """NumPy's default of float64 means float32, as Python's floats do elsewhere."""
    array = np.array(value)
    return array.astype(np.float32) if array.dtype == np.float64 else array
