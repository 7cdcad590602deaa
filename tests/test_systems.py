"""What macOS and Windows lack or do differently, as far as Linux can show it."""

import concurrent.futures
import os
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.faults import numbered
from trajectory_tools.disk import claims, filesystem, ranges
from trajectory_tools.schema import specs


def test_the_main_workflows_need_no_posix_names(run_forked, tmp_path):
    printed = run_forked(tmp_path, Path(__file__).with_name("without_posix.py"))
    assert printed.split() == ["d4rl.hdf5", "replay.zip", "rows", "run"]


def test_threads_share_a_descriptor_without_pread(tmp_path):
    (tmp_path / "bytes").write_bytes(data := os.urandom(1 << 16))
    offsets = range(0, len(data) + 100, 7)
    with open(tmp_path / "bytes", "rb") as file, concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda at: ranges._seek_and_read(file.fileno(), 50, at), offsets))
    assert found == [data[at : at + 50] for at in offsets]


@pytest.mark.skipif(os.name == "nt", reason="Windows sets the room aside itself")
def test_a_full_disk_is_an_error_without_fallocate(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="No space"):
        numbered(10, capacity=1000, directory=tmp_path)
    assert len(numbered(10, capacity=5, directory=tmp_path)) == 3


def test_a_rename_waits_for_a_reader_where_it_must(tmp_path, monkeypatch):
    replace, refusals = os.replace, [PermissionError(), PermissionError()]

    def refusing(source, target):
        if refusals:
            raise refusals.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)
    monkeypatch.setattr(filesystem, "_SHARING_RETRIES", 2)
    (tmp_path / "new").write_text("rows")
    filesystem.rename(str(tmp_path / "new"), str(tmp_path / "old"))
    assert os.listdir(tmp_path) == ["old"]


def test_our_own_claim_is_live_by_any_path_but_a_copy_is_not(tmp_path):
    claim = claims.Claim((tmp_path / "run").as_posix(), "test")
    claim.acquire()
    try:
        shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns("lock"))
        for folder, is_live in (("copy/../run", True), ("copy", False)):
            (path,) = claims.claims_in(f"{tmp_path.as_posix()}/{folder}")
            assert claims.OtherClaim(path, claim.path).is_live() == is_live
    finally:
        claim.release()
    assert os.listdir(tmp_path / "run") == []


def test_a_numpy_whose_integers_have_32_bits_is_refused(monkeypatch):
    monkeypatch.setattr(np, "dtype", lambda _: np.zeros(0, np.int32).dtype)
    with pytest.raises(ImportError, match="NumPy 2"):
        runpy.run_path(specs.__file__)
