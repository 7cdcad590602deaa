import tracemalloc

import numpy as np
import pytest

import trajectory_tools as tt
from tests.twin import episode, stack, take, whole
from trajectory_tools import datasets


def with_strings(start, actions, size):
    rows = stack(episode(start, [1] * actions, True))
    texts = [str(number).encode().ljust(size, b".") for number in rows.observation]
    return rows._replace(policy_info=np.array(texts, object))


@pytest.mark.parametrize("capacity", [3, 7, 50])
def test_strings_stay_with_their_rows_as_the_ring_turns(capacity, tmp_path):
    buffer, random = tt.ReplayBuffer(capacity=capacity), np.random.default_rng(0)
    for number in range(60):
        buffer.add_episode(with_strings(100 * number, random.integers(1, 12), 0))
        if number % 20 == 9:
            buffer.save(tmp_path / "save")
            buffer.restore(tmp_path / "save")
        items, _ = buffer.sample(tt.Steps(2), 20)
        assert items.policy_info.astype(int).tolist() == items.observation.tolist()


def test_a_refused_row_leaves_the_strings_alone():
    buffer, rows = tt.ReplayBuffer(capacity=3), with_strings(0, 2, 0)
    buffer.add_episode(rows)
    with pytest.raises(ValueError, match="step_type"):
        buffer.add_batch(take(rows, [2])._replace(step_type=np.int32([7])))
    assert whole(buffer, tt.Episodes())[0].policy_info.tolist() == [[b"0", b"1", b"2"]]


def peak_bytes(work):
    work()  # Once, so that all is compiled.
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"format": "rlds"}], ids=str)
def test_strings_count_towards_the_memory_budget(options, tmp_path):
    buffers = tt.ReplayBuffer()
    for number in range(100):
        buffers.add_episode(with_strings(100 * number, 9, 100_000))
    assert "100 MB" in buffers._repr_html_()
    tt.export(buffers, tmp_path, **options)

    def one_pass():
        batches = datasets.single_pass(tmp_path, tt.Windows(1), 4, memory_budget=10e6)
        assert sum(len(info.ids) for _, info in batches) == 900

    assert peak_bytes(one_pass) < 60e6


@pytest.mark.slow
def test_a_writer_does_not_hoard_strings(tmp_path):
    def write():
        with tt.TFRecordWriter(tmp_path, flush_seconds=99) as writer:
            for number in range(100):
                writer.add_episode(with_strings(100 * number, 9, 100_000))

    assert peak_bytes(write) < 40e6
