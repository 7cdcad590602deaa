"""A writer's next commit: cuts rows into shards, where no reader sees them yet.

Each stream has shards of its own, so rows are always in stream order and an open episode can be
flushed like any other. A local shard is made on the stage, and later commits append to it. An
object store appends by copying the whole object, so a remote shard is written once, in its place.
"""

import contextlib
import dataclasses
import gzip
import secrets
import shutil
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats.destination import Destination
from trajectory_tools.formats.tfrecord import encoder, manifest, records, runs, sidecar
from trajectory_tools.formats.tfrecord.encoder import Encoded
from trajectory_tools.formats.tfrecord.manifest import Entry, Manifest
from trajectory_tools.schema.rows import JOINT, STARTS, Block
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.store.helper import in_order

SHARD_BYTES = 128 << 20
_ENCODE_BYTES = 1 << 20  # Small enough to stay in the processor's cache.


class Options(NamedTuple):
    folder: str
    writer: str
    shard_bytes: int
    keep_bytes: int | None
    is_gzip: bool


class Declared(NamedTuple):
    """What each shard of an agent is made with."""

    layout: Layout
    sidecar: bytes
    checksum: int


@dataclasses.dataclass
class Stream:
    number: int
    parts: int = 0
    position: int = 0
    shard: str | None = None  # The one being filled.


class State(NamedTuple):
    """All that a commit changes in a writer, so that one assignment can adopt it."""

    manifest: Manifest
    streams: Mapping[tuple[Hashable, int], Stream]  # By agent and lane.
    progress: Mapping[Hashable, int]  # The writer's own count of each agent's rows.


class _Part(NamedTuple):
    """Rows that are encoded together, while those before them are written."""

    block: Block
    positions: Array  # Of each row, in its stream.
    streams: list[tuple[Stream, int, int]]  # Each with where its rows start and stop.


