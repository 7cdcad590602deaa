"""Adaptive noise in parameter space (Plappert et al., 2018)."""

import collections
import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.collectors.envs.steps import AgentSpec
from trajectory_tools.collectors.policies import binding, seats
from trajectory_tools.collectors.policies.exploration import Strength, strength
from trajectory_tools.collectors.policies.models import ModelSeats
from trajectory_tools.collectors.policies.rewriting import rewriting
from trajectory_tools.collectors.policies.seats import Moment, Policy, Seats
from trajectory_tools.schema.specs import Array

_STATES_KEPT = 64


@dataclasses.dataclass(eq=False)
class ParameterNoise(Policy):
    """Acts with noisy weights, drawn anew for each episode of each agent and copy.

    The noise is added as the weights are read, so they are never written, and training shows at
    once. When episodes start, its deviation `scale` is multiplied or divided by `adaptation`, to
    bring the root-mean-square change of the outputs on the latest states towards `distance`.
    """

    policy: Any
    distance: Strength = 0.1
    scale: float = 0.05
    adaptation: float = 1.01

    def bind(self, spec: AgentSpec, size: int, random: np.random.Generator) -> Seats:
        inner = binding.bind(self.policy, spec, size, random)
        if not isinstance(inner, ModelSeats) or inner.graph is None:
            raise ValueError("ParameterNoise needs an Actor or a Critic of a TensorFlow model")
        return _NoisySeats(self, inner)


class _NoisySeats(Seats):
    def __init__(self, settings: ParameterNoise, inner: ModelSeats) -> None:
        super().__init__(inner.spec, inner.size, inner.random)
        self._settings, self._inner, self.graph = settings, inner, self._graph
        self._seeds, self._scales = np.zeros(self.size, np.int32), np.zeros(self.size, np.float32)
        self._states: collections.deque[list[Array]] = collections.deque(maxlen=_STATES_KEPT)
        self._noisy = tf.function(self._evaluate, autograph=False, reduce_retracing=True)
        self._weights: set[Any] | None = None

    def _evaluate(self, leaves: list[Any], seed: Any, scale: Any) -> list[Any]:
        graph, numbers = tf.compat.v1.get_default_graph(), {}  # type: ignore[var-annotated]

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

    def inputs(self, steps: Array, moment: Moment) -> list[Array]:
        leaves, starting = self._inner.inputs(steps, moment), seats.starting(steps)
        if not moment.deterministic:
            if starting.any() and self._states:
                self._adapt(strength(self._settings.distance, moment, "distance"))
            acting = np.flatnonzero(seats.acting(steps))[-_STATES_KEPT:]
            self._states.extend([leaf[seat].copy() for leaf in leaves] for seat in acting)
        self._seeds[starting] = self.random.integers(1 << 31, size=int(starting.sum()))
        self._scales[starting] = self._settings.scale
        return [self._seeds, self._scales, *leaves]

    def _adapt(self, target: float) -> None:
        states = [self._states[i % len(self._states)] for i in range(_STATES_KEPT)]
        leaves = [tf.constant(np.stack(leaf)) for leaf in zip(*states)]
        seed, function = np.int32(self.random.integers(1 << 31)), self._traced(leaves)
        clean, noisy = (function(leaves, seed, np.float32(s)) for s in (0, self._settings.scale))
        changes = np.concatenate([np.ravel(a.numpy() - b.numpy()) for a, b in zip(clean, noisy)])
        too_far = np.sqrt(np.mean(np.square(changes, dtype=float))) > target
        self._settings.scale *= self._settings.adaptation ** (-1 if too_far else 1)

    def _graph(self, tensors: list[Any], deterministic: bool) -> list[Any]:
        seeds, scales, *leaves = tensors
        if deterministic:
            return self._inner.evaluate(leaves, True)
        function = self._traced([leaf[:1] for leaf in leaves])
        signature = [tf.TensorSpec(x.shape[1:], x.dtype) for x in function.structured_outputs]
        outputs = tf.map_fn(
            lambda seat: [x[0] for x in function([leaf[None] for leaf in seat[2]], *seat[:2])],
            (seeds, scales, leaves),
            fn_output_signature=signature,
        )
        return list(outputs)

    def choose(self, steps: Array, outputs: list[Array], moment: Moment) -> list[Array]:
        return self._inner.choose(steps, outputs, moment)

    def scores(self, steps: Array, outputs: list[Array]) -> Array:
        return self._inner.scores(steps, outputs)
