import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests import twin
from tests.twin import FIRST, LAST, MID, episode, example, stack, whole
from trajectory_tools import datasets


@pytest.mark.parametrize("seed", range(3))
def test_windows_equal_filtered_sliding_windows(seed):
    buffer, slow, _ = twin.filled(seed, capacity=500, lanes=1, ticks=80)
    (rows,) = slow.streams()
    rows = [rows[0]] * 3 + rows
    sliding = stack([stack(rows[t : t + 4]) for t in range(80) if rows[t + 3].step_type != LAST])
    twin.assert_same(datasets.filter_episodes(sliding), whole(buffer, tt.Windows(4))[0])


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("static", [False, True])
def test_the_filter_moves_every_leaf(batched, static):
    count = np.arange(6)
    window = tt.Trajectory(
        np.array([FIRST, MID, LAST, FIRST, MID, MID], np.int32),
        np.stack([count, -count], 1),
        {"a": count, "b": count.astype(str)},
        {"deep": (count,)},
        count,
        count,
        count,
    )
    expected = tf.nest.map_structure(lambda leaf: leaf[[3, 3, 3, 3, 4, 5]], window)
    dataset = tf.data.Dataset.from_tensor_slices(window).batch(6, drop_remainder=static)
    dataset = dataset.batch(1) if batched else dataset
    filtered = dataset.map(datasets.filter_episodes)
    assert filtered.element_spec == dataset.element_spec
    (found,) = filtered.unbatch() if batched else filtered
    twin.assert_same(found, tf.nest.map_structure(tf.constant, expected))


def test_the_filter_leaves_one_episode_alone():
    window = stack(episode(10, [1, 2, 3], True)[1:])
    twin.assert_same(datasets.filter_episodes(window), window)


def filtered_observations(source, length):
    """Of a window that ends on every row."""
    rows = twin.all_rows(source)
    windows = twin.take(rows, np.arange(len(rows.reward) - length + 1)[:, None] + np.arange(length))
    return datasets.filter_episodes(windows).observation.numpy()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["buffer", "tfrecord", "rlds"])
@pytest.mark.parametrize("capacity", [9, 20, 31, 47])
def test_filtered_rows_never_mix_streams_or_episodes(capacity, form, tmp_path):
    source, slow, _ = twin.filled(capacity, capacity, lanes=9, ticks=30)
    if form != "buffer":
        tt.export(source, tmp_path, format=form)
        source = tmp_path
    rows = [one for stream in slow.streams() for one in stream]
    assert twin.all_rows(source).observation.tolist() == [one.observation for one in rows]
    starts = [piece[0].observation for piece in slow.pieces() for _ in piece]
    expected = [
        [max(one.observation - back, start) for back in (2, 1, 0)]
        for one, start in zip(rows, starts)
    ]
    assert filtered_observations(source, 3).tolist() == expected[2:]


def test_the_filter_keeps_a_window_that_is_padded_past_its_end():
    windows = whole(example(), tt.Steps(3))[0]
    twin.assert_same(datasets.filter_episodes(windows), windows)


def test_the_filter_ignores_next_step_types_that_were_never_filled_in():
    window = stack(episode(10, [1, 2], True))
    window.next_step_type[:] = FIRST
    twin.assert_same(datasets.filter_episodes(window), window)
