import json
import sys

import gymnasium as gym
import minari
import numpy as np
import optree
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

import trajectory_tools as tt
from tests import twin
from tests.their_files import their_rlds
from tests.twin import FIRST, LAST, MID, assert_same
from trajectory_tools import datasets
from trajectory_tools.formats.tfrecord import records
from trajectory_tools.schema.rows import ACTS
from trajectory_tools.sources.source import Part
from trajectory_tools.store.episodes import EpisodeTable

pytestmark = pytest.mark.slow

both = pytest.mark.parametrize("format", ["rlds", "minari"])


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)


def contents(source, **options):
    """All rows, and their row_info."""
    (series,) = Part.of(tt.Files(source, **options) if options else source).series().values()
    blocks = [block for chain in series.chains(True) for block in chain]
    leaves = [np.concatenate(leaf) for leaf in zip(*(block.leaves for block in blocks))]
    assert series.rows == len(leaves[0])
    return series.layout.unflatten(leaves), np.concatenate([block.row_info for block in blocks])


def buffer_of(*episodes):
    buffer = tt.ReplayBuffer(capacity=100)
    for rows in episodes:
        buffer.add_episode(rows)
    return buffer


@pytest.mark.parametrize(
    ("name", "rows", "actions", "episodes", "field", "total", "problems"),
    [
        ("rlds-octo-bridge", 250, 250, 25, "action", 179.192, ["final observation"]),
        ("rlds-tfds-bridge", 3, 2, 1, "reward", 0, []),
        ("minari-door-human", 6754, 6729, 25, "reward", 20070.331, []),
    ],
)
def test_real_data(real_data, name, rows, actions, episodes, field, total, problems):
    files = tt.Files(real_data / name)
    found, row_info = contents(tt.load(files))
    assert (len(row_info), np.count_nonzero(row_info["flags"] & ACTS)) == (rows, actions)
    assert len(np.unique(row_info["episode"])) == len(tt.episode_table(files)["id"]) == episodes
    assert getattr(found, field).sum(dtype=np.float64) == pytest.approx(total, abs=1e-3)
    assert found.step_type.dtype == np.int32
    assert (found.discount == 0).sum() == (name == "rlds-tfds-bridge")
    assert_same(next(datasets.rows(files, rows).as_numpy_iterator()), found)
    passed = datasets.single_pass(files, tt.Windows(1), 500)
    assert sum(len(info.mask) for _, info in passed) == actions
    next(iter(datasets.sample(files, tt.Transitions(2, gamma=0.9), 2)))
    mean = getattr(datasets.statistics(files).mean, field)
    assert mean.sum() * actions == pytest.approx(total, abs=1e-3)
    assert [problem.kind for problem in tt.check(files)] == problems


def rich():
    random = np.random.default_rng(0)
    rows = twin.stack(twin.episode(0, [1, 2, 3], True))
    words = np.array(["größe".encode(), b"", b"a b", b"z"], object)
    return rows._replace(
        observation={
            "image": random.integers(0, 256, (4, 32, 32, 3), np.uint8),
            "arm/joints": (random.random((4, 2)), {"open": random.random((4, 6)) < 0.5}),
            "task": words,
            "hints": np.stack([words, words[::-1]], axis=1),
            "nothing": (),
        },
        action=(np.arange(4, dtype=np.int32), random.random(4).astype(np.float16)),
        policy_info={"say": words, "deep": (np.full(4, 2**64 - 1, np.uint64), np.zeros((4, 0)))},
        reward=random.random((4, 2)) * [[1], [1], [1], [0]],
        discount=np.float32([0.9, 1, 0, 1]),
    )


@both
def test_every_kind_of_field_survives(tmp_path, format):
    buffer = buffer_of(rich(), rich())
    tt.export(buffer, tmp_path / "out", format=format)
    tt.export(tmp_path / "out", tmp_path / "shards")
    for source in (tt.load(tmp_path / "out"), tmp_path / "shards"):
        found, expected = contents(source)[0], contents(buffer)[0]
        assert optree.tree_structure(found) == optree.tree_structure(expected)
        assert_same(found, expected)
    assert tt.check(tmp_path / "out") == []


