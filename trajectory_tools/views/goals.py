"""Goals and returns: what an item can be told of the rest of its episode."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import optree
from numpy.typing import ArrayLike

from trajectory_tools.schema import nests
from trajectory_tools.schema.arguments import field_names
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.schema.trajectories import Transition
from trajectory_tools.store.gather import Span
from trajectory_tools.store.native import address, copy, kernel
from trajectory_tools.views.view import Items, View, observed_fields, pick


@dataclasses.dataclass(frozen=True)
class Goal:
    """For a view's `goal=`: gives each item a later observation of its episode.

    The observation is `info.goal`, and `info.goal_distance` counts the steps to it from the action
    that the item is for. If no observation follows that action, the goal is its own.

    Args:
        strategy: "future" draws evenly from the later observations, the final one included. "final"
            takes the last.
        fields: The parts of a dict observation that the goal has. By default, the view's.
    """

    strategy: Literal["future", "final"] = "future"
    fields: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.strategy not in ("future", "final"):
            raise ValueError(f'a goal must be "future" or "final", found {self.strategy!r}')
        object.__setattr__(self, "fields", field_names(self.fields))


@dataclasses.dataclass(frozen=True)
class Hindsight:
    """For `Transitions(goal=...)`: hindsight experience replay, on dict observations.

    In a relabelled item, the desired goal of both observations becomes a goal that was achieved
    later in the episode, and the reward is computed again. Discounts stay as they were.
    `info.goal_distance` is 0 for the other items.

    Args:
        reward_function: Takes NumPy batches of the goals that the actions achieved and of the
            desired ones, and returns a reward for each pair. If it needs a third argument, as
            Gymnasium-Robotics' `compute_reward` does, it gets an empty dict.
        share: The chance that an item is relabelled, from 0 to 1.
        achieved: The observation's key for the achieved goal.
        desired: The observation's key for the desired goal.
    """

    reward_function: Callable[..., ArrayLike]
    share: float = 0.8
    achieved: str = "achieved_goal"
    desired: str = "desired_goal"

    def __post_init__(self) -> None:
        if not callable(self.reward_function):
            raise TypeError(
                f"expected a function of the achieved and the desired goals, found "
                f"{self.reward_function!r}"
            )
        if not 0 <= self.share <= 1:
            raise ValueError(f"share must be from 0 to 1, found {self.share}")

    @functools.cached_property
    def _desired_path(self) -> tuple[str, ...]:
        return tuple(self.desired.split("/"))

    @functools.cached_property
    def _more_arguments(self) -> tuple[dict[str, Any], ...]:
        try:
            inspect.signature(self.reward_function).bind(None, None)
        except TypeError:
            return ({},)
        except ValueError:  # A compiled function that has no signature.
            pass
        return ()

    def picks(self, layout: Layout, goal: Span, steps: int) -> tuple[Any, Any]:
        """The goal that was achieved later, and those after each of the item's actions."""
        achieved, desired = (
            nests.value_at(observed_fields(layout, [name]), tuple(name.split("/")))
            for name in (self.achieved, self.desired)
        )
        specs = [
            nests.map_leaves(lambda field: str(layout.specs[field]), fields)
            for fields in (achieved, desired)
        ]
        if specs[0] != specs[1]:
            raise ValueError(
                f"{self.achieved!r} is {specs[0]} and {self.desired!r} is {specs[1]}, so one "
                "cannot stand for the other. Give them one spec."
            )
        if len(layout.under("reward")) != 1:
            raise ValueError("Hindsight needs rewards that are one array, and not a nest")
        return pick(achieved, goal), pick(achieved, Span(1, steps if steps > 1 else None))

    def relabel(
        self, items: Transition, picked: tuple[Any, Any], is_chosen: Array, has_frame: Array | None
    ) -> None:
        """`has_frame` is false on the zeros that pad the two histories, `[2, B, history]`."""
        goals, achieved = picked
        if not len(is_chosen):
            return
        for side, step in enumerate((items.time_step, items.next_time_step)):
            where = is_chosen if has_frame is None else is_chosen[:, None] & has_frame[side]
            desired = nests.value_at(step.observation, self._desired_path)
            if isinstance(desired, np.ndarray):
                _put(desired, goals, where)
            else:
                optree.tree_map_(functools.partial(_put, where=where), desired, goals)
        self._reward_again(items.next_time_step.reward, achieved, goals, is_chosen)

    def _reward_again(self, rewards: Array, achieved: Any, goals: Any, is_chosen: Array) -> None:
        expected = rewards.shape
        if _rank(achieved) > _rank(goals):  # Each of n steps has a reward.
            steps, expected = expected[1], (expected[0] * expected[1], *expected[2:])
            achieved = optree.tree_map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), achieved)
            goals = optree.tree_map(lambda leaf: leaf.repeat(steps, axis=0), goals)
        found = np.asarray(self.reward_function(achieved, goals, *self._more_arguments))
        if found.shape != expected:
            raise ValueError(
                f"the reward function must give one reward for each of {expected[0]} pairs of "
                f"goals, of shape {expected}, found {found.shape}. Reduce over the last axis only."
            )
        if found.dtype.kind == "f" and rewards.dtype.kind in "biu":
            raise ValueError(
                f"the reward function gives {found.dtype}, and rewards are {rewards.dtype}"
            )
        _put(rewards, found.reshape(rewards.shape).astype(rewards.dtype, copy=False), is_chosen)


