import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests import twin
from tests.twin import LAST, episode, every_item, example, stack, whole
from trajectory_tools import datasets


def episodes_in(source, **options):
    dataset = datasets.single_pass(source, tt.Windows(2), 50, **options)
    return [int(x) // 100 for items, _ in dataset for x in items.observation[:, -1]]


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


@pytest.mark.parametrize("budget", [1 << 30, 200_000])
def test_workers_read_disjoint_episodes_that_cover_the_data(real_data, budget):
    path, view = real_data / "tfa-ibc-pen", tt.Episodes(100)
    shares = [
        every_item(path, view, 2, shuffle=True, memory_budget=budget, input_context=context)
        for context in (tf.distribute.InputContext(3, worker) for worker in range(3))
    ]
    assert sorted(item for share in shares for item in share) == sorted(every_item(path, view))
    assert min(map(len, shares)) >= 14


def test_a_mixture_follows_its_weights_and_keeps_priorities_apart(tmp_path):
    tt.export(example(), tmp_path)
    live = tt.ReplayBuffer(example().data_spec, priorities=tt.Prioritized())
    batches = iter(datasets.sample(datasets.mix([tmp_path, live], [1, 3]), tt.Windows(2), 4000, 0))
    live.add_episode(stack(episode(100, [1, 1], True)))
    items, info = next(batches)
    demonstrated = items.observation[:, -1].numpy() < 100
    assert demonstrated.mean() == pytest.approx(0.25, abs=0.03)
    assert (info.ids.numpy()[demonstrated] == -1).all()
    live.update_priorities(info.ids, items.observation[:, -1].numpy() == 101)
    assert set(next(batches)[0].observation[:, -1].numpy()) == {10, 11, 20, 21, 22, 101}


def test_statistics_match_numpy_and_normalise(tmp_path):
    buffer, slow, _ = twin.filled(0, 1000, 3, 100)
    tt.export(buffer, tmp_path, shard_bytes=3000)
    rows = stack([row for _, row in slow.log])
    actions = rows.action[rows.step_type != LAST].astype(float)
    for source in (buffer, tmp_path):
        found = datasets.statistics(source)
        for name in ("mean", "std", "min", "max"):
            assert getattr(found, name).action == pytest.approx(getattr(actions, name)())
            assert getattr(found, name).observation == pytest.approx(
                getattr(rows.observation, name)()
            )
    normalize = datasets.normalizer(found, ["action"])
    ((items, _),) = datasets.single_pass(buffer, tt.Transitions(), 1000).map(normalize)
    raw = whole(buffer, tt.Transitions())[0].action_step.action
    np.testing.assert_allclose(
        items.action_step.action, (raw - actions.mean()) / actions.std(), atol=1e-5
    )
    train = datasets.split(buffer, 0.5)[0]
    assert datasets.statistics(train).count.action == len(episodes_in(train))


def test_an_option_that_would_have_no_effect_is_refused(tmp_path):
    buffer = example()
    tt.export(buffer, tmp_path)
    files = tt.Files(tmp_path)
    for source in (buffer, files, datasets.split(files)[0], datasets.mix([buffer, files], [1, 1])):
        with pytest.raises(TypeError, match="unexpected argument shufle$"):
            datasets.sample(source, tt.Windows(2), 2, shufle=True)
    with pytest.raises(TypeError, match=r"salvage.*tt\.Files\(path"):
        tt.load(files, salvage=True)


def test_rows_looks_at_a_buffer_when_iteration_starts():
    a, b = example(), example()
    b.clear()
    both, alone = datasets.rows({"a": a, "b": b}), datasets.rows(b)
    with pytest.raises(tf.errors.InvalidArgumentError, match="holds no row"):
        list(alone)
    for one in episode(10, [1, 2], True):
        b.add_batch(stack([one]))
    assert [int(row.observation) for row in alone] == [10, 11, 12]
    with pytest.raises(tf.errors.InvalidArgumentError, match="differ in number.*agent="):
        list(both)
    for one in episode(20, [3, 4, 5], False):
        b.add_batch(stack([one]))
    assert len(list(both)) == len(a) == 7
