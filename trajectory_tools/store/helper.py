"""Threads that share large copies, parsing and decoding with whichever thread asks."""

import collections
import concurrent.futures
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
Result = TypeVar("Result")


def cores() -> int:
    """Those that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _threads(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """By process, because a fork loses threads. One may draw a batch while all cores decode."""
    return concurrent.futures.ThreadPoolExecutor(cores() + 1, "trajectory-tools")


def meanwhile(function: Callable[..., T], *args: Any) -> Callable[[], T]:
    """Starts a call, and returns a function that gives its result.

    If no helper has got to it by then, the caller does it itself and never waits in line.
    """
    try:
        future = _threads(os.getpid()).submit(function, *args)
    except RuntimeError:  # The interpreter is shutting down.
        return lambda: function(*args)
    return lambda: function(*args) if future.cancel() else future.result()


def on_all_cores(tasks: Iterable[Callable[[], object]]) -> None:
    """Runs the tasks in any order. None is still running when this returns or raises."""
    waiting = collections.deque(tasks)

    def work() -> None:
        try:
            while True:
                try:
                    task = waiting.popleft()
                except IndexError:
                    return
                task()
        finally:
            waiting.clear()

    helpers = [meanwhile(work) for _ in range(min(cores(), len(waiting)) - 1)]
    with contextlib.ExitStack() as stack:
        for result in helpers:
            stack.callback(result)
        work()


def in_order(function: Callable[[T], Result], values: Iterable[T], ahead: int) -> Iterator[Result]:
    """`map`, with the next few results made meanwhile."""
    results = collections.deque[Callable[[], Result]]()
    for value in values:
        results.append(meanwhile(function, value))
        if len(results) > ahead:
            yield results.popleft()()
    while results:
        yield results.popleft()()


def one_ahead(values: Iterator[T]) -> Iterator[T]:
    """The same values, none of which is None. Each is made while the one before is used."""
    value = next(values, None)
    while value is not None:
        upcoming = meanwhile(next, values, None)
        yield value
        value = upcoming()
