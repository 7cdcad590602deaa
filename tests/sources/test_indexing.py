"""Random access: files that are drawn from through an index, or streamed with encoded values."""

import collections
import gzip
import os
import shutil
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import trajectory_tools as tt
from tests import twin
from tests.their_files import their_rlds, their_shard
from tests.toys import Shifts
from tests.twin import assert_same, whole
from trajectory_tools import collectors, datasets
from trajectory_tools.formats import cache, images
from trajectory_tools.formats.tfrecord import records

pytestmark = pytest.mark.slow

NO_ROOM = {"memory_budget": 0}
VIEWS = [
    tt.Windows(3, pad="zeros"),
    tt.Transitions(3, gamma=0.5, history=2),
    tt.Episodes(8),
    tt.Steps(3),
    tt.Rollouts(4),
]


def enlarged(number):
    """Fields of every way of storing, which all follow from a row's number."""
    number = np.array(number)
    ramp = number[..., None] + np.arange(1200)
    return {
        "number": number,
        "frame": ramp.astype(np.uint8).reshape(*number.shape, 20, 20, 3),
        "floats": ramp[..., :300].astype(np.float32),
        "wide": -ramp[..., :200],
        "flags": ramp % 3 == 0,
        "words": np.vectorize(lambda n: b"w" * (n % 3), [object])(number),
    }


def large_rows(seed=0):
    """A buffer of enlarged rows, and the twin of their numbers."""
    _, slow, _ = twin.filled(seed, capacity=200, lanes=2, ticks=100)
    buffer = tt.ReplayBuffer()
    for pair in zip(*slow.streams()):
        rows = twin.stack(pair)
        buffer.add_batch(rows._replace(observation=enlarged(rows.observation)))
    return buffer, slow


def numbers_of(items, mask, view):
    """Checks each large value against its row's number, and keeps only the numbers."""
    if isinstance(items, tt.Transition):
        before, after = (numbers_of(step, mask, view) for step in items[::2])
        return tt.Transition(before, items.action_step, after)
    expected = enlarged(items.observation["number"])
    if getattr(view, "pad", "") == "zeros":
        for name, leaf in expected.items():
            leaf[~mask] = b"" if name == "words" else 0
    assert_same(items.observation, expected)
    return items._replace(observation=items.observation["number"])


