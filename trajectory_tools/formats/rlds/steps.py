"""Other programs' RLDS steps as rows."""

from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.formats import episodic
from trajectory_tools.formats.format import OURS
from trajectory_tools.formats.last_rows import Evidence, LastRows, has_value
from trajectory_tools.formats.rlds.features import Steps
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Trajectory

FLAGS = ("is_first", "is_last", "is_terminal")
STANDARD_FIELDS = {*FLAGS, "observation", "action", "reward", "discount"}
_NEARLY_ALL = 0.9


def length(steps: Steps) -> int:
    return len(tf.nest.flatten(steps)[0])


def episodes_in(steps: Steps) -> list[Steps]:
    """A record is one episode, unless `is_first` or `is_last` is set inside it."""
    count = length(steps)
    starts = has_value(steps.get("is_first", ()), count)[1:]
    starts |= has_value(steps.get("is_last", ()), count)[:-1]
    if not starts.any():
        return [steps] if count else []
    edges = [0, *(np.flatnonzero(starts) + 1).tolist(), count]
    return [_part(steps, slice(start, stop)) for start, stop in zip(edges, edges[1:])]


def _part(steps: Any, rows: slice) -> Any:
    return map_leaves(lambda leaf: leaf[rows], steps)


def _is_set(steps: Steps, *names: str, row: int = -1) -> bool:
    """Whether one of these fields has a value on that row."""
    rows = slice(row, row + 1 or None)
    return bool(has_value(_part([steps[name] for name in names if name in steps], rows), 1)[0])


def _has_float_action(steps: Steps) -> bool:
    return any(leaf.dtype.kind == "f" for leaf in tf.nest.flatten(steps.get("action", ())))


class LastSteps:
    """Decides whether last steps are filler or hold a real action, once it has seen them all."""

    def __init__(self, told: LastRows | None) -> None:
        self._told, self._evidence = told, Evidence()
        self._flagged = self._flagged_zeros = self._unflagged_actions = 0
        self._has_discounts = False  # Some datasets leave every one at zero.

    def add(self, steps: Steps) -> None:
        self._has_discounts |= bool(has_value(steps.get("discount", ()), length(steps)).any())
        is_zero = not _is_set(steps, "action", "reward")
        if not _is_set(steps, "is_last", "is_terminal"):
            if not is_zero:
                self._unflagged_actions += 1
            return
        self._flagged += 1
        if _is_set(steps, "reward"):
            self._evidence.rewarded += 1
        elif not is_zero:
            self._evidence.acting += 1
        else:
            self._flagged_zeros += 1
            if _has_float_action(steps):
                self._evidence.blank += 1
        if "discount" in steps and length(steps) > 1 and not _is_set(steps, "discount", row=-2):
            # A run of zeros is no sign: some datasets mark every step after a success so.
            if length(steps) == 2 or _is_set(steps, "discount", row=-3):
                self._evidence.after_termination += 1

    def decide(self, path: str) -> None:
        if not self._has_discounts:
            self._evidence.after_termination = 0
        if self._flagged_zeros >= _NEARLY_ALL * self._flagged:  # A discrete action is often 0.
            self._evidence.blank = self._flagged_zeros
        if self._told is None:
            self._evidence.refuse_if_mixed(path)

    def acts(self, steps: Steps) -> bool:
        if self._told is not None:
            return self._told == "real"
        verdict = self._evidence.verdict
        if _is_set(steps, "is_last", "is_terminal"):
            return verdict == "real"
        # Its recording was interrupted, or the dataset flags no last step.
        if _is_set(steps, "action", "reward"):
            return True
        if self._flagged and verdict != "real":
            return False
        if "action" not in steps:
            return True
        if self._has_discounts:
            return _is_set(steps, "discount")  # On a reset, EnvLogger writes a step of zeros.
        return not _has_float_action(steps) and bool(self._unflagged_actions or self._flagged)


def rows_of(steps: Steps, ends_on_action: bool) -> tuple[Trajectory, Array]:
    """An episode's rows, and their flags."""
    count = length(steps)
    step_type, next_step_type, flags = episodic.frame(count, ends_on_action)
    reward = map_leaves(np.array, steps.get("reward", np.full(count, np.nan, np.float32)))
    discount = map_leaves(np.array, steps.get("discount", np.ones(count, np.float32)))
    # Where last steps act, the flag says that the step's own action ended the episode.
    terminating = np.flatnonzero(steps.get("is_terminal", ()))
    if not ends_on_action:
        terminating = terminating[terminating > 0] - 1
    for leaf in tf.nest.flatten(discount):
        leaf[terminating] = 0
        if not ends_on_action:
            leaf[-1:] = 1
    if not ends_on_action:
        for leaf in tf.nest.flatten(reward):
            leaf[-1:] = np.nan_to_num(leaf[-1:])
    extras = {name: value for name, value in steps.items() if name not in {OURS, *STANDARD_FIELDS}}
    rows = Trajectory(
        step_type=step_type,
        observation=steps.get("observation", ()),
        action=steps.get("action", ()),
        policy_info=extras or (),
        next_step_type=next_step_type,
        reward=reward,
        discount=discount,
    )
    return rows, flags
