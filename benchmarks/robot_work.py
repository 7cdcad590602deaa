"""What each contestant of `benchmarks.robots` gives, and how it is checked and measured.

A pipeline gives batches of windows of 2 steps: one camera's frames, the states and the actions.
"""

import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.work import Work, rate

BATCH_SIZE, FIRST_BATCHES = 64, 30
SHUFFLED = 10_000  # The steps in a peer's shuffle buffer.
CAMERA = "image_0"


class Start(NamedTuple):
    """What the first batches have shown."""

    seconds: float  # To the first.
    episodes: int
    shape: tuple[int, ...]  # Of the frames.


class Round(NamedTuple):
    rate: float
    memory: int  # The peak so far, above the imports.


def peak_bytes() -> int:
    """`getrusage` would report the parent process's, if that was higher."""
    return _memory("VmHWM")


def _memory(name: str) -> int:
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def sampling(start: Callable[[], Iterator[tuple]]) -> Work:
    imports, began = _memory("VmRSS"), time.perf_counter()
    batches = start()
    frames, state, _ = next(batches)
    seconds = time.perf_counter() - began
    states = np.concatenate([state, *(next(batches)[1] for _ in range(FIRST_BATCHES - 1))])
    episodes, steps = states[..., 0], states[..., 1]
    is_sound = (episodes[:, 0] == episodes[:, 1]) & (steps[:, 0] == np.maximum(steps[:, 1] - 1, 0))
    if not is_sound.all():
        raise ValueError("some windows are not consecutive steps of one episode")
    measure = rate(batches.__next__, BATCH_SIZE)
    return Work(
        lambda seconds: Round(measure(seconds), peak_bytes() - imports),
        Start(seconds, len(np.unique(episodes)), tuple(frames.shape)),
    )
