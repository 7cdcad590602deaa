"""Stored data that has been damaged, or that differs from what the reader has."""

import collections
import json
import random
import re
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import tensorflow as tf
from tf_agents.replay_buffers import py_uniform_replay_buffer
from tf_agents.specs import tensor_spec

import trajectory_tools as tt
from tests.faults import numbered, observed, plant, rows_of, tree
from tests.twin import assert_same, episode, example, stack, whole
from trajectory_tools import datasets
from trajectory_tools.formats.tfrecord import manifest

pytestmark = pytest.mark.slow

VERSION_1 = Path(__file__).parent.parent / "fixtures" / "version1"
EXAMPLE = [10, 11, 12, 20, 21, 22, 23]
ROUTES = {
    "load": tt.load,
    "check": tt.check,
    "rows": lambda source: list(datasets.rows(source)),
    "indexed": lambda source: whole(source, tt.Windows(1), memory_budget=300),
}


def rows(start):
    return stack(episode(start, [1, 2], True))


@pytest.mark.parametrize("version", [1, 2])
def test_no_flipped_digit_of_a_manifest_loses_a_row(tmp_path, version, monkeypatch):
    monkeypatch.setattr(manifest, "PAGE_ENTRIES", 1)
    if version == 1:
        shutil.copytree(VERSION_1 / "gzip", tmp_path / "run")
    else:
        with tt.TFRecordWriter(tmp_path / "run", name="old", shard_bytes=400) as writer:
            for part in (episode(10, [1, 2], True), episode(20, [3, 4, 5], False)):
                writer.add_episode(stack(part), "Red 1")
    files, refused = tree(tmp_path / "run"), 0
    places = [
        (name, digit.start())
        for name, text in files.items()
        if name.endswith(".json")
        for digit in re.finditer(rb"\d", text)
    ]
    for name, at in places:
        text = bytearray(files[name])
        text[at] ^= 1
        folder = plant(files | {name: bytes(text)}, tmp_path / f"{name}-{at}")
        try:
            assert observed(folder) == EXAMPLE and tt.Files(folder).agents == ["Red 1"]
        except (ValueError, FileNotFoundError) as error:
            assert re.search("manifest", str(error))
            with pytest.raises((ValueError, FileNotFoundError)):
                tt.TFRecordWriter(folder, name="old")
            refused += 1
        assert tree(folder) == files | {name: text}
    assert refused >= len(places) - (version == 1)  # Version 1's count of streams does no harm.
    assert refused > 40


@pytest.mark.parametrize("text", [b"", b'{"format": "traj', None])
def test_salvage_reads_the_shards_without_their_manifest(tmp_path, text):
    tt.export(example(), tmp_path)
    file = tmp_path / "manifest.json"
    file.write_bytes(file.read_bytes().replace(b"-tools", b"-toolz") if text is None else text)
    with pytest.raises(ValueError, match="manifest.json is damaged.*salvage=True"):
        tt.load(tmp_path)
    with pytest.warns(UserWarning, match="without a manifest"):
        assert observed(tmp_path, salvage=True) == EXAMPLE


def test_a_manifest_that_an_editor_saved_is_sound(tmp_path):
    tt.export(example(), tmp_path)
    file = tmp_path / "manifest.json"
    text = json.dumps(json.loads(file.read_text()), indent=2, sort_keys=True)
    file.write_text(text, "utf-8-sig", newline="\r\n")
    assert observed(tmp_path) == EXAMPLE


def test_a_lost_manifest_hides_no_shard(tmp_path):
    for name, start in (("a", 10), ("b", 20)):
        with tt.TFRecordWriter(tmp_path, name=name) as writer:
            writer.add_episode(rows(start), ("team", 1))
    (tmp_path / "manifest-b.json").unlink()
    assert len(tt.load(tmp_path)) == 6
    for name, overwrite in (("b", False), ("c", True)):
        with pytest.raises(FileExistsError, match="hide"):
            tt.TFRecordWriter(tmp_path, name=name, overwrite=overwrite)


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_sidecar_that_is_cut_anywhere_is_noticed(tmp_path, has_manifest):
    buffer = tt.ReplayBuffer()
    buffer.add_episode({"flag": np.array([True, False])})
    tt.export(buffer, tmp_path)
    if not has_manifest:
        (tmp_path / "manifest.json").unlink()
    (sidecar,) = tmp_path.glob("*/*.spec")
    whole_file = sidecar.read_bytes()
    for length in range(len(whole_file)):
        sidecar.write_bytes(whole_file[:length])
        with pytest.raises(ValueError, match=sidecar.name):
            tt.load(tmp_path)


