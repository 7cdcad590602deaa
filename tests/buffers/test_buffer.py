import gc
import threading

import numpy as np
import psutil
import pytest
import tensorflow as tf
from tf_agents.drivers import dynamic_step_driver, py_driver
from tf_agents.environments import batched_py_environment, suite_gym, tf_py_environment
from tf_agents.policies import random_py_policy, random_tf_policy
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer

import trajectory_tools as tt
from tests import twin
from tests.faults import files_mapped_in
from tests.twin import FIRST, LAST, MID, assert_same, episode, example, row, stack, whole
from trajectory_tools import datasets

GOOD = stack([row(FIRST, 1, MID)])._replace(observation={"x": np.zeros((1, 2), np.float32)})


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation": {"x": np.zeros((1, 3), "f4")}}, r"'observation/x'.*\(1, 2\).*\(1, 3\)"),
        ({"observation": {"x": np.zeros((1, 2))}}, "'observation/x'.*float32, found float64"),
        ({"observation": {"y": np.zeros((1, 2), "f4")}}, r"'observation'.*\['x'\], found \['y'\]"),
        ({"reward": np.zeros(2, "f4")}, r"'reward'.*\(1,\), found \(2,\)"),
        ({"policy_info": np.zeros(1, "f4")}, "'policy_info'"),
    ],
)
def test_a_bad_row_is_refused_by_agent_and_field(change, message, compiled):
    buffer = tt.AgentBuffers()["scout"]
    buffer.add_batch(GOOD)
    add = tf.function(buffer.add_batch) if compiled else buffer.add_batch
    with pytest.raises(ValueError, match=f"agent 'scout': field {message}"):
        add(GOOD._replace(**change))
    assert len(buffer) == 1


def test_the_number_of_lanes_changes_only_between_episodes():
    buffer = tt.ReplayBuffer()
    buffer.add_batch(stack([row(FIRST, 1, MID)]))
    with pytest.raises(ValueError, match="expected 1 rows"):
        buffer.add_batch(stack([row(MID, 2, MID)] * 2))
    buffer.add_batch(stack([row(FIRST, 3, MID)] * 2))
    assert len(buffer) == 3


def test_strided_arrays_tensors_and_strings_are_stored():
    rows = stack(episode(0, [1, 2], True))
    observation = {"x": np.arange(12.0).reshape(4, 3).T, "say": np.array(["à", "", "b\0c"])}
    buffer = tt.ReplayBuffer(capacity=4)
    for _ in range(2):
        buffer.add_episode(rows._replace(observation=observation, reward=tf.constant(rows.reward)))
    items, _ = whole(buffer, tt.Episodes())
    assert items.observation["say"].tolist() == [["à".encode(), b"", b"b\0c"]]
    assert_same(items.observation["x"][0], observation["x"])
    assert whole(buffer, tt.Windows(2, "zeros"))[0].observation["say"][0, 0] == b""


@pytest.mark.slow
def test_it_holds_what_a_uniform_buffer_holds_under_a_compiled_driver():
    env = tf_py_environment.TFPyEnvironment(
        batched_py_environment.BatchedPyEnvironment([suite_gym.load("CartPole-v1") for _ in "ab"])
    )
    policy = random_tf_policy.RandomTFPolicy(env.time_step_spec(), env.action_spec())
    theirs = TFUniformReplayBuffer(policy.trajectory_spec, 2, max_length=30)
    ours = [tt.ReplayBuffer(spec, 60) for spec in [policy.trajectory_spec] * 3 + [None]]
    observers = [buffer.add_batch for buffer in [theirs, *ours]]
    tf.function(dynamic_step_driver.DynamicStepDriver(env, policy, observers, num_steps=150).run)()
    for buffer in ours:
        assert_same(buffer.gather_all(), theirs.gather_all())
        assert_same(tf.function(buffer.gather_all)(), theirs.gather_all())
        assert tf.function(buffer.num_frames)() == buffer.num_frames() == 60
        assert tt.check(buffer) == []
    assert ours[0].data_spec == theirs.data_spec
    assert tf.function(lambda: ours[0].get_next(4, 2))()[0].observation.shape == (4, 2, 4)
    tf.function(ours[0].clear)()
    assert len(ours[0]) == 0


