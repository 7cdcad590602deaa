"""Exploration around any policy. A deterministic run turns it off."""

import abc
import dataclasses
from collections.abc import Callable
from typing import SupportsFloat

import numpy as np

from trajectory_tools.collectors.envs.steps import AgentSpec
from trajectory_tools.collectors.policies import binding, bound
from trajectory_tools.collectors.policies.binding import PolicyLike
from trajectory_tools.collectors.policies.bound import ActingContext, BoundPolicy, Policy
from trajectory_tools.collectors.policies.uniform import BoundRandomPolicy
from trajectory_tools.schema.specs import Array

Strength = SupportsFloat | Callable[[int], SupportsFloat]
"""A number, a `tf.Variable`, or a function of the steps that the driver has taken."""


@dataclasses.dataclass(frozen=True)
class Linear:
    """A schedule from `start` to `end` over `steps`, constant after that."""

    start: float
    end: float
    steps: int

    def __call__(self, step: int) -> float:
        return self.start + (self.end - self.start) * min(step / max(self.steps, 1), 1)


def strength(value: Strength, context: ActingContext, name: str, most: float = np.inf) -> float:
    number = float(value(context.steps) if callable(value) else value)
    if not 0 <= number <= most:
        raise ValueError(f"{name} must be from 0 to {most}, found {number}")
    return number


@dataclasses.dataclass(eq=False)
class _Exploration(Policy):
    policy: PolicyLike

    def bind(self, spec: AgentSpec, size: int, random: np.random.Generator) -> BoundPolicy:
        return _BoundExploration(self, binding.bind(self.policy, spec, size, random))

    @abc.abstractmethod
    def explore(
        self,
        exploring: "_BoundExploration",
        steps: Array,
        outputs: list[Array],
        context: ActingContext,
    ) -> list[Array]: ...


class _BoundExploration(BoundPolicy):
    def __init__(self, exploration: _Exploration, inner: BoundPolicy) -> None:
        super().__init__(inner.spec, inner.size, inner.random)
        self._exploration, self.inner = exploration, inner
        self.info, self.graph = inner.info, inner.graph
        self.at_random = BoundRandomPolicy(self.spec, self.size, self.random)
        self.noise = [np.zeros((self.size, *spec.shape)) for spec in self.spec.action.specs]

    def inputs(self, steps: Array, context: ActingContext) -> list[Array]:
        return self.inner.inputs(steps, context)

    def choose(self, steps: Array, outputs: list[Array], context: ActingContext) -> list[Array]:
        if context.deterministic:
            return self.inner.choose(steps, outputs, context)
        return self._exploration.explore(self, steps, outputs, context)


@dataclasses.dataclass(eq=False)
class EpsilonGreedy(_Exploration):
    """Takes a random legal action with probability `epsilon`."""

    epsilon: Strength = 0.1

    def explore(
        self,
        exploring: _BoundExploration,
        steps: Array,
        outputs: list[Array],
        context: ActingContext,
    ) -> list[Array]:
        leaves = list(exploring.inner.choose(steps, outputs, context))
        explores = exploring.random.random(exploring.size) < strength(
            self.epsilon, context, "epsilon", 1
        )
        if explores.any():
            for i, leaf in enumerate(exploring.at_random.choose(steps, [], context)):
                leaves[i] = np.where(bound.by_stream(explores, leaf), leaf, leaves[i])
        return leaves


@dataclasses.dataclass(eq=False)
class Boltzmann(_Exploration):
    """Draws a legal action in proportion to `exp(value / temperature)`."""

    temperature: Strength = 1.0

    def explore(
        self,
        exploring: _BoundExploration,
        steps: Array,
        outputs: list[Array],
        context: ActingContext,
    ) -> list[Array]:
        scores = exploring.inner.scores(steps, outputs)
        temperature = strength(self.temperature, context, "temperature")
        noise = exploring.random.gumbel(size=scores.shape)
        return bound.best(scores + temperature * noise, exploring.spec)


@dataclasses.dataclass(eq=False)
class GaussianNoise(_Exploration):
    """Adds normal noise of deviation `scale` to continuous actions, then clips them."""

    scale: Strength = 0.1

    def bind(self, spec: AgentSpec, size: int, random: np.random.Generator) -> BoundPolicy:
        if not any(leaf.dtype.kind == "f" for leaf in spec.action.specs):
            raise ValueError(
                "action noise needs continuous actions; use EpsilonGreedy or Boltzmann"
            )
        return super().bind(spec, size, random)

    def explore(
        self,
        exploring: _BoundExploration,
        steps: Array,
        outputs: list[Array],
        context: ActingContext,
    ) -> list[Array]:
        leaves = list(exploring.inner.choose(steps, outputs, context))
        scale = strength(self.scale, context, "scale")
        for i, spec in enumerate(exploring.spec.action.specs):
            if spec.dtype.kind == "f":
                fresh = scale * exploring.random.normal(size=leaves[i].shape)
                noise = self._noise(exploring.noise[i], fresh, steps)
                leaves[i] = bound.clipped(leaves[i] + noise, spec)
        return leaves

    def _noise(self, kept: Array, fresh: Array, steps: Array) -> Array:
        return fresh


@dataclasses.dataclass(eq=False)
class OrnsteinUhlenbeck(GaussianNoise):
    """Adds the noise `x = (1 - damping) * x + scale * normal`, from 0 in each agent's episode."""

    scale: Strength = 0.2
    damping: float = 0.15

    def _noise(self, kept: Array, fresh: Array, steps: Array) -> Array:
        acting = bound.acting(steps)
        kept[bound.starting(steps)] = 0
        kept[acting] = (1 - self.damping) * kept[acting] + fresh[acting]
        return kept
