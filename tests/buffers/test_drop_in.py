"""What programs written for TF-Agents' buffers call, and the seeds of buffers."""

import inspect

import numpy as np
import pytest
import tensorflow as tf
from tf_agents import networks
from tf_agents.agents.ppo import ppo_clip_agent
from tf_agents.replay_buffers import replay_buffer
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.train import ppo_learner

import trajectory_tools as tt
from tests import twin
from tests.twin import assert_same, episode, example, stack
from trajectory_tools import collectors, datasets


def test_arguments_and_attributes_are_those_of_the_stock_buffer():
    ours = example()
    theirs = TFUniformReplayBuffer(ours.data_spec, 1, 10)

    def arguments(method):
        found = inspect.signature(method).parameters.values()
        return [one.name for one in found if one.kind is not one.KEYWORD_ONLY]

    for name in ("add_batch", "as_dataset", "get_next", "gather_all", "clear", "num_frames"):
        expected = arguments(getattr(replay_buffer.ReplayBuffer, name))
        assert arguments(getattr(tt.ReplayBuffer, name)) == expected
    assert len(ours.as_dataset(2, 2, None, True)) == 3
    assert (ours.device, ours.stateful_dataset) == (theirs.device, True)
    with tf.device(ours.device), tf.name_scope(ours.scope):
        ours.add_batch(items=ours.get_next(1)[0])
        ours.add_batch(rows=ours.get_next(1)[0])
    assert len(ours) == 9
    with pytest.raises(TypeError, match="single_deterministic_pass by its name"):
        ours.as_dataset(8, 2, None, 1)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 4])
def test_get_next_gives_a_tuple_of_steps_unless_time_stacked(batch_size):
    rows, info = example(seed=1).get_next(batch_size, 2)
    steps, parted = tf.function(example(seed=1).get_next)(batch_size, 2, False)
    assert len(steps) == len(parted.ids) == len(parted.mask) == 2
    assert_same(tf.nest.map_structure(lambda *both: tf.stack(both, -1), *steps), rows)
    assert np.array_equal(tf.stack(parted.ids, -1), info.ids)
    assert np.array_equal(parted.probabilities, info.probabilities)


def reward_to_go(rows):
    assert rows.reward.shape.as_list() == [None]
    return rows._replace(policy_info={"to_go": tf.cumsum(rows.reward, reverse=True)})


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "num_steps"), [(7, 4), (None, None)])
def test_sequences_are_preprocessed_before_they_are_cut_into_windows(batch_size, num_steps):
    buffer, slow, _ = twin.filled(0, 70, 3, 40)
    to_go = {
        int(one.observation): sum(later.reward for later in piece[t:])
        for piece in slow.pieces()
        for t, one in enumerate(piece)
    }
    plain = list(buffer.as_dataset(batch_size, num_steps, single_deterministic_pass=True))
    dataset = buffer.as_dataset(batch_size, num_steps, None, reward_to_go, True)
    assert len(dataset) == len(plain)
    for (items, info), expected in zip(dataset, plain, strict=True):
        assert_same((items._replace(policy_info=()), info), expected)
        assert np.ravel(items.policy_info["to_go"]).tolist() == [
            to_go[seen] for seen in np.ravel(items.observation)
        ]


def test_a_preprocessed_dataset_is_live_and_endless_and_its_padding_earns_nothing():
    buffer = tt.ReplayBuffer(example().data_spec, priorities=tt.Prioritized())
    dataset = buffer.as_dataset(8, 4, None, lambda rows: rows._replace(reward=rows.reward + 10))
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    assert dataset.element_spec == buffer.as_dataset(8, 4).element_spec
    batches = iter(dataset)
    for reward in (1, 2):
        buffer.add_episode(stack(episode(0, [reward], True)))
        assert next(batches)[0].reward.numpy().tolist() == [[10 + reward, 10, 0, 0]] * 8
        buffer.clear()


def test_preprocessing_may_not_change_the_length():
    def shorten(rows):
        return tf.nest.map_structure(lambda leaf: leaf[1:], rows)

    with pytest.raises(tf.errors.InvalidArgumentError, match="as many rows as it is given"):
        next(iter(example().as_dataset(2, 2, sequence_preprocess_fn=shorten)))