@pytest.mark.parametrize(
    "options", [{"shard_bytes": 100_000}, {"compression": "gzip"}, {"format": "rlds"}], ids=str
)
def test_large_values_give_the_twins_items(options, tmp_path):
    buffer, slow = large_rows()
    tt.export(buffer, tmp_path, **options)
    files = tt.Files(tmp_path)
    budget = 300_000 if "compression" in options else 0
    for view in VIEWS:
        batches = datasets.single_pass(files, view, 2, True, 0, memory_budget=budget)
        found = [
            item
            for items, info in batches.as_numpy_iterator()
            for item in twin.unbatch(numbers_of(items, info.mask, view), info)
        ]
        assert sorted(found) == sorted(slow.items(view)), view
        assert len(batches) == -(-len(found) // 2)


def test_a_seed_gives_the_same_batches_loaded_or_indexed(tmp_path):
    tt.export(large_rows()[0], tmp_path)
    loaded, indexed = (
        next(datasets.sample(tmp_path, tt.Windows(2), 50, 3, **options).as_numpy_iterator())
        for options in ({}, NO_ROOM)
    )
    assert_same(indexed, loaded)


@pytest.mark.parametrize("form", ["Trajectory", "Transition", "JPEG"])
def test_tf_agents_files_are_the_same_indexed(form, tmp_path):
    rows = twin.stack(twin.episode(10, [1, 2, 3], True) + twin.episode(20, [4, 5], False))
    seen = {name: enlarged(rows.observation)[name] for name in ("frame", "floats", "wide")}
    rows = rows._replace(observation=seen)
    if form == "Transition":
        buffer = twin.row_by_row(rows)
        rows = whole(buffer, tt.Transitions())[0]
    path = their_shard(tmp_path / "a", rows)
    if form == "JPEG":
        examples = list(map(tf.train.Example.FromString, next(records.read(str(path)))))
        for example, frame in zip(examples, seen["frame"]):
            stored = example.features.feature["observation/frame"].bytes_list.value
            stored[0] = tf.io.encode_jpeg(frame).numpy()
        path.write_bytes(records.frame([example.SerializeToString() for example in examples]))
    indexed = whole(path, tt.Transitions(), **NO_ROOM)
    assert_same(indexed, whole(path, tt.Transitions()))
    assert indexed[0].next_time_step.observation["floats"][:, 0].tolist() == [11, 12, 13, 21, 22]


def pictures(count, height=24, width=32, channels=3, dtype=np.uint8, seed=0):
    return (
        np.random.default_rng(seed).integers(0, 256, (count, height, width, channels)).astype(dtype)
    )


def with_cameras(folder, episodes=3, steps=4, **cameras):
    """Each camera is a feature and a function from the episode's number to its values."""
    made = [
        {
            "observation": {name: values(number) for name, (_, values) in cameras.items()}
            | {"place": np.float32([[number, step] for step in range(steps)])},
            "action": np.ones(steps, np.float32),
        }
        for number in range(episodes)
    ]
    described = {name: feature for name, (feature, _) in cameras.items()}
    place = tfds.features.Tensor(shape=(2,), dtype=np.float32)
    return their_rlds(folder, *made, observation=described | {"place": place})


def camera(encoding="jpeg", channels=3, dtype=np.uint8):
    feature = tfds.features.Image(shape=(24, 32, channels), dtype=dtype, encoding_format=encoding)
    return feature, lambda number: pictures(4, channels=channels, dtype=dtype, seed=number)


def tensor(dtype, encoding="none"):
    feature = tfds.features.Tensor(shape=(24, 32, 3), dtype=dtype, encoding=encoding)
    return feature, lambda number: pictures(4, dtype=dtype, seed=number)


def as_tfds_reads(folder):
    episodes = tfds.builder_from_directory(folder).as_dataset(split="test")
    steps = [step["observation"] for one in tfds.as_numpy(episodes) for step in one["steps"]]
    return twin.stack(sorted(steps, key=lambda step: step["place"].tolist()))


def observed(source, view=tt.Windows(1), **options):  # noqa: B008
    items, _ = whole(source, view, **options)
    return twin.take(items.observation, (slice(None), 0))


def test_every_rlds_encoding_is_decoded_as_tfds_does(tmp_path):
    with_cameras(
        tmp_path,
        colour=camera(),
        grey=camera(channels=1),
        lossless=camera("png"),
        depth=camera("png", 1, np.uint16),
        metres=camera("png", 1, np.float32),
        varints=tensor(np.uint8),
        doubles=tensor(np.float64),
        raw=tensor(np.int16, "bytes"),
        deflated=tensor(np.uint8, "zlib"),
    )
    expected = as_tfds_reads(tmp_path)
    assert_same(observed(tmp_path), expected)
    assert_same(observed(tmp_path, **NO_ROOM), expected)
    for shard in tmp_path.glob("*.tfrecord*"):
        shard.write_bytes(gzip.compress(shard.read_bytes()))
    assert_same(observed(tmp_path, memory_budget=300_000), expected)


def test_the_real_bridge_frames_are_those_of_tfds(real_data):
    (folder,) = (real_data / "rlds-octo-bridge").glob("*/*")
    episodes = tfds.builder_from_directory(folder).as_dataset(split="train")
    steps = [step["observation"] for one in tfds.as_numpy(episodes) for step in one["steps"]]
    assert_same(observed(folder, **NO_ROOM), twin.stack(steps))


def test_only_drawn_frames_of_chosen_fields_are_decoded_and_each_once(tmp_path, monkeypatch):
    files = tt.Files(with_cameras(tmp_path, left=camera(), right=camera("png")))
    decoded, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda *args: decoded.append(args[0]) or decode(*args))
    view = tt.Transitions(history=3, fields=["left"])
    batches = datasets.single_pass(files, view, 100, **NO_ROOM)
    assert decoded == []
    ((items, _),) = batches
    assert items.time_step.observation["left"].shape == (9, 3, 24, 32, 3)
    assert len(decoded) == len(set(decoded)) == 12
    assert {value[:2] for value in decoded} == {b"\xff\xd8"}


