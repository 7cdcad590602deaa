"""What a LeRobot dataset's features, episodes and tasks become."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trajectory_tools as tt
from tests.lerobot_files import (
    FIXTURES,
    HEIGHT,
    TASKS,
    WIDTH,
    edit_column,
    edit_feature,
    edit_info,
    image_bytes,
    picture,
    read_video,
    rows_of,
    shown,
    steps_of,
    write_dataset,
)
from tests.twin import FIRST, LAST, MID, assert_same
from trajectory_tools import datasets
from trajectory_tools.formats import images

LENGTHS = {0: 4, 1: 1, 2: 3, 5: 6, 6: 2, 9: 5, 10: 3}
both = pytest.mark.parametrize("version", [2, 3])
recorded = pytest.mark.parametrize("name", ["v2.1", "v3.0"])


def plain(folder, extra=None, lengths=None):
    return write_dataset(folder, 2, lengths or {0: 3}, extra, codec=None)


@recorded
def test_values_are_those_of_lerobots_own_loader(name):
    theirs, files = np.load(FIXTURES / f"{name}-loaded.npz"), tt.Files(FIXTURES / name)
    rows, table = rows_of(files), tt.episode_table(files)
    assert rows.observation.keys() == {"images", "grid", "note"}
    video = rows.observation["images"]["top"].astype(int)
    # Builds of FFmpeg round colours differently. Neighbouring frames are 30 apart.
    np.testing.assert_allclose(video, theirs["observation.images.top"], atol=3)
    assert np.array_equal(rows.observation["images"]["wrist"], theirs["observation.images.wrist"])
    assert np.array_equal(rows.observation["grid"], theirs["observation.grid"])
    assert rows.observation["note"].tolist() == [note.encode() for note in theirs["note"]]
    assert_same((rows.action, rows.reward), (theirs["action"], theirs["next.reward"]))
    assert np.array_equal(rows.discount == 0, theirs["next.done"])
    assert np.array_equal(np.repeat(table["metadata/task"], table["length"]), theirs["task"])
    assert table["ending"].tolist() == ["terminated", "truncated", "terminated"]


@pytest.mark.slow
@recorded
def test_it_is_a_source_like_any_other(name, tmp_path):
    path = FIXTURES / name
    rows = rows_of(tt.Files(path))
    tt.export(path, tmp_path / "copy")
    for source in (path, tt.load(path), tmp_path / "copy"):
        assert_same(next(datasets.rows(source, 100).as_numpy_iterator()), rows)
        assert tt.episode_table(source)["metadata/task"].tolist() == ["push", "pull", "push"]
    frames = dict(zip(map(tuple, rows.action.tolist()), rows.observation["images"]["top"]))
    items, _ = next(datasets.sample(path, tt.Windows(2), 50, seed=0).as_numpy_iterator())
    for action, frame in zip(items.action[:, -1], items.observation["images"]["top"][:, -1]):
        assert np.array_equal(frame, frames[tuple(action.tolist())])
    assert sum(len(info.mask) for _, info in datasets.single_pass(path, tt.Windows(1), 5)) == 16
    assert tt.check(path) == tt.check(tt.load(path))


@pytest.mark.slow
def test_the_real_dataset(real_data):
    path = real_data / "lerobot-v2-pick-and-place"
    with pytest.raises(FileNotFoundError, match="'images/egoview' with fields=.*salvage=True"):
        tt.Files(path)
    with pytest.raises(ValueError, match="all 5 episodes.*'images/egoview' with fields="):
        tt.Files(path, salvage=True)
    files = tt.Files(path, fields=["state", "images/ego_view"], split="train", salvage=True)
    rows, table = rows_of(files), tt.episode_table(files)
    assert table["length"].tolist() == [416, 470, 470, 412, 328]
    assert table["total_reward"].tolist() == [1] * 5
    assert table["ending"].tolist() == ["terminated"] * 5
    assert table["metadata/task"][4] == "pick the spray from the counter and place it in the plate"
    assert rows.action.sum() == pytest.approx(-17347.797, abs=1e-3)
    frames = rows.observation["images"]["ego_view"]
    assert frames[[0, 100, 200]].mean((1, 2, 3)) == pytest.approx([97.59, 100.95, 101.89], abs=6e-3)
    videos = sorted(path.glob("videos/*/*/*.mp4"))
    assert np.array_equal(frames, np.concatenate([read_video(video) for video in videos]))
    states = [pq.read_table(file)["observation.state"] for file in sorted(path.glob("data/*/*"))]
    assert rows.observation["state"].tolist() == [row for one in states for row in one.to_pylist()]


@pytest.mark.parametrize(("version", "row_group_size"), [(2, None), (3, None), (3, 2)])
def test_chunks_shared_files_and_gaps_in_the_indices(tmp_path, version, row_group_size):
    files = tt.Files(write_dataset(tmp_path, version, LENGTHS, row_group_size=row_group_size))
    rows, table = rows_of(files), tt.episode_table(files)
    assert rows.action.tolist() == steps_of(LENGTHS)
    assert shown(rows.observation["images"]["top"]).tolist() == steps_of(LENGTHS)
    assert rows.step_type[:4].tolist() == [FIRST, MID, MID, LAST]
    assert np.isnan(rows.reward).all() and (rows.discount == 1).all()
    assert table["length"].tolist() == list(LENGTHS.values())
    assert table["metadata/episode_index"].tolist() == list(LENGTHS)
    assert table["metadata/task"].tolist() == [TASKS[index % 3] for index in LENGTHS]
    assert set(table["ending"]) == {"truncated"}


@both
def test_splits_keep_the_ids(tmp_path, version):
    path = write_dataset(tmp_path / "set", version, LENGTHS, codec=None)
    edit_info(path, splits={"train": "0:5", "test": "5:100", "none": "3:5", "odd": [1]})
    ids = tt.episode_table(path)["id"].tolist()
    assert len(set(ids)) == len(LENGTHS)
    assert tt.episode_table(tt.Files(path, split="train"))["id"].tolist() == ids[:3]
    assert tt.episode_table(tt.Files(path, split="test"))["id"].tolist() == ids[3:]
    assert tt.episode_table(shutil.copytree(path, tmp_path / "copy"))["id"].tolist() == ids
    for split, message in {"val": "one of .'train'", "none": "no episode", "odd": "range"}.items():
        with pytest.raises(ValueError, match=message):
            tt.Files(path, split=split)


def test_datasets_with_other_statistics_have_other_ids(tmp_path):
    copy = shutil.copytree(FIXTURES / "v2.1", tmp_path / "v2.1")
    file = copy / "meta/episodes_stats.jsonl"
    file.write_text(file.read_text().replace("0.0", "0.5", 1))
    assert not {*tt.episode_table(copy)["id"]} & {*tt.episode_table(FIXTURES / "v2.1")["id"]}


def test_only_a_last_frame_that_is_done_and_not_truncated_terminates(tmp_path):
    done = {0: [2], 1: [1, 2], 2: [1], 3: [2]}
    extra = {
        "next.done": ("bool", [1], lambda episode, step: [step in done[episode]]),
        "next.truncated": ("bool", [1], lambda episode, step: episode == 3 and step == 2),
        "next.success": ("bool", [1], lambda episode, step: episode == step == 1),
        "next.reward": ("int64", [1], lambda episode, step: [step]),
    }
    files = tt.Files(plain(tmp_path, extra, dict.fromkeys(done, 3)), last_rows="filler")
    rows, table = rows_of(files), tt.episode_table(files)
    assert rows.discount.tolist() == [1, 1, 0, 1, 1, 0, 1, 1, 1, 1, 1, 1]
    assert_same(rows.reward, np.tile([0.0, 1.0, 2.0], 4))
    assert rows.observation.keys() == {"state"}
    assert table["ending"].tolist() == ["terminated", "terminated", "truncated", "truncated"]
    assert table["metadata/success"].tolist() == [False, True, False, False]
    assert table["length"].tolist() == table["total_reward"].tolist() == [3] * 4


def test_a_task_that_changes_within_an_episode(tmp_path):
    extra = {"task_index": ("int64", [1], lambda episode, step: episode * (step // 2))}
    table = tt.episode_table(plain(tmp_path, extra, {0: 3, 1: 5}))
    assert table["metadata/task"].tolist() == ["push", "push"]
    assert list(table["metadata/tasks"][1]) == TASKS
    assert list(table["metadata/task_starts"][1]) == [0, 2, 4]


def constants(**values):
    return {
        key.replace("_", "."): ("int64", [1], lambda *_, value=value: value)
        for key, value in values.items()
    }


@pytest.mark.parametrize(
    ("extra", "observation", "action"),
    [
        (constants(actions=1, a_b_c=2, next_x=3), {"a": {"b": {"c": 2}}, "next": {"x": 3}}, 1),
        (constants(action_left=1, action_right_arm=2), (), {"left": 1, "right": {"arm": 2}}),
        (constants(action=1, action_raw=2, actions=3), {"action": {"raw": 2}, "actions": 3}, 1),
        (
            constants(observation_arm_state=1, observation_arm_state_joint_x=2),
            {"arm": {"state": 1, "state.joint.x": 2}},
            (),
        ),
        (constants(observation_pose=1, pose=2), {"observation": {"pose": 1}, "pose": 2}, ()),
    ],
)
def test_names(tmp_path, extra, observation, action):
    path = plain(tmp_path, {"action": None, "observation.state": None} | extra, {0: 1})
    rows = rows_of(tt.Files(path))
    assert (rows.observation, rows.action) == (observation, action)


def test_arrays_have_the_declared_dtype_and_shape(tmp_path):
    grid = np.arange(12).reshape(2, 3, 2)
    extra = {
        "grid": ("uint8", [2, 3, 2], lambda _, step: (grid + step).tolist()),
        "words": ("string", [2], lambda _, step: ["größe", "a" * step]),
        "third": ("float32", [1], lambda _, step: [step / 3]),
    }
    expected = {
        "grid": np.uint8([grid, grid + 1]),
        "words": np.array([["größe".encode(), b""], ["größe".encode(), b"a"]], object),
        "third": np.float32([0, 1 / 3]),
        "state": np.int64([0, 1]),
    }
    assert_same(rows_of(tt.Files(plain(tmp_path, extra, {0: 2}))).observation, expected)


def test_arrays_of_an_extension_type(tmp_path):
    """As Hugging Face's are in a process that has imported `datasets`."""
    values = np.arange(6).reshape(3, 2)
    path = plain(tmp_path, {"pair": ("int64", [2], lambda *_: [0, 0])})
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    edit_column(next(path.glob("data/*/*")), "pair", lambda _: column)
    assert_same(rows_of(tt.Files(path)).observation["pair"], values)


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        (("int64", [2], lambda _, step: [0] * (step + 1)), r"lengths \[1, 2, 3\]"),
        (("int64", [2, 3], lambda *_: [[0, 0]] * 3), r"shape \[2, 3\], found \[3, 2\]"),
        (("int64", [1], lambda _, step: step or None), "1 nulls"),
        (("float32", [2], lambda _, step: [1.0, None]), "3 nulls"),
        (("uint8", [1], lambda *_: 300), "expected uint8, found int64"),
        (("int64", [1], lambda *_: 0.5), "expected int64, found float64"),
        (("int64", [1], lambda *_: "1"), "found string"),
        (("audio", [1], lambda *_: 1), "found 'audio'"),
        (("int64", [None], lambda *_: [1]), "fixed shape"),
        (("image", [2, 2, 3], lambda *_: {"path": "../secret.png"}), "inside the dataset's"),
        (("image", [2, 2, 3], lambda *_: {"bytes": b"no image"}), "cannot be decoded"),
        (("image", [2, 2, 1], lambda *_: image_bytes(np.ones((2, 2), np.uint16))), "of 16"),
        (("image", [2, 2, 3], lambda *_: image_bytes(picture(0, 0))), r"\(64, 96\)"),
    ],
)
def test_a_bad_feature_is_named_and_can_be_left_out(tmp_path, feature, message):
    path = plain(tmp_path, {"observation.odd": feature})
    with pytest.raises(ValueError, match=f"'observation.odd'.*{message}.*'odd' with fields="):
        rows_of(tt.Files(path))
    assert rows_of(tt.Files(path, fields=["state"])).observation["state"].tolist() == [0, 1, 2]