def test_a_file_from_elsewhere_is_noticed(tmp_path):
    for name, dtype in (("ours", np.uint32), ("other", np.int32)):
        buffer = tt.ReplayBuffer()
        buffer.add_episode({"x": np.arange(4, dtype=dtype)})
        tt.export(buffer, tmp_path / name, shard_bytes=150)
    first, second = sorted((tmp_path / "other/agent").glob("*.tfrecord"))
    shutil.copy(f"{first}.spec", tmp_path / "ours/agent")
    with pytest.raises(ValueError, match="is not the spec that its shard was written with"):
        tt.load(tmp_path / "ours")
    shutil.copy(first, second)
    with pytest.raises(ValueError, match=f"{second.name} has been replaced"):
        tt.load(tmp_path / "other")


@pytest.mark.parametrize("route", ROUTES)
def test_a_shard_that_vanishes_is_named(tmp_path, route):
    folder = tmp_path / "c [1]"
    tt.export(numbered(10, 20, 30), folder, shard_bytes=600)
    files, early = tt.Files(folder), datasets.rows(folder)
    shard = sorted((folder / "agent").glob("*.tfrecord"))[1]
    shard.unlink()
    with pytest.raises(Exception, match=f"{shard.name} was deleted"):
        ROUTES[route](files)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"{shard.name} was deleted"):
        list(early)


@pytest.mark.parametrize("format", ["tfrecord", "rlds", "minari"])
def test_an_open_reader_never_gets_the_rows_of_an_overwrite(tmp_path, format):
    tt.export(numbered(10, 20), tmp_path, format=format)
    files = tt.Files(tmp_path)
    tt.export(numbered(30, 40), tmp_path, format=format, overwrite=True)
    with pytest.raises(OSError, match="after its .* was opened"):
        tt.load(files)


def test_a_run_that_has_rolled_past_a_reader_does_not_load_as_empty(tmp_path):
    with tt.TFRecordWriter(tmp_path, keep_bytes=2000) as writer:
        writer.add_episode(rows(0))
        writer.flush()
        files = tt.Files(tmp_path)
        for start in range(10, 200, 10):
            writer.add_episode(rows(start))
    with pytest.raises(ValueError, match="changed since they were opened"):
        tt.load(files)


def edit_json(file, change):
    fields = json.loads(file.read_text())
    change(fields)
    file.write_text(json.dumps(fields))


def test_absurd_sizes_in_rlds(tmp_path):
    tt.export(numbered(10), tmp_path / "count", format="rlds")
    shutil.copytree(tmp_path / "count", tmp_path / "shape")
    edit_json(
        tmp_path / "count/dataset_info.json",
        lambda info: info["splits"][0].update(shardLengths=[str(10**30)]),
    )
    with pytest.raises(ValueError, match="dataset_info.json is damaged.*it lists 1,000"):
        tt.load(tmp_path / "count")
    features = tmp_path / "shape/features.json"
    text = features.read_text()
    for size, message in ((10**12, "features.json: field .* limit"), (10**8, "does not fit")):
        features.write_text(
            text.replace('"shape": {}', f'"shape": {{"dimensions": ["{size}"]}}', 1)
        )
        with pytest.raises(ValueError, match=message):
            tt.load(tmp_path / "shape")


def test_absurd_sizes_in_minari(tmp_path):
    tt.export(numbered(10, 20), tmp_path, format="minari")
    file = tmp_path / "data/metadata.json"
    for steps in (1, 10**15):
        edit_json(file, lambda fields, steps=steps: fields.update(total_steps=steps))
        assert len(tt.load(tmp_path)) == 6
    edit_json(file, lambda fields: fields.update(total_episodes=10**30))
    with pytest.raises(ValueError, match="main_data.hdf5.*lacks episode 2"):
        tt.load(tmp_path)
    with h5py.File(tmp_path / "data/main_data.hdf5", "a") as data:
        data["episode_1/observations"].resize((10**12,))
    with pytest.raises(ValueError, match="episode_1/observations claims the shape"):
        tt.load(tmp_path)


