"""The shards of one writer, changed in transactions: rows count once the manifest lists them.

Each stream has shards of its own, so rows are always in stream order and an open episode can be
flushed like any other.
"""

import contextlib
import dataclasses
import fcntl
import gzip
import os
import posixpath
import re
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.files import encoder, manifest, names, records, sidecar
from trajectory_tools.files.manifest import Entry, Manifest
from trajectory_tools.rows import JOINT, STARTS, Block, label
from trajectory_tools.specs import Array, Layout

SHARD_BYTES = 128 << 20
_ENCODE_BYTES = 1 << 20  # Small enough to stay in the processor's cache.


@dataclasses.dataclass
class _Stream:
    number: int
    parts: int = 0
    position: int = 0
    shard: str | None = None  # The one being filled.


class ShardSet:
    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        if_exists: str,
        name: str = "",
        shard_bytes: int = SHARD_BYTES,
        keep_bytes: int | None = None,
        compression: str | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> None:
        if compression not in (None, "gzip"):
            raise ValueError(f'compression must be None or "gzip", found {compression!r}')
        if not re.fullmatch(r"[A-Za-z0-9_]*", name):
            raise ValueError(f"a writer's name may have only letters, digits and _, found {name!r}")
        if min(shard_bytes, 1 if keep_bytes is None else keep_bytes) < 1:
            raise ValueError("shard_bytes and keep_bytes must be positive")
        self.directory = os.path.expanduser(os.fspath(directory)).rstrip("/") or "/"
        self._name, self._gzip = name, compression == "gzip"
        self._shard_bytes, self._keep_bytes = shard_bytes, keep_bytes
        self._streams: dict[tuple[Hashable, int], _Stream] = {}
        self._sidecars: dict[Hashable, bytes] = {}
        self._lock: int | None = None
        with self._reported():
            tf.io.gfile.makedirs(self.directory)
        try:
            self._open(if_exists, metadata or {})
        except BaseException:
            self.close()
            raise

    def _open(self, if_exists: str, metadata: dict[str, Any]) -> None:
        self._take_lock()
        self._file = manifest.file_name(self._name)
        found = manifest.find(self.directory)
        existing = [entry for other in found.values() for entry in other.shards]
        listing = tf.io.gfile.listdir(self.directory)
        if not found and any(n.endswith(sidecar.SUFFIX) or n == self._file for n in listing):
            raise FileExistsError(
                f"{self.directory} holds another program's data. Choose a new folder."
            )
        if existing and if_exists == "refuse":
            raise FileExistsError(
                f"{self.directory} already holds experience. Choose a new folder, pass "
                "overwrite=True, or append with a TFRecordWriter."
            )
        replace = if_exists == "replace"
        self._manifest = found.get(self._file, Manifest())
        self._manifest.rolling = self._keep_bytes is not None
        self._manifest.metadata = metadata if replace else self._manifest.metadata | metadata
        self._earlier = {} if replace else {entry.agent: entry.path for entry in existing}
        self._doomed = [entry.path for entry in existing] if replace else []
        self._doomed += [other for other in found if replace and other != self._file]
        self._shards = {} if replace else {entry.path: entry for entry in self._manifest.shards}
        if self._file not in found:  # From now on, no reader trusts a shard that is not listed.
            with self._reported():
                manifest.write(self._path(self._file), self._manifest)
        for entry in self._shards.values():
            self._trim(entry)

    def _take_lock(self) -> None:
        if "://" in self.directory:
            return
        target = self._path(f".{self._name}.lock") if self._name else self.directory
        self._lock = os.open(target, os.O_RDONLY | (os.O_CREAT if self._name else 0))
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(
                f"another writer has {self.directory} open. Close it, or give each its own name=."
            ) from None

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _path(self, relative: str) -> str:
        return posixpath.join(self.directory, relative)

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            raise OSError(f"cannot write to {self.directory}: {error.message}") from None

    def declare(self, agent: Hashable, layout: Layout, keep_empty: bool = False) -> None:
        """Checks that an agent's rows can be written, and that they match any already there."""
        if agent in self._sidecars:
            return
        names.to_json(agent)
        try:
            if agent in self._earlier:
                earlier = sidecar.read(self._path(self._earlier[agent])).layout
                if difference := earlier.difference(layout):
                    raise ValueError(f"{difference}, so it cannot be appended to {self.directory}")
            self._sidecars[agent] = sidecar.contents(layout)
        except ValueError as error:
            raise ValueError(f"{label(agent)}{error}") from None
        if keep_empty:
            self._new_shard(agent, self._stream(agent, 0), True)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Commits the writes made inside it, or undoes all of them."""
        shards = {path: dataclasses.replace(entry) for path, entry in self._shards.items()}
        streams = {key: dataclasses.replace(stream) for key, stream in self._streams.items()}
        try:
            with self._reported():
                yield
                dropped = self._oldest_over_limit()
                self._manifest.shards = [e for e in self._shards.values() if e.path not in dropped]
                manifest.write(self._path(self._file), self._manifest)
        except BaseException:
            self._undo(shards, streams)
            raise
        for path in [*dropped, *self._doomed]:
            self._shards.pop(path, None)
            self._remove(path)
        self._doomed = []

    def _undo(self, shards: dict[str, Entry], streams: dict[tuple[Hashable, int], _Stream]) -> None:
        for path in self._shards:
            self._trim(shards[path]) if path in shards else self._remove(path)
        for key, stream in streams.items():  # A shard may have kept a torn end: leave it.
            stream.shard, stream.parts = None, self._streams[key].parts
        self._shards, self._streams = shards, streams

    def _trim(self, entry: Entry) -> None:
        """Cuts off what was never committed, which would trip up other readers."""
        path = self._path(entry.path)
        if os.path.isfile(path) and os.path.getsize(path) > entry.bytes:
            os.truncate(path, entry.bytes)

    def _remove(self, relative: str) -> None:
        for path in (self._path(relative), self._path(relative) + sidecar.SUFFIX):
            with contextlib.suppress(tf.errors.NotFoundError):
                tf.io.gfile.remove(path)

    def _oldest_over_limit(self) -> set[str]:
        if self._keep_bytes is None:
            return set()
        excess, dropped = sum(e.bytes for e in self._shards.values()) - self._keep_bytes, set()
        for entry in list(self._shards.values())[:-1]:  # In the order of their last writes.
            if excess > 0:
                dropped.add(entry.path)
                excess -= entry.bytes
        return dropped

    def write(self, agent: Hashable, block: Block) -> None:
        """Appends a declared agent's rows, which are sorted by lane."""
        step = max(_ENCODE_BYTES // (block.layout.row_bytes + 128), 1)
        for at in range(0, len(block.marks), step):
            part = block.take(slice(at, at + step))
            lanes, firsts, counts = np.unique(
                part.marks["lane"], return_index=True, return_counts=True
            )
            streams = [self._stream(agent, lane) for lane in lanes.tolist()]
            offsets = np.array([stream.position for stream in streams]) - firsts
            payloads = encoder.encode(part, np.arange(len(part.marks)) + offsets.repeat(counts))
            starts = part.marks["flags"] & STARTS != 0
            for stream, first, stop in zip(streams, firsts.tolist(), (firsts + counts).tolist()):
                self._extend(agent, stream, payloads[first:stop], starts[first:stop])

    def _stream(self, agent: Hashable, lane: int) -> _Stream:
        if (agent, lane) not in self._streams:
            self._streams[agent, lane] = _Stream(self._manifest.streams)
            self._manifest.streams += 1
        return self._streams[agent, lane]

    def _extend(
        self, agent: Hashable, stream: _Stream, payloads: list[bytes], starts: Array
    ) -> None:
        """A shard ends at its size limit, or at an episode's end in its last quarter."""
        limit = self._shard_bytes
        if self._keep_bytes is not None:
            limit = min(limit, self._keep_bytes // (4 * len(self._streams)))
        sizes = np.fromiter(map(len, payloads), np.int64, len(payloads)) + records.FRAME_BYTES
        at = 0
        while at < len(payloads):
            entry = self._shards.get(stream.shard or "") or self._new_shard(
                agent, stream, starts[at]
            )
            window = sizes[at : at + limit // records.FRAME_BYTES + 1]
            after = entry.bytes + np.cumsum(window)
            full = (after > limit) | (
                starts[at : at + len(window)] & (after - window > 0.75 * limit)
            )
            full[0] &= entry.rows > 0
            count = int(full.argmax()) if full.any() else len(window)
            if count:
                self._append(entry, payloads[at : at + count])
            at, stream.position = at + count, stream.position + count
            if at < len(payloads):
                stream.shard = None

    def _append(self, entry: Entry, payloads: list[bytes]) -> None:
        data = records.frame(payloads)
        if self._gzip:
            data = gzip.compress(data, compresslevel=1, mtime=0)
        with tf.io.gfile.GFile(self._path(entry.path), "ab") as file:
            file.write(data)
        entry.rows, entry.bytes = entry.rows + len(payloads), entry.bytes + len(data)
        self._shards[entry.path] = self._shards.pop(entry.path)

    def _new_shard(self, agent: Hashable, stream: _Stream, starts_episode: bool) -> Entry:
        while True:  # A killed writer may have left files that no manifest lists.
            stem = f"{self._name}{'-' * bool(self._name)}{stream.number:05}-{stream.parts:05}"
            path = (
                f"joint-{stem}.steps"
                if agent is JOINT
                else f"{names.folder(agent)}/{stem}.tfrecord"
            )
            path += ".gz" * self._gzip
            stream.parts += 1
            if not tf.io.gfile.exists(self._path(path)):
                break
        entry = self._shards[path] = Entry(path, agent, stream.position, bool(starts_episode))
        stream.shard = path
        tf.io.gfile.makedirs(posixpath.dirname(self._path(path)))
        for suffix, contents in ((sidecar.SUFFIX, self._sidecars[agent]), ("", b"")):
            with tf.io.gfile.GFile(self._path(path) + suffix, "wb") as file:
                file.write(contents)
        return entry
