"""Operations on resolved paths: URLs go to `tf.io.gfile`, and every failure is an `OSError`."""

import contextlib
import errno
import glob
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from trajectory_tools._lazy import tf
from trajectory_tools.disk import paths

T = TypeVar("T")
MOST_COMPRESSION = 1100
"""No file holds more than this many times its size: deflate stays below it, even on zeros."""


@contextlib.contextmanager
def os_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if "tensorflow" not in sys.modules or not isinstance(error, tf.errors.OpError):
            raise
        if isinstance(error, tf.errors.NotFoundError):
            raise FileNotFoundError(error.message) from None
        if isinstance(error, tf.errors.PermissionDeniedError):
            raise PermissionError(error.message) from None
        raise OSError(error.message) from None


# `os.path.exists`, `gfile.isdir` and their kin answer "no" when the storage fails. These raise.
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_INVALID_NAME = 123  # What Windows answers for a name that no file can have, such as a glob.
_SHARING_RETRIES = 40 if sys.platform == "win32" else 0


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        with os_errors():
            yield
    except OSError as error:
        is_absent = isinstance(error, FileNotFoundError) or error.errno in _ABSENT
        if not is_absent and getattr(error, "winerror", None) != _INVALID_NAME:
            raise


def _when_free(operation: Callable[..., T], *arguments: str) -> T:
    """Windows refuses a file that a reader has open, or that is being replaced. That passes."""
    for _ in range(_SHARING_RETRIES):
        with contextlib.suppress(PermissionError):
            return operation(*arguments)
        time.sleep(0.05)
    return operation(*arguments)


def exists(path: str) -> bool:
    with _unless_absent():
        return bool(tf.io.gfile.exists(path) if paths.is_url(path) else os.lstat(path))
    return False


def is_folder(path: str) -> bool:
    with _unless_absent():
        if paths.is_url(path):
            return bool(tf.io.gfile.isdir(path) or tf.io.gfile.stat(path).is_directory)
        return stat.S_ISDIR(os.stat(path).st_mode)
    return False


def is_same(path: str, other: str) -> bool:
    """Whether two paths lead to one file, by way of links, mounts or another case of letters."""
    if path == other or paths.is_url(path) or paths.is_url(other):
        return path == other
    with _unless_absent():
        return os.path.samefile(path, other)
    return False


class Stamp(NamedTuple):
    size: int
    modified: float  # In seconds, as `time.time` counts them.


@os_errors()
def stamp(path: str) -> Stamp:
    if paths.is_url(path):
        remote = tf.io.gfile.stat(path)
        return Stamp(remote.length, remote.mtime_nsec / 1e9)
    local = os.stat(path)
    return Stamp(local.st_size, local.st_mtime)


def size(path: str) -> int:
    return stamp(path).size


def names(folder: str) -> list[str]:
    """What a folder holds, in order. Nothing, if it is not there."""
    if paths.is_url(folder) and not is_folder(folder):
        return []
    with _unless_absent():
        found = tf.io.gfile.listdir(folder) if paths.is_url(folder) else os.listdir(folder)
        return sorted(name.rstrip("/") for name in found)
    if paths.is_url(folder) and is_folder(folder):
        raise OSError(f"{folder} could not be listed")
    return []


def files_below(folder: str) -> list[str]:
    """The files in a folder and in its subfolders, relative to it."""
    found = []
    for name in names(folder):
        path = paths.join(folder, name)
        if is_folder(path):
            found += [f"{name}/{inner}" for inner in files_below(path)]
        else:
            found.append(name)
    return found


@os_errors()
def matching(pattern: str) -> list[str]:
    """The matches of a glob, hidden ones aside. Its folders that exist are taken literally."""
    folder = paths.parent(pattern)
    while not is_folder(folder) and folder != paths.parent(folder):
        folder = paths.parent(folder)
    rest = pattern.removeprefix(folder).lstrip("/")
    if not paths.is_url(pattern):
        found = glob.glob(rest, root_dir=folder, recursive=True)
        return [paths.resolve(paths.join(folder, match)) for match in found]
    found = tf.io.gfile.glob(paths.join(escaped(folder), rest))
    return [match for match in found if "/." not in match.removeprefix(folder)]


def escaped(path: str) -> str:
    """The pattern with which TensorFlow matches this path alone."""
    return re.sub(r"([*?\[])", r"[\1]", path)


@contextlib.contextmanager
def opened(path: str, mode: str) -> Iterator[Any]:
    opener = tf.io.gfile.GFile if paths.is_url(path) else open
    with os_errors(), _when_free(opener, path, mode) as file:
        yield file


def read(path: str) -> bytes:
    """To the end. Asked for everything, gfile stops at a size that it may have cached."""
    with opened(path, "rb") as file:
        return b"".join(iter(lambda: file.read(1 << 20), b""))


def write(path: str, contents: bytes) -> None:
    with opened(path, "wb") as file:
        file.write(contents)


def sync(path: str) -> None:
    """Waits until a power cut cannot lose the file. An object is safe once it is closed."""
    if not paths.is_url(path):
        with open(path, "rb+") as file:
            os.fsync(file.fileno())


@os_errors()
def make_folders(folder: str) -> None:
    if paths.is_url(folder):
        tf.io.gfile.makedirs(folder)
    else:
        os.makedirs(folder, exist_ok=True)


@os_errors()
def rename(source: str, target: str) -> None:
    """Replaces the target in one step."""
    if paths.is_url(source):
        tf.io.gfile.rename(source, target, overwrite=True)
    else:
        _when_free(os.replace, source, target)


@os_errors()
def duplicate(source: str, target: str) -> None:
    """Gives a file a second name, or else a copy: FAT and mounted cloud drives have no links."""
    if paths.is_url(source):
        tf.io.gfile.copy(source, target, overwrite=True)
        return
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        sync(target)


def remove(path: str) -> None:
    """Removes a file, if it is there."""
    with contextlib.suppress(FileNotFoundError), os_errors():
        if paths.is_url(path):
            tf.io.gfile.remove(path)
        else:
            _when_free(os.remove, path)


def remove_if_empty(folder: str) -> None:
    """Never takes a file with it, even one that another process adds meanwhile."""
    with contextlib.suppress(OSError):
        if not paths.is_url(folder):
            os.rmdir(folder)
        elif not names(folder):
            remove(folder)
            remove(f"{folder}/")  # The object that stands for a folder.


def remove_tree(path: str) -> None:
    """For our own scratch folders only."""
    if not is_folder(path):
        remove(path)
        return
    for name in names(path):
        remove_tree(paths.join(path, name))
    remove_if_empty(path)