def test_a_damaged_save_is_named_or_restores_exactly(tmp_path):
    path, chance = tmp_path / "replay.zip", random.Random(0)
    example().save(path)
    good, refused = path.read_bytes(), 0
    for trial in range(600):
        data, buffer = bytearray(good), numbered(50)
        at = chance.randrange(len(data))
        data[at:] = b"" if trial % 10 == 0 else bytes([chance.randrange(256)]) + data[at + 1 :]
        path.write_bytes(data)
        try:
            buffer.restore(path)
        except ValueError as error:
            assert "replay.zip is damaged" in str(error)
            refused += 1
            assert_same(buffer.gather_all(), numbered(50).gather_all())
        else:
            assert_same(buffer.gather_all(), example().gather_all())
    assert refused > 300


@pytest.mark.parametrize(
    "change",
    [
        lambda header: header["ring"].update(counters=[10**15, 0, 0, 0, 0]),
        lambda header: header["ring"].update(counters=[10**30, 10**30, 0, 0, 0]),
        lambda header: header.update(random="x"),
        lambda header: header.pop("ring"),
    ],
)
def test_a_save_with_an_impossible_header(tmp_path, change):
    example().save(tmp_path / "good.zip")
    with (
        zipfile.ZipFile(tmp_path / "good.zip") as good,
        zipfile.ZipFile(tmp_path / "bad.zip", "w") as bad,
    ):
        header = json.loads(good.read("header.json"))
        change(header["stores"][0])
        for name in good.namelist():
            bad.writestr(name, json.dumps(header) if name == "header.json" else good.read(name))
    buffer = numbered(50)
    with pytest.raises(ValueError, match="bad.zip is damaged"):
        buffer.restore(tmp_path / "bad.zip")
    assert len(buffer) == 3


OTHERS = {
    "py buffer": lambda spec: py_uniform_replay_buffer.PyUniformReplayBuffer(
        tensor_spec.to_nest_array_spec(spec), 9
    ),
    "module": lambda _: tf.Module(),
    "variable": lambda _: tf.Variable(3),
    "dict of ours": lambda _: {"agent": example()},
}


@pytest.mark.parametrize("other", OTHERS)
def test_a_checkpoint_of_something_else_is_refused(tmp_path, other):
    path = tf.train.Checkpoint(replay=OTHERS[other](example().data_spec)).save(f"{tmp_path}/c")
    for buffer in (example(), tt.AgentBuffers()):
        with pytest.raises(ValueError, match="no rows of ours"):
            tf.train.Checkpoint(replay=buffer).restore(path)


def test_a_checkpoint_that_lacks_the_buffer_fails_tensorflows_assertion(tmp_path):
    path = tf.train.Checkpoint(step=tf.Variable(1)).save(f"{tmp_path}/c")
    status = tf.train.Checkpoint(step=tf.Variable(0), replay=example()).restore(path)
    with pytest.raises(AssertionError, match="ReplayBuffer"):
        status.assert_existing_objects_matched()


@pytest.mark.parametrize("capacity", [7, 100])
def test_ids_from_before_a_restore_name_no_row_after_it(tmp_path, capacity):
    buffer = numbered(10, 20, 30, capacity=capacity, priorities=tt.Prioritized())
    buffer.save(tmp_path / "save")
    saved = whole(buffer, tt.Windows(2))
    buffer.restore(tmp_path / "save")
    assert_same(whole(buffer, tt.Windows(2)), saved)  # They are still the same rows.
    buffer.add_episode(rows(40))
    stale = whole(buffer, tt.Windows(1))[1].ids
    buffer.restore(tmp_path / "save")
    assert_same(whole(buffer, tt.Windows(2))[0], saved[0])
    buffer.add_episode(rows(50))
    buffer.update_priorities(stale, np.zeros(len(stale)))
    items, info = buffer.sample(tt.Windows(1), 500)
    assert {50, 51} <= set(items.observation.ravel()) and info.ids.min() > stale.max()


Named = collections.namedtuple("Named", "position say goal task")
Reversed = collections.namedtuple("Reversed", "task goal say position")
FIELDS = {
    "position": np.full((3, 2), 1, np.float32),
    "goal": np.full((3, 2), 9, np.float32),
    "say": np.array([b"say"] * 3, object),
    "task": np.array([b"task"] * 3, object),
}


