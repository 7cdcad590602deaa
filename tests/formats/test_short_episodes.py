"""Episodes that are read and written many at a time, beside the same ones taken singly."""

import json

import h5py
import minari
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from minari.data_collector import EpisodeBuffer

import trajectory_tools as tt
from tests.lerobot_files import rows_of
from tests.their_files import their_rlds
from trajectory_tools.formats.hdf5 import arrays
from trajectory_tools.formats.rlds import encoding


def random_episodes(seed, count=12):
    """Some have flags inside, some no flag at their end, and one no steps."""
    random = np.random.default_rng(seed)
    for size in [0, *random.integers(1, 6, count)]:
        steps = {name: np.float32(random.integers(2, size=size)) for name in ("action", "discount")}
        steps |= {"observation": random.random(size, np.float32), "reward": np.zeros(size, "f4")}
        yield steps | {f"is_{name}": random.random(size) < 0.3 for name in ("last", "terminal")}


def into_one_shard(folder, edit=lambda records: records):
    shards = sorted(folder.glob("*.tfrecord-*"))
    records = edit(list(tf.data.TFRecordDataset(list(map(str, shards))).as_numpy_iterator()))
    for shard in shards:
        shard.unlink()
    with tf.io.TFRecordWriter(str(shards[0])) as writer:
        for record in records:
            writer.write(record)
    info = json.loads((folder / "dataset_info.json").read_text())
    info["splits"][0]["shardLengths"] = [len(records)]
    (folder / "dataset_info.json").write_text(json.dumps(info))


def contents(path, **options):
    (series,) = tt.Files(path, **options).series.values()
    blocks = [block for chain in series.chains(True) for block in chain]
    columns = zip(*([*block.leaves, block.row_info[["step", "flags"]]] for block in blocks))
    return [np.concatenate(parts).tolist() for parts in columns]


@pytest.mark.parametrize("seed", range(3))
def test_records_in_one_shard_give_the_rows_of_a_shard_each(tmp_path, seed):
    episodes = list(random_episodes(seed))
    numbers = [{"number": number} for number in range(len(episodes))]
    their_rlds(tmp_path, *episodes, metadata=numbers, episode_features={"number": np.int64})
    choices = [{}, {"last_rows": "real"}, {"split": "test[2:5]+test[7:]", "last_rows": "filler"}]
    expected = [contents(tmp_path, **options) for options in choices]
    table = tt.episode_table(tmp_path)
    into_one_shard(tmp_path)
    assert [contents(tmp_path, **options) for options in choices] == expected
    np.testing.assert_equal(dict(tt.episode_table(tmp_path)), dict(table))


def test_one_bad_record_among_many_is_named_or_left_out(tmp_path):
    def without_an_action(records):
        example = tf.train.Example.FromString(records[5])
        del example.features.feature["steps/action"].float_list.value[0]
        return [*records[:5], example.SerializeToString(), *records[6:]]

    their_rlds(tmp_path, *random_episodes(0))
    expected = contents(tmp_path, split="test[:5]+test[6:]", last_rows="real")
    into_one_shard(tmp_path, without_an_action)
    with pytest.raises(ValueError, match="in episode 5, its fields differ in length"):
        tt.Files(tmp_path)
    with pytest.warns(UserWarning, match="leaving out 1 episode"):
        assert contents(tmp_path, salvage=True, last_rows="real") == expected

    (shard,) = tmp_path.glob("*.tfrecord-*")
    data = bytearray(shard.read_bytes())
    data[40] ^= 1  # In the record of no steps.
    shard.write_bytes(data)
    with pytest.warns(UserWarning, match="leaving out 2 episodes"):
        assert contents(tmp_path, salvage=True, last_rows="real") == expected


PLAIN = [(dtype, "none") for dtype in ("?", "u1", "i4", "i8", "f4", "O")]


@pytest.mark.parametrize(("dtype", "kind"), [*PLAIN, ("f8", "bytes"), ("u1", "zlib")])
def test_tfds_decodes_what_we_encode(dtype, kind):
    random, ends = np.random.default_rng(0), np.array([1, 3, 60])
    numbers = random.integers(-(2**63), 2**63, (60, 2, 3)) >> random.integers(64, size=(60, 2, 3))
    values = numbers.astype("S").astype(object) if dtype == "O" else numbers.astype(dtype)
    described = np.str_ if dtype == "O" else values.dtype.type
    tensor = tfds.features.Tensor(shape=(2, 3), dtype=described, encoding=kind)
    features = tfds.features.FeaturesDict({"größe": tfds.features.Sequence(tensor)})
    records = encoding.records(encoding.feature("größe", kind, values, ends))
    for record, expected in zip(records, np.split(values, ends[:-1]), strict=True):
        tf.train.Example.FromString(record)
        np.testing.assert_array_equal(features.deserialize_example(record)["größe"], expected)


@pytest.fixture
def minari_export(tmp_path):
    values = np.random.default_rng(0).random((30, 3), np.float32)
    buffer = tt.from_arrays(values, values, episode_ends=range(3, 31, 3))
    with pytest.warns(UserWarning, match="Minari export"):
        tt.export(buffer, tmp_path / "out", format="minari")
    return tmp_path / "out"


@pytest.mark.parametrize("room", [0, 20_000])
def test_arrays_that_are_held_have_the_values_of_those_read_later(minari_export, monkeypatch, room):
    expected = rows_of(tt.Files(minari_export))
    monkeypatch.setattr(arrays, "_MOST_HELD_BYTES", room)
    np.testing.assert_equal(tuple(rows_of(tt.Files(minari_export))), tuple(expected))


def test_minari_counts_our_episodes_and_appends_to_one(minari_export):
    dataset = minari.MinariDataset(minari_export / "data")
    assert (dataset.total_episodes, dataset.total_steps) == (10, 20)
    (found,) = dataset.storage.get_episode_metadata([4])
    assert found == {"id": 4, "total_steps": 2}
    step, flag = np.ones((1, 3), np.float32), np.ones(1, bool)
    more = EpisodeBuffer(4, None, None, step, step, step[0, :1], flag, flag, {})
    dataset.storage.update_episodes([more])
    with h5py.File(minari_export / "data" / "main_data.hdf5") as file:
        assert file["episode_4/actions"].shape == (3, 3)
