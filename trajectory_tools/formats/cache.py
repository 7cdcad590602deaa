"""What was learnt by reading a dataset, kept outside its folder until one of its files changes.

An entry is one file: parts, each under a checksum, then a JSON summary, then the summary's place.
Nothing is lost by deleting any of them.
"""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple, TypeVar

import filelock
import numpy as np
import platformdirs
from tqdm import tqdm

from trajectory_tools.disk import filesystem, paths, ranges
from trajectory_tools.schema.specs import Array
from trajectory_tools.store.encoded import PLACE
from trajectory_tools.store.native import source_digest

T = TypeVar("T")
FOLDER_VARIABLE = "TRAJECTORY_TOOLS_CACHE"
WORTH_KEEPING_BYTES = 4 << 20  # Less is read again as quickly as it is looked up.
_UNUSED_SECONDS = 30 * 24 * 3600
_PART_BYTES = 8 << 20
_END_BYTES = 4096
_SUFFIX = ".index"


class Key(NamedTuple):
    name: str  # Which question about which dataset.
    version: str  # The state of the files, and of the code that read them.
    size: int  # Of the files.

    @classmethod
    def of(cls, question: object, files: Iterable[str], facts: object = None) -> "Key":
        """`facts` are whatever else the answer depends on, and that changes as files do."""
        stamps = {file: _stamp(file) for file in files}
        version = _digest(stamps, facts, source_digest())
        return cls(_digest(question), version, sum(int(stamp[0]) for stamp in stamps.values()))


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode(errors="backslashreplace")).hexdigest()[:32]


def _stamp(path: str) -> tuple[float, ...]:
    """A copy can keep a file's size and its time of modification, but not its time of change."""
    try:
        if paths.is_url(path):
            return filesystem.stamp(path)
        found = os.stat(path)
        change = _checksum_of_ends(path) if sys.platform == "win32" else found.st_ctime_ns
        return found.st_size, found.st_mtime_ns, change
    except FileNotFoundError:
        return (0,)


