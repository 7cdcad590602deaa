"""Minari datasets, through Minari's own storage classes."""

import re

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats.folder_format import FolderFormat
from trajectory_tools.formats.format import WriteRequest

HDF5_FILE = "main_data.hdf5"
_FILES = re.compile(r"metadata\.json|main_data\.hdf5|\d+/(metadata\.json|.*\.(arrow|parquet))")


class Minari(FolderFormat):
    name = "minari"
    notes_file = "data/metadata.json"

    def is_dataset(self, folder: str) -> bool:
        """Other programs have a `metadata.json` too, so the data must be beside it."""
        data = paths.join(folder, "data")
        if "data" not in filesystem.names(folder) or not filesystem.exists(f"{data}/metadata.json"):
            return False
        if filesystem.exists(f"{data}/{HDF5_FILE}"):  # Reading it will say if it is damaged.
            return True
        is_arrow = filesystem.exists(f"{data}/0")
        return is_arrow and b'"total_episodes"' in filesystem.read(f"{data}/metadata.json")

    def files_of(self, path: str) -> list[str]:
        data = paths.join(path, "data")
        found = filter(_FILES.fullmatch, filesystem.files_below(data))
        return [paths.join(data, name) for name in found]

    def write(self, request: WriteRequest) -> None:
        self.module("writing").write(request, self)
