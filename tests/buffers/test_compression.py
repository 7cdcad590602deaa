"""A buffer with `compress=True` against one without, given the same rows."""

import concurrent.futures
import errno
import gc
import os
import sys

import numpy as np
import psutil
import pytest
import tensorflow as tf
from mpe2 import simple_spread_v4

import trajectory_tools as tt
from tests import twin
from tests.faults import files_mapped_in
from tests.frames import VIEWS, Scene, assert_same_samples, fill, hasten, noise, pair, with_frames
from tests.twin import assert_same, stack
from trajectory_tools import collectors, datasets
from trajectory_tools.buffers import saved_frames


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    hasten(monkeypatch)


@pytest.mark.parametrize("disk", [False, True])
def test_every_view_agrees(disk, tmp_path):
    ours, plain = pair(priorities=tt.Prioritized(), directory=tmp_path if disk else None)
    ring = ours.store.ring
    periods = [saved_frames.period_lengths(ring, x) for x in saved_frames.columns_of(ring).values()]
    assert len(periods) == 2 and len(periods[1]) > 1
    assert ring.stored_bytes < ring.nbytes == plain.store.ring.nbytes
    for seed in range(3):
        assert_same_samples(ours, plain)
        for buffer in (ours, plain):
            buffer.update_priorities(buffer.sample(tt.Windows(3), 9)[1].ids, np.arange(9.0))
            if seed == 1:
                buffer.clear()
        fill([ours, plain], 17, seed)


@pytest.mark.parametrize("capacity", [1, 2, 5])
def test_tiny_capacities_and_longer_blocks(capacity):
    ours, plain = pair(capacity)
    assert_same(ours.gather_all(), plain.gather_all())
    rows = stack([with_frames(row, 0) for row in twin.episode(0, [1] * 20, True)])
    for buffer in (ours, plain):
        buffer.add_episode(rows)
    assert_same(ours.gather_all(), plain.gather_all())


@pytest.mark.parametrize("dtype", [bool, np.float64, np.complex64, tf.bfloat16.as_numpy_dtype])
def test_any_dtype_and_stride(dtype):
    values = np.random.default_rng(0).integers(3, size=(1100, 5, 2)).astype(dtype).T[0]
    buffer = tt.ReplayBuffer(compress=True)
    buffer.add_episode(values)
    assert buffer.gather_all().numpy().tobytes() == values.tobytes()


def test_a_large_discount_still_ends_episodes():
    rows = stack(twin.episode(0, [1, 2], True))
    buffer = tt.ReplayBuffer(compress=True)
    buffer.add_episode(rows._replace(discount=np.repeat(rows.discount[:, None], 300, axis=1)))
    assert tt.episode_table(buffer)["ending"].tolist() == ["terminated"]


def test_threads_sample_while_one_collects():
    def sample(_):
        for _ in range(50):
            observation = buffer.sample(tt.Rollouts(3), 8)[0].observation
            stamps = observation["frame"].reshape(8, 3, -1)[..., :8].copy().view(np.int64)
            assert_same(stamps, observation["number"])

    buffer = pair()[0]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = pool.map(sample, range(3))
        fill([buffer], 100)
        list(results)


def test_refused_rows_leave_no_trace():
    ours, plain = pair()
    wrong = stack([with_frames(twin.row(7, number, 1), 0) for number in range(3)])
    for seed in range(9):
        with pytest.raises(ValueError, match="step"):
            ours.add_batch(wrong)
        fill([ours, plain], 1, seed)
    assert_same(ours.gather_all(), plain.gather_all())
    with pytest.raises(TypeError, match="compress must be True or False, found 'lz4'"):
        tt.AgentBuffers(compress="lz4")