def test_draws_are_even_over_the_whole_dataset(tmp_path):
    with_cameras(tmp_path, episodes=20, left=camera())
    view = tt.Windows(1, fields=["place"])
    items, info = next(iter(datasets.sample(tmp_path, view, 16_000, seed=0, **NO_ROOM)))
    counts = collections.Counter(map(tuple, items.observation["place"][:, 0].numpy().tolist()))
    assert len(counts) == 80 and 140 < min(counts.values()) < max(counts.values()) < 260
    np.testing.assert_allclose(info.probabilities, 1 / 80)


def test_joint_samples_come_through_the_index(tmp_path):
    with tt.TFRecordWriter(tmp_path) as writer:
        env = collectors.make_env(lambda: Shifts({"a": (0, 4), "b": (1, 3)}), 2)
        collectors.MultiAgentDriver(env, observers=writer, seed=0).run(episodes=6)
    for view in (tt.Transitions(), tt.Episodes(6)):
        assert_same(
            whole(tmp_path, view, aligned=True, **NO_ROOM), whole(tmp_path, view, aligned=True)
        )


def test_image_size_admits_images_of_any_size(tmp_path):
    def flat(number):
        return [np.full((16 + 8 * step, 40 - number, 3), 40 * step, np.uint8) for step in range(4)]

    def striped(number):
        return np.tile(np.uint16([100, 900]), (4, 24, 16))[..., None]

    depth, _ = camera("png", 1, np.uint16)
    varying = tfds.features.Image(encoding_format="jpeg")
    with_cameras(tmp_path, free=(varying, flat), depth=(depth, striped), raw=tensor(np.uint8))
    with pytest.raises(ValueError, match="'observation/free' has images of no fixed.*image_size"):
        tt.Files(tmp_path)
    for options in ({}, NO_ROOM):
        seen = observed(tt.Files(tmp_path, image_size=(12, 10)), **options)
        assert seen["free"].shape == seen["raw"].shape == (12, 12, 10, 3)
        assert abs(seen["free"] - 40 * seen["place"][:, 1, None, None, None]).max() <= 1
        assert set(seen["depth"].flat) == {100, 900}
        expected = tf.image.resize(pictures(4), (12, 10), antialias=True)
        assert abs(seen["raw"][:4] - expected.numpy()).max() <= 1.5
    with pytest.raises(ValueError, match="image_size needs an observation field that is an image"):
        tt.Files(tmp_path, fields=["place"], image_size=(12, 10))


def test_a_value_that_is_damaged_after_indexing_is_never_delivered(tmp_path):
    with_cameras(tmp_path, raw=tensor(np.uint8, "bytes"))
    batches = datasets.single_pass(tmp_path, tt.Windows(1), 100, **NO_ROOM)
    shard = tmp_path / "theirs-test.tfrecord-00001"
    data = bytearray(shard.read_bytes())
    data[data.index(pictures(4, seed=1)[2].tobytes()) + 100] ^= 1
    shard.write_bytes(data)
    with pytest.raises(tf.errors.OpError, match="00001 was changed or damaged.*checksum"):
        list(batches)
    with pytest.raises(ValueError, match="00001 is damaged.*salvage=True"):
        observed(tmp_path, **NO_ROOM)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "WORTH_KEEPING_BYTES", 0)
    return tmp_path / "cache"


