"""Exploration around any policy. A deterministic run turns it off."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, SupportsFloat

import numpy as np

from trajectory_tools.collectors.envs.steps import AgentSpec
from trajectory_tools.collectors.policies import binding, bound
from trajectory_tools.collectors.policies.binding import PolicyLike
from trajectory_tools.collectors.policies.bound import ActingContext, BoundPolicy, Policy
from trajectory_tools.collectors.policies.distributions import joint_log_prob
from trajectory_tools.collectors.policies.uniform import BoundRandomPolicy
from trajectory_tools.schema.specs import Array

Strength = SupportsFloat | Callable[[int], SupportsFloat]
"""A number, a `tf.Variable`, or a function of the steps that the driver has taken."""


@dataclasses.dataclass(frozen=True)
class Linear:
    """A schedule for exploration that changes at a steady rate, and then stays constant.

    Args:
        start: The value at step 0.
        end: The value from `steps` on.
        steps: The environment steps that the change takes, summed over the copies.
    """

    start: float
    end: float
    steps: int

    def __call__(self, step: int) -> float:
        """Returns the value at a step.

        Args:
            step: The steps that the driver has taken.
        """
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
        action: list[Array],
        context: ActingContext,
    ) -> "Explored":
        """From the raw action that the policy chose to the one that is taken."""


class Explored(NamedTuple):
    action: list[Array]  # Before clipping.
    log_prob: Callable[[list[Array]], Array]  # Of any action, under the exploring policy.


class _BoundExploration(BoundPolicy):
    def __init__(self, exploration: _Exploration, inner: BoundPolicy) -> None:
        super().__init__(inner.spec, inner.size, inner.random)
        self._exploration, self.inner = exploration, inner
        self.info, self.graph, self.traced = inner.info, inner.graph, inner.traced
        self.is_baseline = inner.is_baseline
        self.at_random = BoundRandomPolicy(self.spec, self.size, self.random)
        self.noise = [np.zeros((self.size, *spec.shape)) for spec in self.spec.action.specs]
        self._leaves = len(self.spec.action.specs)
        self._raw_places = [self._leaves + i for i in self.info.under("raw_action")]
        self._log_prob_places = [self._leaves + i for i in self.info.under("log_prob")]

    def sibling(self) -> "_BoundExploration":
        return _BoundExploration(self._exploration, self.inner.sibling())

    def restart(self) -> None:
        self.inner.restart()
        self.at_random.restart()

    def inputs(self, steps: Array, context: ActingContext) -> list[Array]:
        return self.inner.inputs(steps, context)

    def choose(self, steps: Array, outputs: list[Array], context: ActingContext) -> list[Array]:
        leaves = list(self.inner.choose(steps, outputs, context))
        if context.deterministic:
            self._log_prob: Callable[[list[Array]], Array] = functools.partial(
                self.inner.log_prob, steps
            )
            return leaves
        chosen = [leaves[place] for place in self._raw_places] or leaves[: self._leaves]
        action, self._log_prob = self._exploration.explore(self, steps, chosen, context)
        leaves[: self._leaves] = bound.within_bounds(action, self.spec)
        for place, raw in zip(self._raw_places, action):
            leaves[place] = raw
        for place in self._log_prob_places:
            leaves[place] = self._log_prob(action).astype(np.float32)
        return leaves

    def log_prob(self, steps: Array, action: list[Array]) -> Array:
        return self._log_prob(action)


@dataclasses.dataclass(eq=False)
class EpsilonGreedy(_Exploration):
    """Sometimes takes a random legal action in place of a policy's own.

    Args:
        policy: Any policy that a driver takes, other than a `Pool`.
        epsilon: The chance of a random action: a number, a `tf.Variable`, or a function of the
            driver's steps, such as `Linear`.
    """

    epsilon: Strength = 0.1

    def explore(
        self,
        exploring: _BoundExploration,
        steps: Array,
        action: list[Array],
        context: ActingContext,
    ) -> Explored:
        epsilon = strength(self.epsilon, context, "epsilon", 1)
        explores = exploring.random.random(exploring.size) < epsilon
        if explores.any():
            action = [
                np.where(bound.by_stream(explores, drawn), drawn, chosen)
                for drawn, chosen in zip(exploring.at_random.choose(steps, [], context), action)
            ]

        def log_prob(leaves: list[Array]) -> Array:
            with np.errstate(divide="ignore", invalid="ignore"):
                mixed: Array = np.logaddexp(
                    np.log(epsilon) + exploring.at_random.log_prob(steps, leaves),
                    np.log(1 - epsilon) + exploring.inner.log_prob(steps, leaves),
                )
            return mixed

        return Explored(action, log_prob)


@dataclasses.dataclass(eq=False)
class Boltzmann(_Exploration):
    """Draws a legal action in proportion to `exp(value / temperature)`.

    Args:
        policy: A `Critic`, or an `Actor` of discrete actions, whose logits are then the values.
        temperature: A number, a `tf.Variable`, or a function of the driver's steps.
    """

    temperature: Strength = 1.0

    def explore(
        self,
        exploring: _BoundExploration,
        steps: Array,
        action: list[Array],
        context: ActingContext,
    ) -> Explored:
        temperature = strength(self.temperature, context, "temperature")
        tempered = [one.tempered(temperature) for one in exploring.inner.categoricals()]
        action = [one.choose(exploring.random) for one in tempered]
        return Explored(action, functools.partial(joint_log_prob, tempered))


@dataclasses.dataclass(eq=False)
class GaussianNoise(_Exploration):
    """Adds normal noise to a policy's continuous actions, and then clips them to their bounds.

    Args:
        policy: A policy of continuous actions. It must not record a `log_prob`.
        scale: The noise's standard deviation, in the action's units: a number, a `tf.Variable`, or
            a function of the driver's steps.
    """

    scale: Strength = 0.1

    def bind(self, spec: AgentSpec, size: int, random: np.random.Generator) -> BoundPolicy:
        if not any(leaf.dtype.kind == "f" for leaf in spec.action.specs):
            raise ValueError(
                "action noise needs continuous actions; use EpsilonGreedy or Boltzmann"
            )
        exploring = super().bind(spec, size, random)
        if exploring.info.under("log_prob"):
            raise ValueError(
                "the log_prob of an action with added noise is not known. Widen the model's own "
                "deviation, or do without record=True."
            )
        return exploring

    def explore(
        self,
        exploring: _BoundExploration,
        steps: Array,
        action: list[Array],
        context: ActingContext,
    ) -> Explored:
        scale = strength(self.scale, context, "scale")
        action = bound.within_bounds(action, exploring.spec)
        for i, spec in enumerate(exploring.spec.action.specs):
            if spec.dtype.kind == "f":
                fresh = scale * exploring.random.normal(size=action[i].shape)
                noise = self._noise(exploring.noise[i], fresh, steps)
                action[i] = (action[i] + noise).astype(spec.dtype)
        return Explored(action, lambda _: np.full(exploring.size, np.nan))

    def _noise(self, kept: Array, fresh: Array, steps: Array) -> Array:
        return fresh


@dataclasses.dataclass(eq=False)
class OrnsteinUhlenbeck(GaussianNoise):
    """Adds the correlated noise `x = (1 - damping) * x + scale * normal` to continuous actions.

    Each agent in each copy has its own `x`, which starts from 0 in each episode.

    Args:
        policy, scale: As for `GaussianNoise`.
        damping: The share of the noise that fades at each step.
    """

    scale: Strength = 0.2
    damping: float = 0.15

    def _noise(self, kept: Array, fresh: Array, steps: Array) -> Array:
        acting = bound.acting(steps)
        kept[bound.starting(steps)] = 0
        kept[acting] = (1 - self.damping) * kept[acting] + fresh[acting]
        return kept
