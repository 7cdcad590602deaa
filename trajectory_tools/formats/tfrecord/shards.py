"""Learns what a shard holds, ours or TF-Agents'."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np

from trajectory_tools.disk import filesystem, paths
from trajectory_tools.formats import cache, names
from trajectory_tools.formats.tfrecord import foreign, parser, records, sidecar
from trajectory_tools.formats.tfrecord.encoder import COLUMNS, ROW_INFO_KEY
from trajectory_tools.formats.tfrecord.foreign import Survey
from trajectory_tools.formats.tfrecord.manifest import Entry
from trajectory_tools.formats.tfrecord.records import Payloads
from trajectory_tools.formats.tfrecord.sidecar import Sidecar
from trajectory_tools.schema.rows import FIRST, JOINT, STARTS
from trajectory_tools.schema.specs import Array, Layout
from trajectory_tools.schema.trajectories import Trajectory
from trajectory_tools.store import step_fields

VANISHED = "was deleted after its folder was opened, as keep_bytes and overwrite do. Open it again."
_FINDINGS = ("rows", "position", "starts_episode", "fingerprint")
_MOST_ROWS_A_BYTE = 64  # A record has 16 bytes or more, and gzip packs at most 1,032 into one.


@dataclasses.dataclass
class Shard:
    path: str
    sidecar: Sidecar
    rows: int = 0
    position: int = 0
    starts_episode: bool = True
    may_vanish: bool = False
    damaged: bool = False
    # Of other programs' shards only.
    predecessor: str = ""  # The shard before it in its folder, whether or not that is being read.
    fingerprint: int = 0  # The checksum of its first record.
    survey: Survey = dataclasses.field(default_factory=Survey)

    @property
    def row_layout(self) -> Layout:
        return _row_layout(self.sidecar)

    @property
    def stream(self) -> str:
        """What the paths of all shards of one of our streams start with."""
        return self.path.rpartition("-")[0]

    def follows(self, before: "Shard") -> bool:
        """Whether its first row is the next of the stream that `before` ends on."""
        if self.sidecar.ours != before.sidecar.ours:
            return False
        if self.sidecar.ours:
            return self.stream == before.stream and self.position == before.position + before.rows
        return self.predecessor == before.path and not before.damaged

    def first_step_type(self) -> int:
        if not self.sidecar.ours:
            return self.survey.first_step_type
        fields = step_fields.step_type_fields(self.sidecar.layout)
        if self.starts_episode or not fields:
            return FIRST
        return int(self.leaves(next(records.checked(self.path, 1)), fields[:1])[0][0])

    def leaves(self, payloads: Payloads, fields: Sequence[int]) -> list[Array]:
        return parser.of(self.sidecar).parse(self.path, payloads, fields)[0]


@functools.lru_cache(maxsize=32)
def _row_layout(found: Sidecar) -> Layout:
    return found.layout if found.ours else foreign.row_layout(found.layout)


def examine(path: str, entry: Entry | None, salvage: bool) -> Shard:
    """Learns what a shard holds: from its manifest entry if that fits, or else by reading it."""
    size = filesystem.size(path)
    shard = Shard(path, sidecar.read(path))
    if entry is None:
        return _scan(shard, None, salvage) if salvage else _scan_once(shard)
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
    if not shard.sidecar.ours:
        raise _cut_sidecar(shard)
    if entry.spec not in (None, sidecar.checksum(shard.sidecar.layout)):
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
        found = _scan_once(shard, entry.bytes)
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


def _scan_once(shard: Shard, size: int | None = None) -> Shard:
    """A scan reads the whole file, so what it finds is cached."""

    def findings() -> dict[str, Any]:
        found = _scan(dataclasses.replace(shard, survey=Survey()), None, salvage=False, size=size)
        return {name: getattr(found, name) for name in _FINDINGS} | found.survey.to_json()

    key = cache.Key.of(("scan", shard.path), [shard.path], (size, shard.sidecar.layout.describe()))
    found = cache.remembered(key, findings)
    counts = {name: found.pop(name) for name in _FINDINGS}
    return dataclasses.replace(shard, **counts, survey=Survey.from_json(found))


def _scan(shard: Shard, rows: int | None, salvage: bool, size: int | None = None) -> Shard:
    try:
        for chunk in records.chunks(shard.path, rows, size):
            # Once the kind of its rows is plain, the rest of a shard need only be counted.
            known = shard.rows and (shard.sidecar.ours or shard.survey.is_enough)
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


def _survey(shard: Shard, payloads: Payloads) -> None:
    layout = shard.sidecar.layout
    if shard.sidecar.ours:
        if not shard.rows:
            (row_info,) = shard.leaves(payloads.first(1), ())
            first = dict(zip(COLUMNS, row_info[0].tolist()))
            shard.position, shard.starts_episode = first["position"], bool(first["flags"] & STARTS)
        return
    if not shard.rows:
        (record,) = payloads.first(1).arrays()
        if ROW_INFO_KEY.encode() in record[:40].tobytes():  # Our records begin with it.
            raise _cut_sidecar(shard)
        shard.fingerprint = google_crc32c.value(record)
    if not isinstance(shard.row_layout.spec, Trajectory):
        shard.starts_episode = False
        return
    fields = tuple(i for i, path in enumerate(layout.paths) if "observation" not in path[:2])
    found = dict(zip(fields, shard.leaves(payloads, fields)))
    without_observations = layout.unflatten([found.get(i) for i in range(len(layout.paths))])
    rows = foreign.as_trajectory(without_observations, payloads.size, np)
    if rows.step_type.ndim != 1:
        raise ValueError(
            f"{shard.path}: expected one step a record, found {rows.step_type.shape[1:]}"
        )
    survey = shard.survey
    survey.add(rows)
    shard.starts_episode = survey.first_step_type == FIRST and len(survey.step_types) > 1
