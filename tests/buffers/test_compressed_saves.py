"""Saves of compressed buffers, and saves restored into them."""

import itertools
import json
import zipfile

import numpy as np
import pytest
import tensorflow as tf
import zstandard

import trajectory_tools as tt
from tests import twin
from tests.frames import Scene, assert_same_samples, fill, hasten, pair, with_frames
from tests.twin import assert_same, stack


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    hasten(monkeypatch)


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize(("saved", "restored"), [(True, True), (True, False), (False, True)])
def test_saves_restore_into_either_kind(saved, restored, checkpoint, tmp_path):
    buffer = pair()[0 if saved else 1]
    reordered = buffer.data_spec._asdict() if checkpoint else None  # A dict's fields are sorted.
    fresh = tt.ReplayBuffer(reordered, 60, compress=restored, directory=tmp_path / "rows")
    if checkpoint:
        path = tf.train.Checkpoint(replay=buffer).save(str(tmp_path / "save"))
        tf.train.Checkpoint(replay=fresh).restore(path).assert_consumed()
    else:
        buffer.save(tmp_path / "save")
        fresh.restore(tmp_path / "save")
        assert json.loads(members(tmp_path / "save")["header.json"])["version"] == 2 + saved
    for seed in range(2):
        if checkpoint:
            found, expected = (x.sample(tt.Rollouts(4), 50)[0] for x in (fresh, buffer))
            assert_same(found, expected._asdict())
        else:
            assert_same_samples(fresh, buffer)
        rows = stack([with_frames(row, 12 * seed) for row in twin.episode(0, [1] * 30, True)])
        fresh.add_episode(rows)
        buffer.add_episode(rows)


def test_restoring_over_other_rows_and_an_empty_save(tmp_path):
    ours, plain = pair()
    ours.save(tmp_path / "full")
    fill([ours], 50, seed=1)
    ours.restore(tmp_path / "full")
    assert_same(ours.gather_all(), plain.gather_all())
    ours.clear()
    ours.save(tmp_path / "empty")
    for buffer in (ours, plain):
        buffer.restore(tmp_path / "empty")
        assert len(buffer) == 0
    fill([ours, plain])
    assert_same(ours.gather_all(), plain.gather_all())


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def one_frame(frame):
    return np.array([1, len(frame)], "<i8").tobytes() + frame


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    "chunk",
    [
        b"",
        bytes(8),
        one_frame(b"not a frame"),
        one_frame(zstandard.compress(bytes(1 << 24))),
        one_frame(zstandard.compress(bytes(4095))),
        one_frame(zstandard.compress(bytes(4096))[:-1]),
        one_frame(zstandard.compress(bytes(4096)) * 2),
        one_frame(zstandard.compress(bytes(4096))) + b"more",
        one_frame(zstandard.ZstdCompressor(write_content_size=False).compress(bytes(1 << 24))),
    ],
    ids=itertools.count(),
)
def test_a_wrong_frame_under_a_right_checksum_is_refused(chunk, compress, tmp_path):
    saved, buffer = (tt.ReplayBuffer(capacity=5, compress=x) for x in (True, compress))
    saved.add_episode(Scene(0).frames(1))
    saved.save(tmp_path / "save")
    contents = members(tmp_path / "save")
    assert "0/compressed0/0/0" in contents
    with zipfile.ZipFile(tmp_path / "save", "w") as archive:
        for name, content in (contents | {"0/compressed0/0/0": chunk}).items():
            archive.writestr(name, content)
    buffer.add_episode(frames := Scene(1).frames(2))
    with pytest.raises(ValueError, match="damaged"):
        buffer.restore(tmp_path / "save")
    assert_same(buffer.gather_all()[0].numpy(), frames)


def test_a_flipped_bit_is_refused_or_harmless(tmp_path):
    ours, plain = pair(20)
    ours.save(path := tmp_path / "save")
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for place in random.integers(len(whole), size=60):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            ours.restore(path)
        except ValueError:
            refused += 1
        assert_same(ours.gather_all(), plain.gather_all())
    assert refused > 40
