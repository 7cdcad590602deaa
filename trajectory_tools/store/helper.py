"""One thread that shares large copies and parsing with whichever thread asks."""

import concurrent.futures
import os
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_pools: dict[int, concurrent.futures.ThreadPoolExecutor] = {}  # By process: a fork loses threads.


def meanwhile(function: Callable[..., T], *args: Any) -> Callable[[], T]:
    """Starts a call, and returns a function that gives its result.

    If the helper has not got to it by then, the caller does it itself and never waits in line.
    """
    process = os.getpid()
    if process not in _pools:
        _pools[process] = concurrent.futures.ThreadPoolExecutor(1, "trajectory-tools")
    try:
        future = _pools[process].submit(function, *args)
    except RuntimeError:  # The interpreter is shutting down.
        return lambda: function(*args)
    return lambda: function(*args) if future.cancel() else future.result()
