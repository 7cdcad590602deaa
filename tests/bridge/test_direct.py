"""Python reads our datasets without tf.data, and nobody can tell."""

import collections
import concurrent.futures
import copy
import itertools

import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests import twin
from trajectory_tools import datasets
from trajectory_tools.bridge import callbacks, look_ahead
from trajectory_tools.store.store import Lease
from trajectory_tools.views.reader import Reader

VIEWS = [tt.Windows(2), tt.Transitions(2, 0.5), tt.Episodes(), tt.Rollouts(3), tt.Chunks(2, 3)]


def filled(**options):
    return twin.filled(0, capacity=100, lanes=3, ticks=50, **options)[0]


def by_tf_data(dataset):
    return iter(look_ahead.turned_off(dataset))


def assert_same_tensors(found, expected):
    tf.nest.assert_same_structure(found, expected)
    for ours, theirs in zip(tf.nest.flatten(found), tf.nest.flatten(expected)):
        assert (ours.dtype, ours.device) == (theirs.dtype, theirs.device)
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("view", VIEWS, ids=lambda view: type(view).__name__)
def test_batches_and_their_spec_are_those_of_tf_data(view):
    dataset = datasets.single_pass(filled(), view, 7)
    found = list(dataset)
    assert len(found) > 1
    assert_same_tensors(found, list(by_tf_data(dataset)))
    assert dataset.element_spec == iter(dataset).element_spec == dataset.skip(0).element_spec


def test_text_rare_dtypes_and_fields_of_no_size_are_those_of_tf_data():
    buffer, dtypes = tt.ReplayBuffer(), ("bool", "int8", "uint16", "uint64", "float16", "complex64")
    seen = {name: np.arange(15).reshape(5, 3).astype(name) for name in dtypes}
    seen |= {"say": np.array([b"", b"a\0", b"\xff", b"bc", b"d"], object), "none": np.ones((5, 0))}
    buffer.add_episode(twin.stack(twin.episode(0, [1, 2, 3, 4], True))._replace(observation=seen))
    dataset = datasets.single_pass(buffer, tt.Windows(2), 2)
    assert_same_tensors(list(dataset), list(by_tf_data(dataset)))
    twin.assert_same(list(dataset.as_numpy_iterator()), list(dataset.skip(0).as_numpy_iterator()))


def test_reading_from_python_traces_nothing(monkeypatch):
    monkeypatch.delattr(callbacks, "dataset")
    dataset = datasets.single_pass(filled(), tt.Windows(2), 7)
    assert len(list(dataset)) == len(list(dataset.as_numpy_iterator())) == len(dataset) > 1


@pytest.mark.slow
@pytest.mark.parametrize("before", [0, 1, 2, 5, 26, 40])
def test_tensorflow_takes_over_at_the_very_next_batch(before, tmp_path):
    tt.export(filled(), tmp_path / "run")

    def made():
        return datasets.single_pass(tmp_path / "run", tt.Windows(2), 3, shuffle=True, seed=0)

    expected, iterator = list(made()), iter(made())
    assert len(expected) == 26
    found = [batch for _, batch in zip(range(before), iterator)]
    saved = tf.train.Checkpoint(batches=iterator).save(tmp_path / "saved")
    if before < len(expected):
        found.append(tf.function(lambda: next(iterator))())
    assert_same_tensors([*found, *iterator], expected)
    used = iter(made())
    for _ in range(min(before, 2)):
        next(used)
    tf.train.Checkpoint(batches=used).restore(saved).assert_consumed()
    assert_same_tensors(list(used), expected[before:])


def test_a_pass_that_is_taken_over_keeps_the_items_that_it_began_with():
    buffer = twin.example()
    dataset = datasets.single_pass(buffer, tt.Windows(1), 1)
    expected, iterator = list(dataset), iter(dataset)
    first = next(iterator)
    buffer.add_episode(twin.stack(twin.episode(500, [1], True)))
    second = tf.function(lambda given: next(given))(iterator)
    assert_same_tensors([first, second, *iterator], expected)


@pytest.mark.parametrize("start", [iter, by_tf_data])
def test_an_empty_buffer_fails_alike_and_can_then_be_read(start):
    buffer = twin.example()
    iterator = start(datasets.sample(buffer, tt.Windows(1), 2))
    next(iterator)
    buffer.clear()
    with pytest.raises(tf.errors.InvalidArgumentError, match="the source is empty"):
        next(iterator)
    buffer.add_episode(twin.stack(twin.episode(500, [1], True)))
    assert np.min(next(iterator)[0].observation) >= 500


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("interrupted", [2, 3])
def test_a_pass_loses_nothing_to_ctrl_c(compression, interrupted, tmp_path, monkeypatch):
    buffer = twin.filled(0, capacity=600, lanes=3, ticks=200)[0]
    tt.export(buffer, tmp_path / "run", compression=compression)

    def made():
        view = tt.Windows(2)
        return datasets.single_pass(tmp_path / "run", view, 3, True, 0, memory_budget=20_000)

    expected, iterator, found = list(made()), iter(made()), []
    calls, read = itertools.count(1), Reader.read

    def interrupting(*arguments):
        if next(calls) == interrupted:
            raise KeyboardInterrupt
        return read(*arguments)

    monkeypatch.setattr(Reader, "read", interrupting)
    with pytest.raises(KeyboardInterrupt):
        found.extend(iterator)
    assert_same_tensors([*found, *iterator], expected)


def test_batches_drawn_ahead_stand_until_a_hundredth_of_the_rows_are_newer():
    buffer = twin.filled(0, capacity=300, lanes=1, ticks=400)[0]
    leases = [Lease(), Lease()]
    for lease in leases:
        lease.alive = np.ones(3, bool)
        buffer.store.lease(lease)
        buffer.add_episode(twin.stack(twin.episode(0, [1], True)))
    assert [lease.alive.tolist() for lease in leases] == [[True, False, False], [True] * 3]
    buffer.add_episode(twin.stack(twin.episode(0, [1], True)))
    assert leases[1].void


def test_a_copy_of_an_iterator_shares_its_place():
    dataset = datasets.single_pass(filled(), tt.Windows(1), 1)
    iterator = iter(dataset)
    found = [next(iterator), next(copy.copy(iterator)), *iterator]
    assert_same_tensors(found, list(dataset))


def test_threads_share_an_iterator_and_get_each_batch_once():
    dataset = datasets.single_pass(filled(), tt.Windows(1), 1)
    iterator = iter(dataset)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        shares = pool.map(lambda _: [info.ids.numpy().item() for _, info in iterator], range(4))
    expected = [info.ids.numpy().item() for _, info in dataset]
    assert sorted(id for share in shares for id in share) == sorted(expected)


@pytest.mark.parametrize(
    "shaped",
    [
        lambda ids: ids,
        lambda ids: collections.OrderedDict(z=ids, a={"y": -ids, "b": (2 * ids, ())}),
        lambda ids: {"none": None, "ids": ids},
        lambda ids: (tf.RaggedTensor.from_tensor(ids), ids),
    ],
)
def test_what_a_map_returns_is_put_together_as_tf_data_does_it(shaped):
    dataset = datasets.single_pass(filled(), tt.Windows(2), 7).map(lambda _, info: shaped(info.ids))
    assert repr(next(iter(dataset))) == repr(next(by_tf_data(dataset)))
