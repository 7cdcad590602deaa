import dataclasses
from typing import Any, ClassVar

import numpy as np
import optree

from trajectory_tools.schema.arguments import MOST_STEPS, Padding, check_padding, whole_number
from trajectory_tools.schema.nests import walk
from trajectory_tools.schema.rows import ACTS, ENDS, LAST, TERMINAL
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import PolicyStep, TimeStep, Trajectory, Transition
from trajectory_tools.store import grids
from trajectory_tools.store.anchors import SHORTEN, Reach
from trajectory_tools.store.gather import BLANK, REPEAT, ZEROS, Span
from trajectory_tools.store.index import RowIndex
from trajectory_tools.store.native import kernel
from trajectory_tools.views import frames, returns
from trajectory_tools.views.goals import ForwardView, Hindsight
from trajectory_tools.views.view import Picks, pick, step_types_of

_ANCHOR = Span(0)
_TERMINATES_ON_ACTION = ACTS | ENDS | TERMINAL


@dataclasses.dataclass(frozen=True)
class Transitions(ForwardView[Transition]):
    """The step from each real action to the observation k steps later, as a `Transition [B]`.

    k is `n_step`, or less at an episode's end. With the rewards r and discounts d from the action
    on, `next_time_step` has::

        reward   = sum over i < k of gamma**i * d[0] * ... * d[i-1] * r[i]
        discount = gamma**(k-1) * d[0] * ... * d[k-1]

    The learner applies one more gamma: its target is `reward + gamma * discount * next_value`.

    Where rows hold the environment's infos, from `make_env(info=...)`, `action_step.info` also has
    those of the later observation, as "next_info" and "has_next_info".

    Args:
        n_step: The most steps that a transition spans.
        gamma: The learner's discount factor. It is required if `n_step` is above 1.
        history: Makes both observations a stack of their last frames, `[B, history, ...]`.
        pad: Before the episode's start, a stack has its first frame ("repeat") or "zeros".
        join_channels: Merges a stack into the last axis, as in `[B, H, W, history * C]`.
        fields: The parts of a dict observation to keep, such as `["goal", "arm/angle"]`.
        goal: A `Goal`, which adds a later observation of the episode as `info.goal`; or a
            `Hindsight`, which relabels the items.
        returns: A gamma, which adds each row's discounted return as `info.returns`. With `goal` or
            `returns`, an episode's items are drawn only once it has ended.

    Example:
        >>> buffer = tt.from_arrays([10, 11], [0, 1], rewards=[1, 2], next_observations=[11, 12])
        >>> view = tt.Transitions(n_step=2, gamma=0.5)
        >>> items, info = next(iter(datasets.single_pass(buffer, view, batch_size=2)))
        >>> items.next_time_step.reward.numpy().tolist()
        [2.0, 2.0]
    """

    n_step: int = 1
    gamma: float | None = None
    history: int | None = None
    pad: Padding = dataclasses.field(default="repeat", kw_only=True)
    join_channels: bool = dataclasses.field(default=False, kw_only=True)
    takes_hindsight: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("n_step", whole_number("n_step", self.n_step, most=MOST_STEPS))
        check_padding(self.pad)
        if self.history is not None or self.join_channels:
            self._set("history", whole_number("history", self.history, most=MOST_STEPS))
        if self.gamma is None and self.n_step > 1:
            raise ValueError("n_step > 1 needs gamma: pass the agent's, as in gamma=0.99")
        if self.gamma is not None and not 0 <= self.gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1, found {self.gamma}")

    def reach(self) -> Reach:
        return Reach(behind=(self.history or 1) - 1, ahead=self.n_step, at_end=SHORTEN)

    def needs(self) -> str:
        action = "an action" if self.history in (None, 1) else "an action with its history"
        if self.n_step == 1:
            return f"{action} and its next observation"
        return f"{action} and the observation {self.n_step} steps later, or at its episode's end"

    def grid(self, index: RowIndex, anchors: Array) -> Array:
        """The next observation's history stands in extra columns, as k differs between items."""
        frame_count = self.history or 1
        if frame_count == self.n_step == 1:
            return grids.spread(index, anchors, 0, 1)
        grid = grids.spread(index, anchors, frame_count - 1, self.n_step, spare=frame_count)
        _add_next_history(grid, frame_count, self.n_step, index.entries)
        return grid

    def time_axis(self, columns: int) -> Span:
        return _ANCHOR

    def picks(self, rows: Trajectory, time_axis: Span) -> Picks:
        if not isinstance(rows, Trajectory):
            raise TypeError(f"Transitions needs Trajectory rows, found {type(rows).__name__}")
        behind = self.reach().behind
        next_first = 1 if (behind, self.n_step) == (0, 1) else self.n_step + 1
        padding = BLANK if self.pad == "zeros" and behind else REPEAT
        steps_taken = Span(0, self.n_step) if self.n_step > 1 else _ANCHOR
        outcome = Span(next_first + behind)
        info = pick(rows.policy_info, _ANCHOR)
        if _holds_infos(rows.policy_info):
            info["next_info"] = pick(rows.policy_info["info"], outcome)
            info["has_next_info"] = pick(rows.policy_info["has_info"], outcome)
        return Transition(
            TimeStep(
                step_type=pick(rows.step_type, _ANCHOR),
                reward=pick(rows.reward, _ANCHOR, ZEROS),
                discount=pick(rows.discount, _ANCHOR, ZEROS),
                observation=pick(rows.observation, Span(-behind, self.history), padding),
            ),
            PolicyStep(pick(rows.action, _ANCHOR), (), info),
            TimeStep(
                step_type=pick(rows.step_type, outcome),
                reward=pick(rows.reward, steps_taken),
                discount=pick(rows.discount, steps_taken),
                observation=pick(rows.observation, Span(next_first, self.history), padding),
            ),
        )

    def relabel(
        self,
        items: Transition,
        picked: tuple[Any, Any],
        distances: Array,
        index: RowIndex,
        grid: Array,
    ) -> None:
        """Applies its `Hindsight`, before `finish`. An item with no goal gets the distance 0."""
        assert isinstance(self.goal, Hindsight)
        history = self.history or 1
        if index.has_real_ends:  # What such an action achieved is not known.
            actions = grid[:, history - 1 : history - 1 + self.n_step]
            flags = index.at(grids.rows_of(actions))["flags"]
            distances[((flags & ENDS != 0) & (actions >= 0)).any(axis=1)] = 0
        has_frame = None
        if self.pad == "zeros" and history > 1:
            has_frame = np.stack([grid[:, :history], grid[:, -history:]]) >= 0
        self.goal.relabel(items, picked, distances > 0, has_frame)

    def finish(self, items: Transition, index: RowIndex, grid: Array) -> Transition:
        has_real_ends = index.has_real_ends
        if self.n_step == 1 and not self.join_channels and not has_real_ends:
            return items
        step, action, next_step = items
        anchor = (self.history or 1) - 1
        if has_real_ends:
            step.step_type[:] = step_types_of(index.at(grids.rows_of(grid[:, anchor]))["flags"])
            reached = index.at(grids.rows_of(grid[:, -1]))["flags"]
            is_past_end = (grid[:, anchor + self.n_step] < 0) & (reached & TERMINAL != 0)
            next_step.step_type[:] = np.where(is_past_end, LAST, step_types_of(reached))
            if _holds_infos(action.info):
                ends_on_action = reached & (ACTS | ENDS) == ACTS | ENDS
                _clear_next_infos(action.info, ends_on_action & (grid[:, anchor + self.n_step] < 0))
        if self.n_step > 1:
            reward, discount = returns.fold(
                next_step.reward, next_step.discount, grid, anchor, float(self.gamma or 0)
            )
            next_step = TimeStep(next_step.step_type, reward, discount, next_step.observation)
        if self.join_channels:
            step, next_step = _with_joined_channels(step), _with_joined_channels(next_step)
        return Transition(step, action, next_step)


