"""Batch n depends only on the seed and n, and tf.data knows how many there are."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests import twin
from tests.toys import Shifts
from trajectory_tools import collectors, datasets

pytestmark = pytest.mark.slow

VIEW = tt.Windows(2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("sources")
    buffer, _, _ = twin.filled(0, capacity=600, lanes=3, ticks=200)
    tt.export(buffer, path / "plain", shard_bytes=5000)
    tt.export(buffer, path / "gzip", shard_bytes=5000, compression="gzip")
    buffers = tt.AgentBuffers(capacity=100)  # Early steps have lost some of their agents' rows.
    env = collectors.make_env(lambda: Shifts({"a": (0, 4), "b": (1, 3)}), 2)
    collectors.MultiAgentDriver(env, buffers=buffers, seed=0).run(steps=300)
    tt.export(buffers, path / "agents")
    return path


def made(name, folder, **options):
    plain, zipped, small = folder / "plain", folder / "gzip", {"memory_budget": 20_000}
    call, source, view, more = {
        "buffer": (datasets.sample, lambda: tt.load(plain), VIEW, {}),
        "priorities": (
            datasets.sample,
            lambda: tt.load(plain, priorities=tt.Prioritized()),
            VIEW,
            {},
        ),
        "indexed": (datasets.sample, lambda: plain, VIEW, small),
        "streamed": (datasets.sample, lambda: zipped, VIEW, small),
        "episodes": (datasets.sample, lambda: zipped, tt.Episodes(), small),
        "mixture": (datasets.sample, lambda: datasets.mix([plain, zipped], [1, 2]), VIEW, small),
        "agents": (datasets.sample, lambda: folder / "agents", VIEW, {}),
        "joint": (datasets.sample, lambda: folder / "agents", tt.Steps(3), {"aligned": True}),
        "pass": (datasets.single_pass, lambda: plain, VIEW, {"shuffle": True}),
        "streamed pass": (datasets.single_pass, lambda: zipped, VIEW, {"shuffle": True} | small),
    }[name]
    return call(source(), view, 3, **{"seed": 5} | more | options)


def taken(iterator, count):
    """The items of some batches."""
    return [twin.plain(next(iterator)[0]) for _ in range(count)]


KINDS = ["buffer", "priorities", "indexed", "streamed", "episodes", "mixture", "agents", "joint"]
PASSES = ["pass", "streamed pass"]


@pytest.mark.parametrize("name", KINDS + PASSES)
def test_start_and_checkpoints_resume_on_the_very_next_batch(name, folder, tmp_path):
    count = 120 if name in PASSES else 420  # Endless streams go through their files thrice.
    iterator, expected, saved = iter(made(name, folder)), [], {}
    for start in (0, 1, 70, count - 10):
        expected += taken(iterator, start - len(expected))
        saved[start] = tf.train.Checkpoint(iterator=iterator).write(tmp_path / f"{start}")
    expected += taken(iterator, 10)
    assert len(set(expected)) > count / 2
    restored = iter(made(name, folder))
    for start, path in saved.items():
        wanted = expected[start : start + 80]
        assert taken(iter(made(name, folder, start=start)), len(wanted)) == wanted
        if start or name not in PASSES:
            tf.train.Checkpoint(iterator=restored).read(path).assert_consumed()
            assert taken(restored, len(wanted)) == wanted


def test_a_far_start_takes_no_longer(folder):
    far = 10**15
    for name in ("indexed", "streamed"):
        later = taken(iter(made(name, folder, start=far + 2)), 3)
        assert taken(iter(made(name, folder, start=far)), 5)[2:] == later


def test_each_worker_resumes_its_own_batches(folder):
    contexts = [tf.distribute.InputContext(2, worker) for worker in range(2)]
    first, second = (taken(iter(made("indexed", folder, input_context=c)), 9) for c in contexts)
    assert not set(first) & set(second)
    assert taken(iter(made("indexed", folder, input_context=contexts[1], start=4)), 5) == second[4:]


RESUMED = """
import json, pathlib, sys
import trajectory_tools as tt
import tensorflow as tf
from tests import twin
from trajectory_tools import datasets

