"""A policy at work: bound to a batch of streams, each of which is one agent in one copy."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.collectors.envs.steps import ACTING, AgentSpec, bounds
from trajectory_tools.schema.rows import FIRST
from trajectory_tools.schema.specs import Array, Layout, Spec


class ActingContext(NamedTuple):
    steps: int  # Taken by the driver so far; schedules follow it.
    deterministic: bool


Graph = Callable[[list[Any], bool], list[Any]]
"""From the tensors of `BoundPolicy.inputs`, and whether to be deterministic, to tensors."""


class BoundPolicy(abc.ABC):
    """Acts in two halves around the tick's one compiled call, in which `graph` runs, if any.

    `steps` holds a record for each stream. Only those that are ACTING may change a stream's state.
    """

    info = Layout(())
    graph: Graph | None = None

    def __init__(self, spec: AgentSpec, size: int, random: np.random.Generator) -> None:
        self.spec, self.size, self.random = spec, size, random

    def inputs(self, steps: Array, context: ActingContext) -> list[Array]:
        return []

    @abc.abstractmethod
    def choose(self, steps: Array, outputs: list[Array], context: ActingContext) -> list[Array]:
        """The leaves `[streams, ...]` of the action, then those of the info."""

    def scores(self, steps: Array, outputs: list[Array]) -> Array:
        """A value `[streams, actions]` for each discrete action; -inf for illegal ones."""
        raise ValueError("this exploration needs values to choose by: give it a Critic or an Actor")


class Policy(abc.ABC):
    @abc.abstractmethod
    def bind(self, spec: AgentSpec, size: int, random: np.random.Generator) -> BoundPolicy: ...


def acting(steps: Array) -> Array:
    return steps["status"] == ACTING  # type: ignore[no-any-return]


def starting(steps: Array) -> Array:
    return acting(steps) & (steps["step_type"] == FIRST)  # type: ignore[no-any-return]


def by_stream(values: Array, like: Array) -> Array:
    """`[streams]`, shaped to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def action_count(spec: AgentSpec) -> int | None:
    """How many actions there are, if the action is one bounded integer."""
    first = spec.action.specs[0]
    if len(spec.action.specs) > 1 or first.size != 1 or first.dtype.kind not in "iu":
        return None
    if first.minimum is None:
        return None
    low, high = bounds(first)
    return int(high.item()) - int(low.item()) + 1


def best(scores: Array, spec: AgentSpec) -> list[Array]:
    """The action with the highest score."""
    (leaf,) = spec.action.specs
    chosen = scores.argmax(axis=1).reshape(-1, *leaf.shape) + leaf.minimum
    return [chosen.astype(leaf.dtype, copy=False)]


def clipped(values: Array, spec: Spec) -> Array:
    values = values.astype(spec.dtype, copy=False)
    return values if spec.minimum is None else np.clip(values, spec.minimum, spec.maximum)
