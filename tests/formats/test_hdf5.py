import json
import shutil

import h5py
import numpy as np
import pytest

import trajectory_tools as tt
from tests import twin
from tests.twin import all_rows, assert_same, every_item, lines_of, whole
from trajectory_tools import datasets
from trajectory_tools.formats import images
from trajectory_tools.schema.nests import path_name, walk

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FLAT = {
    "observations": np.int64([10, 11, 20, 21, 22]),
    "next_observations": np.int64([11, 12, 21, 22, 23]),
    "actions": np.float32([10.5, 11.5, 20.5, 21.5, 22.5]),
    "rewards": np.float32([[1], [2], [3], [4], [5]]),
    "terminals": np.float32([0, 1, 0, 0, 0]),
    "timeouts": np.zeros(5, bool),
}


def write(path, nest, userblock_size=0, **storage):
    with h5py.File(path, "w", userblock_size=userblock_size) as file:
        for keys, values in walk(nest, lists_are_leaves=True):
            file.create_dataset(path_name(keys), data=values, **storage if np.ndim(values) else {})
    return path


def frames(numbers, side=24):
    pixels = [np.random.default_rng(one).integers(0, 256, (side, side, 3)) for one in numbers]
    return np.uint8(pixels)


def demo(number, steps=3, side=24):
    seen = 100 * number + np.arange(steps + 1)
    return {
        "obs": {"at": seen[:-1], "image": frames(seen[:-1], side)},
        "next_obs": {"at": seen[1:], "image": frames(seen[1:], side)},
        "actions": seen[:-1] + 0.5,
        "rewards": np.ones(steps),
        "dones": np.arange(steps) == steps - 1,
        "states": np.zeros((steps, 2)),
    }


def demos(path, *numbers, **storage):
    return write(path, {"data": {f"demo_{one}": demo(one) for one in numbers}}, **storage)


def names_in(source, **options):
    return tt.episode_table(source, **options)["metadata/demo"].tolist()


def test_real_d4rl(real_data):
    files = tt.Files(real_data / "d4rl-hopper-medium-v2")
    step, action, after = whole(files, tt.Transitions())[0]
    with h5py.File(real_data / "d4rl-hopper-medium-v2/hopper_medium-v2.hdf5") as file:
        assert_same(
            [step.observation, action.action, after.observation, after.reward, after.discount == 0],
            [
                file[name][:]
                for name in ("observations", "actions", "next_observations", "rewards", "terminals")
            ],
        )
        assert_same(action.info, {name: array[:] for name, array in file["infos"].items()})
    assert [line[::2] for line in lines_of(files)] == [(470, "terminated"), (441, "terminated")]
    assert (files.metadata["algorithm"], tt.check(files)) == ("SAC", [])


def test_real_robomimic(real_data, tmp_path):
    path = real_data / "robomimic-lift-ph/lift_low_dim.hdf5"
    tt.export(path, tmp_path)
    with h5py.File(path) as file:

        def column(name):
            return np.concatenate([file[f"data/demo_{i}/{name}"] for i in range(2)])

        for source in (path, tt.load(path), tmp_path):
            step, action, after = whole(source, tt.Transitions())[0]
            for name in file["data/demo_0/obs"]:
                assert_same(step.observation[name], column(f"obs/{name}"))
                assert_same(after.observation[name], column(f"next_obs/{name}"))
            assert_same(
                [action.action, action.info["states"]], [*map(column, ["actions", "states"])]
            )
            assert after.discount.tolist() == (1 - column("dones")).tolist()
            assert lines_of(source) == [(59, 5, "terminated"), (58, 5, "terminated")]
        listed = {name.decode() for name in file["mask/train"]}
    with pytest.warns(UserWarning, match="of the 180 demos that mask/train names"):
        assert set(names_in(path, split="train")) == listed & {"demo_0", "demo_1"}
    assert tt.check(path) == []


def test_flat_files_agree_with_the_twin(tmp_path):
    path = write(tmp_path / "a.hdf5", FLAT)
    for view in (tt.Transitions(2, gamma=0.5), tt.Windows(2)):
        assert every_item(path, view) == every_item(twin.example(), view)
    assert lines_of(path) == lines_of(twin.example())