def test_tfds_reads_our_export(tmp_path):
    rows = rich()
    rows.policy_info["say"] = np.array([b"\xff\0"] * 4, object)
    tt.export(buffer_of(rows), tmp_path / "out", format="rlds")
    (episode,) = tfds.builder_from_directory(tmp_path / "out").as_dataset(split="train")
    steps = next(episode["steps"].batch(9).as_numpy_iterator())
    expected = rows.observation | {"arm/joints": dict(zip("01", rows.observation["arm/joints"]))}
    del expected["nothing"]
    assert_same(steps["observation"], expected)
    assert_same(
        [tuple(steps["action"].values()), steps["reward"], steps["say"], steps["deep"]["0"]],
        [rows.action, rows.reward, rows.policy_info["say"], rows.policy_info["deep"][0]],
    )
    flags = [steps[name].tolist() for name in ("is_first", "is_last", "is_terminal")]
    assert flags == [[1, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 1]]
    with pytest.raises(ValueError, match="'policy_info/say'.*UTF-8"):
        tt.export(buffer_of(rows), tmp_path / "other", format="minari")


def test_minari_reads_our_export_without_jax(tmp_path, monkeypatch):
    rows = rich()
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "jax.tree_util", None)
    tt.export(buffer_of(rows), tmp_path / "arm-v0", format="minari")
    dataset = minari.load_dataset("arm-v0")
    (episode,) = dataset.iterate_episodes()
    assert (dataset.spec.dataset_name, dataset.total_steps) == ("arm", 3)
    assert_same(
        [episode.observations["image"], episode.rewards, episode.actions[0]],
        [rows.observation["image"], rows.reward[:3], rows.action[0][:3]],
    )
    assert dataset.observation_space["task"].contains(episode.observations["task"][0])
    assert (episode.terminations.tolist(), episode.truncations.any()) == ([0, 0, 1], False)


@both
@pytest.mark.filterwarnings("ignore:.*Minari export")
def test_open_cut_and_headless_episodes_give_the_same_items(tmp_path, format):
    buffer, _, _ = twin.filled(seed=1, capacity=150, lanes=3, ticks=70)
    tt.export(buffer, tmp_path / "out", format=format)
    files = tt.Files(tmp_path / "out")
    views = [tt.Transitions(2, gamma=0.5), tt.Episodes(8)]
    for view in views + [tt.Windows(3), tt.Rollouts(4)] * (format == "rlds"):
        assert sorted(twin.every_item(files, view)) == sorted(twin.every_item(buffer, view))
    streamed = twin.every_item(files, views[0], shuffle=True, memory_budget=6000)
    assert sorted(streamed) == sorted(twin.every_item(buffer, views[0]))
    assert tt.check(files) == []
    chains = files.series["agent"].chains(False)
    ids = [EpisodeTable.of([chain]).lines["id"] for chain in reversed(chains)]
    assert len(ids) > 8
    assert np.concatenate(ids[::-1]).tolist() == tt.episode_table(files)["id"].tolist()


def test_minari_and_missing_final_observations(tmp_path):
    parts = [(0, [1, 2], True), (10, [3, 4], False), (20, [5], False)]
    buffer = buffer_of(*(twin.stack(twin.episode(*part)[:-1]) for part in parts))
    with pytest.warns(UserWarning, match="1 last actions.*1 rows are left out"):
        tt.export(buffer, tmp_path / "out", format="minari")
    ended, cut = minari.MinariDataset(tmp_path / "out/data").iterate_episodes()
    assert (ended.observations.tolist(), ended.terminations.tolist()) == ([0, 1, 1], [0, 1])
    assert (cut.observations.tolist(), cut.truncations.tolist()) == ([10, 11], [1])
    expected = optree.tree_map(lambda leaf: leaf[:4], contents(buffer)[0])
    assert_same(contents(tmp_path / "out")[0], expected)


@both
def test_agents_get_a_folder_each_and_keep_their_names(tmp_path, format):
    buffers = {"../x": twin.example(), ("red", 1): twin.example()}
    tt.export(buffers, tmp_path / "out", format=format)
    assert {tt.Files(path).agents[0] for path in (tmp_path / "out").iterdir()} == set(buffers)


ENDED = {"observation": [1, 2, 3], "is_last": [0, 0, 1], "is_terminal": [0, 0, 1]}


