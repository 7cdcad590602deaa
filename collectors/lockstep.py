"""Gives an observer what a TF-Agents driver would: one row from every copy at a time."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from trajectory_tools.collectors.envs.steps import join_records
from trajectory_tools.collectors.tf_agents_internals import clear_episode_lengths
from trajectory_tools.schema.rows import ENDS, FIRST, LAST, Block, by_lane
from trajectory_tools.schema.trajectories import Trajectory

_MOST_QUEUED = 1_000_000
Observe = Callable[[Trajectory], object]


def feed_metric(metric: Any, observe: Observe, block: Block) -> None:
    """Metrics ignore boundary rows, so a lane with no row gets one as filler, and none waits.

    A metric is not told that an episode was cut, or it would count it as finished. Instead each
    episode starts from a count of zero.
    """
    order, firsts, counts = by_lane(block)
    turns = np.arange(counts.max())[:, None]
    filler = turns >= counts
    index = order[np.where(filler, 0, firsts + turns)]
    leaves = [leaf[index] for leaf in block.leaves]  # [turns, lanes, ...]
    rows = block.layout.unflatten(leaves)
    rows.step_type[filler] = LAST
    rows.next_step_type[filler] = FIRST
    rows.reward[filler] = 0
    starting = rows.step_type == FIRST
    for turn, any_starts in enumerate(starting.any(axis=1)):
        if any_starts:
            clear_episode_lengths(metric, starting[turn])
        observe(block.layout.unflatten([leaf[turn] for leaf in leaves]))


class Lockstep:
    """Lanes advance at their own rates, so rows wait here until each lane has one.

    Every cut episode is closed by a boundary row whose `next_step_type` is LAST. The row before it
    has already been delivered, and that is the only mark at which TF-Agents ends an episode.
    """

    def __init__(self) -> None:
        self._rows: Block | None = None  # By lane: the last row delivered, then those that wait.
        self._has_delivered = False

    def add(self, agent: Hashable, observe: Observe, block: Block) -> None:
        if self._rows is not None and _can_join(self._rows, block):
            block = _joined(self._rows, block)
        else:
            self._has_delivered = False
        block = _with_cuts_closed(block)
        order, firsts, counts = by_lane(block)
        ready = int(counts.min())
        for turn in range(1 if self._has_delivered else 0, ready):
            index = order[firsts + turn]
            try:
                observe(block.layout.unflatten([leaf[index] for leaf in block.leaves]))
            except BaseException:  # The rows that wait would follow a gap, so they are dropped.
                self._rows = block.take(order[firsts + turn - 1]) if turn else None
                raise
            self._has_delivered = True
        place_in_lane = np.arange(len(order)) - firsts.repeat(counts)
        self._rows = block.take(order[place_in_lane >= ready - 1])
        if len(self._rows.row_info) > _MOST_QUEUED:
            raise ValueError(
                f"agent {agent!r}: over {_MOST_QUEUED:,} rows wait for copies in which it "
                "has none, because its observer needs one from each. Use a tt.ReplayBuffer."
            )

    def close_episodes(self, agent: Hashable, observe: Observe, boundaries: Block) -> None:
        """Adds the boundary rows of those cut episodes that are still open in their lanes."""
        if self._rows is None or not _can_join(self._rows, boundaries):
            return
        order, firsts, counts = by_lane(self._rows)
        newest = self._rows.row_info[order[(firsts + counts - 1)[counts > 0]]]
        open_episodes = newest["episode"][newest["flags"] & ENDS == 0]
        closing = boundaries.take(np.isin(boundaries.row_info["episode"], open_episodes))
        self.add(agent, observe, _as_closing(closing))


def _with_cuts_closed(block: Block) -> Block:
    """Adds a closing row wherever a lane goes on to another episode without having ended one.

    The observation that followed is lost, so the closing row repeats the last one.
    """
    order = np.argsort(block.row_info["lane"], kind="stable")
    lanes, episodes, flags = (block.row_info[name][order] for name in ("lane", "episode", "flags"))
    moves_on = (lanes[:-1] == lanes[1:]) & (episodes[:-1] != episodes[1:])
    (cuts,) = (moves_on & (flags[:-1] & ENDS == 0)).nonzero()
    if not len(cuts):
        return block
    closing = _as_closing(block.take(order[cuts]))
    added = len(order) + np.arange(len(cuts))
    return _joined(block, closing).take(np.insert(order, cuts + 1, added))


def _as_closing(block: Block) -> Block:
    """Makes the rows into closing rows, in place. The action is filler, as on any boundary row."""
    rows = block.layout.unflatten(block.leaves)
    rows.step_type[:] = LAST
    rows.next_step_type[:] = LAST
    rows.reward[:] = 0
    rows.discount[:] = 1
    block.row_info["flags"] = ENDS
    return block


def _can_join(first: Block, second: Block) -> bool:
    return first.lanes == second.lanes and first.layout.difference(second.layout) is None


def _joined(first: Block, second: Block) -> Block:
    earlier = second.layout.arranged(first.leaves, first.layout)
    leaves = [np.concatenate(pair) for pair in zip(earlier, second.leaves)]
    return second._replace(leaves=leaves, row_info=join_records([first.row_info, second.row_info]))
