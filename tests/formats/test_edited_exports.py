"""Our exports, after someone has changed them with the format's own library."""

import json

import h5py
import minari
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from minari.data_collector import EpisodeBuffer

import trajectory_tools as tt
from tests.twin import episode, example, stack, whole

pytestmark = pytest.mark.slow


def transitions(source):
    """Each as (observation, action, reward, discount, next observation)."""
    step, action, after = whole(source, tt.Transitions())[0]
    columns = step.observation, action.action, after.reward, after.discount, after.observation
    return list(zip(*(column.tolist() for column in columns)))


def as_minari_reads(folder):
    found = []
    for own in minari.MinariDataset(folder / "data"):
        seen = own.observations.tolist()
        columns = own.actions.tolist(), own.rewards.tolist(), (1.0 - own.terminations).tolist()
        found += zip(seen, *columns, seen[1:])
    return found


def replace(group, name, values):
    del group[name]
    group[name] = values


def shorten(group):
    for name in ("observations", "actions", "rewards", "terminations", "truncations"):
        replace(group, name, group[name][:-1])


MINARI_EDITS = {
    "rewards": lambda group: group["rewards"].write_direct(group["rewards"][:] - 1),
    "wider rewards": lambda group: replace(group, "rewards", group["rewards"][:] * np.float64(0.1)),
    "actions": lambda group: group["actions"].write_direct(-group["actions"][:]),
    "observations": lambda group: replace(group, "observations", group["observations"][:] / 4),
    "terminations": lambda group: replace(group, "terminations", group["truncations"][:]),
    "a step less": shorten,
    "no infos": lambda group: group.pop("infos"),
    "more infos": lambda group: group.create_dataset("infos/hit", data=group["rewards"][:]),
}


@pytest.mark.filterwarnings("ignore:.*Minari export")
@pytest.mark.parametrize("edit", MINARI_EDITS)
def test_minari(tmp_path, edit):
    buffer = example()
    for one in episode(30, [6, 7, 8, 9], False)[:3]:  # Its last action is only in the infos.
        buffer.add_row(one)
    tt.export({"red": buffer}, tmp_path, format="minari")
    with h5py.File(tmp_path / "data/main_data.hdf5", "a") as file:
        for group in file.values():
            MINARI_EDITS[edit](group)
    assert transitions(tmp_path) == as_minari_reads(tmp_path)
    assert tt.Files(tmp_path).agents == ["red"]
    rewards = whole(tmp_path, tt.Windows(1))[0].reward
    assert (8 in rewards) == (edit == "observations")


def test_an_episode_that_minari_appended(tmp_path):
    rows = stack(episode(10, [1, 2], True))
    rows.discount[0] = 0.5
    buffer = tt.ReplayBuffer()
    buffer.add_episode(rows)
    tt.export(buffer, tmp_path, format="minari")
    added = EpisodeBuffer(
        observations=[7, 8], actions=[0.25], rewards=[0.1], terminations=[True], truncations=[False]
    )
    minari.MinariDataset(tmp_path / "data").update_dataset_from_buffer([added])
    assert transitions(tmp_path) == [
        (10, 10.5, 1, 0.5, 11),
        (11, 11.5, 2, 0, 12),
        (7, 0.25, 0.1, 0, 8),
    ]


def rewrite_rlds(folder, edit, **more_features):
    """Reads the episodes with TFDS, and writes what `edit` makes of them into one shard."""
    builder = tfds.builder_from_directory(folder)
    data = builder.as_dataset(split="train", read_config=tfds.ReadConfig(interleave_cycle_length=1))
    episodes = edit([next(own["steps"].batch(99).as_numpy_iterator()) for own in data])
    fields = dict(builder.info.features["steps"].feature.items()) | more_features
    features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(fields)})
    features.save_config(str(folder))
    for shard in folder.glob("*.tfrecord-*"):
        shard.unlink()
    with tf.io.TFRecordWriter(f"{folder}/trajectories-train.tfrecord-00000-of-00001") as writer:
        for steps in episodes:
            writer.write(features.serialize_example({"steps": steps}))
    info = json.loads((folder / "dataset_info.json").read_text())
    info["splits"][0]["shardLengths"] = [str(len(episodes))]
    (folder / "dataset_info.json").write_text(json.dumps(info))


def each(**changes):
    return lambda episodes: [
        steps | {name: change(steps) for name, change in changes.items()} for steps in episodes
    ]


def first_two_steps(episodes):
    cut = [tf.nest.map_structure(lambda leaf: leaf[:2], steps) for steps in episodes]
    return each(is_last=lambda _: np.array([False, True]))(cut)


A = [(10, 10.5, 1, 1, 11), (11, 11.5, 2, 0, 12)]
B = [(20, 20.5, 3, 1, 21), (21, 21.5, 4, 1, 22), (22, 22.5, 5, 1, 23)]
RLDS_EDITS = {
    "rewards": (
        each(reward=lambda steps: steps["reward"] * 2),
        [(*one[:2], 2 * one[2], *one[3:]) for one in A + B],
    ),
    "discounts": (
        each(discount=lambda steps: np.full_like(steps["discount"], 0.5)),
        [(*one[:3], 0.5, one[4]) for one in A + B],
    ),
    "is_terminal": (
        each(is_terminal=lambda steps: steps["is_last"] & ~steps["is_terminal"]),
        [A[0], (11, 11.5, 2, 1, 12), *B[:2], (22, 22.5, 5, 0, 23)],
    ),
    "fewer episodes": (lambda episodes: episodes[1:], B),
    "more episodes": (lambda episodes: episodes * 2, (A + B) * 2),
    "fewer steps": (first_two_steps, [A[0], B[0]]),
}


@pytest.mark.parametrize("edit", RLDS_EDITS)
def test_rlds(tmp_path, edit):
    tt.export(example(), tmp_path, format="rlds")
    change, expected = RLDS_EDITS[edit]
    rewrite_rlds(tmp_path, change)
    assert transitions(tmp_path) == expected
    assert tt.check(tmp_path) == []


def test_rlds_with_other_features(tmp_path):
    tt.export(example(), tmp_path, format="rlds")
    edit = each(
        observation=lambda steps: np.float32(steps["observation"]), hit=lambda s: s["reward"]
    )
    rewrite_rlds(tmp_path, edit, observation=np.float32, hit=np.float32)
    assert transitions(tmp_path) == A + B
    rows = tt.load(tmp_path).gather_all()
    assert rows.observation.dtype == tf.float32
    assert rows.policy_info["hit"].numpy().tolist() == [[1, 2, 0, 3, 4, 5, 0]]