@pytest.mark.slow
@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize("has_next", [False, True])
def test_many_short_episodes_with_large_fields(tmp_path, storage, has_next):
    terminals, timeouts = np.random.default_rng(0).random((2, 400)) < 0.2
    seen = np.arange(400) + 1000 * np.append(0, np.cumsum(terminals | timeouts)[:-1])
    given = {"observations": {"at": seen, "camera": {"top": frames(seen)}}, "actions": -seen}
    given |= {"terminals": terminals, "timeouts": timeouts, "rewards": np.float32(seen % 7)}
    if has_next:
        given["next_observations"] = {"at": seen + 1, "camera": {"top": frames(seen + 1)}}
    files = tt.Files(write(tmp_path / "a.h5", given, userblock_size=512, **storage))
    rows, expected = all_rows(files), tt.from_arrays(**given)
    assert_same(rows, all_rows(expected))
    assert_same(rows.observation["camera"]["top"], frames(rows.observation["at"]))
    assert lines_of(files) == lines_of(expected)
    assert len(set(tt.episode_table(files)["id"])) == len(lines_of(expected))
    assert len(files.series["agent"].containers) == 1
    view = tt.Transitions(2, gamma=0.5, fields=["at"])
    shuffled = every_item(files, view, shuffle=True, memory_budget=200_000)
    assert sorted(shuffled) == sorted(every_item(expected, view))


def test_flat_files_without_timeouts(tmp_path):
    given = FLAT | {"terminals": np.zeros(5), "timeouts": None}
    with pytest.warns(UserWarning, match=r"after 1 action that no flag.*actions\[1\]"):
        found = lines_of(write(tmp_path / "a.h5", given))
    assert found == [(2, 3, "truncated"), (3, 12, "truncated")]
    with pytest.warns(UserWarning, match="only terminals end its episodes"):
        found = lines_of(write(tmp_path / "a.h5", given | {"next_observations": None}))
    assert found == [(5, 15, "truncated")]


def test_what_is_not_a_step(tmp_path):
    more = {"infos": {"goal": np.arange(5), "table": np.arange(3)}, "costs": np.ones(5, ">f4")}
    more["metadata"] = {"weights": np.arange(5), "algorithm": "SAC"}
    with pytest.warns(UserWarning, match="leaves out 'table'"):
        files = tt.Files(write(tmp_path / "a.h5", FLAT | more))
    expected = {"goal": np.int64([0, 1, 0, 2, 3, 4, 0]), "costs": np.float32([1, 1, 0, 1, 1, 1, 0])}
    assert_same(all_rows(files).policy_info, expected)
    assert files.metadata == {"algorithm": "SAC"}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"rewards": np.ones(4)}, {}, r"a.h5: rewards: expected 5 entries, found the shape \(4,\)"),
        ({"terminals": np.full(5, 2)}, {}, "terminals: expected 0 or 1"),
        ({"next_observations": np.ones((5, 2))}, {}, "next_observations: expected int64"),
        ({}, {"split": "train"}, "has no splits"),
        ({"next_observations": None}, {"last_rows": "filler"}, "its last rows are real"),
        ({"actions": None}, {}, "another layout.*next_observations.*from_arrays"),
    ],
)
def test_faulty_flat_files(tmp_path, change, options, message):
    with pytest.raises(ValueError, match=message):
        tt.Files(write(tmp_path / "a.h5", FLAT | change), **options)


def test_demos_are_in_natural_order_and_masks_are_splits(tmp_path):
    path = demos(tmp_path / "a.hdf5", 10, 2, 1)
    with h5py.File(path, "a") as file:
        file["mask/valid"], file["mask/gone"] = np.bytes_(["demo_10", "demo_2"]), [b"demo_7"]
        file["data/demo_2"].attrs.update(success=True, model_file="<mujoco/>")
    rows, table = all_rows(path), tt.episode_table(path)
    assert rows.observation["at"].tolist() == [100 * n + i for n in (1, 2, 10) for i in range(4)]
    assert_same(rows.observation["image"], frames(rows.observation["at"]))
    assert table["metadata/success"].tolist() == [None, True, None]
    assert "metadata/model_file" not in table
    assert tt.episode_table(path, split="valid")["id"].tolist() == table["id"][1:].tolist()
    assert len(tt.load(path, last_rows="real")) == 9
    with pytest.raises(ValueError, match=r"no split 'test'.*\['gone', 'valid'\]"):
        tt.load(path, split="test")
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="'gone' of .* no episode"):
        tt.load(path, split="gone")


