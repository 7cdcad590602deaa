"""Ring buffers in NumPy, with one array for each field and no checks."""

import functools

import numpy as np

from benchmarks import data
from benchmarks.data import Workload
from benchmarks.work import Work, adding, after, cycling, rate


class Ring:
    """Slot `tick * lanes + lane`. `age` counts the rows before each one in its episode."""

    def __init__(self, load: Workload, example: data.Rows) -> None:
        self.lanes, self.capacity, self.head = load.lanes, load.capacity, 0
        self.columns = {
            name: np.zeros((load.capacity, *leaf.shape[1:]), leaf.dtype)
            for name, leaf in example.items()
        }
        self.age, self._ages = np.zeros(load.capacity, np.int32), np.zeros(load.lanes, np.int32)
        self.random = np.random.default_rng(0)

    def add(self, tick: data.Rows) -> None:
        slots = slice(self.head, self.head + self.lanes)
        for name, column in self.columns.items():
            column[slots] = tick[name]
        self.head = slots.stop % self.capacity

    def add_with_ages(self, tick: data.Rows) -> None:
        self._ages = (self._ages + 1) * (tick["step_type"] != data.FIRST)
        self.age[self.head : self.head + self.lanes] = self._ages
        self.add(tick)

    def take(self, slots: np.ndarray) -> data.Rows:
        return {name: column.take(slots, axis=0) for name, column in self.columns.items()}

    def windows(self, count: int, length: int) -> data.Rows:
        """They repeat their episode's first row, and keep clear of the rows that go next."""
        last = self.random.integers((length - 1) * self.lanes, self.capacity, count) + self.head
        back = np.minimum(np.arange(length - 1, -1, -1), self.age.take(last, mode="wrap")[:, None])
        return self.take((last[:, None] - back * self.lanes) % self.capacity)


@functools.cache
def filled(load: Workload) -> Ring:
    ring = Ring(load, data.ticks(load)[0])
    for ids in data.wrapping_ids(load):
        for tick in data.split(data.rows(load, ids)):
            ring.add_with_ages(tick)
    return ring


def add(load: Workload) -> Work:
    ring = Ring(load, data.ticks(load)[0])
    return adding(cycling(ring.add, data.ticks(load)), load.capacity, lambda: ring.capacity)


def transitions(load: Workload, live: bool) -> Work:
    """Stores each next observation too, so that any slot is a whole item."""
    ticks = data.transition_ticks(load)
    ring = Ring(load, ticks[0])
    for ids in data.wrapping_ids(load):
        for tick in data.transition_ticks(load, ids):
            ring.add(tick)

    def sample() -> data.Rows:
        return ring.take(ring.random.integers(load.capacity, size=load.batch_size))

    batch = sample()
    delivery = data.check_transitions(load, *(batch[name] for name in data.CHECKED))
    return Work(rate(after(cycling(ring.add, ticks), sample) if live else sample), delivery)


def windows(load: Workload, length: int) -> Work:
    sample = functools.partial(filled(load).windows, load.batch_size, length)
    return Work(rate(sample), data.check_columns(load, sample()))
