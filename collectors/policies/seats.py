"""A policy at work: bound to seats, which are the (agent, copy) pairs that it acts for at once."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.collectors.envs.steps import ACTING, UNBOUNDED, AgentSpec, bounds
from trajectory_tools.schema.rows import FIRST
from trajectory_tools.schema.specs import Array, Layout, Spec

_DRAWN_AHEAD = 4096


class Moment(NamedTuple):
    steps: int  # Taken by the driver so far; schedules follow it.
    deterministic: bool


Graph = Callable[[list[Any], bool], list[Any]]
"""From the tensors of `Seats.inputs`, and whether to be deterministic, to a list of tensors."""


class Seats(abc.ABC):
    """Acts in two halves around the tick's one compiled call, in which `graph` runs, if any.

    `steps` holds a record for each seat. Only those that are ACTING may change a seat's state.
    """

    info = Layout(())
    graph: Graph | None = None

    def __init__(self, spec: AgentSpec, size: int, random: np.random.Generator) -> None:
        self.spec, self.size, self.random = spec, size, random

    def inputs(self, steps: Array, moment: Moment) -> list[Array]:
        return []

    @abc.abstractmethod
    def choose(self, steps: Array, outputs: list[Array], moment: Moment) -> list[Array]:
        """The leaves `[seats, ...]` of the action, then those of the info."""

    def scores(self, steps: Array, outputs: list[Array]) -> Array:
        """A value `[seats, actions]` for each discrete action; -inf for illegal ones."""
        raise ValueError("this exploration needs values to choose by: give it a Critic or an Actor")


class Policy(abc.ABC):
    @abc.abstractmethod
    def bind(self, spec: AgentSpec, size: int, random: np.random.Generator) -> Seats: ...


def acting(steps: Array) -> Array:
    return steps["live"] == ACTING  # type: ignore[no-any-return]


def starting(steps: Array) -> Array:
    return acting(steps) & (steps["kind"] == FIRST)  # type: ignore[no-any-return]


def by_seat(values: Array, like: Array) -> Array:
    """`[seats]`, shaped to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def action_count(spec: AgentSpec) -> int | None:
    """How many actions there are, if the action is one bounded integer."""
    first = spec.action.specs[0]
    if len(spec.action.specs) > 1 or first.size != 1 or first.dtype.kind not in "iu":
        return None
    return None if first.minimum is None else int(np.ptp(np.array(bounds(first), np.int64))) + 1


def best(scores: Array, spec: AgentSpec) -> list[Array]:
    """The action with the highest score."""
    (leaf,) = spec.action.specs
    chosen = scores.argmax(axis=1).reshape(-1, *leaf.shape) + leaf.minimum
    return [chosen.astype(leaf.dtype, copy=False)]


def clipped(values: Array, spec: Spec) -> Array:
    values = values.astype(spec.dtype, copy=False)
    return values if spec.minimum is None else np.clip(values, spec.minimum, spec.maximum)


class RandomSeats(Seats):
    """Uniform over the legal actions; normal where a continuous action has no bounds."""

    def __init__(self, spec: AgentSpec, size: int, random: np.random.Generator) -> None:
        super().__init__(spec, size, random)
        self._ahead = max(_DRAWN_AHEAD // (size * max(spec.action.row_bytes // 8, 1)), 1)
        self._drawn: list[tuple[Array, ...]] = []

    def choose(self, steps: Array, outputs: list[Array], moment: Moment) -> list[Array]:
        if self.spec.mask_fields:
            return self._legal(steps)
        if not self._drawn:
            self._drawn = list(zip(*map(self._draw, self.spec.action.specs)))
        return list(self._drawn.pop())

    def _draw(self, spec: Spec) -> Array:
        shape, (low, high) = (self._ahead, self.size, *spec.shape), bounds(spec)
        if spec.dtype == bool:
            return self.random.random(shape) < 0.5
        if spec.dtype.kind in "iu":
            if spec.minimum is None:
                raise ValueError("random integer actions need a spec with bounds")
            return self.random.integers(low, high, shape, spec.dtype, endpoint=True)
        low, high = low.astype(float), high.astype(float)
        closed = (abs(low) < UNBOUNDED) & (abs(high) < UNBOUNDED)
        even = self.random.uniform(np.where(closed, low, 0), np.where(closed, high, 0), shape)
        normal = self.random.normal(size=shape)
        free = np.where(
            low > -UNBOUNDED,
            low + abs(normal),
            np.where(high < UNBOUNDED, high - abs(normal), normal),
        )
        return clipped(np.where(closed, even, free), spec)

    def _legal(self, steps: Array) -> list[Array]:
        """Masks hold an entry for each value of each integer of the action, in order."""
        mask = np.hstack([steps[name].reshape(self.size, -1) for name in self.spec.mask_fields])
        scores, at, leaves = (1 + self.random.random(mask.shape)) * (mask != 0), 0, []
        for spec in self.spec.action.specs:
            if spec.dtype.kind not in "iu" or spec.minimum is None:
                leaves.append(self._draw(spec)[0])
                continue
            chosen = np.zeros((self.size, spec.size), spec.dtype)
            for i, (low, high) in enumerate(zip(*(b.ravel().tolist() for b in bounds(spec)))):
                if at < mask.shape[1]:
                    chosen[:, i] = low + scores[:, at : at + high - low + 1].argmax(axis=1)
                at += high - low + 1
            leaves.append(chosen.reshape(self.size, *spec.shape))
        if at != mask.shape[1]:
            raise ValueError(f"the action mask has {mask.shape[1]} entries for {at} action values")
        return leaves
