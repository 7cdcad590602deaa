"""Reads one agent's TFRecord shards, ours or TF-Agents'."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trajectory_tools.bridge.callbacks import plain
from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import names
from trajectory_tools.formats.series import Chain, Series
from trajectory_tools.formats.tfrecord import conventions, decoder, records, sidecar
from trajectory_tools.formats.tfrecord.conventions import Annotator, Convention, Evidence, LastRows
from trajectory_tools.formats.tfrecord.encoder import MARKS, MARKS_KEY
from trajectory_tools.formats.tfrecord.manifest import Entry
from trajectory_tools.formats.tfrecord.sidecar import Sidecar
from trajectory_tools.schema.rows import ACTS, BREAK, ENDS, FIRST, JOINT, MARK, STARTS, Block
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.schema.trajectories import Trajectory, Transition
from trajectory_tools.store.helper import meanwhile

_POSITION, _FLAGS = MARKS.index("position"), MARKS.index("flags")
_MOST_ROWS_A_BYTE = 64  # A record has 16 bytes or more, and gzip packs at most 1,032 into one.
_VANISHED = (
    "was deleted after its folder was opened, as keep_bytes and overwrite do. Open it again."
)


@dataclasses.dataclass
class Shard:
    path: str
    kind: Sidecar
    rows: int = 0
    position: int = 0
    starts_episode: bool = True
    may_vanish: bool = False
    damaged: bool = False
    sibling: str = ""  # The shard before it in its folder, whether or not that is being read.
    evidence: Evidence = dataclasses.field(default_factory=Evidence)

    def follows(self, before: "Shard") -> bool:
        """Whether its first row is the next of the stream that `before` ends on."""
        if self.kind.ours != before.kind.ours:
            return False
        if self.kind.ours:
            stems = [shard.path.rpartition("-")[0] for shard in (self, before)]
            return self.position == before.position + before.rows and stems[0] == stems[1]
        return self.sibling == before.path and not before.damaged


def examine(path: str, entry: Entry | None, salvage: bool) -> Shard:
    """Learns what a shard holds: from its manifest entry if that fits, or else by reading it."""
    size = filesystem.size(path)
    shard = Shard(path, sidecar.read(path))
    if entry is None:
        return _scan(shard, None, salvage)
    _check_sidecar(shard, entry)
    if entry.spec is None:
        return _scan_version_1(shard, entry, size, salvage)
    if salvage or size < entry.bytes:
        return _scan(shard, entry.rows, salvage)
    if entry.rows > _MOST_ROWS_A_BYTE * size:
        raise ValueError(f"{path} has {size:,} bytes, and its manifest claims {entry.rows:,} rows")
    shard.rows, shard.position = entry.rows, entry.position
    shard.starts_episode = entry.starts_episode
    return shard


def _check_sidecar(shard: Shard, entry: Entry) -> None:
    if not shard.kind.ours:
        raise _cut_sidecar(shard)
    if entry.spec not in (None, sidecar.checksum(shard.kind.layout)):
        raise ValueError(
            f"{shard.path}{sidecar.SUFFIX} is not the spec that its shard was written with. Copy "
            "it from another shard of this agent."
        )


def _cut_sidecar(shard: Shard) -> ValueError:
    return ValueError(
        f"{shard.path}{sidecar.SUFFIX} is damaged: it is cut short, and lacks the record with the "
        "true dtypes. Copy it from another shard of this agent."
    )


def _scan_version_1(shard: Shard, entry: Entry, size: int, salvage: bool) -> Shard:
    """Version 1's manifest has no checksum, so each of its figures is checked against the shard."""
    try:
        found = _scan(dataclasses.replace(shard), None, salvage=False, size=entry.bytes)
    except records.DamagedFile:
        found = None
    folder = paths.name(paths.parent(shard.path))
    if (
        found is not None
        and size >= entry.bytes
        and (found.rows, found.position) == (entry.rows, entry.position)
        and (entry.agent is JOINT or names.folder(entry.agent) == folder)
    ):
        return found
    if salvage:
        warnings.warn(
            f"{shard.path} or its manifest is damaged; reading every good row", stacklevel=2
        )
        return _scan(shard, None, salvage)
    if found is None:  # This raises if the damage is to the shard.
        _scan(shard, entry.rows, salvage=False)
    raise ValueError(
        f"{shard.path} is not as its manifest lists it ({entry.rows:,} rows of agent "
        f"{entry.agent!r} from position {entry.position:,}, in {entry.bytes:,} bytes), so one of "
        "them is damaged. Pass salvage=True to read the shard's good rows."
    )


