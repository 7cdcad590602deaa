"""Adaptive noise in parameter space (Plappert et al., 2018)."""

import collections
import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.collectors.envs.steps import AgentSpec
from trajectory_tools.collectors.policies import binding, bound
from trajectory_tools.collectors.policies.actor import Actor
from trajectory_tools.collectors.policies.bound import ActingContext, BoundPolicy, Policy
from trajectory_tools.collectors.policies.calling import Model
from trajectory_tools.collectors.policies.critic import Critic
from trajectory_tools.collectors.policies.distributions import Categorical
from trajectory_tools.collectors.policies.exploration import Strength, strength
from trajectory_tools.collectors.policies.models import BoundModelPolicy
from trajectory_tools.collectors.policies.rewriting import rewriting
from trajectory_tools.schema.specs import Array

_STATES_KEPT = 64


@dataclasses.dataclass(eq=False)
class ParameterNoise(Policy):
    """Acts with noisy weights, drawn anew for each episode of each agent and copy.

    The noise is added as the weights are read, so they are never written, and training shows at
    once.

    Args:
        policy: A TensorFlow model, or an `Actor` or a `Critic` of one.
        distance: The root-mean-square change of the model's outputs to aim for, on the latest
            states: a number, a `tf.Variable`, or a function of the driver's steps.
        scale: The noise's standard deviation at first. The attribute holds its current value.
        adaptation: When episodes start, `scale` is multiplied or divided by this factor, to bring
            the change towards `distance`.
    """

    policy: Actor | Critic | Model
    distance: Strength = 0.1
    scale: float = 0.05
    adaptation: float = 1.01

    def bind(self, spec: AgentSpec, size: int, random: np.random.Generator) -> BoundPolicy:
        inner = binding.bind(self.policy, spec, size, random)
        if not isinstance(inner, BoundModelPolicy) or inner.graph is None:
            raise ValueError("ParameterNoise needs an Actor or a Critic of a TensorFlow model")
        return _BoundParameterNoise(self, inner)


class _BoundParameterNoise(BoundPolicy):
    def __init__(self, settings: ParameterNoise, inner: BoundModelPolicy) -> None:
        super().__init__(inner.spec, inner.size, inner.random)
        self._settings, self._inner, self.graph = settings, inner, self._graph
        self.info, self.traced = inner.info, inner.traced
        self._seeds, self._scales = np.zeros(self.size, np.int32), np.zeros(self.size, np.float32)
        self._states: collections.deque[list[Array]] = collections.deque(maxlen=_STATES_KEPT)
        self._noisy = self._new_function()
        self._weights: set[Any] | None = None

    def _new_function(self) -> Any:
        return tf.function(self._evaluate, autograph=False, reduce_retracing=True)

    def sibling(self) -> "_BoundParameterNoise":
        return _BoundParameterNoise(self._settings, self._inner.sibling())

    def restart(self) -> None:
        self._states.clear()

    def _evaluate(self, leaves: list[Any], seed: Any, scale: Any) -> list[Any]:
        graph = tf.compat.v1.get_default_graph()
        numbers: dict[Any, int] = {}  # Of the weights, so that each has noise of its own.

        def replace(op_type: str, inputs: Any, value: Any) -> Any:
            if op_type != "ReadVariableOp" or not value.dtype.is_floating:
                return None
            handle = next(outer for outer, inner in graph.captures if inner is inputs[0])
            if self._weights is None or handle.ref() not in self._weights:
                return None
            key = tf.stack([seed, numbers.setdefault(handle.ref(), len(numbers))])
            noise = tf.random.stateless_normal(value.shape, key, dtype=value.dtype)
            return value + tf.cast(scale, value.dtype) * noise

        with rewriting(replace):
            return self._inner.evaluate(leaves, True)

    def _traced(self, leaves: list[Any]) -> Any:
        """`_evaluate` for a batch like this one, traced outside any other function."""
        specs = [tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in leaves]
        with tf.init_scope():
            if self._weights is None:
                clean = tf.function(lambda x: self._inner.evaluate(x, True), autograph=False)
                weights = clean.get_concrete_function(specs).graph.trainable_variables
                if not weights:
                    raise ValueError("ParameterNoise found no trainable weights in the model")
                self._weights = {weight.handle.ref() for weight in weights}
            scalars = tf.TensorSpec([], tf.int32), tf.TensorSpec([], tf.float32)
            return self._noisy.get_concrete_function(specs, *scalars)

    def inputs(self, steps: Array, context: ActingContext) -> list[Array]:
        leaves, starting = self._inner.inputs(steps, context), bound.starting(steps)
        if not context.deterministic:
            if starting.any() and self._states:
                self._adapt(strength(self._settings.distance, context, "distance"))
            acting = np.flatnonzero(bound.acting(steps))[-_STATES_KEPT:]
            self._states.extend([leaf[stream].copy() for leaf in leaves] for stream in acting)
        self._seeds[starting] = self.random.integers(1 << 31, size=int(starting.sum()))
        self._scales[starting] = self._settings.scale
        return [self._seeds, self._scales, *leaves]

    def _adapt(self, target: float) -> None:
        states = [self._states[i % len(self._states)] for i in range(_STATES_KEPT)]
        leaves = [tf.constant(np.stack(leaf)) for leaf in zip(*states)]
        seed, function = np.int32(self.random.integers(1 << 31)), self._traced(leaves)
        clean = self._inner.for_acting(function(leaves, seed, np.float32(0)))
        noisy = self._inner.for_acting(function(leaves, seed, np.float32(self._settings.scale)))
        changes = np.concatenate([np.ravel(change) for change in map(np.subtract, clean, noisy)])
        if np.sqrt(np.mean(np.square(changes, dtype=float))) > target:
            self._settings.scale /= self._settings.adaptation
        else:
            self._settings.scale *= self._settings.adaptation

    def _graph(self, tensors: list[Any], deterministic: bool) -> list[Any]:
        seeds, scales, *leaves = tensors
        if deterministic:
            return self._inner.evaluate(leaves, True)
        self._noisy = self._new_function()  # A value that its traces hold may have changed.
        function = self._traced([leaf[:1] for leaf in leaves])

        def evaluate_one(stream: tuple[Any, Any, list[Any]]) -> list[Any]:
            seed, scale, observation = stream
            outputs = function([leaf[None] for leaf in observation], seed, scale)
            return [output[0] for output in outputs]

        signature = [
            tf.TensorSpec(output.shape[1:], output.dtype) for output in function.structured_outputs
        ]
        return list(tf.map_fn(evaluate_one, (seeds, scales, leaves), fn_output_signature=signature))

    def choose(self, steps: Array, outputs: list[Array], context: ActingContext) -> list[Array]:
        return self._inner.choose(steps, outputs, context)

    def categoricals(self) -> list[Categorical]:
        return self._inner.categoricals()

    def log_prob(self, steps: Array, action: list[Array]) -> Array:
        return self._inner.log_prob(steps, action)