@pytest.mark.parametrize("batched", [False, True])
def test_it_works_under_py_driver(batched):
    env, buffer = suite_gym.load("CartPole-v1"), tt.ReplayBuffer()
    env = batched_py_environment.BatchedPyEnvironment([env]) if batched else env
    policy = random_py_policy.RandomPyPolicy(env.time_step_spec(), env.action_spec())
    observer = buffer.add_batch if batched else buffer.add_row
    py_driver.PyDriver(env, policy, [observer], max_episodes=3).run(env.reset())
    assert len(whole(buffer, tt.Episodes())[1].ids) == 3


def test_any_spec_is_one_endless_episode():
    buffer = tt.ReplayBuffer(tf.TensorSpec([], tf.int64), capacity=4)
    for i in range(6):
        buffer.add_batch(np.array([i]))
    found = buffer.as_dataset(num_steps=2, single_deterministic_pass=True)
    assert [items.numpy().tolist() for items, _ in found] == [[2, 3], [3, 4], [4, 5]]


def test_a_dataset_is_live_and_has_static_shapes():
    buffer = tt.ReplayBuffer(example().data_spec)
    dataset = buffer.as_dataset(sample_batch_size=8, num_steps=2)
    assert [s.shape for s in dataset.element_spec[1][:4]] == [[8, 2], [8], [8], [8, 2]]
    batches = iter(dataset)
    with pytest.raises(tf.errors.InvalidArgumentError, match="source is empty"):
        next(batches)
    for start in range(0, 300, 100):
        buffer.add_episode(stack(episode(start, [1], True)))
        for _ in range(5):
            assert set(next(batches)[0].observation[:, 0].numpy()) == {start}
        buffer.clear()


@pytest.mark.parametrize("how", ["add_episode", "add_batch"])
def test_batches_drawn_ahead_give_way_to_new_rows(how):
    buffer = example()
    batches = iter(datasets.sample(buffer, tt.Windows(1), 64))
    for _ in range(3):
        assert next(batches)[0].observation.numpy().max() < 500
    rows = episode(500, [1] * 99, True)
    for one in [rows] if how == "add_episode" else [[one] for one in rows]:
        getattr(buffer, how)(stack(one))
    assert min(next(batches)[0].observation.numpy().min() for _ in range(5)) >= 500


