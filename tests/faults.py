"""Stands between the product and the file system, to count its operations or to make one fail."""

import builtins
import contextlib
import io
import os
from unittest import mock

import numpy as np
import psutil
import tensorflow as tf

import trajectory_tools as tt
from tests.twin import episode, stack
from trajectory_tools.disk import filesystem

LOCAL = [
    "replace",
    "rename",
    "remove",
    "link",
    "mkdir",
    "rmdir",
    "truncate",
    "listdir",
    "stat",
    "lstat",
]
REMOTE = ["rename", "remove", "copy", "makedirs", "listdir", "stat", "exists"]
LOOKS = ("stat", "lstat", "exists", "listdir")  # These change nothing.


def numbered(*starts, **options):
    """A buffer with an episode of three rows for each start, from which observations count up."""
    buffer = tt.ReplayBuffer(**{"capacity": 100} | options)
    for start in starts:
        buffer.add_episode(stack(episode(start, [1, 2], True)))
    return buffer


def rows_of(*starts):
    return sorted(start + step for start in starts for step in range(3))


def observed(source, **options):
    """Every stored observation, of all agents, in rising order."""
    files = tt.Files(source, **options)
    found = []
    for agent in files.agents:
        series = files.series[agent]
        for block in (block for chain in series.chains(True) for block in chain):
            found += np.ravel(series.layout.unflatten(block.leaves).observation).tolist()
    return sorted(found)


def tree(folder):
    """The contents of every file below a folder, hidden ones too."""
    return {
        name: filesystem.read(f"{folder}/{name}") for name in filesystem.files_below(str(folder))
    }


def plant(files, folder):
    for name, contents in files.items():
        tf.io.gfile.makedirs(os.path.dirname(f"{folder}/{name}"))
        filesystem.write(f"{folder}/{name}", contents)
    return folder


class _File:
    def __init__(self, file, path, run):
        self._file, self._path, self._run = file, path, run

    def __getattr__(self, name):
        return getattr(self._file, name)

    def write(self, data):
        """In two operations, so that a failure can tear it."""
        for half in (data[: len(data) // 2], data[len(data) // 2 :]):
            self._run("write", self._path, self._write, half)
        return len(data)

    def _write(self, data):
        self._file.write(data)
        self._file.flush()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()


@contextlib.contextmanager
def _in_one_piece(file):
    """`json.dump` writes a token at a time, which Python's buffer joins before the disk sees it."""
    with file, io.StringIO() as text:
        yield text
        file.write(text.getvalue())


@contextlib.contextmanager
def intercepted(folder, handle):
    """Each operation below `folder` becomes `handle(name, path, perform, *arguments)`."""
    is_inside = []

    def run(name, path, function, *args, **options):
        if is_inside or not str(path).startswith(str(folder)):
            return function(*args, **options)
        is_inside.append(True)
        try:
            return handle(name, str(path), lambda: function(*args, **options), *args)
        finally:
            is_inside.pop()

    def operation(owner, name):
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: run(name, a[0], real, *a, **k))

    def opener(owner, name):
        real = getattr(owner, name)

        def opened(path, mode="r", *args, **options):
            is_watched = not is_inside and str(path).startswith(str(folder))
            file = run("open", path, real, path, mode, *args, **options)
            if not is_watched or mode[0] not in "wa":
                return file
            watched = _File(file, path, run)
            return watched if "b" in mode else _in_one_piece(watched)

        return mock.patch.object(owner, name, opened)

    with contextlib.ExitStack() as stack:
        for owner, names, name in ((os, LOCAL, "open"), (tf.io.gfile, REMOTE, "GFile")):
            stack.enter_context(opener(builtins if owner is os else owner, name))
            for each in names:
                stack.enter_context(operation(owner, each))
        yield


def killed_states(folder, work):
    """The folder's files after each operation, which is what a kill then would leave."""
    states = []

    def watch(name, path, perform, *_):
        result = perform()
        if name not in LOOKS and (state := tree(folder)) not in states[-1:]:
            states.append(state)
        return result

    with intercepted(folder, watch):
        work()
    return states


def files_mapped_in(folder):
    """Scratch files have no name, so a listing does not show them."""
    return {found.path for found in psutil.Process().memory_maps() if folder.name in found.path}