@pytest.mark.parametrize("format", ["rlds", "TF-Agents"])
def test_the_index_is_built_once_and_again_when_a_file_changes(
    format, tmp_path, own_cache, monkeypatch
):
    def write(folder, start):
        rows = twin.stack(twin.episode(start, [1] * 30, True))
        if format == "rlds":
            steps = {"observation": np.float32(rows.observation), "action": rows.action}
            return their_rlds(folder, steps)
        folder.mkdir()
        return their_shard(folder / "a.tfrecord", rows).parent

    data, other = write(tmp_path / "data", 10), write(tmp_path / "other", 50)
    before, read, chunks = sorted(data.iterdir()), [], records.chunks
    assert observed(data, **NO_ROOM)[0] == 10 and sorted(data.iterdir()) == before
    monkeypatch.setattr(records, "chunks", lambda *args: read.append(args[0]) or chunks(*args))
    assert observed(data, **NO_ROOM)[0] == 10
    assert len(tt.episode_table(data)["id"]) == 1
    assert [path for path in read if not path.endswith(".spec")] == []

    (shard,) = (path for path in before if ".tfrecord" in path.name and path.suffix != ".spec")
    stamp = shard.stat()
    shutil.copyfile(other / shard.name, shard)
    os.utime(shard, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert shard.stat().st_size == stamp.st_size
    assert observed(data, **NO_ROOM)[0] == 50


def test_a_damaged_index_is_never_believed(tmp_path, own_cache):
    tt.export(twin.example(), tmp_path / "data")
    expected = observed(tmp_path / "data", **NO_ROOM)
    entry = max(own_cache.glob("*.index"), key=os.path.getsize)
    sound, refusals = entry.read_bytes(), 0
    for place in [*range(0, len(sound), 150), *range(len(sound) - 20, len(sound), 4)]:
        entry.write_bytes(sound[:place] + bytes([sound[place] ^ 64]) + sound[place + 1 :])
        try:
            found = observed(tmp_path / "data", **NO_ROOM)
        except (cache.DamagedEntry, tf.errors.UnknownError) as error:
            assert "Open the dataset again" in str(error)
            refusals, found = refusals + 1, observed(tmp_path / "data", **NO_ROOM)
        assert_same(found, expected)
    assert refusals
    entry.write_bytes(b"")
    assert_same(observed(tmp_path / "data", **NO_ROOM), expected)


def test_without_a_cache_folder_the_index_lasts_for_the_process(tmp_path, own_cache):
    own_cache.write_text("a file is in the way")
    tt.export(twin.example(), tmp_path / "data")
    with pytest.warns(UserWarning, match="TRAJECTORY_TOOLS_CACHE"):
        assert observed(tmp_path / "data", **NO_ROOM).tolist() == [10, 11, 20, 21, 22]


def test_the_budget_bounds_a_mixture_of_streams_whose_values_grow(tmp_path):
    """The first frames take a hundredth of the room of the later ones."""
    feature = tfds.features.Image(shape=(128, 128, 3), encoding_format="png")
    with_cameras(tmp_path, 120, left=(feature, lambda number: pictures(4, 128, 128) * (number > 0)))
    for shard in tmp_path.glob("*.tfrecord*"):
        shard.write_bytes(gzip.compress(shard.read_bytes(), 1))
    mixture = datasets.mix([tt.Files(tmp_path, image_size=(4, 4))] * 3, [1, 1, 1])
    batches = datasets.sample(mixture, tt.Windows(2), 16, seed=0, memory_budget=9e6)
    next(iter(batches))
    tracemalloc.start()
    try:
        seen = {
            n for items, _ in batches.take(120) for n in items.observation["place"][:, 0, 0].numpy()
        }
        assert tracemalloc.get_traced_memory()[1] < 12e6  # The files hold 70 MB.
    finally:
        tracemalloc.stop()
    assert len(seen) == 120