def assert_by_name(observation, expected=FIELDS):
    found = observation if isinstance(observation, dict) else observation._asdict()
    for name, values in expected.items():
        assert set(np.ravel(found[name]).tolist()) == set(values.ravel().tolist())


@pytest.mark.parametrize(("first", "second"), [(Named, dict), (dict, Named), (Named, Reversed)])
def test_fields_are_matched_by_name(tmp_path, first, second):
    episodes = [rows(0)._replace(observation=kind(**FIELDS)) for kind in (first, second)]
    ours, theirs = numbered(), numbered()
    for buffer, one in zip((ours, theirs), episodes):
        buffer.add_episode(one)
        with tt.TFRecordWriter(tmp_path / "run") as writer:
            writer.add_episode(one)
    assert_by_name(tt.load(tmp_path / "run").gather_all().observation)
    assert_by_name(next(iter(datasets.rows(tmp_path / "run", 6))).observation)
    assert_by_name(whole(tmp_path / "run", tt.Windows(1), memory_budget=700)[0].observation)

    mixed = datasets.sample(datasets.mix([ours, theirs], [1, 1]), tt.Windows(1), 50)
    assert_by_name(next(iter(mixed))[0].observation)

    centred = datasets.normalizer(datasets.statistics(ours))(theirs.gather_all()).observation
    assert_by_name(centred, {"position": np.zeros(1), "goal": np.zeros(1)})

    pairs = tt.from_transitions(first(**FIELDS), np.zeros(3), second(**FIELDS))
    assert_by_name(pairs.observation)

    theirs.save(tmp_path / "save")
    ours.restore(tmp_path / "save")
    assert_by_name(ours.gather_all().observation)

    (block,) = tt.Files(tmp_path / "run").series["agent"].chains(True)[0]
    theirs.store.add_block(block)
    assert_by_name(theirs.gather_all().observation)


@pytest.mark.parametrize(("name", "agents"), [("gzip", 1), ("rlds", 2), ("minari", 1)])
def test_version_1_opens_whole(name, agents):
    files = tt.Files(VERSION_1 / name)
    assert len(files.agents) == agents
    for agent in files.agents:
        found = next(iter(datasets.rows(files, 100, agent=agent)))
        assert_same(stack([found]), example().gather_all())


def test_a_checkpoint_of_version_1_opens():
    buffer = numbered()
    tf.train.Checkpoint(buffer=buffer).restore(f"{VERSION_1}/checkpoint/run-1").assert_consumed()
    assert_same(buffer.gather_all(), example().gather_all())


def test_version_1_is_appended_to(tmp_path):
    folder = shutil.copytree(VERSION_1 / "gzip", tmp_path / "gzip")
    shard = sorted(folder.glob("*/*.gz"))[-1]
    shard.write_bytes(shard.read_bytes() + b"\x1f\x8b torn")
    assert observed(folder) == EXAMPLE
    with tt.TFRecordWriter(folder, name="old") as writer:
        writer.add_episode(rows(30), "Red 1")
    assert observed(folder) == EXAMPLE + rows_of(30)
    assert not shard.read_bytes().endswith(b"torn")
    assert json.loads((folder / "manifest-old.json").read_text())["version"] == 2

    folder = shutil.copytree(VERSION_1 / "run", tmp_path / "run")
    before = whole(folder, tt.Transitions(), aligned=True)
    with tt.TFRecordWriter(folder) as writer:
        writer.add_episode(rows(30), "c")
    assert_same(whole(folder, tt.Transitions(), aligned=True, agents=["a", "b"])[0], before[0])
    assert len(tt.load(folder)["c"]) == 3


def test_an_export_of_version_1_is_replaced(tmp_path):
    folder = shutil.copytree(VERSION_1 / "rlds", tmp_path / "rlds")
    tt.export(numbered(30), folder, format="rlds", overwrite=True)
    assert observed(folder) == rows_of(30) and not (folder / "a").exists()


def test_a_store_that_fails_for_a_moment_hides_no_folder(tmp_path, monkeypatch):
    """`gfile.isdir` answers False to any error."""
    root, real = f"ram://{tmp_path}", tf.io.gfile.isdir
    tf.io.gfile.makedirs(root)
    for start in (10, 20):
        tt.export(numbered(start), f"{root}/{start}")
    monkeypatch.setattr(tf.io.gfile, "isdir", lambda path: real(path) and not path.endswith("20"))
    assert observed(root) == rows_of(10, 20)
