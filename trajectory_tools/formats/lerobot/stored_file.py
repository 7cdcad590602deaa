"""One of a dataset's files, as it was when the dataset was opened."""

import os

from trajectory_tools.disk import filesystem

_POINTER_START = b"version https://git-lfs"
_MOST_POINTER_BYTES = 1024


class StoredFile:
    """Holds nothing open. Making one raises if the contents have not been fetched."""

    __slots__ = ("path", "stamp")

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self.stamp = filesystem.stamp(path)
        except (FileNotFoundError, NotADirectoryError):
            state = "a link to nothing" if os.path.islink(path) else "missing"
            raise FileNotFoundError(f"{path} is {state}. Download it.") from None
        if self.stamp.size < _MOST_POINTER_BYTES:
            if filesystem.read(path).startswith(_POINTER_START):
                raise FileNotFoundError(
                    f"{path} is only a Git LFS pointer. Fetch its contents with `git lfs pull`."
                )

    def check(self) -> None:
        try:
            stamp = filesystem.stamp(self.path)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{self.path} was deleted after its dataset was opened"
            ) from None
        if stamp != self.stamp:
            raise OSError(f"{self.path} was changed after its dataset was opened. Open it again.")