@pytest.mark.parametrize(
    ("steps", "last_rows", "actions", "discounts"),
    [
        ({"action": [1, 1, 0], "reward": [0, 1, 0]}, None, 2, [1, 0, 1]),
        ({"action": [1, 1, 0], "reward": [0, 1, 0]}, "real", 3, [1, 1, 0]),
        ({"action": [1, 1, 1], "reward": [0, 0, 1]}, None, 3, [1, 1, 0]),
        ({"action": [1, 1, 1]}, "filler", 2, [1, 0, 1]),
        ({"action": [1, 1, 1], "discount": [1, 0, 0]}, None, 2, [1, 0, 1]),
    ],
)
def test_last_steps(tmp_path, steps, last_rows, actions, discounts):
    rows, row_info = contents(their_rlds(tmp_path, ENDED | steps), last_rows=last_rows)
    assert rows.step_type.tolist() == [FIRST, MID, LAST]
    assert np.count_nonzero(row_info["flags"] & ACTS) == actions
    assert rows.discount.tolist() == discounts


def test_rlds_fields_are_read_if_their_shape_is_fixed(tmp_path):
    steps = ENDED | {"pair": [[1, 2]] * 3}
    fixed = their_rlds(tmp_path, steps, pair=tfds.features.Tensor(shape=(2,), dtype=np.int32))
    assert_same(contents(fixed)[0].policy_info, {"pair": np.int32(steps["pair"])})
    their_rlds(tmp_path, steps, pair=tfds.features.Sequence(np.int32))
    with pytest.warns(UserWarning, match="leaving out .'pair'., for want of a fixed shape"):
        assert contents(tmp_path)[0].policy_info == ()


def test_rlds_keeps_the_bits_of_bfloat16(tmp_path):
    seen = np.float32([[0.5, -1.25], [3.5, 1e-3], [7, 2]]).astype(tf.bfloat16.as_numpy_dtype)
    buffer = tt.ReplayBuffer()
    buffer.add_episode(twin.stack(twin.episode(0, [1, 2], True))._replace(observation=seen))
    tt.export(buffer, tmp_path / "run", format="rlds")
    found = twin.all_rows(tmp_path / "run").observation
    assert (found.dtype, found.tobytes()) == (seen.dtype, seen.tobytes())


def test_faulty_rlds_folders(tmp_path):
    their_rlds(tmp_path, ENDED, ENDED)
    with pytest.raises(ValueError, match=r"no split 'val'.*\['test'\]"):
        tt.load(tmp_path, split="val")
    (tmp_path / "theirs-test.tfrecord-00002").touch()
    with pytest.warns(UserWarning, match="does not list.*00002"):
        assert len(tt.load(tmp_path)) == 6
    (tmp_path / "theirs-test.tfrecord-00002").unlink()
    shard = tmp_path / "theirs-test.tfrecord-00001"
    for data, message in [(b"", "is damaged"), (records.frame([b"\xff"]), "does not fit")]:
        shard.write_bytes(data)
        with pytest.raises(ValueError, match=f"00001.*{message}"):
            tt.load(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match="00001"):
        tt.load(tmp_path)
    file = tmp_path / "features.json"
    file.write_text(
        file.read_text().replace("tensorflow_datasets.core.features.dataset_feature", "this")
    )
    with pytest.raises(ValueError, match="never imported"):
        tt.load(tmp_path)
    assert "this" not in sys.modules


def their_minari(folder, *infos, **options):
    images = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    storage = MinariStorage.new(folder / "data", images, gym.spaces.Discrete(3, start=1), **options)
    steps = {"actions": [1, 2], "rewards": [1, 2], "truncations": [False, True]}
    steps |= {"observations": np.zeros((3, 32, 32, 3), np.uint8), "terminations": [False, True]}
    storage.update_episodes([EpisodeBuffer(**steps, infos=info) for info in infos])
    return folder / "data/metadata.json"


@pytest.mark.parametrize("jpeg", [True, False])
def test_their_minari(tmp_path, jpeg):
    file = their_minari(tmp_path, {"say": ["a", "b"]}, jpeg_encoding=jpeg)
    metadata = json.loads(file.read_text())
    del metadata["jpeg_encoding"]
    file.write_text(json.dumps(metadata))
    rows, _ = contents(tmp_path)
    assert (rows.reward.tolist(), rows.discount.tolist()) == ([1, 2, 0], [1, 0, 1])
    assert rows.policy_info["say"].tolist() == [b"a", b"b", b""]
    assert tt.check(tmp_path) == []
    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match="metadata.json.*no action_space"):
        tt.load(tmp_path)


@pytest.mark.parametrize("format", ["rlds", "minari"])
def test_compression_is_refused_where_it_would_do_nothing(format, tmp_path):
    buffer = tt.from_arrays([10, 11], [0, 1])
    with pytest.raises(ValueError, match="compression= is for"):
        tt.export(buffer, tmp_path / "out", format=format, compression="gzip")
    assert not (tmp_path / "out").exists()
