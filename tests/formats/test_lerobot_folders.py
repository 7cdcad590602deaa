"""Which files are a LeRobot dataset's."""

import json
import shutil
import subprocess
import sys

import pytest

import trajectory_tools as tt
from tests.lerobot_files import FIXTURES, rows_of
from tests.twin import assert_same
from trajectory_tools.formats import registry


@pytest.mark.parametrize("name", ["v2.1", "v3.0"])
def test_the_files_of_a_dataset(name, tmp_path):
    path = shutil.copytree(FIXTURES / name, tmp_path / "set")
    expected = sorted(str(file) for file in path.rglob("*") if file.is_file())
    for stranger in ("README.md", "data/notes.parquet", "videos/best.mp4"):
        (path / stranger).touch()
    assert sorted(registry.FORMATS["lerobot"].files_of(str(path))) == expected


def test_a_snapshot_in_hugging_faces_cache(tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate((FIXTURES / "v3.0").rglob("*.*")):
        if file.is_file():
            link = tmp_path / "snapshots/abc" / file.relative_to(FIXTURES / "v3.0")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(shutil.copy(file, tmp_path / f"blobs/{number}"))
    assert_same(rows_of(tt.Files(tmp_path)), rows_of(tt.Files(FIXTURES / "v3.0")))
    next(tmp_path.rglob("*.mp4")).resolve().unlink()
    with pytest.raises(FileNotFoundError, match="a link to nothing"):
        tt.Files(tmp_path)


@pytest.mark.slow
def test_a_dataset_is_known_without_its_libraries():
    code = f"""
import sys
sys.modules.update(av=None, pyarrow=None)
import trajectory_tools as tt
from trajectory_tools.formats import registry
path = {json.dumps(str(FIXTURES / "v3.0"))}
print(len(registry.format_of(path).files_of(path)))
tt.Files(path)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "6\n" and "`lerobot` extra" in done.stderr
