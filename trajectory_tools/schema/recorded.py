"""The entries of `policy_info` that one policy may record and another not, in the same buffer."""

from typing import Any

from trajectory_tools.schema.specs import Layout
from trajectory_tools.schema.trajectories import Trajectory

POOL_INDEX = "pool_index"
_OPTIONAL = {"log_prob", "raw_action", "state", "value", POOL_INDEX}


def entries(layout: Layout) -> dict[str, Any]:
    """Of rows that `joined` accepts."""
    return layout.spec.policy_info if layout.under("policy_info") else {}


def joined(first: Layout, second: Layout) -> Layout | None:
    """A layout with the entries of both, unless they differ in more than such entries."""
    for layout in (first, second):
        if not isinstance(layout.spec, Trajectory) or not isinstance(entries(layout), dict):
            return None
    ours, theirs = entries(first), entries(second)
    wide = Layout(first.spec._replace(policy_info=theirs | ours))
    other = Layout(second.spec._replace(policy_info=ours | theirs))
    return wide if ours.keys() ^ theirs.keys() <= _OPTIONAL and not wide.difference(other) else None
