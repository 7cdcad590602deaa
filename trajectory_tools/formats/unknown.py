"""What to say of a file that is in none of our formats."""

import zipfile

from trajectory_tools.disk import filesystem, paths

USE_ARRAYS = "Read it with its own library, and pass the arrays to tt.from_arrays."
_ZARR_FILES = {".zgroup", ".zarray", "zarr.json"}
_SAVES_HEADER = "header.json"
_LFS_START = b"version https://git-lfs"


def error(path: str) -> ValueError:
    if _is_save(path):
        return ValueError(f"{path} is a zip file. If save() wrote it, open it with restore().")
    if is_pointer(path):
        return ValueError(f"{path} is only a Git LFS pointer. Fetch its data with `git lfs pull`.")
    return ValueError(about(path) if filesystem.size(path) else f"{path} is empty")


def about(path: str) -> str:
    return (
        f"{path} is in an unknown format. The formats that can be read are TFRecord (ours and "
        f"TF-Agents'), RLDS, Minari, LeRobot, and D4RL's and robomimic's HDF5. {USE_ARRAYS}"
    )


def is_pointer(path: str) -> bool:
    with filesystem.opened(path, "rb") as file:
        return bool(file.read(len(_LFS_START)) == _LFS_START)


def is_zarr(folder: str) -> bool:
    return not _ZARR_FILES.isdisjoint(filesystem.names(folder))


def _is_save(path: str) -> bool:
    if paths.is_url(path):
        return path.endswith(".zip")
    try:
        with zipfile.ZipFile(path) as archive:
            return _SAVES_HEADER in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False