def _rank(nest: Any) -> int:
    return (nest if isinstance(nest, np.ndarray) else optree.tree_leaves(nest)[0]).ndim


def _put(target: Array, values: Array, where: Array) -> None:
    """Sets lines of `[B, ...]`, or all frames of lines of `[B, history, ...]`."""
    if target.dtype.hasobject:
        lines = values[:, None] if target.ndim > values.ndim else values
        target[where] = np.broadcast_to(lines, target.shape)[where]
    elif target.size:
        _put_bytes(
            target.reshape(-1).view(np.uint8), values.tobytes(), where.reshape(len(where), -1)
        )


@kernel
def _put_bytes(target: Array, values: bytes, where: Array) -> None:
    source, size = np.frombuffer(values, np.uint8), len(values) // len(where)
    frames = len(target) // len(values)
    for line in range(len(where)):
        for frame in range(frames):
            if where[line, min(frame, where.shape[1] - 1)]:
                at = (line * frames + frame) * size
                copy(address(target) + at, address(source) + line * size, size)


@dataclasses.dataclass(frozen=True)
class ForwardView(View[Items]):
    """A view that can take a `goal`, and `returns=gamma` for `info.returns`.

    With either, an episode's items are drawn once it has ended.
    """

    goal: Goal | Hindsight | None = dataclasses.field(default=None, kw_only=True, repr=False)
    returns: float | None = dataclasses.field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.goal, Goal | Hindsight | None):
            raise TypeError(
                f'goal must be a tt.Goal("future") or a tt.Hindsight, found {self.goal!r}'
            )
        if isinstance(self.goal, Hindsight) and not self.takes_hindsight:
            raise ValueError(
                f"Hindsight relabels Transitions. Give {type(self).__name__} a tt.Goal."
            )
        if self.returns is not None:
            if isinstance(self.goal, Hindsight):
                raise ValueError(
                    "returns would be those of the goal that Hindsight replaces. Use one."
                )
            if isinstance(self.returns, bool) or not 0 <= self.returns <= 1:
                raise ValueError(f"returns must be a gamma from 0 to 1, found {self.returns}")
            self._set("returns", float(self.returns))

    takes_hindsight: ClassVar[bool] = False

    @property
    def waits_for_end(self) -> bool:
        return self.goal is not None or self.returns is not None

    @property
    def needed_fields(self) -> Sequence[str] | None:
        if self.fields is None or self.goal is None:
            return self.fields
        if isinstance(self.goal, Hindsight):
            return (*self.fields, self.goal.achieved)
        return (*self.fields, *(self.goal.fields or ()))
