import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import tensorflow as tf
from mpe2 import simple_spread_v4
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.utils import common

import trajectory_tools as tt
from tests import twin
from tests.twin import FIRST, MID, assert_same, episode, example, row, stack, whole
from trajectory_tools import collectors


def alone(buffer, fresh, folder):
    buffer.save(folder / "buffer.zip")
    fresh.restore(folder / "buffer.zip")


def in_checkpoint(buffer, fresh, folder):
    def checkpoint(own):
        module = tf.Module()
        module.nested = {"buffer": own}
        return tf.train.Checkpoint(module=module, step=tf.Variable(3))

    checkpoint(fresh).restore(checkpoint(buffer).save(str(folder / "c"))).assert_consumed()


def in_checkpointer(buffer, fresh, folder):
    saver = common.Checkpointer(str(folder), max_to_keep=1, buffer=buffer)
    saver.save(1)
    saver.save(2)
    assert all(name == "checkpoint" or name.startswith("ckpt-2.") for name in os.listdir(folder))
    common.Checkpointer(str(folder), buffer=fresh)


ROUTES = pytest.mark.parametrize("route", [alone, in_checkpoint, in_checkpointer])


@ROUTES
@pytest.mark.parametrize("disk", [False, True])
def test_a_restored_buffer_gives_the_same_samples(route, disk, tmp_path_factory):
    def options():
        folder = tmp_path_factory.mktemp("rows") if disk else None
        return {"priorities": tt.Prioritized(), "directory": folder}

    buffer, _, _ = twin.filled(0, 50, 3, 41, **options())
    buffer.update_priorities(buffer.sample(tt.Windows(3), 20)[1].ids, np.arange(20.0))
    fresh = tt.ReplayBuffer(capacity=50, seed=9, **options())
    route(buffer, fresh, tmp_path_factory.mktemp("save"))
    for view in (tt.Windows(3), tt.Transitions(2, 0.5), tt.Episodes(), tt.Rollouts(4)):
        assert_same(fresh.sample(view, 40), buffer.sample(view, 40))
        for own in (buffer, fresh):
            own.add_episode(stack(episode(77, [1], True)))


@ROUTES
def test_agent_buffers_keep_their_joint_samples(route, tmp_path):
    buffers, fresh = tt.AgentBuffers(100), tt.AgentBuffers(100)
    collectors.MultiAgentDriver(
        collectors.make_env(simple_spread_v4, 2), None, buffers, seed=0
    ).run(120)
    route(buffers, fresh, tmp_path)
    assert list(fresh) == list(buffers)
    assert_same(*(own.sample(tt.Transitions(), 9, aligned=True) for own in (fresh, buffers)))


@ROUTES
def test_strings_survive(route, tmp_path):
    buffer, fresh = tt.ReplayBuffer(capacity=5), tt.ReplayBuffer(capacity=5)
    for _ in range(3):
        buffer.add_episode(stack(episode(0, [1], True))._replace(observation=np.array(["é", ""])))
    route(buffer, fresh, tmp_path)
    assert_same(fresh.gather_all(), buffer.gather_all())


def test_an_open_episode_stays_cut(tmp_path):
    buffer = tt.ReplayBuffer()
    buffer.add_batch(stack([row(FIRST, 1, MID)]))
    alone(buffer, buffer, tmp_path)
    for observation in (50, 51):
        buffer.add_batch(stack([row(MID, observation, MID)]))
    assert whole(buffer, tt.Transitions())[0].time_step.observation.tolist() == [50]
    alone(buffer, buffer, tmp_path)
    buffer.add_batch(stack([row(FIRST, 70, MID)]))
    assert tt.check(buffer) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 7}, "capacity 100, and this buffer 7"),
        ({"capacity": 100, "priorities": tt.Prioritized()}, "priorities"),
        ({"capacity": 100, "data_spec": {"x": tf.TensorSpec([])}}, "another spec: field 'x'"),
    ],
)
@ROUTES
def test_a_mismatch_is_a_clear_error(route, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        route(example(), tt.ReplayBuffer(**options), tmp_path)


def test_a_damaged_save_changes_nothing(tmp_path):
    buffer, path = example(), tmp_path / "save"
    buffer.save(path)
    path.write_bytes(path.read_bytes().replace(np.int64(21).tobytes(), np.int64(99).tobytes()))
    with pytest.raises(ValueError, match="damaged"):
        buffer.restore(path)
    assert_same(buffer.gather_all(), example().gather_all())


@pytest.mark.slow
def test_a_killed_save_leaves_the_previous_one(tmp_path):
    code = """
import sys, numpy as np, trajectory_tools as tt
buffer = tt.ReplayBuffer(capacity=400)
buffer.add_episode(np.ones((400, 100_000), np.uint8))
while True:
    buffer.save(sys.argv[1])
"""
    path = tmp_path / "save"
    with subprocess.Popen([sys.executable, "-c", code, path]) as saver:
        while saver.poll() is None and not (path.exists() and len(os.listdir(tmp_path)) == 2):
            time.sleep(0.001)
        saver.send_signal(signal.SIGKILL)
    buffer = tt.ReplayBuffer(capacity=400)
    buffer.restore(path)
    assert buffer.gather_all().numpy().sum() == 40_000_000


@pytest.mark.slow
@pytest.mark.parametrize("steps", [0, 1, 7, 23])
def test_a_checkpoint_of_tf_agents_own_buffer_restores(steps, tmp_path):
    random = np.random.default_rng(0)
    streams = [twin.random_stream(random, lane) for lane in range(3)]
    ticks = [twin.stack([next(stream) for stream in streams]) for _ in range(steps + 1)]
    ticks = [t._replace(observation={"b": t.observation, "a": (t.reward, t.action)}) for t in ticks]
    expected, restored = tt.ReplayBuffer(capacity=30), tt.ReplayBuffer(capacity=30)
    restored.add_batch(ticks.pop())
    stock = TFUniformReplayBuffer(restored.data_spec, batch_size=3, max_length=10)
    for tick in ticks:
        stock.add_batch(tf.nest.map_structure(tf.constant, tick))
        expected.add_batch(tick)
    common.Checkpointer(str(tmp_path), buffer=stock).save(1)
    common.Checkpointer(str(tmp_path), buffer=restored)
    assert len(restored) == 3 * min(steps, 10)
    if steps:
        twin.assert_same(twin.all_rows(restored), twin.all_rows(expected))
        with pytest.raises(ValueError, match="rows, and the capacity is 2"):
            common.Checkpointer(str(tmp_path), buffer=tt.ReplayBuffer(restored.data_spec, 2))
