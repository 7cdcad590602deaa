"""Writing and reading TFRecord files."""

from collections.abc import Iterator

from benchmarks.case import Case, entry
from benchmarks.data import Workload


def write_files(small: Workload, image: Workload) -> Iterator[Case]:
    for full, target in ((small, 20), (image, 4)):
        load = full.resized(full.capacity // 10)
        yield Case(
            f"Write TFRecord, {load.name}",
            "rows/s",
            target,
            [entry(f"ours.files.{name}", name, load=load) for name in ("export", "writer")],
            [entry("peers.tf_agents_files.write", "TFRecordObserver", load=load)],
            entry("limits.tensors.write", "records already encoded", load=load),
        )


def read_files(small: Workload, image: Workload) -> Iterator[Case]:
    for full, target in ((small, 10), (image, 4)):
        load = full.one_lane().resized(full.capacity // 10)
        ours = [
            entry(f"ours.files.{name}", f"{label} of {whose} files", load=load, own=whose == "our")
            for whose in ("our", "TF-Agents'")
            for name, label in (("read", "load"), ("rows", "rows"), ("blocks", "blocks of rows"))
        ]
        peers = [
            entry("peers.tf_agents_files.read", order, load=load, parallel_reads=reads)
            for order, reads in (("in order", 1), ("interleaved", None))
        ]
        limit = entry("limits.tensors.read", "records left encoded", load=load)
        title = f"Read TFRecord, {load.name}"
        yield Case(title, "rows/s", target, ours, peers, limit, round_length=1.25)


def windows_from_files(small: Workload, image: Workload) -> Iterator[Case]:
    for load, length, target in ((small, 8, 200), (image, 4, 25)):
        options = {"load": load.one_lane(), "length": length}
        yield Case(
            f"Windows from files, {load.name} {length}",
            "windows/s",
            target,
            [entry("ours.files.windows", "in memory", **options)],
            [
                entry("peers.tf_agents_files.windows", setup, tuned=tuned, **options)
                for setup, tuned in (
                    ("parallel, batched filter", True),
                    ("filter per window", False),
                )
            ],
            entry("limits.arrays.gather_windows", "bare gather", **options),
            round_length=2.5,
        )
