"""Reads the steps of our own RLDS exports back, as they are now."""

import numpy as np

from trajectory_tools.formats import episodic
from trajectory_tools.formats.format import OURS
from trajectory_tools.formats.rlds.features import FLAGS, Steps
from trajectory_tools.formats.rlds.writing import rlds_flags
from trajectory_tools.schema import metadata, nests
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.nests import Path
from trajectory_tools.schema.rows import ACTS, WRITERS_FLAGS
from trajectory_tools.schema.specs import Array, Layout


def metadata_of(found: Metadata) -> Metadata:
    """Fields that other programs see win over our string of them all."""
    visible = {name: value for name, value in found.items() if name != OURS}
    return {**metadata.from_json(found[OURS].item()), **visible}


def rows(
    layout: Layout, places: dict[int, Path], steps: Steps, ends: Array, share_records: Array
) -> tuple[list[Array], Array]:
    """The leaves and flags of episodes. Where RLDS's flags have been edited, they win over ours."""
    exported, firsts = steps[OURS]["flags"], episodic.firsts_of(ends)
    flags = exported & WRITERS_FLAGS
    leaves = [
        nests.value_at(steps, places[field]) if spec.size else spec.zeros((len(flags),))
        for field, spec in enumerate(layout.specs)
    ]
    expected = rlds_flags(exported)
    first, last, terminal = (steps.get(name, expected[name]) != 0 for name in FLAGS)
    is_moved = (first != expected["is_first"]) | (last != expected["is_last"]) | (terminal & ~last)
    are_reframed = np.logical_or.reduceat(is_moved, firsts) | (share_records & ~last[ends - 1])
    for start, stop in zip(firsts[are_reframed], ends[are_reframed]):
        episode = [leaf[start:stop] for leaf in leaves]
        flags[start:stop] = episodic.reframe(layout, episode, ends_on_action=not last[stop - 1])
        for leaf, reframed in zip(leaves, episode):
            leaf[start:stop] = reframed
    for row in np.flatnonzero(terminal != expected["is_terminal"]).tolist():
        if flags[row] & ACTS or row not in firsts:
            action = row if flags[row] & ACTS else row - 1
            for field in layout.under("discount"):
                leaves[field][action] = 0 if terminal[row] else 1
    return leaves, flags
