import shutil

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.namespace import list_local_namespaces

import trajectory_tools as tt
from tests import twin
from tests.twin import all_rows, assert_same

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]

storages = pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
SPACE = gym.spaces.Dict(
    at=gym.spaces.Box(0, 999, (), np.int64),
    image=gym.spaces.Box(0, 255, (32, 32, 3), np.uint8),
    pair=gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(-1, 1, (2, 2))]),
    task=gym.spaces.Text(9),
)


def recorded(folder, storage, infos=({}, {}, {}), **options):
    """Episodes of two steps that Minari wrote."""
    random, episodes = np.random.default_rng(0), []
    for number, info in enumerate(infos):
        observations = {
            "at": 100 * number + np.arange(3),
            "image": random.integers(0, 256, (3, 32, 32, 3), np.uint8),
            "pair": (np.arange(3), random.random((3, 2, 2), np.float32)),
            "task": ["a", "b", "c"],
        }
        steps = {"actions": np.int64([1, 2]), "rewards": [1.0, 2.0], "truncations": [False] * 2}
        steps |= {"terminations": [False, True], "seed": number}
        episodes.append(EpisodeBuffer(observations=observations, infos=info, **steps))
    folder.mkdir(parents=True, exist_ok=True)
    made = MinariStorage.new(
        folder / "data", SPACE, gym.spaces.Discrete(3), None, storage, **options
    )
    made.update_episodes(episodes)
    return folder


@storages
@pytest.mark.parametrize("jpeg", [True, False])
def test_values_are_those_that_minari_reads(tmp_path, storage, jpeg):
    infos = [{"arm": {"pose": np.full((3, 2, 2), number)}} for number in range(3)]
    rows = all_rows(recorded(tmp_path, storage, infos, jpeg_encoding=jpeg))
    for number, found in enumerate(MinariStorage.read(tmp_path / "data").get_episodes(range(3))):
        ours = twin.take(rows, slice(3 * number, 3 * number + 3))
        texts = np.array([text.encode() for text in found["observations"]["task"]], object)
        assert_same(ours.observation, found["observations"] | {"task": texts})
        assert_same([ours.action[:2], ours.reward[:2]], [found["actions"], found["rewards"]])
        assert_same(ours.policy_info, found["infos"])
        assert ours.discount.tolist() == [1, 0, 1]
    assert tt.episode_table(tmp_path)["metadata/seed"].tolist() == [0, 1, 2]


@storages
def test_every_path_to_a_dataset(tmp_path, storage):
    folder = recorded(tmp_path / "team/arm-v0", storage)
    shutil.copytree(folder / "data", tmp_path / "renamed")
    sources = [tmp_path / "team", folder / "data", [folder, folder / "data"], tmp_path / "renamed"]
    sources.append(folder / "data/metadata.json")
    if storage == "hdf5":
        sources += [folder / "data/main_data.hdf5", tmp_path / "team/**/*.hdf5"]
    for source in sources:
        assert_same(tt.episode_table(source)["id"], tt.episode_table(folder)["id"])