def _checksum_of_ends(path: str) -> int:
    """Stands in for the time of change, which Python does not report on Windows."""
    with open(path, "rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(file.seek(0, os.SEEK_END) - _END_BYTES, 0))
        return int(ranges.checksum(start + file.read()))


class DamagedEntry(OSError):
    pass


class Draft:
    """An entry that is being written."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, 0

    def add(self, parts: list[bytes]) -> Array:
        """Returns their places."""
        places = np.zeros(len(parts), PLACE)
        places["length"] = lengths = np.fromiter(map(len, parts), np.int64, len(parts))
        places["offset"] = self._size + np.cumsum(lengths) - lengths
        places["checksum"] = list(map(ranges.checksum, parts))
        self._size += self._file.write(b"".join(parts))
        return places

    def add_array(self, array: Array) -> list[Any]:
        """Returns JSON for `Entry.fill`."""
        flat = array.reshape(-1).view(np.uint8)
        parts = (flat[at : at + _PART_BYTES].tobytes() for at in range(0, len(flat), _PART_BYTES))
        return [self.add([part]).item() for part in parts]


class Entry:
    """Stays readable if it is replaced or deleted meanwhile."""

    def __init__(self, file: IO[bytes], path: str) -> None:
        self._file, self._path = file, path
        size = file.seek(-PLACE.itemsize, os.SEEK_END)
        place = np.frombuffer(file.read(), PLACE)
        if int(place["offset"][0]) + int(place["length"][0]) != size:
            raise OSError(f"{path} is damaged")
        self.version, self.summary = json.loads(self.read(place)[0])

    def __del__(self) -> None:
        self._file.close()

    def read(self, places: Array) -> list[bytes]:
        try:
            return ranges.read(self._file.fileno(), self._path, places)
        except ranges.ChangedFile:
            with contextlib.suppress(OSError):
                _discard(self._path)
            raise DamagedEntry(
                f"the cached index {self._path} is damaged. Open the dataset again to rebuild it."
            ) from None

    def fill(self, array: Array, places: list[Any]) -> Array:
        flat = array.reshape(-1).view(np.uint8)
        for number, place in enumerate(places):
            (part,) = self.read(np.array([tuple(place)], PLACE))
            flat[number * _PART_BYTES :][: len(part)] = np.frombuffer(part, np.uint8)
        return array


def _discard(path: str) -> None:
    try:
        os.remove(path)
    except PermissionError:  # Windows removes no open file. With a byte more, it opens no more.
        with open(path, "ab") as file:
            file.write(b"\0")


def folder() -> str:
    return os.path.expanduser(
        os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("trajectory-tools")
    )


def temporary(write: Callable[[Draft], Any]) -> Entry:
    """An entry in a file without a name, which goes when the entry does."""
    return Entry(_written(tempfile.TemporaryFile(), "", write), "")


def read(key: Key | None, write: Callable[[Draft], Any], use: Callable[[Entry], T]) -> T:
    """Uses the entry for a key. If there is none, `write` adds its parts and gives its summary.

    What has no key is never looked up, and never kept.
    """
    if key is None:
        return use(temporary(write))
    with contextlib.suppress(DamagedEntry):  # Which has removed it.
        return use(_entry(key, write))
    return use(_entry(key, write))


def _entry(key: Key, write: Callable[[Draft], Any]) -> Entry:
    path = os.path.join(folder(), key.name + _SUFFIX)
    if found := _current(path, key):
        return found
    with contextlib.ExitStack() as stack:
        try:
            os.makedirs(folder(), exist_ok=True)
            stack.enter_context(filelock.FileLock(f"{path}.lock"))  # Other workers wait for one.
            if found := _current(path, key):
                return found
            _remove_unused()
            file = open(f"{path}.partial", "w+b")  # noqa: SIM115
        except OSError as error:
            message = f"nothing can be cached ({error}). Set {FOLDER_VARIABLE} to another folder."
            warnings.warn(message, stacklevel=2)
            return temporary(write)
        stack.callback(filesystem.remove, file.name)
        _written(file, key.version, write)
        return _published(file, path)


def _published(file: IO[bytes], path: str) -> Entry:
    """The entry in a whole file, which moves to `path` if it can."""
    if sys.platform == "win32":  # It renames no open file, and replaces none.
        file.close()
        try:
            os.replace(file.name, path)
        except PermissionError:  # The entry that is out of date is still in use.
            with open(file.name, "rb") as written:
                copy = tempfile.TemporaryFile()  # noqa: SIM115
                shutil.copyfileobj(written, copy)
            return Entry(copy, "")
        return Entry(open(path, "rb"), path)
    else:
        with contextlib.suppress(FileNotFoundError):  # The cache has been deleted meanwhile.
            os.replace(file.name, path)
        return Entry(file, path)


def _written(file: IO[bytes], version: str, write: Callable[[Draft], Any]) -> IO[bytes]:
    draft = Draft(file)
    try:
        summary = json.dumps([version, write(draft)]).encode()
        file.write(draft.add([summary]).tobytes())
        file.flush()
    except BaseException:
        file.close()
        raise
    return file


def _current(path: str, key: Key) -> Entry | None:
    try:
        found = Entry(open(path, "rb"), path)  # noqa: SIM115
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return found if found.version == key.version else None


def _remove_unused() -> None:
    for file in os.scandir(folder()):
        if file.name[32:] in (_SUFFIX, f"{_SUFFIX}.partial"):
            with contextlib.suppress(OSError):
                if file.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                    os.remove(file)
                    os.remove(os.path.join(folder(), f"{file.name[:32]}{_SUFFIX}.lock"))


def remembered(key: Key, compute: Callable[[], Any]) -> Any:
    """A JSON value."""
    if key.size < WORTH_KEEPING_BYTES:
        return compute()
    return read(key, lambda _: compute(), lambda entry: entry.summary)


@contextlib.contextmanager
def progress(doing: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """A bar that appears after a second. Notebooks are no terminals, so it shows everywhere."""
    style: Any = {"unit": f" {unit}", "unit_scale": True, "delay": 1, "leave": False}
    seconds = 0.1 if sys.stderr.isatty() else 1
    with tqdm(desc=doing, total=total, mininterval=seconds, **style) as bar:
        yield bar.update