def test_merged_batches_unbatch_into_rows_with_the_weights_of_their_items():
    buffer = example(priorities=tt.Prioritized(alpha=1.0, beta=1.0), seed=0)
    buffer.update_priorities(np.arange(7), np.arange(1, 8))
    for dataset in (
        datasets.sample(buffer, tt.Rollouts(2), 4),
        datasets.single_pass(buffer, tt.Episodes(), 4),
    ):
        batches = dataset.take(1).shuffle(2).cache().repeat(2)
        (_, info), _ = batches
        merged = batches.map(lambda *batch: tf.nest.map_structure(flattened, batch))
        _, found = next(iter(merged.unbatch().batch(np.size(info.ids))))
        assert np.array_equal(found.ids, np.ravel(info.ids))
        assert np.array_equal(found.weights, np.repeat(info.weights, info.ids.shape[1]))


def flattened(leaf):
    return tf.reshape(leaf, [-1])


@pytest.mark.slow
@pytest.mark.parametrize("is_made_beforehand", [False, True])
def test_the_ppo_learner_trains_on_minibatches_of_the_newest_rows(is_made_beforehand, tmp_path):
    env = collectors.make_env("CartPole-v1", 2)
    step, action = env.time_step_spec(), env.action_spec()
    counter, small = tf.Variable(0, dtype=tf.int64), {"fc_layer_params": (4,)}
    agent = ppo_clip_agent.PPOClipAgent(
        step,
        action,
        tf.keras.optimizers.Adam(),
        networks.actor_distribution_network.ActorDistributionNetwork(
            step.observation, action, **small
        ),
        networks.value_network.ValueNetwork(step.observation, **small),
        num_epochs=1,
        compute_value_and_advantage_in_train=False,
        update_normalizers_in_train=False,
        train_step_counter=counter,
    )
    buffers = tt.AgentBuffers()
    driver = collectors.MultiAgentDriver(env, agent.collect_policy, buffers, seed=0)

    def experience():
        return buffers["agent"].as_dataset(40, 1, None, agent.preprocess_sequence)

    def rollouts():
        return datasets.sample(buffers, tt.Rollouts(1), 40)

    if is_made_beforehand:
        first, second = experience(), rollouts()
        experience, rollouts = lambda: first, lambda: second

    def note_oldest(sample, _):
        oldest.assign(tf.minimum(oldest, tf.reduce_min(sample[1].ids)))

    oldest, written = tf.Variable(0, dtype=tf.int64), 0
    learner = ppo_learner.PPOLearner(
        str(tmp_path), counter, agent, experience, rollouts, 1, 2, 8, 40, note_oldest
    )
    # In the first run each episode has a single row.
    for turn, steps in enumerate([2, 60], start=1):
        driver.run(steps=steps)
        oldest.assign(10**9)
        assert np.isfinite(learner.run().loss)
        assert written <= oldest.numpy() < written + len(buffers["agent"])
        written += len(buffers["agent"])
        assert counter.numpy() == turn * 2 * 40 // 8
        assert agent._observation_normalizer._count[0].numpy() == pytest.approx(turn * 40)
        buffers.clear()


def test_buffers_draw_alike_only_if_they_share_a_seed(tmp_path):
    rows = stack(episode(0, [1] * 99, True))

    def filled(buffer):
        buffer.add_episode(rows)
        return buffer

    tt.export(filled(tt.ReplayBuffer()), tmp_path)
    for make in (
        lambda **seed: filled(tt.ReplayBuffer(**seed)),
        lambda **seed: filled(tt.AgentBuffers(**seed)["a"]),
        lambda **seed: tt.load(tmp_path, **seed),
        lambda **seed: tt.from_arrays(rows.observation, rows.action, **seed),
    ):
        for seed in ({}, {"seed": 0}):
            first, second = (make(**seed).sample(tt.Windows(1), 32)[1].ids for _ in range(2))
            assert np.array_equal(first, second) == bool(seed)


@pytest.mark.parametrize("added", [0, 1, 3])
def test_a_stock_checkpoint_holds_no_rows_from_before_a_clear(added, tmp_path):
    rows = stack(episode(0, [1] * 12, True))
    spec = tf.nest.map_structure(lambda leaf: tf.TensorSpec((), leaf.dtype), rows)
    stock = TFUniformReplayBuffer(spec, 2, 10)
    for step in [*range(5, 12), None, *range(added)]:
        if step is None:
            stock.clear()
        else:
            stock.add_batch(tf.nest.map_structure(lambda leaf, at=step: leaf[[at, at]], rows))
    path = tf.train.Checkpoint(buffer=stock).save(tmp_path / "stock")
    ours = tt.ReplayBuffer(spec, 20)
    tf.train.Checkpoint(buffer=ours).restore(path).expect_partial()
    assert len(ours) == 2 * added
    if added:
        held = next(datasets.rows(ours, 99).as_numpy_iterator())
        assert held.observation.tolist() == list(range(added)) * 2