def test_depth_maps_are_refused_and_annotations_left_out(tmp_path):
    path = plain(tmp_path)
    edit_feature(path, "language_events", dtype="language", shape=[1])
    with pytest.warns(UserWarning, match="language_events"):
        assert rows_of(tt.Files(path)).observation.keys() == {"state"}
    edit_feature(path, "depth", dtype="video", shape=[4, 4, 1], info={"is_depth_map": True})
    with pytest.raises(ValueError, match="depth maps"):
        tt.Files(path, fields=["depth"])


@both
def test_images_in_the_table_and_beside_it(tmp_path, version):
    def beside(episode, step):
        file = tmp_path / f"images/side/{episode}-{step}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(image_bytes(picture(episode, step)))
        return {"bytes": None, "path": f"{'/home/recorder/' * (step % 2)}images/side/{file.name}"}

    def inside(format):
        return lambda *at: {"bytes": image_bytes(picture(*at), format), "path": "frame.png"}

    extra = {
        "png": ("image", [3, HEIGHT, WIDTH], inside("PNG")),
        "jpeg": ("image", [HEIGHT, WIDTH, 3], inside("JPEG")),
        "side": ("image", [HEIGHT, WIDTH, 3], beside),
    }
    path = write_dataset(tmp_path, version, LENGTHS, extra, codec=None)
    found = rows_of(tt.Files(path)).observation
    pictures = [picture(*at) for at in steps_of(LENGTHS)]
    assert np.array_equal(found["png"], pictures) and np.array_equal(found["side"], pictures)
    assert shown(found["jpeg"]).tolist() == steps_of(LENGTHS)
    small = np.zeros((10, 30, 3), np.uint8)
    images.put(pictures[-1], small)
    assert np.array_equal(
        rows_of(tt.Files(path, image_size=(10, 30))).observation["png"][-1], small
    )


def test_an_export_never_replaces_it(tmp_path):
    files = tt.Files(plain(tmp_path))
    with pytest.raises(FileExistsError, match="could not be written again"):
        tt.export(files, tmp_path, overwrite=True)
    assert len(tt.load(tmp_path)) == 3
