"""Limits of storing and sampling, in bare NumPy."""

import itertools

import numpy as np

from benchmarks import data
from benchmarks.data import Workload
from benchmarks.work import Work, cycling, rate


def add(load: Workload) -> Work:
    columns = data.rows(load, np.arange(load.capacity).reshape(-1, 1))
    slots = itertools.cycle(range(load.capacity))

    def assign(row: data.Rows) -> None:
        slot = next(slots)
        for name, column in columns.items():
            column[slot] = row[name]

    return Work(rate(cycling(assign, data.ticks(load))))


def gather(load: Workload, length: int = 2, units: int = 1) -> Work:
    """One copy of `length` adjacent packed rows for each item."""
    size = data.row_bytes(load)
    store = np.ones(load.capacity * size, np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(store, length * size)[::size]
    random = np.random.default_rng(0)
    return Work(rate(lambda: windows[random.integers(len(windows), size=load.batch_size)], units))


def memory(load: Workload) -> Work:
    return Work(lambda seconds: data.row_bytes(load))
