"""Chunks, sequences, strides and time limits, on the manual's stream and with stock agents."""

import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests.twin import FIRST, LAST, MID, episode, example, stack, whole
from trajectory_tools import datasets


def test_chunks_of_the_example():
    chunks, info = whole(example(), tt.Chunks(2, 3))
    assert chunks.observation.tolist() == [[10, 10], [10, 11], [20, 20], [20, 21], [21, 22]]
    assert (chunks.action - 0.5).tolist() == [
        [10, 11, 11], [11, 11, 11], [20, 21, 22], [21, 22, 22], [22, 22, 22]
    ]  # fmt: skip
    assert chunks.reward.tolist() == [[1, 2, 0], [2, 0, 0], [3, 4, 5], [4, 5, 0], [5, 0, 0]]
    assert chunks.history_mask[:, 0].tolist() == [False, True, False, True, True]
    assert chunks.horizon_mask.sum(axis=1).tolist() == [2, 1, 3, 2, 1]
    assert info.ids.tolist() == [0, 1, 3, 4, 5]


def test_sequences_of_the_example():
    items, info = whole(example(), tt.Sequences(3, 1, 2))
    assert items.observation.tolist() == [[10, 10, 11, 12], [20, 20, 21, 22], [21, 22, 23, 23]]
    assert info.mask.tolist() == [[0, 1, 1, 1], [0, 1, 1, 1], [1, 1, 1, 0]]
    assert items.step_type[1].tolist() == [LAST, FIRST, MID, MID]


@pytest.mark.parametrize("terminals", [[0, 0, 0], [0, 0, 1]])
def test_a_last_action_without_a_final_observation_has_its_chunk_and_sequence(terminals):
    values = np.float32([1, 2, 3])
    buffer = tt.from_arrays(values, values, values, terminals=terminals)
    chunks, info = whole(buffer, tt.Chunks(1, 2, goal=tt.Goal("final"), returns=1))
    assert chunks.action.tolist() == [[1, 2], [2, 3], [3, 3]]
    assert chunks.reward.tolist() == [[1, 2], [2, 3], [3, 0]]
    assert (info.goal.tolist(), info.goal_distance.tolist()) == ([3, 3, 3], [2, 1, 0])
    assert info.returns.tolist() == [6, 5, 3]
    items, info = whole(buffer, tt.Sequences(2, stride=2))
    assert items.step_type.tolist() == [[FIRST, MID], [MID, LAST]]
    assert info.mask.tolist() == [[True, True], [True, False]]


def test_strided_rollouts_tile_each_stream_and_keep_their_places_as_the_ring_turns():
    buffer = tt.ReplayBuffer(capacity=30)
    rows = stack([row for start in range(0, 100, 4) for row in episode(start, [1] * 3, True)])
    for step in range(100):
        buffer.add_batch(tf.nest.map_structure(lambda leaf, at=step: leaf[[at, at]], rows))
        if step >= 4:
            starts = buffer.sample(tt.Rollouts(5, stride=5), 100)[0].observation[:, 0]
            assert set(starts) == {n for n in range(0, step - 3, 5) if n > step - 15}


def test_how_an_episode_ended_does_not_change_how_often_it_is_drawn():
    buffer = tt.ReplayBuffer()
    for number, (actions, terminated) in enumerate([(3, True), (3, False), (9, True), (9, False)]):
        buffer.add_episode(stack(episode(100 * number, [1] * actions, terminated)))
    items, info = whole(buffer, tt.Steps(6))
    assert np.bincount(items.observation[:, 0] // 100).tolist() == [3, 3, 9, 9]
    assert items.observation[3].tolist() == [100, 100, 100, 101, 102, 103]
    assert items.step_type[3].tolist() == [LAST, LAST, FIRST, MID, MID, LAST]
    assert info.mask[3].tolist() == [0, 0, 1, 1, 1, 1]
    assert items.observation[-1].tolist() == [304, 305, 306, 307, 308, 309]


def test_a_window_that_slid_back_takes_its_new_priority():
    buffer = tt.ReplayBuffer(priorities=tt.Prioritized())
    buffer.add_episode(stack(episode(0, [1] * 6, False)))
    buffer.add_episode(stack(episode(100, [1] * 2, False)))
    items, info = whole(buffer, tt.Steps(4))
    buffer.update_priorities(info.ids, items.observation[:, 0] == 1)
    assert set(buffer.sample(tt.Steps(4), 200)[0].observation[:, 0]) == {1}


@pytest.mark.slow
def test_a_stock_recurrent_agent_gets_exact_targets_at_time_limits():
    """With Q = 10 everywhere, every real step's error is 1 + 0.5 * 10 - 10."""
    from tf_agents import agents, networks, specs, trajectories

    buffer = tt.ReplayBuffer()
    for number, actions in enumerate([2, 8]):
        rows = stack(episode(100 * number, [1] * actions, False))
        seen = np.float32(rows.observation)[:, None]
        buffer.add_episode(rows._replace(observation=seen, action=np.zeros(len(seen), np.int64)))
    seen, action = tf.TensorSpec([1]), specs.BoundedTensorSpec((), tf.int64, 0, 1)
    network = networks.q_rnn_network.QRnnNetwork(seen, action, lstm_size=(3,))
    agent = agents.DqnAgent(
        trajectories.time_step_spec(seen), action, network, tf.keras.optimizers.SGD(0.0), gamma=0.5
    )
    for variable in network.variables:
        variable.assign(tf.fill(variable.shape, 10.0 * (variable.shape == [2])))
    agent.initialize()
    for view in (tt.Steps(6), tt.Sequences(4, burn_in=2)):
        ((items, info),) = datasets.single_pass(buffer, view, 100)
        has_action = (info.mask & (items.step_type != LAST)).numpy()[:, :-1]
        assert len(has_action) == 10
        np.testing.assert_allclose(agent.train(items).extra.td_error, -4 * has_action, atol=1e-5)
