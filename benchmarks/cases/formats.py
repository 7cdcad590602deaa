"""Loading other programs' RLDS and Minari datasets."""

from collections.abc import Iterator

from benchmarks import data
from benchmarks.case import Case, entry
from benchmarks.data import Workload


def load_datasets(small: Workload, image: Workload) -> Iterator[Case]:
    shrink = data.SMALL.capacity // small.capacity
    for episodes, steps in ((120_000, 3), (4_000, 200)):
        options = {"episodes": episodes // shrink, "steps": steps}
        yield Case(
            f"Load RLDS for the first time, episodes of {steps} steps",
            "steps/s",
            2,
            [entry("ours.formats.load", format="rlds", **options)],
            [entry("peers.by_hand.rlds.load", "tf.data", **options)],
            entry("limits.formats.read_rlds", "records read and checked", **options),
        )
    for episodes, steps in ((1_500, 3), (1_000, 1_000)):
        options = {"episodes": episodes // shrink, "steps": steps}
        yield Case(
            f"Load Minari, episodes of {steps:,} steps",
            "steps/s",
            2,
            [entry("ours.formats.load", format="minari", **options)],
            [
                entry("peers.by_hand.minari.load", setup, in_processes=in_processes, **options)
                for setup, in_processes in (("h5py", False), ("h5py in worker processes", True))
            ],
        )
