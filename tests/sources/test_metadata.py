import h5py
import minari
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import trajectory_tools as tt
from tests.their_files import their_rlds
from tests.twin import episode, stack

METADATA = [
    {
        "success": number == 1,
        "task": {"name": f"größe {number}", "goal": np.float64([0.1, number])},
        "raw": b"\xff\0" * number,
        "ragged": np.arange(number + 1, dtype=np.uint8),
        "picture": np.full((200, 200, 3), number, np.uint8),
        "id": 7,
        "big-endian": np.array([1, 2], ">i4"),
        "steps": [["a"], ["b"]],
        **({"only": 1.5} if number == 1 else {}),
    }
    for number in range(3)
]


def filled(**options):
    buffer = tt.ReplayBuffer(**options)
    for number, metadata in enumerate(METADATA):
        buffer.add_episode(stack(episode(10 * number, [1, 2], True)), metadata=metadata)
    return buffer


def metadata_of(source):
    table = tt.episode_table(source)
    names = [name for name in table if name.startswith("metadata/")]
    return {
        name.removeprefix("metadata/"): [np.asarray(value).tolist() for value in table[name]]
        for name in names
    }


def test_the_table_has_a_column_for_each_value():
    table = tt.episode_table(filled())
    assert table["metadata/success"].dtype == bool
    assert (table["metadata/task/name"] == "größe 1").tolist() == [False, True, False]
    assert table["metadata/task/goal"].tolist() == [[0.1, 0], [0.1, 1], [0.1, 2]]
    assert table["metadata/only"].tolist() == [None, 1.5, None]
    assert [value.tolist() for value in table["metadata/ragged"]] == [[0], [0, 1], [0, 1, 2]]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["tfrecord", "rlds", "minari"])
def test_it_survives_export_and_load(format, tmp_path):
    tt.export(filled(), tmp_path / "a", format=format)
    tt.export(tt.load(tmp_path / "a"), tmp_path / "b", shard_bytes=300)
    assert metadata_of(tmp_path / "a") == metadata_of(tmp_path / "b") == metadata_of(filled())
    assert tt.episode_table(tmp_path / "b")["metadata/picture"].dtype == np.uint8


def test_it_survives_a_save_and_goes_with_its_rows(tmp_path):
    filled(capacity=7).save(tmp_path / "save")
    buffer = tt.ReplayBuffer(capacity=7)
    buffer.restore(tmp_path / "save")
    assert metadata_of(buffer)["success"] == [False, True, False]
    buffer.add_episode(stack(episode(50, [1, 2, 3], True)))
    assert metadata_of(buffer)["success"] == [False, None]
    assert len(buffer.store.ring.metadata) == 1


def test_a_writer_and_tf_function_take_it(tmp_path):
    buffer, rows = tt.ReplayBuffer(), stack(episode(0, [1], True))
    add = tf.function(
        lambda score: buffer.add_episode(rows, metadata={"a": {"b": score}, "c": "x"})
    )
    with tt.TFRecordWriter(tmp_path) as writer:
        for score in (1, 2):
            add(tf.constant(score))
            writer.add_episode(rows, metadata={"a/b": score, "c": "x"})
    assert metadata_of(buffer) == metadata_of(tmp_path) == {"a/b": [1, 2], "c": ["x", "x"]}
    with pytest.raises(ValueError, match="metadata 'model': expected numbers or strings"):
        buffer.add_episode(rows, metadata={"model": object()})
    assert len(buffer) == 4


def test_other_programs_see_it_and_may_edit_it(tmp_path):
    tt.export(filled(), tmp_path / "rlds", format="rlds")
    episodes = tfds.builder_from_directory(tmp_path / "rlds").as_dataset(split="train")
    assert sorted(one["task"]["goal"].numpy().tolist() for one in episodes)[2] == [0.1, 2]
    tt.export(filled(), tmp_path / "minari", format="minari")
    storage = minari.MinariDataset(tmp_path / "minari/data").storage
    assert [one["success"] for one in storage.get_episode_metadata([0, 1])] == [False, True]
    with h5py.File(tmp_path / "minari/data/main_data.hdf5", "a") as file:
        file["episode_0"].attrs["success"] = True
    assert metadata_of(tmp_path / "minari")["success"] == [True, True, False]


def test_rlds_episode_fields_of_every_shape(tmp_path):
    features = tfds.features
    described = {
        "success": np.bool_,
        "label": features.ClassLabel(names=["no", "yes"]),
        "goal": features.Image(shape=(2, 2, 3)),
        "varied": features.Tensor(shape=(None,), dtype=np.int32),
        "objects": features.Sequence({"name": features.Text()}),
        "nested": features.Sequence(features.Sequence(np.int32)),
    }
    values = [
        {
            "success": n == 1,
            "label": "yes",
            "goal": np.full((2, 2, 3), n, np.uint8),
            "varied": [5] * n,
            "objects": {"name": ["cup"] * n},
            "nested": [[1], [2, 3]],
        }
        for n in (1, 2)
    ]
    steps = {"observation": [1, 2], "action": [1, 1]}
    their_rlds(tmp_path, steps, steps, metadata=values, episode_features=described)
    with pytest.warns(UserWarning, match="'nested' is no array, and is left out"):
        found = metadata_of(tmp_path)
    assert np.array(found.pop("goal")).mean(axis=(1, 2, 3)).tolist() == [1, 2]
    assert found == {
        "success": [True, False],
        "label": [1, 1],
        "varied": [[5], [5, 5]],
        "objects/name": [["cup"], ["cup", "cup"]],
    }


@pytest.mark.slow
def test_real_data(real_data, tmp_path):
    table = tt.episode_table(real_data / "rlds-octo-bridge")
    assert len(table["metadata/file_path"]) == 25
    assert table["metadata/file_path"] is table["metadata/episode_metadata/file_path"]
    table = tt.episode_table(real_data / "minari-door-human")
    np.testing.assert_allclose(table["metadata/rewards_sum"], table["total_reward"])
    tt.export(real_data / "minari-door-human", tmp_path, format="rlds")
    assert metadata_of(tmp_path) == metadata_of(real_data / "minari-door-human")
