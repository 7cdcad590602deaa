"""A compressed field in a save: for each of its periods, the dictionary and then the frames.

A chunk of frames is their number, their lengths and their bytes. The header gives each period's
number of rows.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from trajectory_tools.store.codec import Codec, longest_frame
from trajectory_tools.store.compressed import CompressedColumn
from trajectory_tools.store.ring import Ring

_NUMBER = np.dtype("<i8")


def columns_of(ring: Ring) -> dict[int, CompressedColumn]:
    unpacked = ring.columns.unpacked.items()
    return {field: column for field, column in unpacked if isinstance(column, CompressedColumn)}


def period_lengths(ring: Ring, column: CompressedColumn) -> list[int]:
    return [len(rows) for rows, _ in column.periods(ring.index.oldest, ring.index.written)]


def chunks(ring: Ring, column: CompressedColumn, most_bytes: int) -> Iterator[tuple[str, bytes]]:
    for period, (rows, codec) in enumerate(column.periods(ring.index.oldest, ring.index.written)):
        yield f"{period}/dictionary", codec.dictionary()
        for number, (lengths, frames) in enumerate(column.frames(rows, most_bytes)):
            numbers = np.append(len(lengths), lengths).astype(_NUMBER)
            yield f"{period}/{number}", numbers.tobytes() + frames.tobytes()


def restore(
    ring: Ring, field: int, periods: list[int], read: Callable[[str], bytes], prefix: str
) -> None:
    """Fills in a field of a new ring, which may or may not compress it.

    Every frame is decompressed once here, because sampling trusts them.
    """
    if sum(periods) != len(ring) or min(periods, default=1) < 1:
        raise ValueError(f"it has {len(ring):,} rows, and a compressed field has {periods}")
    column, size = columns_of(ring).get(field), ring.layout.specs[field].nbytes
    packed = ring.columns.packed[:, slice(*ring.columns.offsets[field : field + 2])]
    row = ring.index.oldest
    for period, count in enumerate(periods):
        codec, stop = Codec(size, read(f"{prefix}{period}/dictionary")), row + count
        if column is not None:
            column.start_period(row, codec)
        numbers = itertools.count()
        while row < stop:
            frames = _split(read(f"{prefix}{period}/{next(numbers)}"), stop - row, size)
            for its_row, frame in enumerate(frames, row):
                value = codec.decompress_foreign(frame)
                if column is None:
                    packed[its_row % len(packed)] = np.frombuffer(value, np.uint8)
            if column is not None:
                column.write_frames(row, frames)
            row += len(frames)


def _split(chunk: bytes, most: int, size: int) -> list[bytes]:
    count = np.frombuffer(chunk, _NUMBER, 1).item()
    if not 0 < count <= most:
        raise ValueError(f"expected from 1 to {most:,} compressed values, found {count:,}")
    lengths = np.frombuffer(chunk, _NUMBER, count, _NUMBER.itemsize).tolist()
    edges = list(itertools.accumulate(lengths, initial=(count + 1) * _NUMBER.itemsize))
    if min(lengths) < 1 or max(lengths) > longest_frame(size) or edges[-1] != len(chunk):
        raise ValueError("the lengths of its compressed values do not fit their bytes")
    return [chunk[start:stop] for start, stop in itertools.pairwise(edges)]
