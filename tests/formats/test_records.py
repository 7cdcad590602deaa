"""Our framing, parser and reader of specs, against TensorFlow's."""

import json
import struct

import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from trajectory_tools.bridge.internals import BoundedTensorSpec
from trajectory_tools.formats.tfrecord import decoder, encoder, manifest, parser, records, sidecar
from trajectory_tools.formats.tfrecord.sidecar import Sidecar
from trajectory_tools.schema.rows import Block, unnumbered
from trajectory_tools.schema.specs import Layout, as_spec

DTYPES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?", "c8"]


def payloads_of(framed):
    chunk = records.Chunk("shard", 0, 0, np.frombuffer(framed, np.uint8).copy(), 1 << 30)
    (payloads,) = chunk.payloads()
    return payloads


def both(listed, described):
    """The leaves from our parser and from TensorFlow's, or None where one refuses the records."""
    fields = range(len(described.layout.specs))
    try:
        ours, _ = parser.Parser(described).parse("a", payloads_of(records.frame(listed)), fields)
    except ValueError as error:
        assert str(error).startswith("a: ")
        ours = None
    try:
        return ours, [leaf.numpy() for leaf in decoder.decode(tf.constant(listed), described)]
    except (tf.errors.InvalidArgumentError, UnicodeDecodeError):  # It may quote the record.
        return ours, None


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        if one.dtype == object:
            assert one.tolist() == other.tolist()
        else:
            assert one.tobytes() == other.tobytes()


@pytest.mark.parametrize("seed", range(4))
def test_every_dtype_comes_back_from_either_parser(seed, tmp_path):
    random, count = np.random.default_rng(seed), 9
    rows = {}
    for dtype in map(np.dtype, DTYPES):
        shape = (count, *random.integers(0, 6, random.integers(3)))
        raw = random.integers(
            2 if dtype.kind == "b" else 256, size=(*shape, dtype.itemsize), dtype="u1"
        )
        rows[dtype.name] = raw.view(dtype)[..., 0]
    rows["strided"] = random.random((4, count), np.float32).T
    if seed % 2:
        texts = [random.bytes(random.integers(200)) for _ in range(2 * count)]
        rows["text"] = np.array(texts, object).reshape(count, 2)
    layout = Layout.of(rows)
    block = Block(layout, layout.flatten(rows), unnumbered(np.zeros(count, int)))
    (tmp_path / "a").write_bytes(encoder.encode(block, np.arange(count)).contents)
    listed = list(tf.data.TFRecordDataset(str(tmp_path / "a")).as_numpy_iterator())
    ours, theirs = both(listed, Sidecar(layout, ours=True))
    assert_same(ours, theirs)
    assert_same(ours[:-1], block.leaves)


def field(number, contents):
    return bytes([number << 3 | 2, len(contents)]) + contents


def entry(name, kind, listed):
    return field(1, field(1, name) + field(2, field(kind, listed)))


FLOATS, ONE = struct.pack("<2f", 1.5, -2), struct.pack("<f", 3)
A, B = entry(b"a", 2, field(1, FLOATS)), entry(b"ab", 3, field(1, b"\x81\x01\x05"))
C = entry(b"b", 1, field(1, ONE))
THEIRS = Sidecar(
    Layout.of({"a": np.zeros((1, 2), "f4"), "ab": np.zeros((1, 2), int), "b": np.zeros(1, "i4")}),
    ours=False,
)


def test_any_order_and_form_that_tensorflow_takes_gives_the_same():
    listed = [
        field(1, A + B + C),
        field(1, C + B + A),
        field(1, B) + field(1, entry(b"other", 1, b"") + A + C),
        field(1, A + B + C + entry(b"a", 2, field(1, ONE + ONE))),
        field(1, entry(b"a", 2, b"\x0d" + ONE + b"\x0d" + ONE) + B + C),
        field(1, A + entry(b"ab", 3, b"\x08\x81\x01\x08" + b"\xff" * 9 + b"\x01") + C),
    ]
    assert_same(*both(listed, THEIRS))


