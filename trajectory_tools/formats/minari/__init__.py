"""Minari datasets, in its HDF5, Arrow and Parquet storages."""

import re

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats.folder_format import FolderFormat
from trajectory_tools.formats.format import WriteRequest

HDF5_FILE = "main_data.hdf5"
_FILES = re.compile(r"metadata\.json|main_data\.hdf5|\d+/(metadata\.json|.*\.(arrow|parquet))")


class Minari(FolderFormat):
    name = "minari"
    is_read_only = False
    notes_file = "data/metadata.json"

    def is_dataset(self, folder: str) -> bool:
        return _is_data(data_folder(folder))

    def files_of(self, path: str) -> list[str]:
        data = data_folder(path)
        found = filter(_FILES.fullmatch, filesystem.files_below(data))
        return [paths.join(data, name) for name in found]

    def write(self, request: WriteRequest) -> None:
        self.module("writing").write(request, self)


def data_folder(folder: str) -> str:
    """A dataset's `data`. Minari itself is given that folder, which may have any name."""
    data = paths.join(folder, "data")
    return data if "data" in filesystem.names(folder) and _is_data(data) else folder


def dataset_folder(data: str) -> str:
    """The one path by which a dataset goes, whichever of the two was named."""
    return paths.parent(data) if paths.name(data) == "data" and _is_data(data) else data


def _is_data(folder: str) -> bool:
    """Other programs have a `metadata.json` too, so the episodes must be beside it."""
    file = paths.join(folder, "metadata.json")
    if not filesystem.exists(file):
        return False
    if filesystem.exists(paths.join(folder, HDF5_FILE)):  # Reading it will say if it is damaged.
        return True
    has_episodes = any(name.isdecimal() for name in filesystem.names(folder))
    return has_episodes and b'"total_episodes"' in filesystem.read(file)
