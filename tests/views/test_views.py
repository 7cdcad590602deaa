import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests import twin
from tests.twin import episode, every_item, example, stack, unbatch, whole

VIEWS = [
    tt.Windows(1),
    tt.Windows(3),
    tt.Windows(4, pad="zeros"),
    tt.Transitions(),
    tt.Transitions(3, gamma=0.5),
    tt.Transitions(history=3),
    tt.Transitions(4, gamma=0.5, history=2, pad="zeros"),
    tt.Episodes(max_length=8),
    tt.Rollouts(4),
    tt.Steps(2),
    tt.Steps(4),
    tt.Chunks(2, 3),
    tt.Chunks(3, 1, pad="zeros"),
    tt.Sequences(3, 2),
    tt.Sequences(4, 1, stride=3),
]


@pytest.fixture(params=["buffer", "files"])
def source(request, tmp_path):
    if request.param == "buffer":
        return example()
    tt.export(example(), tmp_path)
    return tmp_path


def test_windows_of_the_example(source):
    items, info = whole(source, tt.Windows(3))
    assert items.observation.tolist() == [
        [10, 10, 10], [10, 10, 11], [20, 20, 20], [20, 20, 21], [20, 21, 22]
    ]  # fmt: skip
    assert info.mask[0].tolist() == [False, False, True]
    assert info.ids.tolist() == [[0, 0, 0], [0, 0, 1], [3, 3, 3], [3, 3, 4], [3, 4, 5]]
    np.testing.assert_allclose(info.probabilities, 0.2)


def test_transitions_of_the_example(source):
    (step, _, after), _ = whole(source, tt.Transitions(2, gamma=0.5))
    assert list(zip(step.observation, after.observation, after.reward, after.discount)) == [
        (10, 12, 2, 0), (11, 12, 2, 0), (20, 22, 5, 0.5), (21, 23, 6.5, 0.5), (22, 23, 5, 1)
    ]  # fmt: skip
    (step, _, after), _ = whole(source, tt.Transitions(history=2))
    assert (step.observation[0].tolist(), after.observation[0].tolist()) == ([10, 10], [10, 11])


def test_episodes_and_rollouts_of_the_example(source):
    items, info = whole(source, tt.Episodes())
    assert items.observation.tolist() == [[10, 11, 12, 12], [20, 21, 22, 23]]
    assert info.mask.tolist() == [[True, True, True, False], [True] * 4]
    assert whole(source, tt.Rollouts(4))[0].observation[0].tolist() == [10, 11, 12, 20]


def test_as_dataset_of_the_example():
    items, _ = next(iter(example().as_dataset(9, 3, single_deterministic_pass=True)))
    assert items.observation.numpy().tolist() == [
        [10, 11, 12], [11, 12, 12], [20, 21, 22], [21, 22, 23], [21, 22, 23]
    ]  # fmt: skip
    assert (items.reward[1, 2], items.discount[1, 2]) == (0, 0)


def test_a_time_limit_does_not_leak_into_the_next_episode():
    buffer = tt.ReplayBuffer()
    buffer.add_episode(stack(episode(10, [1], terminated=False)))
    buffer.add_episode(stack(episode(20, [100, 100], terminated=False)))
    after = whole(buffer, tt.Transitions(3, gamma=0.5))[0].next_time_step
    assert (after.reward[0], after.discount[0], after.observation[0]) == (1, 1, 11)