def rows_at_once(row_bytes: int) -> int:
    return max(_ENCODE_BYTES // (row_bytes + 128), 1)


def _encoded(part: _Part) -> tuple[_Part, Encoded]:
    return part, encoder.encode(part.block, part.positions)


class Draft:
    def __init__(
        self,
        options: Options,
        destination: Destination,
        agents: Mapping[Hashable, Declared],
        before: State,
    ) -> None:
        self._options, self._destination = options, destination
        self._agents, self._before = agents, before
        self._is_remote = paths.is_url(options.folder)
        # Entries on pages are finished. The others are in the order of their last writes.
        self._pages = before.manifest.pages if options.keep_bytes is None else ()
        unpaged = before.manifest.shards[len(self._pages) * manifest.PAGE_ENTRIES :]
        self._shards = {entry.path: entry for entry in unpaged}
        self._streams = {key: dataclasses.replace(before.streams[key]) for key in before.streams}
        self._numbered = before.manifest.streams
        self._homes: dict[str, str] = {}  # Where each new shard is being written.
        self._files, self._open_shard = contextlib.ExitStack(), ""  # One is open at a time.
        self._file: Any = None
        self.progress = dict(before.progress)
        self.rows = self.joint_rows = 0
        self.created: list[str] = []  # Shards and sidecars.
        self.obsolete: list[str] = []  # Files to remove once this is committed.

    def write(self, agent: Hashable, blocks: Iterable[Block]) -> None:
        """Appends a declared agent's rows. In each block they are sorted by lane."""
        for part, encoded in in_order(_encoded, self._parts(agent, blocks), ahead=1):
            starts = part.block.row_info["flags"] & STARTS != 0
            for stream, first, stop in part.streams:
                self._extend(agent, stream, encoded.take(first, stop), starts[first:stop])
            if agent is JOINT:
                self.joint_rows += part.block.size
            else:
                self.rows += part.block.size

    def _parts(self, agent: Hashable, blocks: Iterable[Block]) -> Iterator[_Part]:
        reached: dict[int, int] = {}  # By lane. Streams lag behind, until their parts are written.
        for block in blocks:
            step = rows_at_once(block.layout.nbytes(block.leaves) // max(block.size, 1))
            for at in range(0, block.size, step):
                rows = block.take(slice(at, at + step))
                part = _Part(rows, np.empty(rows.size, np.int64), [])
                lanes, firsts = np.unique(rows.row_info["lane"], return_index=True)
                edges = [*firsts.tolist(), rows.size]
                for lane, first, stop in zip(lanes.tolist(), edges, edges[1:]):
                    stream = self._stream(agent, lane)
                    position = reached.get(lane, stream.position)
                    reached[lane] = position + stop - first
                    part.positions[first:stop] = np.arange(position, reached[lane])
                    part.streams.append((stream, first, stop))
                yield part

    def write_empty(self, agent: Hashable) -> None:
        """Keeps the name and the spec of an agent that has no rows."""
        self._new_shard(agent, self._stream(agent, 0), True)

    def _stream(self, agent: Hashable, lane: int) -> Stream:
        if (agent, lane) not in self._streams:
            self._streams[agent, lane] = Stream(self._numbered)
            self._numbered += 1
        return self._streams[agent, lane]

    def _extend(self, agent: Hashable, stream: Stream, encoded: Encoded, starts: Array) -> None:
        """A shard ends at its size limit, or at an episode's end in its last quarter."""
        limit = self._options.shard_bytes
        if self._options.keep_bytes is not None:
            limit = min(limit, self._options.keep_bytes // (4 * len(self._streams)))
        sizes = np.diff(encoded.edges)
        at = 0
        while at < len(sizes):
            entry = self._shards.get(stream.shard or "")
            if entry is None or (self._is_remote and entry.path != self._open_shard):
                entry = self._new_shard(agent, stream, starts[at])
            window = sizes[at : at + limit // records.FRAME_BYTES + 1]
            after = entry.bytes + np.cumsum(window)
            full = (after > limit) | (
                starts[at : at + len(window)] & (after - window > 0.75 * limit)
            )
            full[0] &= entry.rows > 0
            count = int(full.argmax()) if full.any() else len(window)
            if count:
                self._append(entry, encoded.take(at, at + count))
            at, stream.position = at + count, stream.position + count
            if at < len(sizes):
                stream.shard = None

    def _append(self, entry: Entry, encoded: Encoded) -> None:
        data: bytes | memoryview = encoded.contents
        if self._options.is_gzip:
            data = gzip.compress(data, compresslevel=1, mtime=0)
        elif self._is_remote:
            data = bytes(data)
        if entry.path != self._open_shard:
            self._open(entry.path, "ab")
            if self._file.tell() != entry.bytes:
                raise OSError(f"{entry.path} was changed or removed while it was being written")
        self._file.write(data)
        del self._shards[entry.path]
        self._shards[entry.path] = dataclasses.replace(
            entry, rows=entry.rows + len(encoded.edges) - 1, bytes=entry.bytes + len(data)
        )

    def _open(self, shard: str, mode: str) -> None:
        self.close_file()
        path = self._homes.get(shard, paths.join(self._options.folder, shard))
        self._file = self._files.enter_context(filesystem.opened(path, mode))
        self._open_shard = shard

    def close_file(self) -> None:
        self._open_shard = ""
        self._files.close()

    def _new_shard(self, agent: Hashable, stream: Stream, starts_episode: bool) -> Entry:
        options, declared = self._options, self._agents[agent]
        while True:  # A file that no manifest lists may have the name.
            numbers = f"{stream.number:05}-{stream.parts:05}"
            if self._is_remote:  # An upload that failed or stalled may yet arrive, under its name.
                numbers += f".{secrets.token_hex(4)}"
            name = runs.shard_name(agent, options.writer, numbers, options.is_gzip)
            stream.parts += 1
            home = paths.join(options.folder, name)
            if not filesystem.exists(home) and not filesystem.exists(home + sidecar.SUFFIX):
                break
        if self._is_remote:
            self._destination.doubt([name + sidecar.SUFFIX, name])
            filesystem.make_folders(paths.parent(home))
        else:
            home = self._homes[name] = paths.join(self._destination.stage, str(len(self._homes)))
        self.created += [name + sidecar.SUFFIX, name]
        filesystem.write(home + sidecar.SUFFIX, declared.sidecar)
        self._open(name, "wb")
        self._file.write(b"")  # gfile creates a file at its first write.
        stream.shard = name
        entry = Entry(name, agent, stream.position, bool(starts_episode), spec=declared.checksum)
        self._shards[name] = entry
        return entry

    def seal(self) -> State:
        """Puts the new shards and pages in their places, which leaves only the manifest."""
        self.close_file()
        folder, new_pages = self._options.folder, []
        if self._options.keep_bytes is not None:
            self._drop_oldest(self._options.keep_bytes)
        else:  # The newest entries stay, for their streams to extend.
            finished = len(self._shards) - 2 * len(self._streams)
            new_pages = [manifest.new_page_name() for _ in range(finished // manifest.PAGE_ENTRIES)]
        staged = [] if self._is_remote else self.created  # Remote ones are in doubt already.
        if staged or new_pages or self.obsolete:
            self._destination.doubt([*staged, *new_pages, *self.obsolete])
        for name, home in self._homes.items():
            target = paths.join(folder, name)
            filesystem.make_folders(paths.parent(target))
            for suffix in (sidecar.SUFFIX, ""):
                shutil.move(home + suffix, target + suffix)  # The folder may link to another disk.
        paged = self._before.manifest.shards[: len(self._pages) * manifest.PAGE_ENTRIES]
        sealed = dataclasses.replace(
            self._before.manifest,
            shards=(*paged, *self._shards.values()),
            streams=self._numbered,
            pages=(*self._pages, *new_pages),
            commit=secrets.token_hex(8),
        )
        for number, name in enumerate(new_pages, len(self._pages)):
            filesystem.write(paths.join(folder, name), manifest.page_contents(sealed, number))
            filesystem.sync(paths.join(folder, name))
        return State(sealed, self._streams, self.progress)

    def _drop_oldest(self, keep_bytes: int) -> None:
        self.obsolete += self._before.manifest.pages
        excess = sum(entry.bytes for entry in self._shards.values()) - keep_bytes
        for entry in list(self._shards.values())[:-1]:
            if excess <= 0:
                break
            excess -= entry.bytes
            del self._shards[entry.path]
            self.obsolete += [entry.path, entry.path + sidecar.SUFFIX]
