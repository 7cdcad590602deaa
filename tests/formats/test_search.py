import gzip
import shutil
import sys

import h5py
import numpy as np
import pytest
import tensorflow as tf

import trajectory_tools as tt
from tests import twin
from trajectory_tools.formats.search import Search


def flat_file(path):
    with h5py.File(path, "w", userblock_size=1024) as file:
        file.update(observations=[1, 2], actions=[3, 4], terminals=[0, 1], timeouts=[0, 0])
    return path


def weights(folder):
    folder.mkdir(exist_ok=True)
    with h5py.File(folder / "model.weights.h5", "w") as file:
        file["layers/dense/vars/0"] = np.ones((2, 2))
    (folder / "being_saved.h5").write_bytes(b"\x89HDF\r\n\x1a\n")


CONTENTS = {
    "a.pkl": b"\x80\x04K\x01.",
    "a.parquet": b"PAR1" + bytes(40) + b"PAR1",
    "a.csv": b"observation,action\n1,2\n",
    "a.csv.gz": gzip.compress(b"observation,action\n1,2\n"),
    "cut.gz": gzip.compress(b"observation,action\n1,2\n")[:12],
    "a.mp4": b"\0\0\0\x18ftypmp42" + bytes(40),
    "zeros": bytes(100),
    "notes.tfrecord.txt": b"hi",
}


@pytest.mark.parametrize("name", [*CONTENTS, "a.npz", "a.zarr"])
def test_an_unknown_format_is_called_that(tmp_path, name):
    path = tmp_path / name
    if name == "a.npz":
        np.savez(path, actions=[1])
    elif name == "a.zarr":
        path.mkdir()
        (path / ".zgroup").write_text("{}")
    else:
        path.write_bytes(CONTENTS[name])
    with pytest.raises(ValueError, match=f"{name} is in an unknown format.*RLDS.*from_arrays"):
        tt.load(path)


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_only_a_tfrecord_is_told_to_find_its_sidecar(tmp_path, compression):
    with tf.io.TFRecordWriter(str(tmp_path / "rows"), compression) as writer:
        writer.write(b"a record")
    with pytest.raises(FileNotFoundError, match="its sidecar"):
        tt.load(tmp_path / "rows")


def test_saves_and_pointers_are_known(tmp_path):
    twin.example().save(tmp_path / "buffer.zip")
    with pytest.raises(ValueError, match=r"restore\(\)"):
        tt.load(tmp_path / "buffer.zip")
    (tmp_path / "a.hdf5").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="Git LFS pointer"):
        tt.load(tmp_path / "a.hdf5")


def test_one_file_of_a_dataset_points_to_its_folder(real_data):
    shard = next((real_data / "rlds-tfds-bridge").rglob("*.tfrecord*"))
    with pytest.raises(ValueError, match=f"rlds format. Name its folder, {shard.parent}"):
        tt.load(shard)


def test_hdf5_is_known_by_its_signature(tmp_path):
    assert len(tt.load(flat_file(tmp_path / "episodes.bin"))) == 2


@pytest.mark.parametrize("has_h5py", [True, False])
def test_weights_disturb_neither_readers_nor_writers(tmp_path, monkeypatch, has_h5py):
    for folder in (tmp_path, tmp_path / "run", tmp_path / "run/models", tmp_path / "models"):
        weights(folder)
    if not has_h5py:
        monkeypatch.setitem(sys.modules, "h5py", None)
        monkeypatch.delitem(sys.modules, "trajectory_tools.formats.hdf5.reading", raising=False)
    for _ in range(2):
        tt.export(twin.example(), tmp_path / "run", overwrite=True)
        assert len(tt.load(tmp_path)) == len(tt.load(tmp_path / "run")) == 7
    assert len(list(tmp_path.rglob("*.h5"))) == 8


def test_a_writer_does_not_hide_an_hdf5_dataset(tmp_path):
    with pytest.raises(FileExistsError, match="other experience, such as .*a.hdf5"):
        tt.export(flat_file(tmp_path / "a.hdf5"), tmp_path, overwrite=True)
    with pytest.raises(ValueError, match="hdf5 can be read, but not written"):
        tt.export(tmp_path, tmp_path / "out", format="hdf5")


def test_a_search_that_finds_nothing_says_what_it_passed_over(tmp_path):
    weights(tmp_path / "models")
    (tmp_path / "models/being_saved.h5").unlink()
    np.savez(tmp_path / "z.npz", actions=[1])
    for message in ("weights.h5 is an HDF5 file of another layout", "z.npz is in an unknown"):
        search = Search()
        assert list(search.below(str(tmp_path))) == []
        assert message in search.hint()
        shutil.rmtree(tmp_path / "models", ignore_errors=True)
