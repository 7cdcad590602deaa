import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests import twin
from tests.their_files import their_shard
from tests.twin import episode, every_item, example, stack
from trajectory_tools import datasets


def episodes_in(source, **options):
    dataset = datasets.single_pass(source, tt.Windows(2), 50, **options)
    return [int(x) // 100 for items, _ in dataset for x in items.observation[:, -1]]


@pytest.mark.slow
def test_a_split_parts_whole_episodes_the_same_way_everywhere(tmp_path):
    buffer, _, _ = twin.filled(0, 1000, 2, 300)
    tt.export(buffer, tmp_path, shard_bytes=5000)
    train, validation = (episodes_in(part) for part in datasets.split(buffer, 0.25))
    assert not set(train) & set(validation)
    assert sorted(train + validation) == sorted(episodes_in(buffer))
    assert len(set(validation)) / len(set(train + validation)) == pytest.approx(0.25, abs=0.03)
    on_disk = datasets.split(tmp_path, 0.25)[1]
    assert episodes_in(on_disk) == episodes_in(on_disk, memory_budget=20_000) == validation
    assert episodes_in(datasets.split(buffer, 0.25, seed=1)[1]) != validation


@pytest.mark.slow
@pytest.mark.parametrize("budget", [1 << 30, 200_000])
def test_workers_read_disjoint_episodes_that_cover_the_data(real_data, budget):
    path, view = real_data / "tfa-ibc-pen", tt.Episodes(100)
    shares = [
        every_item(path, view, 2, shuffle=True, memory_budget=budget, input_context=context)
        for context in (tf.distribute.InputContext(3, worker) for worker in range(3))
    ]
    assert sorted(item for share in shares for item in share) == sorted(every_item(path, view))
    assert min(map(len, shares)) >= 14


def numbered(count, first=0):
    buffer = tt.ReplayBuffer()
    for number in range(first, first + count):
        buffer.add_episode(stack(episode(100 * number, [1], True)))
    return buffer


@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.7])
def test_splits_with_different_seeds_are_independent(fraction):
    buffer = numbered(1000)
    train = datasets.split(buffer, fraction)[0]
    for source in (buffer, train):
        count = len(tt.episode_table(source)["id"])
        sides = [tt.episode_table(datasets.split(source, fraction, s)[1])["id"] for s in range(4)]
        for first, second in zip(sides, sides[1:]):
            assert abs(len(first) - fraction * count) < 2 * count**0.5
            assert abs(len(set(first) & set(second)) - fraction**2 * count) < 2 * count**0.5


def test_even_a_few_episodes_are_split_in_proportion():
    buffer = numbered(8)
    for seed in range(20):
        assert len(tt.episode_table(datasets.split(buffer, 0.25, seed)[1])["id"]) == 2


def test_an_empty_side_is_an_error_unless_nothing_is_collected_yet(tmp_path):
    tt.export(numbered(1), tmp_path)
    for source in (numbered(1), tmp_path):
        with pytest.raises(ValueError, match="leaves no episode for.*only 1 episode"):
            datasets.split(source)
    buffer = tt.ReplayBuffer(example().data_spec)
    train, validation = datasets.split(buffer, 0.5)
    for start in (0, 100):
        buffer.add_episode(stack(episode(start, [1], True)))
    assert sorted(episodes_in(train) + episodes_in(validation)) == [0, 1]


def test_runs_of_one_episode_fall_on_both_sides_and_stay_there(tmp_path):
    def append(numbers):
        for number in numbers:
            with tt.TFRecordWriter(tmp_path) as writer:
                writer.add_episode(stack(episode(100 * number, [1], True)))
        return episodes_in(datasets.split(tmp_path, 0.5)[1])

    before = append(range(20))
    assert 4 < len(before) < 16
    assert [number for number in append([20, 21]) if number < 20] == before


def test_a_new_file_moves_no_id_and_workers_get_files_in_turn(tmp_path):
    def ids_after_writing(numbers):
        for number in numbers:
            their_shard(tmp_path / f"ep_{number}.tfrecord", stack(episode(100 * number, [1], True)))
        return tt.episode_table(tmp_path)["id"].tolist()

    before = ids_after_writing(range(1, 6))
    after = ids_after_writing([0])
    assert after[1:] == before and len(set(after)) == 6
    contexts = [tf.distribute.InputContext(3, worker) for worker in range(3)]
    assert [len(episodes_in(tmp_path, input_context=one)) for one in contexts] == [2, 2, 2]
