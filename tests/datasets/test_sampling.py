import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests.twin import episode, example, stack
from trajectory_tools import datasets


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


def test_an_option_that_would_have_no_effect_is_refused(tmp_path):
    buffer = example()
    tt.export(buffer, tmp_path)
    files = tt.Files(tmp_path)
    for source in (buffer, files, datasets.split(files)[0], datasets.mix([buffer, files], [1, 1])):
        with pytest.raises(TypeError, match="unexpected argument last_rows"):
            datasets.sample(source, tt.Windows(2), 2, last_rows="real")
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