def _holds_infos(policy_info: Any) -> bool:
    return isinstance(policy_info, dict) and "info" in policy_info and "has_info" in policy_info


def _clear_next_infos(info: dict[str, Any], has_no_outcome: Array) -> None:
    for _, leaf in walk((info["next_info"], info["has_next_info"])):
        leaf[has_no_outcome] = 0


def _with_joined_channels(step: TimeStep) -> TimeStep:
    return step._replace(observation=optree.tree_map(frames.join_channels, step.observation))


@kernel
def _add_next_history(grid: Array, history: int, steps: int, entries: Array) -> None:
    """Finishes a grid of `history` columns, `steps` more, and `history` spare ones.

    The spare columns get the history of the furthest row reached. That row's own action is not
    part of the transition, so it becomes padding, unless the episode terminates on it.
    """
    for i in range(len(grid)):
        reached = history - 1
        while reached < history - 1 + steps and grid[i, reached + 1] >= 0:
            reached += 1
        for j in range(history):
            grid[i, history + steps + j] = grid[i, reached - history + 1 + j]
        if reached < history - 1 + steps:
            flags = entries[grid[i, reached] % len(entries)].flags
            if flags & _TERMINATES_ON_ACTION != _TERMINATES_ON_ACTION:
                grid[i, reached] = ~grid[i, reached]