def test_an_export_in_a_namespace_is_listed(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    ids = ["team/arms/left-v0", "team/arms/right-v3"]
    for dataset_id in ids:
        tt.export(twin.example(), tmp_path / dataset_id, format="minari")
    assert list(minari.list_local_datasets()) == ids
    assert list_local_namespaces() == ["team", "team/arms"]
    assert minari.load_dataset(ids[1]).id == ids[1]
    assert len(set(tt.episode_table(tmp_path / "team")["id"])) == 4
    with pytest.warns(UserWarning, match="cannot list .*'team/plain'"):
        tt.export(twin.example(), tmp_path / "team/plain", format="minari")


@storages
def test_infos_that_vary_are_widened_or_left_out(tmp_path, storage):
    usual = {"cost": np.int64([1, 2, 3]), "hits": np.zeros((3, 1)), "name": ["a", "b", "c"]}
    usual["huge"] = np.full(3, 2**60 + 1)
    odd = {"cost": np.full(3, 0.5), "hits": np.zeros((3, 2)), "name": np.arange(3)}
    odd |= {"huge": np.full(3, 0.5), "rare": np.ones(3)}
    with pytest.warns(UserWarning, match="policy_info leaves out") as warned:
        files = tt.Files(recorded(tmp_path, storage, [usual, odd, usual]))
    (warning,) = warned
    assert all(f"'{name}'" in str(warning.message) for name in ("hits", "name", "huge", "rare"))
    assert_same(all_rows(files).policy_info, {"cost": np.array([1, 2, 3, *[0.5] * 3, 1, 2, 3])})


def test_an_arrow_info_that_varies_from_step_to_step(tmp_path):
    infos = [{"contacts": [[1], [], [2, 3]], "gaps": [1, None, 2], "pair": [[1, 2]] * 3}]
    with pytest.warns(UserWarning, match="'contacts'.*'gaps'"):
        rows = all_rows(recorded(tmp_path, "arrow", infos))
    assert_same(rows.policy_info, {"pair": np.int64([[1, 2]] * 3)})


@pytest.mark.parametrize("values", [None, np.zeros((3, 5)), np.zeros((2, 2, 2)), ["a", "b", "c"]])
def test_an_unselected_field_may_be_anything(tmp_path, values):
    with h5py.File(recorded(tmp_path, "hdf5") / "data/main_data.hdf5", "a") as file:
        del file["episode_1/observations/pair/_index_1"]
        if values is not None:
            file["episode_1/observations/pair/_index_1"] = values
    with pytest.raises(ValueError, match="episode 1: .*observations/pair.*fields=.*salvage=True"):
        tt.load(tmp_path)
    found = all_rows(tt.Files(tmp_path, fields=["at"])).observation
    assert_same(found, {"at": np.int64([0, 1, 2, 100, 101, 102, 200, 201, 202])})


def test_fields_of_an_export_keep_its_discounts(tmp_path):
    rows = twin.stack(twin.episode(10, [1, 2], True))
    rows.discount[0] = 0.5
    buffer = tt.ReplayBuffer()
    buffer.add_episode(rows._replace(observation={"a": rows.observation, "b": rows.reward}))
    tt.export(buffer, tmp_path, format="minari")
    with h5py.File(tmp_path / "data/main_data.hdf5", "a") as file:
        del file["episode_0/observations/b"]
    expected = rows._replace(observation={"a": rows.observation})
    assert_same(all_rows(tt.Files(tmp_path, fields=["a"])), expected)


def spoil(data, storage, damage):
    if storage != "hdf5":
        table = data / f"1/part-0.{storage}"
        if damage == "missing":
            shutil.rmtree(table.parent)
        elif damage == "incomplete":
            table.unlink()
        else:
            table.write_bytes(table.read_bytes()[:300])
        return
    with h5py.File(data / "main_data.hdf5", "a") as file:
        if damage == "missing":
            del file["episode_1"]
        elif damage == "incomplete":
            file["episode_1/actions"].resize((1,))
        else:
            file["episode_1/observations/image"][2] = np.zeros_like(
                file["episode_1/observations/image"][2]
            )


@storages
@pytest.mark.parametrize("damage", ["missing", "incomplete", "damaged"])
def test_a_bad_episode_is_named_or_left_out(tmp_path, storage, damage):
    recorded(tmp_path, storage)
    rows, ids = all_rows(tmp_path), tt.episode_table(tmp_path)["id"]
    spoil(tmp_path / "data", storage, damage)
    with pytest.raises(ValueError, match="episode 1.*salvage=True"):
        tt.load(tmp_path)
    with pytest.warns(UserWarning, match="leaving out 1 episode .*episode 1"):
        files = tt.Files(tmp_path, salvage=True)
    assert_same(all_rows(files), twin.take(rows, [0, 1, 2, 6, 7, 8]))
    assert_same(tt.episode_table(files)["id"], ids[[0, 2]])


def test_salvage_of_an_export(tmp_path):
    tt.export(twin.example(), tmp_path, format="minari")
    with h5py.File(tmp_path / "data/main_data.hdf5", "a") as file:
        del file["episode_0/rewards"]
    with pytest.warns(UserWarning, match="episode 0: it lacks rewards"):
        rows = all_rows(tt.load(tmp_path, salvage=True))
    assert_same(rows, twin.take(all_rows(twin.example()), slice(3, None)))
