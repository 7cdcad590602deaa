"""RLDS as people have it: parts of splits, several datasets, odd fields and bad episodes."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import trajectory_tools as tt
from tests.their_files import their_rlds
from tests.twin import assert_same, example, whole
from trajectory_tools import datasets
from trajectory_tools.formats.tfrecord import records
from trajectory_tools.schema.episode_ids import NUMBER_MASK

pytestmark = pytest.mark.slow


def numbered(folder, numbers):
    episodes = [{"observation": np.float32([n, n]), "action": np.float32([1, 1])} for n in numbers]
    return their_rlds(folder, *episodes)


def numbers_in(source, **options):
    return whole(source, tt.Episodes(), **options)[0].observation[:, 0].tolist()


@pytest.mark.parametrize("split", ["train[:95%]", "train[95%:]", "train[3:7]+val[-2:]", "all"])
def test_split_expressions_mean_what_they_do_in_tfds(split, real_data):
    (folder,) = (real_data / "rlds-octo-bridge").glob("*/*")
    episodes = tfds.as_numpy(tfds.builder_from_directory(folder).as_dataset(split=split))
    expected = [[step["action"].tolist() for step in one["steps"]] for one in episodes]
    items, _ = whole(folder, tt.Episodes(fields=["state"]), split=split)
    assert sorted(items.action.tolist()) == sorted(expected)


def test_parts_of_a_split_keep_their_ids_and_bad_ones_are_named(tmp_path):
    numbered(tmp_path, range(10))
    assert numbers_in(tmp_path, split="test[2:-3]", memory_budget=0) == [2, 3, 4, 5, 6]
    ids = tt.episode_table(tmp_path)["id"]
    assert tt.episode_table(tmp_path, split="test[8:]")["id"].tolist() == ids[8:].tolist()
    for split in ("test[", "test[4:4]", "train[:5%]", "test[:200%]", ""):
        with pytest.raises(ValueError, match=r"has no split.*\['test'\]"):
            tt.Files(tmp_path, split=split)
    with pytest.raises(ValueError, match="twice"):
        tt.Files(tmp_path, split="test[:3]+test[2:]")


def test_several_datasets_are_one_source(tmp_path):
    folders = [numbered(tmp_path / f"day_{n}", [n % 9]) for n in range(10)]
    for source in (folders, tmp_path, f"{tmp_path}/day_*"):
        assert numbers_in(source) == numbers_in(source, memory_budget=0) == [*range(9), 0]
    assert len(set(tt.episode_table(folders)["id"])) == 10
    validation = numbers_in(datasets.split(folders[:9], 0.5)[1])
    assert numbers_in(datasets.split(folders[8::-1], 0.5)[1]) == validation[::-1]


def test_datasets_with_frames_of_different_sizes_and_formats_join(tmp_path):
    def with_frames(name, height, value):
        frames = np.full((2, height, 20, 3), value, np.uint8)
        feature = tfds.features.Image(shape=frames.shape[1:], encoding_format="png")
        steps = {"observation": frames, "action": np.float32([1, 1])}
        return their_rlds(tmp_path / name, steps, observation=feature)

    folders = [with_frames("a", 20, 1), with_frames("b", 30, 2), tmp_path / "c"]
    tt.export(with_frames("exported", 40, 3), folders[2])
    with pytest.raises(ValueError, match="b has another spec than .*a: field 'observation'"):
        tt.Files(folders)
    for budget in (0, 1e9):
        items, _ = whole(tt.Files(folders, image_size=(8, 8)), tt.Windows(1), memory_budget=budget)
        assert items.observation.mean(axis=(1, 2, 3, 4)).tolist() == [1, 1, 2, 2, 3, 3]


def test_likely_copies_in_one_folder_are_not_joined_unasked(tmp_path):
    (tmp_path / "set").mkdir()
    versions = [numbered(tmp_path / "set" / version, [1]) for version in ("1.0.0", "1.1.0")]
    with pytest.raises(ValueError, match="may be the same episodes.*1.0.0.*1.1.0"):
        tt.Files(tmp_path / "set")
    assert numbers_in(versions) == [1, 1]
    tt.export(example(), tmp_path / "both" / "run")
    tt.export(example(), tmp_path / "both" / "converted", format="rlds")
    with pytest.raises(ValueError, match="may be the same episodes"):
        tt.Files(tmp_path / "both")


def test_fields_of_no_fixed_shape_leave_the_rest_readable(tmp_path):
    seen = {"x": np.float32([1, 2]), "names": [["a"], ["a", "b"]]}
    described = {"x": np.float32, "names": tfds.features.Sequence(tfds.features.Text())}
    their_rlds(tmp_path, {"observation": seen, "action": np.float32([1, 1])}, observation=described)
    expected = {"x": np.float32([[1], [2]])}
    assert_same(whole(tmp_path, tt.Windows(1, fields=["x"]))[0].observation, expected)
    with pytest.warns(UserWarning, match="leaving out.*observation/names"):
        assert_same(whole(tmp_path, tt.Windows(1))[0].observation, expected)
    with pytest.raises(ValueError, match="'observation/names' has no fixed shape"):
        tt.Files(tmp_path, fields=["x", "names"])
    with pytest.raises(ValueError, match=r"no field 'y'; it has \['names', 'x'\]"):
        tt.Files(tmp_path, fields=["y"])


def test_salvage_leaves_out_each_kind_of_bad_episode(tmp_path):
    frames = np.zeros((2, 8, 8, 3), np.uint8)
    episodes = [{"observation": frames + n, "action": np.float32([n, n])} for n in range(1, 8)]
    feature = tfds.features.Image(shape=(8, 8, 3), encoding_format="png")
    shards = sorted(their_rlds(tmp_path, *episodes, observation=feature).glob("*.tfrecord*"))
    ids = tt.episode_table(tmp_path)["id"]

    def edit(shard, key, change):
        example = tf.train.Example.FromString(next(records.read(str(shard)))[0])
        change(example.features.feature[key])
        shard.write_bytes(records.frame([example.SerializeToString()]))

    edit(shards[4], "steps/action", lambda stored: stored.float_list.value.append(0))
    edit(
        shards[5], "steps/observation", lambda stored: stored.bytes_list.value.__setitem__(1, b"?")
    )
    with pytest.raises(
        ValueError, match="00004 does not fit.*episode 4.*differ in length.*salvage"
    ):
        tt.load(tmp_path)
    shards[0].unlink()
    shards[2].write_bytes(shards[2].read_bytes()[:-9])
    shards[3].write_bytes(shards[3].read_bytes().replace(b"PNG", b"png"))
    with pytest.warns(UserWarning, match="leaving out 5 episodes"):
        files = tt.Files(tmp_path, salvage=True)
    for budget in (0, 1e9):
        items, _ = whole(files, tt.Episodes(), memory_budget=budget)
        assert items.observation.mean(axis=(1, 2, 3, 4)).tolist() == [2, 7]
    numbers = tt.episode_table(files)["id"] & NUMBER_MASK  # These decide splits.
    assert numbers.tolist() == (ids[[1, 6]] & NUMBER_MASK).tolist()


def test_a_frame_that_cannot_be_decoded_is_named_and_does_not_jam_the_iterator(tmp_path):
    steps = {
        "observation": np.zeros((30, 400, 400, 3), np.uint8),
        "action": np.ones(30, np.float32),
    }
    feature = tfds.features.Image(shape=(400, 400, 3), encoding_format="jpeg")
    (shard,) = their_rlds(tmp_path, steps, observation=feature).glob("*.tfrecord*")
    stored = tf.train.Example.FromString(next(records.read(str(shard)))[0])
    frames = stored.features.feature["steps/observation"].bytes_list.value
    frames[7] = frames[7][:100]
    shard.write_bytes(records.frame([stored.SerializeToString()]))
    batches = datasets.sample(tmp_path, tt.Windows(1), 18, seed=0, memory_budget=0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="00000.*observation.*salvage=True"):
        list(batches.take(20))
    assert len(list(batches.ignore_errors().take(20))) == 20


def test_shards_of_another_template_are_watched_for_changes(tmp_path):
    (shard,) = numbered(tmp_path, [1]).glob("*.tfrecord*")
    shard.replace(tmp_path / "test.00000")
    info = tmp_path / "dataset_info.json"
    edited = info.read_text().replace("{DATASET}-{SPLIT}.{FILEFORMAT}-", "{SPLIT}.")
    info.write_text(edited)
    assert numbers_in(tmp_path, memory_budget=0) == [1]
    (other,) = numbered(tmp_path.with_suffix(".other"), [7]).glob("*.tfrecord*")
    other.replace(tmp_path / "test.00000")
    assert numbers_in(tmp_path, memory_budget=0) == [7]


def test_shards_that_have_no_splits_refuse_one(tmp_path):
    tt.export(example(), tmp_path)
    with pytest.raises(ValueError, match="no splits.*datasets.split"):
        tt.Files(tmp_path, split="train[:95%]")