@pytest.mark.parametrize("priorities", [False, True])
@pytest.mark.parametrize("disk", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "seed", [2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, 1, 3, 4, 5))]
)
def test_samples_are_the_twins_items_while_the_ring_turns(seed, disk, priorities, tmp_path):
    random = np.random.default_rng(seed)
    buffer, slow, advance = twin.filled(
        seed,
        capacity=[1, 3, 7, 16, 25, 40][seed],
        lanes=int(random.integers(1, 5)),
        ticks=0,
        priorities=tt.Prioritized() if priorities else None,
        directory=tmp_path if disk else None,
    )
    for _ in range(25):
        advance(random.choice([1, 1, 2, 5, 30]))
        for view in VIEWS:
            expected = set(slow.items(view))
            if not expected:
                with pytest.raises(ValueError, match="no valid item"):
                    buffer.sample(view, 1)
                continue
            items, info = buffer.sample(view, 600)
            _, firsts = np.unique(info.ids.reshape(600, -1), axis=0, return_index=True)
            distinct = tf.nest.map_structure(lambda leaf, at=firsts: leaf[at], (items, info))
            assert set(unbatch(*distinct)) == expected, view
            np.testing.assert_allclose(info.probabilities, 1 / len(slow.items(view)), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("view", [*VIEWS, tt.Rollouts(4, stride=3)], ids=str)
@pytest.mark.parametrize("compression", [None, "gzip"], ids=["indexed", "streamed"])
def test_buffers_and_files_give_the_twins_items_once(view, compression, tmp_path):
    buffer, slow, _ = twin.filled(1, capacity=400, lanes=3, ticks=500)
    expected = slow.items(view)
    tt.export(buffer, tmp_path, shard_bytes=2500, compression=compression)
    assert every_item(buffer, view) == expected
    assert every_item(tmp_path, view) == expected
    assert every_item(tmp_path, view, memory_budget=30_000, batch_size=2) == expected
    shuffled = every_item(tmp_path, view, 2, memory_budget=30_000, shuffle=True, seed=0)
    assert shuffled != expected
    assert sorted(shuffled) == sorted(expected)


def test_all_items_are_equally_likely():
    buffer, slow, _ = twin.filled(0, capacity=60, lanes=3, ticks=100)
    counts = np.unique(buffer.sample(tt.Windows(3), 200_000)[1].ids[:, -1], return_counts=True)[1]
    assert len(counts) == len(slow.items(tt.Windows(3)))
    assert abs(counts - counts.mean()).max() < 5 * np.sqrt(counts.mean())


def with_observations(make):
    rows = stack(episode(0, [1] * 5, True))
    buffer = tt.ReplayBuffer()
    buffer.add_episode(rows._replace(observation=make(rows.observation)))
    return buffer


@pytest.mark.parametrize("history", [3, 4])
def test_histories_join_along_channels(history):
    random = np.random.default_rng(0)
    shapes = {"rgb": (5, 6, 3), "grey": (5, 6), "one": (5, 6, 1), "vector": (2,), "scalar": ()}
    frames = {k: random.integers(255, size=(6, *s), dtype=np.uint8) for k, s in shapes.items()}
    buffer = with_observations(lambda _: frames)
    apart = whole(buffer, tt.Transitions(history=history))[0].next_time_step.observation
    view = tt.Transitions(history=history, join_channels=True)
    joined = whole(buffer, view)[0].next_time_step.observation
    for name, values in apart.items():
        join = np.stack if name in ("grey", "scalar") else np.concatenate
        np.testing.assert_array_equal(joined[name], join(list(values.swapaxes(0, 1)), axis=-1))


def test_fields_select_parts_of_the_observation():
    buffer = with_observations(lambda x: {"goal": x, "arm": {"angle": -x, "image": x}})
    items, _ = whole(buffer, tt.Windows(1, fields=["goal", "arm/angle"]))
    expected = np.arange(5)[:, None]
    twin.assert_same(items.observation, {"goal": expected, "arm": {"angle": -expected}})
    with pytest.raises(ValueError, match="no field 'gaol'"):
        buffer.sample(tt.Windows(1, fields=["gaol"]), 1)


def test_vector_rewards_are_summed_apart():
    rows = stack(episode(0, [1, 2], False))
    buffer = tt.ReplayBuffer()
    buffer.add_episode(rows._replace(reward=np.stack([rows.reward, -rows.reward], 1)))
    after = whole(buffer, tt.Transitions(2, gamma=0.5))[0].next_time_step
    assert after.reward.tolist() == [[2, -2], [2, -2]]


def test_long_episodes_are_never_silently_cut():
    with pytest.raises(ValueError, match=r"4 rows.*max_length is 3"):
        example().sample(tt.Episodes(max_length=3), 50)
    buffer = tt.ReplayBuffer(capacity=6)
    buffer.add_episode(stack(episode(0, [1] * 9, True)))
    with pytest.raises(ValueError, match="fits in the capacity"):
        buffer.sample(tt.Episodes(), 1)
    buffer.add_episode(stack(episode(50, [1], True)))
    with pytest.warns(UserWarning, match="outgrew the capacity"):
        assert buffer.sample(tt.Episodes(), 1)[0].observation.tolist() == [[50, 51]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tt.Windows(0), "length must be"),
        (lambda: tt.Windows(2, pad="edge"), "pad must be"),
        (lambda: tt.Transitions(3), "needs gamma"),
        (lambda: tt.Transitions(join_channels=True), "history must be"),
        (lambda: example().sample(tt.Windows(2), 0), "batch_size must be"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
