"""The entries of `policy_info` that one policy may record and another not, in the same buffer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trajectory_tools.schema.rows import Block
from trajectory_tools.schema.specs import Array, Layout, Spec
from trajectory_tools.schema.trajectories import Trajectory

POOL_INDEX = "pool_index"
_OPTIONAL = {"log_prob", "raw_action", "state", "value", POOL_INDEX}


def _entries(layout: Layout) -> dict[str, Any]:
    """Of rows that `joined` accepts."""
    return layout.spec.policy_info if layout.under("policy_info") else {}


def joined(first: Layout, second: Layout) -> Layout | None:
    """A layout with the entries of both, unless they differ in more than such entries."""
    for layout in (first, second):
        if not isinstance(layout.spec, Trajectory) or not isinstance(_entries(layout), dict):
            return None
    ours, theirs = _entries(first), _entries(second)
    wide = Layout(first.spec._replace(policy_info=theirs | ours))
    other = Layout(second.spec._replace(policy_info=ours | theirs))
    return wide if ours.keys() ^ theirs.keys() <= _OPTIONAL and not wide.difference(other) else None


def stand_in(
    key: str, specs: list[Spec], action: list[Array], log_prob: Callable[[], Array]
) -> list[Array]:
    """An entry for the rows of a policy that does not report it."""
    if key == "raw_action":
        return action
    if key == "log_prob":
        return [log_prob().astype(specs[0].dtype)]
    filler = -1 if key == POOL_INDEX else 0
    return [np.full((len(action[0]), *spec.shape), filler, spec.dtype) for spec in specs]


def stand_ins(
    rows: Block, narrow: Layout, wide: Layout, log_prob: Callable[[], Array]
) -> dict[str, Array]:
    """By name, the fields that `wide` has and `narrow` lacks. Of the rows it needs the actions."""
    action = [rows.leaves[field] for field in rows.layout.under("action")]
    found: dict[str, Array] = {}
    for key in _entries(wide).keys() - _entries(narrow).keys():
        fields = wide.under("policy_info", key)
        values = stand_in(key, [wide.specs[field] for field in fields], action, log_prob)
        found |= {wide.names[field]: value for field, value in zip(fields, values)}
    return found
