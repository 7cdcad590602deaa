"""Writing and reading TFRecord files.

All sides read from the system's page cache. Our own cache is empty whenever we load. The peer
reads TF-Agents' files, whose records are shorter than ours.
"""

from collections.abc import Iterator

from benchmarks.case import Case, Entry, entry
from benchmarks.data import Workload

KINDS = {"small": "small rows", "image": "84x84 frames"}


def _stored(full: Workload) -> Workload:
    return full.one_lane().resized(full.capacity // 2)


def _on_both_kinds_of_file(function: str, **options: object) -> list[Entry]:
    return [
        entry(function, "our files", own=True, **options),
        entry(function, "TF-Agents' files", own=False, **options),
    ]


def write_files(small: Workload, image: Workload) -> Iterator[Case]:
    for full in (small, image):
        load = full.resized(full.capacity // 5)
        yield Case(
            f"Write {KINDS[load.name]} to TFRecord files",
            "rows/s",
            2,
            [
                entry("ours.files.writer", "TFRecordWriter", load=load),
                entry("ours.files.export", "export", load=load),
            ],
            [
                entry("peers.by_hand.files.write", "one Example, refilled", load=load),
                entry("peers.tf_agents_files.write", "TFRecordObserver", load=load),
            ],
            entry("limits.tensors.write", "bytes already encoded", load=_stored(full)),
        )


def read_files(small: Workload, image: Workload) -> Iterator[Case]:
    for load in map(_stored, (small, image)):
        yield Case(
            f"Load {load.capacity:,} {KINDS[load.name]} from TFRecord files",
            "rows/s",
            2,
            _on_both_kinds_of_file("ours.files.read", load=load),
            [entry("peers.by_hand.files.read", "interleaved parse_example", load=load)],
            entry("limits.tensors.read", "bytes left unparsed", load=load),
        )
        yield Case(
            f"Stream {KINDS[load.name]} from TFRecord files through tf.data",
            "rows/s",
            2,
            [entry("ours.files.blocks", "datasets.rows", load=load)],
            [entry("peers.by_hand.files.blocks", "interleaved parse_example", load=load)],
        )


def windows_from_files(small: Workload, image: Workload) -> Iterator[Case]:
    for load, length in ((_stored(small), 8), (_stored(image), 4)):
        options = {"load": load, "length": length}
        yield Case(
            f"Load {load.capacity:,} {KINDS[load.name]}, then shuffle all windows of {length}",
            "windows/s",
            2,
            _on_both_kinds_of_file("ours.files.windows", **options),
            [entry("peers.by_hand.files.windows", "parse_example, then tf.gather", **options)],
        )
