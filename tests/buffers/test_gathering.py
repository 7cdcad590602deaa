"""`gather_all` gives stock agents real rows only, each with its own return."""

import warnings

import numpy as np
import optree
import pytest
import tensorflow as tf
from tf_agents import agents, networks
from tf_agents.agents.ppo import ppo_clip_agent
from tf_agents.specs import BoundedTensorSpec
from tf_agents.trajectories import time_step_spec

import trajectory_tools as tt
from tests import twin
from tests.twin import FIRST, LAST, MID, episode, row, stack
from trajectory_tools import collectors
from trajectory_tools.schema.rows import Block, unnumbered


def buffer_of(*streams):
    """Each stream has a writer of its own, so that they may differ in length."""
    buffer = tt.ReplayBuffer()
    for number, rows in enumerate(streams):
        ring, leaves = buffer.store.flatten(rows_of(rows))
        info = unnumbered(np.zeros(len(rows), int))
        buffer.store.add_block(Block(ring.layout, leaves, info, writer=str(number)))
    return buffer


def rows_of(rows):
    rows = stack(rows)
    return rows._replace(observation=np.float32(rows.observation)[:, None])


def gathered(buffer):
    return tf.nest.map_structure(np.array, buffer.gather_all())


def test_unequal_streams_stand_end_to_end_with_the_unfinished_one_last():
    buffer = tt.ReplayBuffer()
    buffer.add_batch(stack([row(FIRST, 7, MID, 5)]))
    buffer.add_episode(stack(episode(10, [1, 2], True)))
    for rows in (buffer.gather_all(), tf.function(buffer.gather_all)()):
        assert rows.step_type.numpy().tolist() == [[FIRST, MID, LAST, FIRST]]
        assert rows.reward.numpy().tolist() == [[1, 2, 0, 5]]
        assert rows.discount.numpy().tolist() == [[1, 0, 0, 1]]


def test_rows_that_are_no_trajectories_stand_end_to_end():
    buffer = tt.ReplayBuffer()
    buffer.add_episode(np.array([1, 2, 3]))
    buffer.add_batch(np.array([4]))
    assert buffer.gather_all().numpy().tolist() == [[1, 2, 3, 4]]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_run_of_steps_keeps_every_action():
    buffers = tt.AgentBuffers()
    driver = collectors.MultiAgentDriver(
        collectors.make_env("CartPole-v1", 4), None, buffers, seed=0
    )
    for steps in (200, 203, 130):
        buffers.clear()
        taken = driver.run(steps=steps).steps
        assert (gathered(buffers["agent"]).step_type != LAST).sum() == taken


def test_lines_that_cannot_be_evened_out_lose_their_front_with_a_warning():
    buffer = buffer_of(episode(10, [1] * 9, True)[:4], episode(20, [1] * 9, True)[:3])
    with pytest.warns(UserWarning, match="leaves out some actions"):
        assert gathered(buffer).observation[..., 0].tolist() == [[11, 12, 13], [20, 21, 22]]


def outlooks(lines):
    """For each action: the observations up to where stock agents stop, and if that is an end."""
    found = {}
    for line in lines:
        later, is_finished = [], False
        for one in reversed(line):
            if one.next_step_type == LAST:
                later, is_finished = [], True
            later = [int(one.observation), *later]
            if one.step_type != LAST:
                assert later[0] not in found
                found[later[0]] = later, is_finished
    return found


@pytest.mark.parametrize("seed", range(30))
def test_no_row_is_invented_and_no_return_changes(seed):
    buffer, slow, _ = twin.filled(seed, 20 + 7 * seed, 1 + seed % 4, 40, cuts=seed % 3 > 0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        rows = gathered(buffer)
    lines, width = rows.reward.shape
    found = outlooks(
        [optree.tree_map(lambda leaf: leaf[i, t], rows) for t in range(width)]  # noqa: B023
        for i in range(lines)
    )
    expected = outlooks(slow.pieces())
    assert found == {key: expected[key] for key in found}
    assert (len(found) < len(expected)) == any("leaves out" in str(w.message) for w in caught)
    held = {int(one.observation) for piece in slow.pieces() for one in piece}
    assert len(held & set(rows.observation.ravel().tolist())) == rows.observation.size


STEP = time_step_spec(tf.TensorSpec([1], tf.float32))
ACTION = BoundedTensorSpec([], tf.float32, -99, 99)
WHOLE = [episode(10, [1, 2], True), episode(20, [3, 4, 5], False) + episode(30, [6], True)]
HEADLESS = episode(40, [7, 8, 9], True)[1:]
CUT, OPEN = episode(50, [1, 2, 3, 4], True)[:3], episode(60, [5, 6, 7, 8, 9], True)[:4]


@pytest.mark.slow
def test_reinforce_fits_its_baseline_to_the_returns_of_finished_episodes_only():
    actor = networks.actor_distribution_network.ActorDistributionNetwork(STEP.observation, ACTION)
    value = networks.value_network.ValueNetwork(STEP.observation, fc_layer_params=None)
    agent = agents.ReinforceAgent(
        STEP, ACTION, actor, tf.keras.optimizers.SGD(0.0), value, value_estimation_loss_coef=1.0
    )
    for variable in value.variables:
        variable.assign(tf.zeros_like(variable))
    returns = np.array([3, 2, 12, 9, 5, 6])
    for streams in (WHOLE, [OPEN, *WHOLE], [CUT + WHOLE[1], OPEN, WHOLE[0]]):
        loss = agent.train(buffer_of(*streams).gather_all()).extra.value_estimation_loss
        assert float(loss) == pytest.approx(np.square(returns).sum() / 3)


@pytest.mark.slow
@pytest.mark.parametrize("is_recurrent", [False, True])
def test_ppo_counts_real_rows_and_finds_the_advantages_of_each_episode_alone(is_recurrent):
    actor = networks.actor_distribution_network.ActorDistributionNetwork(STEP.observation, ACTION)
    value = networks.value_network.ValueNetwork(STEP.observation, fc_layer_params=(4,))
    if is_recurrent:
        value = networks.value_rnn_network.ValueRnnNetwork(STEP.observation, lstm_size=(4,))
    agent = ppo_clip_agent.PPOClipAgent(
        STEP, ACTION, tf.keras.optimizers.SGD(0.0), actor, value, num_epochs=1, use_gae=True
    )

    def experience(*streams):
        rows = buffer_of(*streams).gather_all()
        ones = tf.ones_like(rows.reward)
        return rows._replace(policy_info={"dist_params": {"loc": ones, "scale": ones}})

    def advantages(rows):
        acts, found = rows.step_type != LAST, agent._preprocess(rows).policy_info["advantage"]
        return dict(zip(rows.observation[acts][:, 0].numpy(), found[acts].numpy()))

    alone = {}
    for rows in (WHOLE[0], WHOLE[1][:4], WHOLE[1][4:], HEADLESS, CUT, OPEN):
        alone |= advantages(experience(rows))
    together = experience(CUT + WHOLE[1], OPEN, HEADLESS, WHOLE[0])
    assert advantages(together) == pytest.approx(alone, abs=1e-4)

    rows = experience(*WHOLE, OPEN)
    agent.train(rows)
    mean = np.mean([one.observation for stream in (*WHOLE, OPEN) for one in stream])
    assert agent._observation_normalizer._count[0].numpy() == pytest.approx(13)
    assert agent._observation_normalizer._avg[0].numpy() == pytest.approx(mean)
