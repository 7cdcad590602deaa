import gzip

import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests.their_files import their_shard
from tests.twin import episode, every_item, stack
from trajectory_tools import datasets

POOL_ROWS, ROW_BYTES = 90, 92


def lengths_streamed(longest, batch_size, folder):
    buffer, lengths = tt.ReplayBuffer(), [longest if n % 7 == 3 else 4 for n in range(40)]
    for number, length in enumerate(lengths):
        buffer.add_episode(stack(episode(1000 * number, [1] * (length - 1), True)))
    tt.export(buffer, folder, compression="gzip")
    batches = datasets.single_pass(
        folder, tt.Episodes(), batch_size, memory_budget=POOL_ROWS * ROW_BYTES
    )
    assert [length for _, info in batches for length in info.mask.numpy().sum(axis=1)] == lengths


@pytest.mark.slow
@pytest.mark.parametrize("longest", [29, 65, 85, 90])
def test_every_episode_that_fits_in_the_pool_is_given(longest, tmp_path):
    lengths_streamed(longest, 1, tmp_path)


@pytest.mark.parametrize(("longest", "batch_size", "what"), [(91, 1, "episode"), (85, 4, "batch")])
def test_what_does_not_fit_is_an_error(longest, batch_size, what, tmp_path):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"one {what}.*memory_budget"):
        lengths_streamed(longest, batch_size, tmp_path)


def irregular(random, form):
    """Episodes with a boundary row, without one, and with a real action on their LAST row."""
    for number in range(40):
        rows = episode(100 * number, random.integers(1, 5, random.integers(1, 5)), False)
        if form == "real":
            rows[-1] = rows[-1]._replace(reward=np.float32(7))
        yield from rows[:-1] if form == "mixed" and random.random() < 0.5 else rows


@pytest.mark.slow
@pytest.mark.parametrize("pool_rows", [24, 31])
@pytest.mark.parametrize("form", ["mixed", "real"])
def test_irregular_ends_give_the_same_items_streamed(form, pool_rows, tmp_path):
    path = their_shard(tmp_path / "a", stack(list(irregular(np.random.default_rng(0), form))))
    path.write_bytes(gzip.compress(path.read_bytes()))
    views = [tt.Windows(2), tt.Transitions(3, 0.5), tt.Steps(2), tt.Rollouts(3), tt.Episodes(5)]
    for view in views:
        streamed = every_item(path, view, 1, memory_budget=pool_rows * ROW_BYTES)
        assert streamed == every_item(path, view), view
