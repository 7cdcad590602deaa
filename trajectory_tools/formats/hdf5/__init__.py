"""HDF5 files in D4RL's and robomimic's layouts, through h5py."""

from typing import TYPE_CHECKING

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats.format import Contents, Format, ReadOptions

if TYPE_CHECKING:
    from trajectory_tools.formats.search import Search

SUFFIXES = (".hdf5", ".h5")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SMALLEST_USER_BLOCK = 512


class Hdf5(Format):
    name = "hdf5"

    def is_dataset(self, folder: str) -> bool:
        """A search finds its files one by one, as any set of them can be read."""
        return False

    def files_of(self, path: str) -> list[str]:
        return [path]

    def read(self, found: list[str], options: ReadOptions, search: "Search") -> Contents:
        contents: Contents = self.module("reading").read(found, options)
        return contents

    def holds_experience(self, file: str) -> bool | None:
        """Whether it has one of our layouts. None if it cannot be opened, here and now."""
        if paths.is_url(file):
            return None
        try:
            return bool(self.module("reading").has_known_layout(file))
        except (ImportError, OSError, ValueError):
            return None


def has_signature(path: str) -> bool:
    """It is at the start, or after a block of the user's whose size is a power of two."""
    offset, size = 0, filesystem.size(path)
    with filesystem.opened(path, "rb") as file:
        while offset + len(_SIGNATURE) <= size:
            file.seek(offset)
            if file.read(len(_SIGNATURE)) == _SIGNATURE:
                return True
            offset = max(2 * offset, _SMALLEST_USER_BLOCK)
    return False
