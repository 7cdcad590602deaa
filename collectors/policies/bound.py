"""A policy at work: bound to a batch of streams, each of which is one agent in one copy."""

import abc
import copy
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.collectors.envs.steps import ACTING, AgentSpec
from trajectory_tools.collectors.policies.distributions import Categorical
from trajectory_tools.schema.rows import FIRST
from trajectory_tools.schema.specs import Array, Layout, Spec


class ActingContext(NamedTuple):
    steps: int  # Taken by the driver so far; schedules follow it.
    deterministic: bool


Graph = Callable[[list[Any], bool], list[Any]]
"""From the tensors of `BoundPolicy.inputs`, and whether to be deterministic, to tensors."""


class BoundPolicy(abc.ABC):
    """Acts in two halves around the tick's compiled call, in which `graph` runs, if any.

    `steps` holds a record for each stream. Only those that are ACTING may change a stream's state.
    """

    info = Layout(())
    graph: Graph | None = None
    traced: object = None  # The user's object that `graph` calls.
    is_baseline = False  # It acts at random by its nature, in a deterministic run too.
    is_always_random = False  # Its deterministic graph was found to draw random numbers.

    def __init__(self, spec: AgentSpec, size: int, random: np.random.Generator) -> None:
        self.spec, self.size, self.random = spec, size, random

    def inputs(self, steps: Array, context: ActingContext) -> list[Array]:
        return []

    @abc.abstractmethod
    def choose(self, steps: Array, outputs: list[Array], context: ActingContext) -> list[Array]:
        """The leaves `[streams, ...]` of the action, then those of the info."""

    def categoricals(self) -> list[Categorical]:
        """The values or logits behind the last choice, for each leaf of the action."""
        raise ValueError("this exploration needs values to choose by: give it a Critic or an Actor")

    def log_prob(self, steps: Array, action: list[Array]) -> Array:
        """How likely the last choice was to be this raw action. NaN if that is not known."""
        return np.full(self.size, np.nan)

    def sibling(self) -> "BoundPolicy":
        """The same policy for as many streams again. The trace of this one's graph serves it."""
        return copy.copy(self)

    def restart(self) -> None:  # noqa: B027
        """Forgets what it has drawn ahead, as its generator has been seeded again."""


class Policy(abc.ABC):
    @abc.abstractmethod
    def bind(self, spec: AgentSpec, size: int, random: np.random.Generator) -> BoundPolicy: ...

    def identity(self) -> Hashable:
        """Equal for policies that one trace can serve."""
        return id(self)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "policy" and name in vars(self):
            raise AttributeError("a driver would not see this. Use driver.set_policy.")
        super().__setattr__(name, value)


def identity(policy: object) -> Hashable:
    return policy.identity() if isinstance(policy, Policy) else id(policy)


def acting(steps: Array) -> Array:
    return steps["status"] == ACTING  # type: ignore[no-any-return]


def starting(steps: Array) -> Array:
    return acting(steps) & (steps["step_type"] == FIRST)  # type: ignore[no-any-return]


def by_stream(values: Array, like: Array) -> Array:
    """`[streams]`, shaped to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def action_count(spec: AgentSpec) -> int | None:
    """How many actions there are, if the action is one bounded integer."""
    counts = spec.value_counts
    return counts[0][0] if len(counts) == 1 and len(counts[0]) == 1 else None


def clipped(values: Array, spec: Spec) -> Array:
    values = values.astype(spec.dtype, copy=False)
    return values if spec.minimum is None else np.clip(values, spec.minimum, spec.maximum)


def within_bounds(raw: list[Array], spec: AgentSpec) -> list[Array]:
    """The leaves of an action, with the continuous ones clipped."""
    return [
        clipped(values, leaf) if leaf.dtype.kind == "f" else values
        for values, leaf in zip(raw, spec.action.specs)
    ]
