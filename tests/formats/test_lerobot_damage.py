"""LeRobot datasets that are damaged, incomplete or changed."""

import warnings

import pytest

import trajectory_tools as tt
from tests.lerobot_files import (
    edit_column,
    edit_feature,
    edit_info,
    rows_of,
    shown,
    steps_of,
    write_dataset,
)

LENGTHS = {0: 4, 1: 5, 2: 3, 3: 6, 4: 2}
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1143093\n"
HARMS = {
    "missing": (lambda file: file.unlink(), "is missing"),
    "pointer": (lambda file: file.write_text(POINTER), "git lfs pull"),
    "empty": (lambda file: file.write_bytes(b""), "damaged|too small"),
    "cut": (lambda file: file.write_bytes(file.read_bytes()[:-5]), "damaged"),
}


def salvaged(path, message):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        files = tt.Files(path, salvage=True)
    (warning,) = caught
    assert message in str(warning.message)
    return files


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("part", ["data/*/*.parquet", "videos/*/*/*.mp4"])
@pytest.mark.parametrize("version", [2, 3])
def test_salvage_leaves_out_what_a_bad_file_holds(tmp_path, version, part, harm):
    path = write_dataset(tmp_path, version, LENGTHS)
    ids = dict(zip(LENGTHS, tt.episode_table(path)["id"].tolist()))
    file, (damage, message) = min(path.glob(part)), HARMS[harm]
    damage(file)
    with pytest.raises((FileNotFoundError, ValueError), match=f"{file.name}.*({message})"):
        rows_of(tt.Files(path))
    lost = [0] if version == 2 else [0, 1, 2]
    if part.startswith("videos"):
        assert rows_of(tt.Files(path, fields=["state"])).action.tolist() == steps_of(LENGTHS)
        if version == 3 and harm == "cut":
            lost = [2]
    kept = {index: length for index, length in LENGTHS.items() if index not in lost}
    files = salvaged(path, f"left out {len(lost)} of 5 episodes")
    rows = rows_of(files)
    assert rows.action.tolist() == steps_of(kept)
    assert shown(rows.observation["images"]["top"]).tolist() == steps_of(kept)
    assert tt.episode_table(files)["id"].tolist() == [ids[index] for index in kept]


@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        ("frame_index", [0, 1, 3, 4], "'frame_index': expected 2 next, found 3"),
        ("episode_index", [1, 1, 1, 1], "expected the 4 frames that meta/ lists, found 0"),
        ("task_index", [0, 0, 7, 0], "a task that meta/ lists, found 7"),
        ("timestamp", [0, 0.05, 0.05, 0.1], "times that rise"),
        ("timestamp", [0, 0.05, float("nan"), 0.15], "times that rise"),
    ],
)
def test_bookkeeping_that_contradicts_itself(tmp_path, key, values, message):
    path = write_dataset(tmp_path, 2, {0: 4, 1: 2})
    edit_column(min(path.glob("data/*/*")), key, lambda _: values)
    with pytest.raises(ValueError, match=f"episode_000000.parquet, episode 0.*{message}"):
        rows_of(tt.Files(path))
    assert rows_of(salvaged(path, "1 of 2")).action.tolist() == steps_of({1: 2})


@pytest.mark.parametrize("version", [2, 3])
def test_a_list_of_episodes_that_is_cut(tmp_path, version):
    path = write_dataset(tmp_path, version, LENGTHS, codec=None)
    file = path / "meta/episodes.jsonl" if version == 2 else max(path.glob("meta/episodes/*/*"))
    file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(ValueError, match=file.name):
        tt.Files(path)
    assert tt.episode_table(salvaged(path, "lacks 1 of them"))["length"].tolist() == [4, 5, 3, 6]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codebase_version": "v1.6"}, "codebase_version among.*found 'v1.6'"),
        ({"codebase_version": "v4.0"}, "found 'v4.0'"),
        ({"fps": 0}, "fps must be positive"),
        ({"features": 3}, "not usable"),
        ({"video_path": None}, "no video_path"),
        ({"data_path": "../{episode_index}.parquet"}, "stay inside"),
        ({"data_path": "/tmp/{episode_index}.parquet"}, "stay inside"),
        ({"data_path": "{episode_index.__class__}"}, "only have blanks"),
        ({"data_path": "{episode_index:0999999999d}"}, "only have blanks"),
        ({"data_path": "{episode_index:.>2}/x"}, "only have blanks"),
        ({"video_path": "{video_key[0]}.mp4"}, "only have blanks"),
        ({"data_path": "{file_index}.parquet"}, "only have blanks"),
    ],
)
def test_an_info_file_that_is_not_usable(tmp_path, changes, message):
    edit_info(write_dataset(tmp_path, 2, {0: 2}), **changes)
    with pytest.raises(ValueError, match=f"info.json.*{message}"):
        tt.Files(tmp_path)


def test_a_features_name_cannot_lead_outside(tmp_path):
    edit_feature(write_dataset(tmp_path, 2, {0: 2}), "../../..", dtype="video", shape=[4, 4, 3])
    with pytest.raises(ValueError, match="outside the dataset's folder"):
        tt.Files(tmp_path)


@pytest.mark.parametrize("part", ["data/*/*.parquet", "videos/*/*/*.mp4"])
def test_a_file_that_changes_after_opening(tmp_path, part):
    files = tt.Files(write_dataset(tmp_path, 2, {0: 2, 1: 9}))
    rows_of(files)
    first, second = sorted(tmp_path.glob(part))
    first.write_bytes(second.read_bytes())
    with pytest.raises(OSError, match="was changed after"):
        rows_of(files)
    first.unlink()
    with pytest.raises(FileNotFoundError, match="was deleted after"):
        rows_of(files)