@pytest.mark.slow
def test_large_batches_gathered_in_the_background_are_repeatable_and_never_stale():
    def run():
        buffer, seen = tt.ReplayBuffer(seed=0), []
        for start in (0, 1000):
            buffer.clear()
            rows = stack(episode(start, [1] * 300, True))
            buffer.add_episode(
                rows._replace(observation=rows.observation[:, None].repeat(20_000, 1))
            )
            if not seen:
                batches = iter(datasets.sample(buffer, tt.Windows(2), 8))
            for _ in range(40):
                found = next(batches)[0].observation[:, -1, 0].numpy()
                assert (found // 1000 == start // 1000).all()
                seen += [*found, *buffer.sample(tt.Windows(1), 1)[1].ids[0]]
        return seen

    assert run() == run()


@pytest.mark.slow
def test_seeds_repeat_and_epochs_differ():
    buffer, _, _ = twin.filled(0, 100, 2, 50)

    def ids(dataset):
        return [info.ids.numpy().tolist() for _, info in dataset.take(3)]

    seeded = [datasets.sample(buffer, tt.Windows(2), 4, seed) for seed in (1, 1, 2)]
    assert ids(seeded[0]) == ids(seeded[0]) == ids(seeded[1]) != ids(seeded[2])
    shuffled = datasets.single_pass(buffer, tt.Windows(2), 4, shuffle=True, seed=1)
    assert ids(shuffled) != ids(shuffled)


def test_a_pass_skips_rows_that_are_overwritten_meanwhile():
    buffer, slow, advance = twin.filled(0, 600, 2, 300)
    before = set(slow.items(tt.Windows(3)))
    batches = iter(datasets.single_pass(buffer, tt.Windows(3), 1))
    next(batches)
    advance(200)
    rest = [item for batch in batches for item in twin.unbatch(*batch)]
    assert before & set(slow.items(tt.Windows(3))) <= {*rest} <= before


def test_memory_is_committed_as_it_fills():
    before = psutil.Process().memory_info().rss
    buffer = tt.ReplayBuffer(capacity=10_000_000)
    buffer.add_batch(GOOD._replace(observation=np.ones((1, 84, 84), np.uint8)))
    assert psutil.Process().memory_info().rss - before < 200e6


def test_a_disk_buffer_removes_its_file(tmp_path):
    buffer = example(directory=tmp_path)
    assert len(files_mapped_in(tmp_path)) == 1
    del buffer
    gc.collect()
    assert not files_mapped_in(tmp_path) and not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("priorities", [None, tt.Prioritized()])
def test_no_item_is_torn_while_another_thread_writes(priorities):
    buffer, stop = tt.ReplayBuffer(capacity=64, priorities=priorities), threading.Event()
    streams = [twin.random_stream(np.random.default_rng(i), i * 1000) for i in range(3)]

    def add():
        rows = stack([next(stream) for stream in streams])
        buffer.add_batch(rows._replace(observation=rows.observation[:, None].repeat(2000, 1)))

    def write():
        while not stop.is_set():
            add()

    def read(batches):
        for _ in range(60):
            items, info = next(batches)
            seen, mask = np.asarray(items.observation), np.asarray(info.mask)
            assert (seen == seen[..., :1]).all()
            assert (np.diff(seen[..., 0]) == mask[:, :-1]).all()
        passed.append(True)

    for _ in range(30):
        add()
    passed, view = [], tt.Windows(3)
    sources = iter(datasets.sample(buffer, view, 16)), iter(lambda: buffer.sample(view, 16), 0)
    readers = [threading.Thread(target=read, args=(batches,)) for batches in sources]
    writer = threading.Thread(target=write)
    for thread in [writer, *readers]:
        thread.start()
    for thread in readers:
        thread.join()
    stop.set()
    writer.join()
    assert len(passed) == 2
    assert buffer.store.ring.index.written > 300


def test_names_are_escaped_in_tables(tmp_path):
    buffers = tt.AgentBuffers()
    buffers["<b>"].add_batch(GOOD)
    tt.export(buffers, tmp_path)
    for shown in (buffers, buffers["<b>"], tt.Files(tmp_path)):
        assert "&lt;b&gt;" in shown._repr_html_()
        assert "<b>" not in shown._repr_html_()


def test_from_transitions():
    states, actions = {"x": np.arange(3.0)}, [1, 2, 3]
    ends = {"terminated": [0, 1, 0], "truncated": [0, 1, 1]}
    rows = tt.from_transitions(states, actions, {"x": np.arange(3.0) + 10}, **ends)
    assert rows.observation["x"].tolist() == [[0, 10], [1, 11], [2, 12]]
    assert rows.step_type.tolist() == [[FIRST, LAST]] * 3
    assert rows.discount[:, 0].tolist() == [1, 0, 1]
    assert np.isnan(rows.reward[:, 0]).all()
    assert tt.from_transitions(states, actions, states, [4, 5, 6]).reward[:, 0].tolist() == [
        4,
        5,
        6,
    ]
    with pytest.raises(ValueError, match="next_states"):
        tt.from_transitions(states, actions, {"x": np.arange(2.0)})


@pytest.mark.parametrize("length", [1, 2, 5])
def test_dummy_trajectories_are_sound(length):
    rows, buffer = tt.testing.dummy_trajectory(3, length, 7, policy_info=True), tt.ReplayBuffer()
    assert rows.observation.shape == (3, length, 7)
    for t in range(length):
        buffer.add_batch(tf.nest.map_structure(lambda leaf, t=t: leaf[:, t], rows))
    assert tt.check(buffer) == []
