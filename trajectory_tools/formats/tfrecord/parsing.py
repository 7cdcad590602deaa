"""A shard's records as arrays, in which large fields may stay encoded."""

from collections.abc import Iterator

from trajectory_tools.disk import filesystem
from trajectory_tools.formats.tfrecord import parser, records
from trajectory_tools.formats.tfrecord.byte_ranges import ByteRanges
from trajectory_tools.formats.tfrecord.parser import Parsed
from trajectory_tools.formats.tfrecord.records import Payloads
from trajectory_tools.formats.tfrecord.shards import VANISHED, Shard
from trajectory_tools.schema.nests import Path
from trajectory_tools.schema.trajectories import Transition
from trajectory_tools.store.helper import one_ahead


def _stored_as(shard: Shard, path: Path) -> list[int]:
    """The fields of a record that make up one field of a row."""
    layout, paths = shard.sidecar.layout, [path]
    if isinstance(layout.spec, Transition):
        paths = [("time_step", *path), ("next_time_step", *path)]
    return list(map(layout.paths.index, paths))


def container(shard: Shard, path: Path) -> ByteRanges:
    field = parser.of(shard.sidecar).fields[_stored_as(shard, path)[0]]
    is_compressed = field.encoding == "bytes or jpeg" and (
        filesystem.size(shard.path) < shard.rows * field.spec.nbytes
    )
    return ByteRanges(shard.path, field, is_compressed)


def parsed(
    shard: Shard, fields: tuple[int, ...] | None, encoded: list[Path], container: int
) -> Iterator[Parsed]:
    """Some `fields` of the records, or all. One chunk is parsed while the next is read."""
    large = {field for path in encoded for field in _stored_as(shard, path)}
    wanted = range(len(shard.sidecar.layout.specs)) if fields is None else fields
    parse = parser.of(shard.sidecar).parse
    for payloads in one_ahead(_chunks(shard)):
        yield parse(shard.path, payloads, wanted, large, container)


def _chunks(shard: Shard) -> Iterator[Payloads]:
    try:
        yield from records.checked(shard.path, shard.rows)
    except FileNotFoundError:
        if not shard.may_vanish:
            raise FileNotFoundError(f"{shard.path} {VANISHED}") from None
