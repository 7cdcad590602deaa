"""Times each way of choosing and changing episodes, on buffers and on files, with no peer."""

import tempfile

import trajectory_tools as tt
from benchmarks.wide import filled, once, table
from benchmarks.work import rate
from trajectory_tools import datasets

ROWS, BATCH_SIZE, SECONDS = 50_000, 256, 0.1
SHAPES = ("17 floats", 200), ("17 floats", 3), ("30 leaves", 200)
PLACES = "a buffer", "files in memory", "files on disk"


def ways(budget: float) -> dict:
    """Functions from a source to a dataset."""

    def sample(source, view=None):
        return datasets.sample(source, view or tt.Windows(4), BATCH_SIZE, memory_budget=budget)

    return {
        "`Windows`": sample,
        "`Chunks` with a goal": lambda s: sample(s, tt.Chunks(2, 8, goal=tt.Goal())),
        "`Sequences` with returns": lambda s: sample(s, tt.Sequences(16, 4, returns=0.99)),
        "`select`": lambda s: sample(datasets.select(s, lambda table: table["length"] > 0)),
        "`map_episodes`": lambda s: sample(datasets.map_episodes(s, lambda episode: episode)),
        "`split`": lambda s: sample(datasets.split(s)[0]),
        "`mix`": lambda s: sample(datasets.mix(list(datasets.split(s, 0.5)), [1, 3])),
        "`normalizer`": lambda s: sample(s).map(datasets.normalizer(datasets.statistics(s))),
    }


def timed(make, source) -> str:
    """Seconds to the first batch, and microseconds for each later one."""
    made = []
    first = once(lambda: (made.append(iter(make(source))), next(made[0])))
    return f"{first:.2f} s, {1e6 / rate(made[0].__next__)(SECONDS):,.0f} µs"


def lines(scratch: str):
    for name, steps in SHAPES:
        buffer, folder = filled(name, steps, ROWS), f"{scratch}/{name}-{steps}"
        tt.export(buffer, folder)
        for place, source, budget in zip(PLACES, (buffer, folder, folder), (2e9, 2e9, 1e6)):
            times = [timed(make, source) for make in ways(budget).values()]
            yield [f"{name}, episodes of {steps}, {place}", *times]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        table(["First batch, and each later one", *ways(0)], lines(scratch))