def _scan(shard: Shard, rows: int | None, salvage: bool, size: int | None = None) -> Shard:
    try:
        for chunk in records.chunks(shard.path, rows, size):
            # Once the kind of its rows is plain, the rest of a shard need only be counted.
            known = shard.rows and (shard.kind.ours or shard.evidence.is_enough)
            for payloads in chunk.payloads() if salvage or not known else ():
                if not known:
                    _survey(shard, payloads)
            shard.rows += chunk.count
    except records.DamagedFile as damage:
        shard.rows, shard.damaged = damage.good, True
        if not salvage:
            raise
        message = f"{shard.path} is damaged; reading its first {damage.good:,} rows"
        warnings.warn(message, stacklevel=2)
    return shard


def _survey(shard: Shard, payloads: list[bytes]) -> None:
    layout = shard.kind.layout
    if shard.kind.ours:
        if not shard.rows:
            marks = decoder.to_arrays(shard.path, payloads[:1], shard.kind, ())[0][0]
            shard.position, shard.starts_episode = (
                int(marks[_POSITION]),
                bool(marks[_FLAGS] & STARTS),
            )
    elif not shard.rows and _has_marks(payloads[0]):
        raise _cut_sidecar(shard)
    elif isinstance(conventions.row_layout(layout).spec, Trajectory):
        fields = tuple(i for i, path in enumerate(layout.paths) if "observation" not in path[:2])
        found = dict(zip(fields, decoder.to_arrays(shard.path, payloads, shard.kind, fields)))
        light = layout.unflatten([found.get(i) for i in range(len(layout.paths))])
        rows = conventions.as_trajectory(light, len(payloads), np)
        if rows.step_type.ndim != 1:
            raise ValueError(
                f"{shard.path}: expected one step a record, found {rows.step_type.shape[1:]}"
            )
        shard.evidence.add(rows)
        shard.starts_episode = shard.evidence.first_kind == FIRST and len(shard.evidence.kinds) > 1
    else:
        shard.starts_episode = False


def _has_marks(payload: bytes) -> bool:
    """Whether a record is one of ours, which begin with their marks."""
    return MARKS_KEY.encode() in payload[:40]


class Shards(Series):
    def __init__(self, shards: list[Shard], last_rows: LastRows | None) -> None:
        layouts = {shard.kind: _row_layout(shard.kind) for shard in shards}
        self.layout = layouts[shards[0].kind]
        for shard in shards:
            if difference := self.layout.difference(layouts[shard.kind]):
                raise ValueError(
                    f"{shard.path} has another spec than {shards[0].path}: {difference}. "
                    "Load them separately."
                )
        self.shards = [shard for shard in shards if shard.rows]
        self.rows = sum(s.rows * (1 + isinstance(s.kind.layout.spec, Transition)) for s in shards)
        verdicts = {shard.evidence.verdict for shard in shards} - {None}
        self._usual: LastRows = "real" if verdicts == {"real"} else "filler"
        self._last_rows, self._stops_in_place = last_rows, "filler" in verdicts
        self._kinds = frozenset(kind for shard in shards for kind in shard.evidence.kinds)

    def chains(self, whole_streams: bool, repair: bool = True) -> list[Chain]:
        groups: list[list[int]] = []
        for i, shard in enumerate(self.shards):
            if (
                i
                and shard.follows(self.shards[i - 1])
                and (whole_streams or not shard.starts_episode)
            ):
                groups[-1].append(i)
            else:
                groups.append([i])
        return [self._read(group, repair) for group in groups]

    def _read(self, group: list[int], repair: bool) -> Chain:
        annotator, gap = Annotator(self.layout, repair), 0
        for number in group:
            shard, done = self.shards[number], 0
            last_rows = self._last_rows or shard.evidence.verdict or self._usual
            late = last_rows == "filler" and shard.evidence.last_stops and not self._stops_in_place
            annotator.start_shard(number, Convention(last_rows, self._kinds, late))
            for leaves in _decoded(shard):
                count = len(leaves[0])
                done += count
                if not shard.kind.ours:
                    is_end = number == group[-1] and done == shard.rows
                    yield annotator.block(shard.kind.layout.unflatten(leaves), count, is_end)
                    continue
                marks, stored = np.zeros(count, MARK), leaves.pop()
                if done == count and stored[0, _POSITION] != shard.position:
                    raise ValueError(f"{shard.path} has been replaced by another shard")
                for name, column in zip(MARKS[2:], stored.T[2:]):
                    marks[name] = column
                marks["flags"] &= ACTS | STARTS | ENDS | BREAK
                marks["flags"][0] |= gap
                gap = 0
                leaves = self.layout.arranged(leaves, shard.kind.layout)
                yield Block(self.layout, leaves, marks, "file", 1)
            gap = BREAK if done < shard.rows else 0

    def dataset(self, check: Callable[[], None]) -> Any:
        """The records as they are, with TensorFlow ops only."""
        check()
        runs = itertools.groupby(self.shards, lambda shard: shard.kind)
        parts = [_records(kind, list(shards), self.layout) for kind, shards in runs]
        whole = parts[0]
        for part in parts[1:]:
            whole = whole.concatenate(part)
        return whole


