"""Other programs' RLDS steps as rows."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.formats import episodic
from trajectory_tools.formats.format import OURS
from trajectory_tools.formats.last_rows import Evidence, LastRows, has_value
from trajectory_tools.formats.rlds.features import STANDARD_FIELDS, Steps
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Trajectory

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


def signs_of(steps: Steps) -> Iterator[str]:
    """What an episode shows of how its dataset treats last steps."""
    if has_value(steps.get("discount", ()), length(steps)).any():
        yield "has discounts"  # Some datasets leave every one at zero.
    is_zero = not _is_set(steps, "action", "reward")
    if not _is_set(steps, "is_last", "is_terminal"):
        if not is_zero:
            yield "unflagged action"
        return
    yield "flagged"
    if _is_set(steps, "reward"):
        yield "rewarded"
    elif not is_zero:
        yield "acting"
    else:
        yield "zero"
        if _has_float_action(steps):
            yield "blank"
    if "discount" in steps and length(steps) > 1 and not _is_set(steps, "discount", row=-2):
        # A run of zeros is no sign: some datasets mark every step after a success so.
        if length(steps) == 2 or _is_set(steps, "discount", row=-3):
            yield "after termination"


class LastSteps:
    """Decides whether last steps are filler or hold a real action, from the signs of them all."""

    def __init__(self, told: LastRows | None, signs: Mapping[str, int], path: str) -> None:
        counts = collections.Counter(signs)
        self._told, self._has_discounts = told, counts["has discounts"] > 0
        self._flagged, self._unflagged_actions = counts["flagged"], counts["unflagged action"]
        are_all_zero = counts["zero"] >= _NEARLY_ALL * self._flagged  # A discrete one is often 0.
        self._evidence = Evidence(
            after_termination=counts["after termination"] if self._has_discounts else 0,
            blank=counts["zero" if are_all_zero else "blank"],
            rewarded=counts["rewarded"],
            acting=counts["acting"],
        )
        if told is None:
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
