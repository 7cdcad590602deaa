import json
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from mpe2 import simple_spread_v4

import trajectory_tools as tt
from tests import twin
from tests.twin import all_rows, assert_same, episode, every_item, example, stack, whole
from trajectory_tools import collectors, datasets

pytestmark = pytest.mark.slow

THEIR_DTYPES = [np.dtype(code).name for code in "efdbhiqBH"]
HERE = Path(__file__).parent.parent


def extremes(dtype):
    if np.dtype(dtype).kind == "f":
        return np.array(
            [np.finfo(dtype).max, np.finfo(dtype).tiny, -np.inf, np.nan, -0.1, 0], dtype
        )
    return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 127, 100], dtype)


def varied(**more):
    observation = {dtype: extremes(dtype).reshape(3, 2) for dtype in THEIR_DTYPES}
    observation["image"] = np.arange(3, dtype=np.uint8).repeat(192).reshape(3, 8, 8, 3) * 90
    rows = stack(episode(0, [1, 2], True))
    rows = rows._replace(
        observation=observation | more, policy_info=(rows.reward, {"é": rows.reward})
    )
    buffer = tt.ReplayBuffer()
    buffer.add_episode(rows)
    return buffer, rows


def test_tf_agents_reads_our_files_and_we_read_its(reference_python, tmp_path):
    mask = np.array([True, False, True])
    buffer, rows = varied(mask=mask, say=np.array([b"a", b"", b"c"], object))
    tt.export(buffer, tmp_path / "ours")
    (shard,) = (tmp_path / "ours").glob("*/*.tfrecord")
    values, theirs, jpeg = (tmp_path / name for name in ("values.npz", "theirs", "jpeg"))
    command = [reference_python, HERE / "reference_side.py", shard, values, theirs, jpeg]
    subprocess.run(command, check=True, env={"PATH": ""})
    seen = rows._replace(observation=rows.observation | {"mask": mask.view(np.uint8), "say": ()})
    assert_same(list(np.load(values).values()), tf.nest.flatten(seen))
    assert_same(all_rows(theirs), seen)
    assert_same(twin.stack([seen]), tt.load(theirs).gather_all())
    for images in (all_rows(jpeg).observation, whole(jpeg, tt.Episodes())[0].observation):
        np.testing.assert_allclose(
            images["image"].reshape(3, 8, 8, 3), rows.observation["image"], atol=2
        )


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("place", ["{}/a b [é]", "ram://{}"])
def test_every_dtype_survives(compression, place, tmp_path):
    buffer, rows = varied(
        mask=np.array([True, False, True]),
        say=np.array([[b"\xff\0", b""], [b"a", b"b"], [b"", b""]], object),
        nothing=np.zeros((3, 0), np.float32),
        complex=np.array([1j, 2, 3], np.complex64),
        **{dtype: extremes(dtype)[:3] for dtype in ("uint32", "uint64")},
    )
    folder = place.format(tmp_path)
    tt.export(buffer, folder, compression=compression)
    assert_same(all_rows(folder), rows)
    assert_same(all_rows(buffer), rows)
    assert_same(tt.load(folder).gather_all(), buffer.gather_all())