batches = datasets.single_pass(sys.argv[1], tt.Windows(2), 40, True, seed=1, memory_budget=0)
iterator = iter(batches.repeat().prefetch(3))
tf.train.Checkpoint(iterator=iterator).read(sys.argv[2]).assert_consumed()
print(json.dumps([twin.plain(next(iterator)[0]) for _ in range(30)]))
"""


def test_a_new_process_goes_on_through_the_same_epochs(folder, tmp_path, pytestconfig):
    batches = datasets.single_pass(folder / "plain", VIEW, 40, shuffle=True, seed=1)
    iterator = iter(batches.repeat().prefetch(3))
    taken(iterator, len(batches) + 2)
    path = tf.train.Checkpoint(iterator=iterator).write(tmp_path / "saved")
    done = subprocess.run(
        [sys.executable, "-c", RESUMED, folder / "plain", path],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        check=True,
    )
    assert list(map(tuple, json.loads(done.stdout))) == taken(iterator, 30)


def test_an_unseeded_iterator_resumes_from_a_checkpoint_but_has_no_start(folder, tmp_path):
    first, second = (iter(made("indexed", folder, seed=None)) for _ in range(2))
    assert taken(first, 5) != taken(second, 5)
    path = tf.train.Checkpoint(iterator=first).write(tmp_path / "saved")
    tf.train.Checkpoint(iterator=second).read(path)
    assert taken(first, 200) == taken(second, 200)
    with pytest.raises(ValueError, match="Pass seed="):
        made("indexed", folder, seed=None, start=3)


def test_a_pass_over_other_rows_is_not_resumed(tmp_path):
    buffer = twin.example()
    iterator = iter(datasets.single_pass(buffer, tt.Episodes(), 1))
    next(iterator)
    path = tf.train.Checkpoint(iterator=iterator).write(tmp_path / "saved")
    next(iterator)
    buffer.add_episode(twin.stack(twin.episode(30, [1], True)))
    tf.train.Checkpoint(iterator=iterator).read(path)
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot be resumed.*source's rows"):
        next(iterator)


def test_a_stream_with_another_budget_is_not_resumed(folder, tmp_path):
    iterator = iter(made("streamed pass", folder))
    next(iterator)
    path = tf.train.Checkpoint(iterator=iterator).write(tmp_path / "saved")
    other = iter(made("streamed pass", folder, memory_budget=30_000))
    tf.train.Checkpoint(iterator=other).read(path)  # The first has not moved on.
    with pytest.raises(tf.errors.InvalidArgumentError, match="memory_budget"):
        next(other)


def test_the_epoch_survives_a_look_ahead_past_its_end(folder, tmp_path):
    def epochs():
        batches = datasets.single_pass(folder / "plain", VIEW, 200, shuffle=True, seed=1)
        assert len(batches) == 3
        return iter(batches.map(lambda items, info: (items, info)).prefetch(4).repeat())

    iterator, restored = epochs(), epochs()
    taken(iterator, 5)
    path = tf.train.Checkpoint(iterator=iterator).write(tmp_path / "saved")
    tf.train.Checkpoint(iterator=restored).read(path)
    assert taken(restored, 12) == taken(iterator, 12)


def test_rows_of_a_buffer_resume(tmp_path):
    dataset = datasets.rows(twin.filled(0, capacity=600, lanes=3, ticks=200)[0], 7)
    iterator = iter(dataset)
    taken(iterator, 40)
    path = tf.train.Checkpoint(iterator=iterator).write(tmp_path / "saved")
    tf.train.Checkpoint(iterator=(restored := iter(dataset))).read(path)
    assert list(map(twin.plain, restored)) == list(map(twin.plain, dataset))[40:]


def test_lengths(folder):
    for name in PASSES:
        count = sum(1 for _ in made(name, folder))
        assert len(made(name, folder)) == count == len(made(name, folder, start=9)) + 9
        assert len(made(name, folder).map(lambda items, _: items).prefetch(2)) == count
        assert list(made(name, folder, start=count + 1)) == []
    assert len(made("pass", folder).repeat(2)) == 2 * count
    for dataset in (
        made("indexed", folder),
        twin.example().as_dataset(2),
        twin.example().as_dataset(),
    ):
        assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY


def test_the_length_of_a_pass_follows_a_live_buffer():
    buffer = twin.example()
    dataset = datasets.single_pass(buffer, VIEW, 2).map(lambda items, _: items.action)
    assert len(dataset) == len(list(dataset)) == 3
    buffer.add_episode(twin.stack(twin.episode(30, [1, 1, 1], True)))
    assert len(dataset) == len(list(dataset)) == 4


def test_keras_knows_its_steps(folder):
    import keras

    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    examples = made("pass", folder).map(lambda items, _: (items.discount, items.reward[:, -1]))
    history = model.fit(examples, epochs=2, shuffle=False, verbose=0)
    assert history.params["steps"] == len(examples) and np.isfinite(history.history["loss"]).all()


def test_no_option_reaches_a_users_pipeline():
    zipped = tf.data.Dataset.zip(tf.data.Dataset.range(5), twin.example().as_dataset(2))
    assert zipped.options() == tf.data.Options()


def test_take_draws_nothing_ahead_of_new_priorities():
    buffer = twin.example(priorities=tt.Prioritized())
    wanted = None
    for number, (_, info) in enumerate(datasets.sample(buffer, tt.Windows(1), 4).take(40)):
        assert wanted is None or set(info.ids.numpy().flat) == {wanted}
        wanted = [0, 1, 3, 4, 5][number % 5]
        buffer.update_priorities(np.arange(7), np.arange(7) == wanted)


DEBUGGED = """
import sys
import trajectory_tools as tt
import tensorflow as tf
tf.data.experimental.enable_debug_mode()
from tests import twin
from trajectory_tools import datasets

assert len(list(twin.example().as_dataset(2, 2).take(200))) == 200
assert len(list(datasets.rows(twin.example()))) == 7
dataset = datasets.single_pass(sys.argv[1], tt.Windows(2), 3, memory_budget=20_000)
pairs = list(tf.data.Dataset.zip(dataset, dataset))
assert len(pairs) == len(dataset) and all(twin.plain(a[0]) == twin.plain(b[0]) for a, b in pairs)
"""


def test_debug_mode(folder, pytestconfig):
    command = [sys.executable, "-c", DEBUGGED, folder / "gzip"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