@pytest.mark.slow
def test_tf_data_tf_function_export_and_load(tmp_path):
    ours, plain = pair()
    rows = stack([with_frames(row, 0) for row in twin.episode(0, [1, 2], True)])
    for buffer in (ours, plain):
        tf.function(buffer.add_episode)(tf.nest.map_structure(tf.constant, rows))
    assert_same(tf.function(ours.gather_all)(), plain.gather_all())
    assert_same(*(next(iter(datasets.sample(x, VIEWS[3], 8, seed=1))) for x in (ours, plain)))
    tt.export(ours, tmp_path / "run")
    loaded = tt.load(tmp_path / "run", compress=True)
    assert saved_frames.columns_of(loaded.store.ring)
    assert_same(twin.all_rows(loaded), twin.all_rows(plain))


@pytest.mark.slow
def test_joint_samples_and_the_state(tmp_path):
    def collected(compress):
        buffers = tt.AgentBuffers(40, seed=0, compress=compress)
        env = collectors.make_env(lambda: simple_spread_v4.parallel_env(N=7), state=True)
        collectors.MultiAgentDriver(env, None, buffers, seed=0).run(60)
        return buffers

    ours, plain, again = collected(True), collected(False), tt.AgentBuffers(40, compress=True)
    assert saved_frames.columns_of(list(ours.stores().values())[-1].ring)
    ours.save(tmp_path / "save")
    again.restore(tmp_path / "save")
    expected = plain.sample(tt.Transitions(history=2), 9, aligned=True)
    for buffers in (ours, again):
        assert_same(buffers.sample(tt.Transitions(history=2), 9, aligned=True), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reserves a file's blocks")
def test_a_full_disk_refuses_the_rows_and_the_files_go(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    frames = noise(np.random.default_rng(0), 100)
    buffer = tt.ReplayBuffer(capacity=100, compress=True, directory=tmp_path)
    buffer.add_episode(frames[:30])
    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", full)
        with pytest.raises(OSError, match="No space"):
            buffer.add_episode(frames[:29:-1])
        with pytest.raises(OSError, match="No space"):
            tt.ReplayBuffer(compress=True, directory=tmp_path).add_episode(frames)
    assert len(buffer) == 30 and len(files_mapped_in(tmp_path)) == 2
    buffer.add_episode(frames[30:])
    assert_same(buffer.gather_all()[0].numpy(), frames)
    del buffer
    gc.collect()
    assert not files_mapped_in(tmp_path)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("change", ["none", "add", "turn", "clear"])
def test_a_fork_reads_its_rows_or_refuses(change, tmp_path):
    random = np.random.default_rng(0)
    buffer = tt.ReplayBuffer(capacity=200, compress=True, directory=tmp_path)
    buffer.add_episode(frames := noise(random, 50))
    ring, (receiving, sending) = buffer.store.ring, os.pipe()
    ring.read(np.arange(50))
    if not (child := os.fork()):
        outcome = 1
        try:
            os.read(receiving, 1)
            with pytest.raises(RuntimeError, match="belongs to the process"):
                buffer.add_episode(frames)
            outcome = 0 if np.array_equal(ring.read(np.arange(50)).leaves[0], frames) else 1
        except RuntimeError as error:
            outcome = 2 if "since overwritten" in str(error) else 1
        finally:
            os._exit(outcome)
    try:
        if change == "clear":
            buffer.clear()
        for _ in range({"none": 0, "add": 3, "turn": 6, "clear": 1}[change]):
            buffer.add_episode(noise(random, 50))
    finally:
        os.write(sending, b".")
        os.close(sending)
        os.close(receiving)
    outcome = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert outcome == (2 if change in ("turn", "clear") else 0)


@pytest.mark.slow
def test_resident_memory_follows_the_frames(monkeypatch):
    monkeypatch.undo()

    def turned(make_frames):
        for _ in range(300):
            buffer.add_episode(make_frames(100))
        return psutil.Process().memory_info().rss

    random, raw = np.random.default_rng(0), 20_000 * 64 * 64
    buffer = tt.ReplayBuffer(capacity=20_000, compress=True)
    empty = turned(lambda count: np.zeros((count, 64, 64), np.uint8))
    for _ in range(2):
        assert turned(lambda count: noise(random, count)) - empty < 1.05 * raw
        assert turned(Scene(0).frames) - empty < 0.15 * raw