def test_any_agent_name_stays_inside_and_comes_back(tmp_path):
    names = ["../x", "a/b", ("team", 1), 0, "0", "A", "a", "", "é" * 300, "manifest.json"]
    buffers = tt.AgentBuffers()
    for i, name in enumerate(names):
        buffers[name].add_episode(stack(episode(i, [1], True)))
    tt.export(buffers, tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    loaded = tt.load(tmp_path / "run")
    assert {a: int(b.gather_all().observation[0, 0]) for a, b in loaded.items()} == {
        name: i for i, name in enumerate(names)
    }


def test_the_writer_stores_what_the_buffers_store(tmp_path):
    buffers, env = tt.AgentBuffers(), collectors.make_env(simple_spread_v4, 3)
    with tt.TFRecordWriter(tmp_path, shard_bytes=6000) as writer:
        driver = collectors.MultiAgentDriver(env, None, buffers, [writer], seed=0)
        for _ in range(4):
            driver.run(50)
            writer.flush()
            assert len(tt.load(tmp_path)["agent_0"]) == len(buffers["agent_0"])
    assert max(path.stat().st_size for path in tmp_path.glob("*/*")) <= 6000
    for view in (tt.Windows(3), tt.Episodes(), tt.Rollouts(30)):
        assert_same(whole(tmp_path, view)[0], whole(buffers, view)[0])
    assert_same(all_rows(tmp_path), all_rows(buffers))
    assert_same(all_rows(tmp_path / "agent_1"), all_rows(buffers, agent="agent_1"))
    assert tt.check(tmp_path) == []


def test_the_writer_takes_rows_from_stock_drivers(tmp_path):
    rows = episode(10, [1, 2], True) + episode(20, [3, 4, 5], False)
    with tt.TFRecordWriter(tmp_path) as writer:
        for one in rows[:3]:
            writer(one)
        for one in rows[3:]:
            tf.function(writer)(tf.nest.map_structure(tf.constant, stack([one])))
        with pytest.raises(ValueError, match="agent 'agent': field 'observation'"):
            writer(rows[0]._replace(observation=np.float32(1)))
    assert_same(all_rows(tmp_path), stack(rows))
    with pytest.raises(ValueError, match="closed"):
        writer(rows[0])


def test_data_is_appended_to_and_never_overwritten_unasked(tmp_path):
    tt.export(example(), tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        tt.export(example(), tmp_path)
    with tt.TFRecordWriter(tmp_path) as writer:
        with pytest.raises(FileExistsError, match="another writer"):
            tt.TFRecordWriter(tmp_path)
        with pytest.raises(ValueError, match="cannot be appended"):
            writer.add_episode(varied()[1])
        writer.add_episode(stack(episode(30, [1], True)))
        with tt.TFRecordWriter(tmp_path, name="second") as second:
            second.add_episode(stack(episode(40, [1], True)))
    assert whole(tmp_path, tt.Episodes())[0].observation[:, 0].tolist() == [10, 20, 30, 40]
    (tmp_path / "notes.txt").write_text("mine")
    tt.export(example(), tmp_path, overwrite=True)
    assert len(tt.load(tmp_path)) == 7
    assert len(list(tmp_path.glob("*/*.tfrecord"))) == 1
    assert (tmp_path / "notes.txt").exists()


def test_the_writer_keeps_only_the_newest_bytes(tmp_path):
    with tt.TFRecordWriter(tmp_path, keep_bytes=20_000) as writer:
        for start in range(0, 10_000, 100):
            writer.add_episode(stack(episode(start, [1] * 5, True)))
            writer.flush()
    assert 10_000 < sum(path.stat().st_size for path in tmp_path.glob("*/*.tfrecord")) <= 20_000
    starts = whole(tmp_path, tt.Episodes())[0].observation[:, 0]
    assert starts.tolist() == list(range(starts[0], 10_000, 100))


def test_an_idle_writer_flushes_on_time(tmp_path):
    with tt.TFRecordWriter(tmp_path, flush_seconds=0.01) as writer:
        writer.add_episode(stack(episode(0, [1], True)))
        while not json.loads((tmp_path / "manifest.json").read_text())["shards"]:
            time.sleep(0.01)
        assert len(tt.load(tmp_path)) == 2


def test_a_gap_between_shards_is_never_bridged(tmp_path):
    buffer = tt.ReplayBuffer()
    buffer.add_episode(stack(episode(0, [1] * 99, True)))
    tt.export(buffer, tmp_path, shard_bytes=4000)
    step, _, after = whole(sorted(tmp_path.glob("*/*.tfrecord"))[::2], tt.Transitions())[0]
    assert (after.observation == step.observation + 1).all()


KILLED = """
import itertools, os, sys, time, numpy as np, trajectory_tools as tt
from tests.twin import random_stream, stack
random = np.random.default_rng(0)
with tt.TFRecordWriter(sys.argv[1] + "/warm") as writer:
    writer.add_batch(stack([next(random_stream(random, 0))]))
for trial in range(12):
    if child := os.fork():
        while not os.path.exists(f"{sys.argv[1]}/{trial}.log"):
            time.sleep(0.01)
        time.sleep(random.uniform(0.02, 0.15))
        os.kill(child, 9)
        os.wait()
        continue
    streams = [random_stream(np.random.default_rng(i), i, cuts=False) for i in range(3)]
    options = {"shard_bytes": 3000, "compression": [None, "gzip"][trial % 2]}
    writer = tt.TFRecordWriter(f"{sys.argv[1]}/{trial}", **options)
    for tick in itertools.count(1):
        writer.add_batch(stack([next(stream) for stream in streams]))
        if tick % 5 == 0:
            writer.flush()
            with open(f"{sys.argv[1]}/{trial}.log", "a") as log:
                print(tick, file=log)
"""


def test_everything_flushed_survives_kill_9(tmp_path):
    subprocess.run(
        [sys.executable, "-c", KILLED, tmp_path], check=True, cwd=HERE.parent, timeout=200
    )
    for trial in range(12):
        flushed = int((tmp_path / f"{trial}.log").read_text().split()[-1])
        found = tt.load(tmp_path / str(trial)).gather_all()
        ticks = found.observation.shape[1]
        assert ticks >= flushed
        streams = [twin.random_stream(np.random.default_rng(i), i, cuts=False) for i in range(3)]
        assert_same(found, stack([stack([next(s) for _ in range(ticks)]) for s in streams]))
        with tt.TFRecordWriter(tmp_path / str(trial)) as writer:
            writer.add_episode(stack(episode(0, [1], True)))
        assert len(tt.load(tmp_path / str(trial))) == 3 * ticks + 2


def test_a_full_disk_loses_nothing(tmp_path):
    writer = tt.TFRecordWriter(tmp_path / "run", flush_seconds=1000)
    writer.add_episode(stack(episode(0, [1], True)))
    writer.flush()
    writer.add_episode(stack(episode(100, [1] * 500, True)))
    big, _, _ = twin.filled(0, 500, 1, 500)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write"):
            writer.flush()
        with pytest.raises(OSError, match="cannot write"):
            tt.export(big, tmp_path / "export")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert len(tt.load(tmp_path / "run")) == 2
    assert not list((tmp_path / "export").glob("*/*"))
    writer.close()
    assert whole(tmp_path / "run", tt.Episodes())[1].mask.sum(axis=1).tolist() == [2, 501]


def test_format_version_1_still_opens(tmp_path):
    folder = HERE / "fixtures" / "version1"
    buffers = tt.load(folder / "run")
    restored = tt.AgentBuffers(50, priorities=tt.Prioritized())
    restored.restore(folder / "buffers.zip")
    for source in (buffers, restored):
        items, info = whole(source, tt.Transitions(), aligned=True)
        assert items["a"].time_step.observation.tolist() == [
            [0, 0],
            [0, 1],
            [0, 2],
            [1, 0],
            [1, 1],
            [1, 2],
        ]
        assert items["b"].next_time_step.reward.tolist() == [2, 4, 0, 2, 4, 0]
        assert info["b"].present.tolist() == [True, True, False] * 2
        assert info["a"].next_state.tolist() == [1, 2, 3] * 2


def test_a_newer_format_is_refused(tmp_path):
    tt.export(example(), tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 2', '"version": 3'))
    with pytest.raises(ValueError, match="Upgrade"):
        tt.load(tmp_path)


def test_streamed_samples_cover_every_item_equally(tmp_path):
    buffer, slow, _ = twin.filled(3, capacity=600, lanes=3, ticks=200)
    tt.export(buffer, tmp_path, shard_bytes=3000, compression="gzip")
    expected = slow.items(tt.Windows(3))
    dataset = datasets.sample(tmp_path, tt.Windows(3), len(expected), memory_budget=20_000)
    for batch in dataset.take(2):
        assert sorted(twin.unbatch(*batch)) == sorted(expected)
    assert len(every_item(tmp_path, tt.Episodes(), 2, memory_budget=20_000)) == len(
        slow.items(tt.Episodes(8))
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="memory_budget"):
        every_item(tmp_path, tt.Episodes(), memory_budget=500)
