"""Chunks that we read ourselves, beside h5py's."""

import h5py
import numpy as np
import pytest

import trajectory_tools as tt
from tests.lerobot_files import rows_of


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
