import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests import twin
from tests.twin import episode, example, stack, whole
from trajectory_tools import datasets


def assert_frequencies(ids, expected):
    """`expected` maps each id to its probability."""
    counts = dict(zip(*np.unique(ids, return_counts=True)))
    assert set(counts) <= {key for key, chance in expected.items() if chance}
    for key, chance in expected.items():
        assert abs(counts.get(key, 0) - chance * len(ids)) <= 5 * np.sqrt(chance * len(ids)) + 1


@pytest.mark.parametrize(
    "view",
    [
        tt.Windows(3),
        tt.Transitions(2, 0.5),
        tt.Episodes(),
        tt.Rollouts(3),
        tt.Steps(2),
        tt.Chunks(2, 2),
    ],
    ids=str,
)
def test_items_are_drawn_in_proportion(view):
    buffer, _, _ = twin.filled(0, 90, 4, 60, priorities=tt.Prioritized(alpha=0.5, beta=0.7))
    is_history = isinstance(view, tt.Windows)
    buffer.sample(tt.Steps(3) if is_history else tt.Windows(3), 1)  # The same width.
    ids = whole(buffer, view)[1].ids
    priorities = np.arange(len(ids), dtype=float) % 7
    buffer.update_priorities(ids, priorities)

    def anchors(ids):
        return ids.reshape(len(ids), -1)[:, -1 if is_history else 0]

    chances = dict(zip(anchors(ids), priorities**0.5 / (priorities**0.5).sum()))
    _, info = buffer.sample(view, 100_000)
    assert_frequencies(anchors(info.ids), chances)
    expected = np.array([chances[anchor] for anchor in anchors(info.ids)])
    np.testing.assert_allclose(info.probabilities, expected, rtol=1e-5)
    np.testing.assert_allclose(info.weights, (expected.min() / expected) ** 0.7, rtol=1e-5)


def test_frequencies_hold_after_ten_million_updates():
    buffer = tt.ReplayBuffer(capacity=1001, seed=0, priorities=tt.Prioritized(alpha=1))
    buffer.add_episode(stack(episode(0, [1] * 1000, True)))
    buffer.sample(tt.Transitions(), 1)
    random = np.random.default_rng(0)
    for _ in range(1000):
        buffer.update_priorities(
            random.integers(1000, size=10_000), 10 ** random.uniform(-6, 9, 10_000)
        )
    final = random.uniform(0, 1e-3, 1000) * (np.arange(1000) % 3 > 0)
    buffer.update_priorities(np.arange(1000), final)
    ids = buffer.sample(tt.Transitions(), 500_000)[1].ids
    assert_frequencies(ids, dict(enumerate(final / final.sum())))


def test_new_rows_get_the_highest_priority_and_old_ids_are_ignored():
    buffer = tt.ReplayBuffer(capacity=4, seed=0, priorities=tt.Prioritized(alpha=1))
    for start in (0, 10):
        buffer.add_episode(stack(episode(start, [1], True)))
    buffer.update_priorities([0, 2], [9.0, 1.0])
    buffer.add_episode(stack(episode(20, [1], True)))
    buffer.update_priorities([0], [500.0])
    assert_frequencies(buffer.sample(tt.Transitions(), 10_000)[1].ids, {2: 0.1, 4: 0.9})


@pytest.mark.parametrize("bad", [np.nan, -1.0, np.inf])
def test_bad_priorities_change_nothing(bad):
    buffer = example(priorities=tt.Prioritized())
    with pytest.raises(ValueError, match="finite and not negative"):
        buffer.update_priorities([0, 1], [0.0, bad])
    np.testing.assert_allclose(buffer.sample(tt.Windows(1), 50)[1].probabilities, 0.2)


def test_updates_inside_tf_function_reach_the_next_batch():
    buffer = example(priorities=tt.Prioritized())
    batches = iter(datasets.sample(buffer, tt.Windows(2), 1))

    @tf.function
    def use_up_one():
        items, info = next(batches)
        buffer.update_priorities(info.ids, [0.0])
        return items.observation[0, -1]

    assert sorted(int(use_up_one()) for _ in range(5)) == [10, 11, 20, 21, 22]
    with pytest.raises(ValueError, match="priority zero"):
        buffer.sample(tt.Windows(2), 1)


def test_beta_can_be_annealed():
    beta = tf.Variable(0.0)
    buffer = example(priorities=tt.Prioritized(alpha=1, beta=beta))
    buffer.update_priorities([0], [4.0])
    assert buffer.sample(tt.Transitions(), 99)[1].weights.min() == 1
    beta.assign(1.0)
    assert buffer.sample(tt.Transitions(), 99)[1].weights.min() == 0.25
    buffer.priorities.beta = 0.5
    assert buffer.sample(tt.Transitions(), 99)[1].weights.min() == 0.5


def drawn_anchors(buffer):
    return set(buffer.sample(tt.Transitions(), 2000)[1].ids.tolist())


def long_episode(**options):
    buffer = tt.ReplayBuffer(seed=0, priorities=tt.Prioritized(), **options)
    buffer.add_episode(stack(episode(0, [1] * 40, True)))
    return buffer


@pytest.mark.parametrize("take", [slice(None), slice(None, None, -1), slice(0, 3)])
@pytest.mark.parametrize("order", [1, -1])
def test_views_of_one_width_keep_their_anchors_apart(order, take):
    buffer = long_episode()
    columns = {tt.Windows(3): -1, tt.Steps(3): 0}
    drawn = [(buffer.sample(view, 6)[1].ids, column) for view, column in columns.items()]
    expected = set(range(40))
    for ids, column in drawn[::order]:
        assert ids.max() <= 40
        buffer.update_priorities(ids[take], np.zeros(len(ids[take])))
        expected -= set(ids[take, column].tolist())
        assert drawn_anchors(buffer) == expected


def test_ids_that_could_be_of_either_view_need_to_be_told_theirs():
    buffer = long_episode()
    whole(buffer, tt.Windows(3)), whole(buffer, tt.Steps(3))
    with pytest.raises(ValueError, match="cannot tell which view.*view="):
        buffer.update_priorities([[5, 6, 7]], [0.0])
    buffer.update_priorities([[5, 6, 7]], [0.0], view=tt.Windows(3))
    assert set(range(40)) - drawn_anchors(buffer) == {7}


@pytest.mark.parametrize("updates", [1, 200])
def test_an_idle_view_catches_up_with_every_update(updates):
    buffer = long_episode(capacity=50)
    assert drawn_anchors(buffer) == set(range(40))
    buffer.update_priorities([3], [0.0])
    for _ in range(updates):  # Enough to overflow the journal, or not.
        buffer.sample(tt.Windows(2), 1)
        buffer.update_priorities(np.arange(10, 40), np.arange(30) < 5)
    assert drawn_anchors(buffer) == set(range(15)) - {3}


def test_two_views_that_drew_the_same_ids_are_refused():
    buffer = long_episode()

    def draw_until(view, wanted):
        while (ids := buffer.sample(view, 1)[1].ids).tolist() != wanted:
            pass
        return ids

    ids = draw_until(tt.Windows(3), [[3, 4, 5]])
    buffer.store.anchor_columns.note(ids, 0)  # As if `Steps(3)` had drawn them next.
    with pytest.raises(ValueError, match="cannot tell which view"):
        buffer.update_priorities(ids, [0.0])
