"""A shard's records as arrays, in which large fields may stay encoded."""

from collections.abc import Iterator

import numpy as np

from trajectory_tools.disk import filesystem
from trajectory_tools.formats.tfrecord import decoder, examples, records
from trajectory_tools.formats.tfrecord.byte_ranges import ByteRanges, LargeField
from trajectory_tools.formats.tfrecord.encoder import COLUMNS
from trajectory_tools.formats.tfrecord.shards import VANISHED, Shard
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.nests import Path
from trajectory_tools.schema.rows import HAS_METADATA
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Transition
from trajectory_tools.store.helper import in_order

Parsed = tuple[list[Array], dict[int, Metadata]]  # The leaves, and metadata by row.


def _stored_as(shard: Shard, path: Path) -> dict[int, LargeField]:
    """The fields of a record that make up one field of a row."""
    layout, paths = shard.sidecar.layout, [path]
    if isinstance(layout.spec, Transition):
        paths = [("time_step", *path), ("next_time_step", *path)]
    return {
        field: decoder.large_field(layout.names[field], layout.specs[field], shard.sidecar)
        for field in map(layout.paths.index, paths)
    }


def container(shard: Shard, path: Path) -> ByteRanges:
    field, *_ = _stored_as(shard, path).values()
    is_compressed = field.encoding == "bytes or jpeg" and (
        filesystem.size(shard.path) < shard.rows * field.spec.nbytes
    )
    return ByteRanges(shard.path, field, is_compressed)


def parsed(
    shard: Shard, fields: tuple[int, ...] | None, encoded: list[Path], container: int
) -> Iterator[Parsed]:
    """Some `fields` of the records, or all. TensorFlow parses one chunk while the next is read."""
    large = {field: found for path in encoded for field, found in _stored_as(shard, path).items()}
    wanted = range(len(shard.sidecar.layout.specs)) if fields is None else fields

    def parse(chunk: tuple[int, list[bytes]]) -> Parsed:
        position, payloads = chunk
        if large:
            leaves = divided(position, payloads)
        else:
            leaves = decoder.to_arrays(shard.path, payloads, shard.sidecar, fields)
        if not shard.sidecar.ours:
            return leaves, {}
        rows = np.flatnonzero(leaves[-1][:, COLUMNS.index("flags")] & HAS_METADATA).tolist()
        return leaves, {row: decoder.metadata_of(shard.path, payloads[row]) for row in rows}

    def divided(position: int, payloads: list[bytes]) -> list[Array]:
        decoder.check_lengths(shard.path, payloads, shard.sidecar)
        found = {}
        try:
            data, keys = (
                np.frombuffer(b"".join(payloads), np.uint8),
                [x.key for x in large.values()],
            )
            parts = examples.divide(data, list(map(len, payloads)), position, keys)
            for number, (field, one) in enumerate(large.items()):
                if field in wanted:
                    found[field], counts = one.find(parts, number, container)
                    if (counts != 1).any():
                        raise ValueError(f"field {one.key!r} is not {one.spec}")
        except ValueError as error:
            raise decoder.mismatch(shard.path, error) from None
        small = tuple(field for field in wanted if field not in large)
        arrays = decoder.to_arrays(shard.path, parts.rest, shard.sidecar, small, are_divided=True)
        found |= zip(small, arrays)
        return [found[field] for field in wanted] + arrays[len(small) :]

    return in_order(parse, _chunks(shard), ahead=1)


def _chunks(shard: Shard) -> Iterator[tuple[int, list[bytes]]]:
    """Payloads, and where their first record starts."""
    position = 0
    try:
        for payloads in records.read(shard.path, shard.rows):
            yield position, payloads
            position += sum(map(len, payloads)) + len(payloads) * records.FRAME_BYTES
    except FileNotFoundError:
        if not shard.may_vanish:
            raise FileNotFoundError(f"{shard.path} {VANISHED}") from None
