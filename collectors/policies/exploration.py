"""Exploration around any policy. A deterministic run turns it off."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, SupportsFloat

import numpy as np

from trajectory_tools.collectors.envs.steps import AgentSpec
from trajectory_tools.collectors.policies import binding, seats
from trajectory_tools.collectors.policies.seats import Moment, Policy, RandomSeats, Seats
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


def strength(value: Strength, moment: Moment, name: str, most: float = np.inf) -> float:
    number = float(value(moment.steps) if callable(value) else value)
    if not 0 <= number <= most:
        raise ValueError(f"{name} must be from 0 to {most}, found {number}")
    return number


@dataclasses.dataclass(eq=False)
class _Exploration(Policy):
    policy: Any

    def bind(self, spec: AgentSpec, size: int, random: np.random.Generator) -> Seats:
        return _Exploring(self, binding.bind(self.policy, spec, size, random))

    @abc.abstractmethod
    def explore(
        self, own: "_Exploring", steps: Array, outputs: list[Array], now: Moment
    ) -> Any: ...


class _Exploring(Seats):
    def __init__(self, exploration: _Exploration, inner: Seats) -> None:
        super().__init__(inner.spec, inner.size, inner.random)
        self._exploration, self.inner = exploration, inner
        self.info, self.graph = inner.info, inner.graph
        self.at_random = RandomSeats(self.spec, self.size, self.random)
        self.noise = [np.zeros((self.size, *spec.shape)) for spec in self.spec.action.specs]

    def inputs(self, steps: Array, moment: Moment) -> list[Array]:
        return self.inner.inputs(steps, moment)

    def choose(self, steps: Array, outputs: list[Array], moment: Moment) -> list[Array]:
        if moment.deterministic:
            return self.inner.choose(steps, outputs, moment)
        return self._exploration.explore(self, steps, outputs, moment)  # type: ignore[no-any-return]


@dataclasses.dataclass(eq=False)
class EpsilonGreedy(_Exploration):
    """Takes a random legal action with probability `epsilon`."""

    epsilon: Strength = 0.1

    def explore(self, own: _Exploring, steps: Array, outputs: list[Array], now: Moment) -> Any:
        leaves = list(own.inner.choose(steps, outputs, now))
        explores = own.random.random(own.size) < strength(self.epsilon, now, "epsilon", 1)
        if explores.any():
            for i, leaf in enumerate(own.at_random.choose(steps, [], now)):
                leaves[i] = np.where(seats.by_seat(explores, leaf), leaf, leaves[i])
        return leaves


@dataclasses.dataclass(eq=False)
class Boltzmann(_Exploration):
    """Draws a legal action in proportion to `exp(value / temperature)`."""

    temperature: Strength = 1.0

    def explore(self, own: _Exploring, steps: Array, outputs: list[Array], now: Moment) -> Any:
        scores = own.inner.scores(steps, outputs)
        temperature = strength(self.temperature, now, "temperature")
        return seats.best(scores + temperature * own.random.gumbel(size=scores.shape), own.spec)


@dataclasses.dataclass(eq=False)
class GaussianNoise(_Exploration):
    """Adds normal noise of deviation `scale` to continuous actions, then clips them."""

    scale: Strength = 0.1

    def bind(self, spec: AgentSpec, size: int, random: np.random.Generator) -> Seats:
        if not any(leaf.dtype.kind == "f" for leaf in spec.action.specs):
            raise ValueError(
                "action noise needs continuous actions; use EpsilonGreedy or Boltzmann"
            )
        return super().bind(spec, size, random)

    def explore(self, own: _Exploring, steps: Array, outputs: list[Array], now: Moment) -> Any:
        leaves, scale = (
            list(own.inner.choose(steps, outputs, now)),
            strength(self.scale, now, "scale"),
        )
        for i, spec in enumerate(own.spec.action.specs):
            if spec.dtype.kind == "f":
                noise = self._noise(
                    own.noise[i], scale * own.random.normal(size=leaves[i].shape), steps
                )
                leaves[i] = seats.clipped(leaves[i] + noise, spec)
        return leaves

    def _noise(self, kept: Array, fresh: Array, steps: Array) -> Array:
        return fresh


@dataclasses.dataclass(eq=False)
class OrnsteinUhlenbeck(GaussianNoise):
    """Adds the noise `x = (1 - damping) * x + scale * normal`, from 0 in each agent's episode."""

    scale: Strength = 0.2
    damping: float = 0.15

    def _noise(self, kept: Array, fresh: Array, steps: Array) -> Array:
        acting = seats.acting(steps)
        kept[seats.starting(steps)] = 0
        kept[acting] = (1 - self.damping) * kept[acting] + fresh[acting]
        return kept