@pytest.mark.slow
@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}, {"chunks": True}])
def test_frames_are_drawn_from_files_that_do_not_fit_in_memory(tmp_path, storage):
    for name, first in (("a.h5", 0), ("b.h5", 60)):
        demos(tmp_path / name, *range(first, first + 60), **storage)
    dataset = datasets.sample(tmp_path, tt.Transitions(), 32, seed=0, memory_budget=400_000)
    for (step, action, after), _ in dataset.take(8).as_numpy_iterator():
        assert_same(action.action, step.observation["at"] + 0.5)
        assert_same(step.observation["image"], frames(step.observation["at"]))
        assert_same(after.observation["image"], frames(step.observation["at"] + 1))


def test_dones_set_discounts_and_end_nothing(tmp_path):
    own = demo(0, steps=5) | {"dones": [0, 1, 0, 1, 1], "rewards": [1, 2, 4, 8, 16]}
    path = write(tmp_path / "a.h5", {"data": {"demo_0": own}})
    assert lines_of(path) == [(5, 31, "terminated")]
    after = whole(path, tt.Transitions(2, gamma=1.0))[0].next_time_step
    assert (after.reward.tolist(), after.discount.tolist()) == ([3, 2, 12, 8, 16], [0] * 5)


def test_libero_files_join_although_their_states_differ(tmp_path):
    for number, task in enumerate(["open it", "shut it"]):
        own = demo(number) | {"next_obs": None, "states": np.zeros((3, 4 + number))}
        own["rewards"] = own["dones"] = np.uint8([0, 0, 1])
        with h5py.File(write(tmp_path / f"{number}.hdf5", {"data": {"demo_0": own}}), "a") as file:
            file["data"].attrs["problem_info"] = json.dumps({"language_instruction": task})
    for source in (tmp_path, tmp_path / "*.hdf5", sorted(tmp_path.iterdir())):
        with pytest.warns(UserWarning, match="leaves out 'states'"):
            files = tt.Files(source)
        table, rows = tt.episode_table(files), all_rows(files)
        assert table["metadata/language_instruction"].tolist() == ["open it", "shut it"]
        assert (lines_of(files), len(set(table["id"]))) == ([(3, 1, "terminated")] * 2, 2)
        assert_same(rows.observation["image"], frames([0, 1, 2, 100, 101, 102]))


def test_mimicgen_has_no_rewards_and_arrays_that_are_not_steps(tmp_path):
    own = demo(0) | dict.fromkeys(["next_obs", "rewards", "dones", "states"])
    own |= {"datagen_info": {"pose": np.ones((3, 4, 4))}, "src_demo_inds": [7, 8]}
    path = write(tmp_path / "a.hdf5", {"data": {"demo_0": own}})
    rows, table = all_rows(path), tt.episode_table(path)
    assert_same(rows.policy_info, {"datagen_info": own["datagen_info"]})
    assert np.isnan(rows.reward).all()
    assert (table["metadata/src_demo_inds"].tolist(), *table["ending"]) == ([[7, 8]], "truncated")
    with pytest.raises(ValueError, match="no obs.*dataset_states_to_obs"):
        tt.load(write(path, {"data": {"demo_0": demo(0) | {"obs": None}}}))


def test_demos_may_differ_in_dtype_and_in_having_next_obs(tmp_path):
    first, second = demo(0) | {"next_obs": None, "actions": [1, 2, 3]}, demo(1)
    rows = all_rows(write(tmp_path / "a.h5", {"data": {"demo_0": first, "demo_1": second}}))
    assert rows.action.tolist() == [1, 2, 3, 100.5, 101.5, 102.5, 0]
    assert_same(rows.observation["image"], frames([0, 1, 2, 100, 101, 102, 103]))


def test_a_jump_within_a_demo(tmp_path):
    own = demo(0)
    own["next_obs"]["at"] = np.int64([1, 77, 3])
    with pytest.warns(UserWarning, match=r"data/demo_0/actions\[1\]"):
        files = tt.Files(write(tmp_path / "a.h5", {"data": {"demo_0": own}}))
    assert all_rows(files).observation["at"].tolist() == [0, 1, 77, 2, 3]
    assert len(set(tt.episode_table(files)["id"])) == 2


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}])
def test_fields_and_image_size_admit_what_varies(tmp_path, storage):
    data = {f"demo_{number}": demo(number, side=side) for number, side in enumerate([24, 24, 30])}
    path = write(tmp_path / "a.h5", {"data": data}, **storage)
    with pytest.raises(ValueError, match=r"demo_2: field 'observation/image'.*fields=.*salvage"):
        tt.Files(path)
    assert list(all_rows(tt.Files(path, fields=["at"])).observation) == ["at"]
    with pytest.raises(ValueError, match="a.h5: the observation has no field 'depth'"):
        tt.Files(path, fields=["depth"])
    found = all_rows(tt.Files(path, image_size=(8, 6))).observation
    assert len(found["at"]) == 12
    for number, image in zip(found["at"], found["image"]):
        expected = np.zeros((8, 6, 3), np.uint8)
        images.put(frames([number], 30 if number >= 200 else 24)[0], expected)
        assert_same(image, expected)


