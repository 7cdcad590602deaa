"""What a contestant hands to the harness, and the ways of measuring it."""

import ctypes
import gc
import itertools
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

Measure = Callable[[float], float]


class Delivery(NamedTuple):
    """The amount of real data behind a rate, and the share of items inside one episode."""

    amount: float
    sound: float = 1.0


class Work(NamedTuple):
    """`measure(seconds)` runs one round. Limits that move no real data have no delivery."""

    measure: Measure
    delivery: Delivery | None = None
    close: Callable[[], object] = lambda: None


def _calls_per_second(step: Callable[[], object], seconds: float) -> float:
    start = time.perf_counter()
    calls, burst = 0, 1
    while (elapsed := time.perf_counter() - start) < seconds or not calls:
        # Bursts grow so that reading the clock costs nothing beside a very short step.
        if calls and elapsed < seconds / 20:
            burst *= 2
        for _ in range(burst):
            step()
        calls += burst
    return calls / elapsed


def rate(step: Callable[[], object], units: float = 1) -> Measure:
    """Units a second, when each call of `step` does `units` of work."""
    step()

    def measure(seconds: float) -> float:
        # The lead-in drains whatever was prefetched while the other contestants ran.
        _calls_per_second(step, seconds / 4)
        return units * _calls_per_second(step, seconds)

    return measure


def cycling(add: Callable[[object], object], items: Iterable[object]) -> Callable[[], object]:
    """A step that passes the next of `items` to `add`, round and round."""
    return map(add, itertools.cycle(items)).__next__


def after(first: Callable[[], object], step: Callable[[], object]) -> Callable[[], object]:
    return lambda: (first(), step())


def adding(step: Callable[[], object], capacity: int, rows_held: Callable[[], int]) -> Work:
    """Calls a second of a step that adds one row, once it has filled the ring and wrapped it."""
    for _ in range(capacity + 10):
        step()
    return Work(rate(step), Delivery(int(rows_held())))


def whole_jobs(job: Callable[[], object], units: float) -> Measure:
    """Units a second, for a job that is timed from its start to its end, at least once a round."""
    return lambda seconds: units * _calls_per_second(job, seconds)


def _resident_bytes() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Freed temporaries are no part of a buffer.
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def footprint(fill: Callable[[int], object], capacity: int) -> Work:
    """Bytes a row: the growth of resident memory while `fill(capacity)` builds a buffer."""
    # A small buffer first, so that imports and compiled code are not counted.
    fill(1000)
    before = _resident_bytes()
    buffer = fill(capacity)
    grown = _resident_bytes() - before
    del buffer
    return Work(lambda seconds: grown / capacity)
