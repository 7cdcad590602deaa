"""Work that must not be repeated. It is counted, and not timed."""

from unittest import mock

import numpy as np

import trajectory_tools as tt
from tests.twin import episode, example, stack
from trajectory_tools import collectors
from trajectory_tools.store import anchors, index


def test_many_views_in_rotation_keep_their_indexes():
    buffer, views = example(), [tt.Windows(length) for length in range(1, 200)]
    with mock.patch.object(anchors, "_judge", wraps=anchors._judge) as judge:
        for view in views * 3:
            buffer.sample(view, 1)
    assert judge.call_count == len(views)


def test_rare_anchors_are_drawn_evenly_without_a_pass_over_the_rows():
    buffer = tt.ReplayBuffer(capacity=1000, seed=0)
    with mock.patch.object(anchors.Anchors, "ids", side_effect=AssertionError):
        for number in range(12):
            buffer.add_episode(stack(episode(1000 * number, [1] * 199, True)))
            firsts = buffer.sample(tt.Episodes(), 1000)[0].observation[:, 0] // 1000
            found, counts = np.unique(firsts, return_counts=True)
            assert found.tolist() == list(range(max(number - 4, 0), number + 1))
            assert counts.min() > 0.7 * counts.mean()


def test_lanes_whose_rows_have_gone_are_not_visited():
    buffer = tt.ReplayBuffer(capacity=30)
    for seed in range(20):
        collectors.MultiAgentDriver("CartPole-v1", None, {"agent": buffer}, seed=seed).run(steps=7)
        buffer.sample(tt.Windows(3), 1)
    rows, visited = buffer.store.ring.index, 0
    lane = rows.counters[index.ORPHANED]
    while lane != index.NONE:
        visited, lane = visited + 1, rows.lanes["next_orphaned"][lane]
    assert (rows.lane_count, visited) == (20, 1)