def replace(group, name, values):
    del group[name]
    group[name] = values


def spoil_a_chunk(group):
    group["obs/image"].id.write_direct_chunk((0, 0, 0, 0), b"not deflated")


def store_outside(group):
    del group["actions"]
    group.create_dataset("actions", (3,), "f8", external=[(group.file.filename + ".raw", 0, 24)])


def make_virtual(group):
    layout = h5py.VirtualLayout((3,), "f8")
    layout[:] = h5py.VirtualSource("whole/a.h5", "data/demo_0/actions", (3,))
    del group["actions"]
    group.create_virtual_dataset("actions", layout)


def link_out_in_two_steps(group):
    group.file["outside"] = h5py.ExternalLink("whole/a.h5", "data")
    replace(group, "actions", h5py.SoftLink("/outside/demo_0/actions"))


DAMAGE = {
    "no actions": lambda group: group.pop("actions"),
    "no rewards": lambda group: group.pop("rewards"),
    "no dones": lambda group: group.pop("dones"),
    "no camera": lambda group: group.pop("obs/image"),
    "no next camera": lambda group: group.pop("next_obs/image"),
    "short": lambda group: replace(group, "obs/at", [1, 2]),
    "other shape": lambda group: replace(group, "actions", np.ones((3, 2))),
    "chunk": spoil_a_chunk,
    "link": lambda group: replace(group, "obs", h5py.ExternalLink("whole/a.h5", "data/demo_0/obs")),
    "soft link": link_out_in_two_steps,
    "storage": store_outside,
    "virtual": make_virtual,
    "circle": lambda group: group.update(again=group),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_demo_is_named_or_left_out(tmp_path, damage):
    (tmp_path / "whole").mkdir()
    sound = demos(tmp_path / "whole/a.h5", 0, 1, 2, compression="gzip")
    path = shutil.copy(sound, tmp_path)
    with h5py.File(path, "a") as file:
        DAMAGE[damage](file["data/demo_0"])
    with pytest.raises(ValueError, match="a.h5.*demo_0.*salvage=True"):
        tt.load(path)
    with pytest.warns(UserWarning, match="leaving out 1 demo ") as warned:
        files = tt.Files(path, salvage=True)
    assert len(warned) == 1
    assert_same(all_rows(files), twin.take(all_rows(sound), slice(4, None)))
    assert_same(tt.episode_table(files)["id"], tt.episode_table(sound)["id"][1:])


def test_links_within_the_file_are_followed(tmp_path):
    path = demos(tmp_path / "a.h5", 0)
    with h5py.File(path, "a") as file:
        file["data/demo_1"] = h5py.SoftLink("demo_0")
        file["data/demo_0/obs/copy"] = file["data/demo_0/obs/at"]
    rows = all_rows(tt.Files(path, last_rows="real"))
    assert rows.observation["copy"].tolist() == [0, 1, 2, 0, 1, 2]


def test_a_file_that_is_cut_short_is_never_passed_over(tmp_path):
    demos(tmp_path / "a.h5", 0)
    cut = demos(tmp_path / "b.h5", 1)
    cut.write_bytes(cut.read_bytes()[:5000])
    with pytest.raises(ValueError, match="b.h5: it is damaged.*salvage=True"):
        tt.load(tmp_path)
    with pytest.warns(UserWarning, match="leaving out 1 file"):
        assert names_in(tmp_path, salvage=True) == ["demo_0"]


def test_no_file_stays_open_and_a_change_is_noticed(tmp_path):
    files = tt.Files(demos(tmp_path / "a.h5", 0, 1))
    series = files.series["agent"]
    chain = series.encoded_chains(whole_streams=True)[0]
    block = next(chain)
    demos(tmp_path / "a.h5", 5, 6, 7)  # h5py would refuse, if it were open.
    for rest in (chain, series.decoded(iter([block]))):
        with pytest.raises(OSError, match="a.h5 was changed"):
            list(rest)
