"""Other programs' RLDS steps as rows.

`steps` are those of many episodes, and `ends` are one past the last step of each.
"""

import collections
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from trajectory_tools.formats import episodic
from trajectory_tools.formats.format import OURS
from trajectory_tools.formats.last_rows import Evidence, LastRows, has_value
from trajectory_tools.formats.rlds.features import STANDARD_FIELDS, Steps
from trajectory_tools.schema.nests import map_leaves
from trajectory_tools.schema.rows import STARTS
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Trajectory

_NEARLY_ALL = 0.9


def episode_ends(steps: Steps, counts: Array) -> Array:
    """A record of `counts` steps is one episode, unless `is_first` or `is_last` is set inside."""
    count = int(counts.sum())
    is_last = has_value(steps.get("is_last", ()), count)
    is_last[:-1] |= has_value(steps.get("is_first", ()), count)[1:]
    is_last[np.cumsum(counts)[counts > 0] - 1] = True
    return np.flatnonzero(is_last) + 1


def _are_set(steps: Steps, rows: Array, *names: str) -> Array:
    """On which of these rows one of these fields has a value."""
    fields = [steps[name] for name in names if name in steps]
    return has_value(map_leaves(lambda leaf: leaf[rows], fields), len(rows))


def _has_float_action(steps: Steps) -> bool:
    return any(leaf.dtype.kind == "f" for leaf in tf.nest.flatten(steps.get("action", ())))


def signs_of(steps: Steps, ends: Array) -> collections.Counter[str]:
    """How many episodes show each sign of how their dataset treats last steps."""
    lasts, sizes = ends - 1, episodic.sizes_of(ends)
    is_flagged = _are_set(steps, lasts, "is_last", "is_terminal")
    is_rewarded = _are_set(steps, lasts, "reward")
    is_zero = ~_are_set(steps, lasts, "action", "reward")
    goes_on = has_value(steps.get("discount", ()), int(sizes.sum()))
    has_stopped = (sizes > 1) & ~goes_on[np.maximum(lasts - 1, 0)] & ("discount" in steps)
    # A run of zeros is no sign: some datasets mark every step after a success so.
    has_just_stopped = has_stopped & ((sizes == 2) | goes_on[np.maximum(lasts - 2, 0)])
    signs = {
        "has discounts": goes_on,  # Some datasets leave every one at zero.
        "unflagged action": ~is_flagged & ~is_zero,
        "flagged": is_flagged,
        "rewarded": is_flagged & is_rewarded,
        "acting": is_flagged & ~is_rewarded & ~is_zero,
        "zero": is_flagged & is_zero,
        "blank": is_flagged & is_zero & _has_float_action(steps),
        "after termination": is_flagged & has_just_stopped,
    }
    return collections.Counter({sign: int(shown.sum()) for sign, shown in signs.items()})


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

    def act(self, steps: Steps, ends: Array) -> Array:
        """Which episodes end on a real action."""
        lasts, are_real = ends - 1, self._evidence.verdict == "real"
        if self._told is not None:
            return np.full(len(lasts), self._told == "real")
        is_flagged = _are_set(steps, lasts, "is_last", "is_terminal")
        # Without a flag, its recording was interrupted, or the dataset flags no last step.
        acts = _are_set(steps, lasts, "action", "reward") | self._zeros_act(steps, lasts)
        return np.where(is_flagged, are_real, acts)

    def _zeros_act(self, steps: Steps, lasts: Array) -> Array | bool:
        """For last steps that have no flag, no action and no reward."""
        if self._flagged and self._evidence.verdict != "real":
            return False
        if "action" not in steps:
            return True
        if self._has_discounts:  # On a reset, EnvLogger writes a step of zeros.
            return _are_set(steps, lasts, "discount")
        return not _has_float_action(steps) and bool(self._unflagged_actions or self._flagged)


def rows_of(steps: Steps, ends: Array, end_on_actions: Array) -> tuple[Trajectory, Array]:
    """The episodes' rows, and their flags."""
    step_type, next_step_type, flags = episodic.frames(ends, end_on_actions)
    count, boundaries = len(flags), ends[~end_on_actions] - 1
    reward = map_leaves(np.array, steps.get("reward", np.full(count, np.nan, np.float32)))
    discount = map_leaves(np.array, steps.get("discount", np.ones(count, np.float32)))
    # Where last steps act, the flag says that the step's own action ended the episode.
    flagged = np.flatnonzero(has_value(steps.get("is_terminal", ()), count))
    is_own = end_on_actions[np.searchsorted(ends, flagged, "right")]
    has_previous = flags[flagged] & STARTS == 0
    terminating = np.concatenate([flagged[is_own], flagged[~is_own & has_previous] - 1])
    for leaf in tf.nest.flatten(discount):
        leaf[terminating] = 0
        leaf[boundaries] = 1
    for leaf in tf.nest.flatten(reward):
        leaf[boundaries] = np.nan_to_num(leaf[boundaries])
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
