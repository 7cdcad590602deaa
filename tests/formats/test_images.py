"""Our PNG decoding beside TensorFlow's, resizing beside Pillow's, and chunks beside h5py's."""

import io
import struct
import zlib

import h5py
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import trajectory_tools as tt
from tests.lerobot_files import rows_of
from trajectory_tools.formats import images, png


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + zlib.crc32(name + data).to_bytes(4)


def random_png(shape, most=256, kinds=5, extra=b"", lost=0):
    """Any bytes are valid lines, whatever their filters."""
    random, (height, width, channels) = np.random.default_rng(0), shape
    lines = random.integers(most, size=(height, 1 + width * channels), dtype=np.uint8)
    lines[:, 0] = random.integers(kinds, size=height)
    stream = zlib.compress(lines.tobytes()[: lines.size - lost])
    header = struct.pack(">IIBB3x", width, height, 8, {1: 0, 3: 2, 4: 6}[channels])
    parts = chunk(b"IDAT", stream[:9]) + chunk(b"IDAT", stream[9:])
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + extra + parts + chunk(b"IEND", b"")


def decoded(encoded, shape):
    target = np.empty(shape, np.uint8)
    images.decode(encoded, target, (None, None))
    return target


@pytest.mark.parametrize("shape", [(60, 17, 1), (60, 17, 3), (60, 17, 4), (9, 1, 3), (1, 1, 1)])
@pytest.mark.parametrize("most", [3, 256])
def test_every_png_filter_is_undone_as_tensorflow_does(shape, most):
    encoded = random_png(shape, most, extra=chunk(b"gAMA", (45455).to_bytes(4)))
    image = np.empty(shape, np.uint8)
    assert png.plain_size(encoded, shape[2]) == shape[:2] and png.decode(encoded, image)
    np.testing.assert_array_equal(image, tf.io.decode_png(encoded))


@pytest.mark.parametrize("mode", ["P", "L", "LA", "RGB", "RGBA", "1"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_other_kinds_of_png_have_tensorflows_values(mode, channels):
    file = io.BytesIO()
    Image.open(io.BytesIO(random_png((8, 9, 3)))).convert(mode).save(file, "PNG")
    expected = tf.io.decode_png(file.getvalue(), channels)
    np.testing.assert_array_equal(decoded(file.getvalue(), (8, 9, channels)), expected)


def test_a_damaged_png_is_refused():
    shape = (20, 5, 3)
    sound = random_png(shape)
    damaged = [random_png(shape, kinds=9), random_png(shape, lost=1), sound[:20], sound[:-30]]
    for at in (18, 30, 45, 100, len(sound) - 14):
        damaged.append(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
    for encoded in damaged:
        with pytest.raises(ValueError, match="cannot be decoded"):
            decoded(encoded, shape)
    with pytest.raises(ValueError, match=r"\(20, 5\), and should have \(5, 20\)"):
        images.decode(sound, np.empty((5, 20, 3), np.uint8), (5, 20))


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("size", [(7, 5), (30, 11), (64, 90), (1, 1), (15, 20), (29, 41)])
def test_resizing_is_within_rounding_of_pillows(size, channels):
    image = np.random.default_rng(0).integers(256, size=(30, 40, 4), dtype=np.uint8)[..., :channels]
    target = np.empty((*size, channels), np.uint8)
    images.put(image, target)
    for channel in range(channels):
        plane = Image.fromarray(image[..., channel].astype(np.float32))
        exact = np.asarray(plane.resize(size[::-1], Image.Resampling.BILINEAR))
        assert abs(target[..., channel] - exact).max() <= 1.001
    images.put(np.full_like(image, 255), target)
    assert (target == 255).all()


@pytest.mark.parametrize("chunks", [(1, 20, 30, 3), (4, 7, 16, 2)])
@pytest.mark.parametrize("filters", [{}, {"compression": "gzip"}, {"compression": "lzf"}])
@pytest.mark.parametrize("written", [10, 4])
def test_hdf5_chunks_have_the_values_that_h5py_reads(tmp_path, chunks, filters, written):
    frames = np.random.default_rng(0).integers(9, size=(10, 20, 30, 3), dtype=np.uint8)
    with h5py.File(path := tmp_path / "demos.hdf5", "w") as file:
        file["data/demo_0/actions"] = np.zeros((10, 2))
        array = file.create_dataset(
            "data/demo_0/obs/top", frames.shape, "u1", chunks=chunks, fillvalue=7, **filters
        )
        array[:written] = frames[:written]
        expected, first = array[()], array.id.get_chunk_info(0)
    np.testing.assert_array_equal(rows_of(tt.Files(path)).observation["top"], expected)
    if filters.get("compression") == "gzip":
        data = bytearray(path.read_bytes())
        data[first.byte_offset + first.size - 1] ^= 1
        path.write_bytes(data)
        with pytest.raises(ValueError, match="obs/top cannot be read.*salvage=True"):
            rows_of(tt.Files(path))