@pytest.mark.parametrize(
    "entries",
    [
        A + B,
        B + C + entry(b"a", 2, field(1, ONE)),
        B + C + entry(b"a", 2, field(1, FLOATS + ONE)),
        B + C + entry(b"a", 1, field(1, FLOATS)),
        A + C + entry(b"ab", 3, field(1, b"\x01")),
        A + C + entry(b"ab", 3, field(1, b"\x01\x02\x03")),
        A + C + entry(b"ab", 3, field(1, b"\x01\x82")),
        A + B + entry(b"b", 1, field(1, ONE[:2]) * 2),
        A + B + entry(b"b", 1, field(1, ONE) * 2),
        A + B + C[:-1],
    ],
)
def test_records_that_do_not_fit_are_refused_by_both(entries):
    assert both([field(1, A + B + C), field(1, entries)], THEIRS) == (None, None)


def test_fuzzed_examples_are_refused_or_read_as_tensorflow_reads_them():
    random, agreed = np.random.default_rng(0), 0
    for _ in range(400):
        data = bytearray(field(1, A + B + C))
        data[random.integers(len(data))] = random.integers(256)
        ours, theirs = both([bytes(data)], THEIRS)
        if ours is not None and theirs is not None:
            assert_same(ours, theirs)
            agreed += 1
    assert 50 < agreed < 400


def test_one_checksum_of_a_chunk_notices_every_flipped_bit(tmp_path):
    listed = [b"", b"one", bytes(9), b"three"]
    framed, path = records.frame(listed), tmp_path / "a"
    ends = np.cumsum([len(payload) + records.FRAME_BYTES for payload in listed])
    for bit in range(8 * len(framed)):
        data = bytearray(framed)
        data[bit // 8] ^= 1 << bit % 8
        path.write_bytes(data)
        with pytest.raises(records.DamagedFile) as raised:
            list(records.read(str(path)))
        assert raised.value.good == np.searchsorted(ends, bit // 8, "right")


@pytest.mark.parametrize("dtype", [*DTYPES, tf.bfloat16, tf.string])
def test_specs_are_read_as_they_were_written(dtype):
    dtype = tf.as_dtype(np.dtype(dtype) if isinstance(dtype, str) else dtype)
    specs = {"plain": tf.TensorSpec([2, 0, 3], dtype, "name")}
    if dtype.is_integer or dtype.is_floating or dtype.is_bool:
        specs["bounded"] = BoundedTensorSpec([2], dtype, 0 if dtype.is_bool else dtype.min, [1, 1])
    found = sidecar.decode(sidecar.encode((specs, ()))).spec[0]
    for name, spec in specs.items():
        np.testing.assert_equal(vars(found[name]), vars(as_spec(spec)))


def test_a_manifests_checksum_is_that_of_its_json():
    entries = [manifest.Entry(f"a/{i}", name, i, True) for i, name in enumerate(["é", ("a", 1)])]
    metadata = {"z": {"shards": []}, "a": 1.5}
    fields = json.loads(manifest.contents(manifest.Manifest(entries, metadata=metadata)))
    assert fields.pop("checksum") == manifest.checksum(fields)
    assert list(fields["metadata"]) == ["z", "a"] and len(fields["shards"]) == 2


def test_long_blocks_are_loaded_as_short_ones_are(tmp_path, monkeypatch):
    random, buffer = np.random.default_rng(0), tt.ReplayBuffer()
    rows = tt.testing.dummy_trajectory(batch_size=1, length=200)
    rows = tt.Trajectory(*(leaf[0] if len(leaf) else () for leaf in rows))
    for _ in range(3):
        seen = {
            "a": np.zeros((200, 0)),
            "b": np.array([b"x"] * 200),
            "c": random.random((200, 400)),
        }
        buffer.add_episode(rows._replace(observation=seen))
    tt.export(buffer, tmp_path)
    for size in (records.CHUNK_BYTES, 10_000):
        monkeypatch.setattr(records, "CHUNK_BYTES", size)
        found, expected = (
            one.store.ring.read(np.arange(600)) for one in (tt.load(tmp_path), buffer)
        )
        assert_same([*map(np.array, found.leaves)], [*map(np.array, expected.leaves)])