def _row_layout(kind: Sidecar) -> Layout:
    return kind.layout if kind.ours else conventions.row_layout(kind.layout)


def _decoded(shard: Shard) -> Iterator[list[Array]]:
    """TensorFlow parses one chunk while the next is read and checked."""
    parsing = None
    try:
        for payloads in records.read(shard.path, shard.rows):
            parsed, parsing = (
                parsing,
                meanwhile(decoder.to_arrays, shard.path, payloads, shard.kind),
            )
            if parsed is not None:
                yield parsed()
    except FileNotFoundError:
        if not shard.may_vanish:
            raise FileNotFoundError(f"{shard.path} {_VANISHED}") from None
    if parsing is not None:
        yield parsing()


def _compression(path: str) -> str:
    try:
        return "GZIP" if records.is_gzip(path) else ""
    except FileNotFoundError:
        raise FileNotFoundError(f"{path} {_VANISHED}") from None


def _records(kind: Sidecar, shards: list[Shard], layout: Layout) -> Any:
    size = min(max(2 * records.CHUNK_BYTES // max(kind.layout.row_bytes, 1), 1), 4096)
    own = _row_layout(kind)
    ending = tf.data.Dataset.from_tensors(tf.constant([], tf.string))

    def blocks(path: Any, pattern: Any, compression: Any, rows: Any) -> Any:
        # TensorFlow's own error would not name the file, so damage shows as a short block. Each
        # ignored error uses up a start: a missing file would otherwise be tried for ever.
        starts = tf.data.Dataset.range(0, rows, size)
        found = tf.data.TFRecordDataset(path, compression, 1 << 20).take(rows).batch(size)
        found = tf.data.Dataset.zip(starts, found).ignore_errors()
        found = found.map(plain(lambda _, block: block)).concatenate(ending)
        return tf.data.Dataset.zip(starts, found).map(
            plain(lambda at, block: (path, pattern, rows, at, block))
        )

    def fault(path: Any, pattern: Any, before: Any) -> Any:
        template = records.damage_message("{}", "at least {}", "a bad checksum or a cut")
        start, middle, end = template.split("{}")
        damaged = tf.strings.join([start, path, middle, tf.strings.as_string(before), end])
        is_there = tf.size(tf.io.matching_files(pattern)) > 0
        return tf.where(is_there, damaged, tf.strings.join([path, " ", _VANISHED]))

    def decode(path: Any, pattern: Any, total: Any, before: Any, payloads: Any) -> Any:
        count = tf.size(payloads, tf.int64)
        is_whole = count == tf.minimum(total - before, size)
        message = tf.cond(is_whole, lambda: tf.constant(""), lambda: fault(path, pattern, before))
        with tf.control_dependencies([tf.Assert(is_whole, [message])]):
            leaves = decoder.decode(tf.identity(payloads), kind)
        rows = kind.layout.unflatten(leaves[: len(kind.layout.specs)])
        rows = rows if kind.ours else conventions.as_trajectory(rows, count, tf)
        return layout.unflatten(layout.arranged(own.leaves(rows), own))

    found = [shard.path for shard in shards]
    compressions = list(map(_compression, found))
    patterns = list(map(filesystem.escaped, found))
    counts = np.array([shard.rows for shard in shards], np.int64)
    files = tf.data.Dataset.from_tensor_slices((found, patterns, compressions, counts))
    return files.flat_map(plain(blocks)).map(plain(decode), num_parallel_calls=2)
