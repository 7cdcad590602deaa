"""The limits, progress bar and Ctrl-C of a run."""

import contextlib
import math
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any, Protocol

from trajectory_tools.schema.arguments import whole_number


class StopFlag(Protocol):
    """A `threading.Event` or a `multiprocessing.Event`."""

    def is_set(self) -> bool: ...


def checked_limit(name: str, limit: int | None) -> int | None:
    return None if limit is None else whole_number(name, limit, least=0, most=None)


def checked_limits(
    steps: int | None, episodes: int | None, stop: StopFlag | None
) -> tuple[int | None, int | None]:
    if steps is None and episodes is None and stop is None:
        raise ValueError("a run needs an end: pass steps, episodes or stop")
    return checked_limit("steps", steps), checked_limit("episodes", episodes)


class Progress:
    """A bar that suits terminals and notebooks. If `shown` is None, it appears there after 1 s."""

    def __init__(self, steps: int | None, episodes: int | None, shown: bool | None) -> None:
        self._by_episodes = steps is None and episodes is not None
        self._total = episodes if self._by_episodes else steps
        watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        if shown:
            self._due = time.monotonic()
        elif shown is None and watched:
            self._due = time.monotonic() + 1
        else:
            self._due = math.inf
        self._bar: Any = None

    def update(self, steps: int, episodes: int) -> None:
        count = episodes if self._by_episodes else steps
        if self._bar is not None:
            self._bar.update(min(count, self._total or count) - self._bar.n)
        elif time.monotonic() >= self._due:
            with warnings.catch_warnings(action="ignore"):  # Without ipywidgets it draws text.
                from tqdm.auto import tqdm
            unit = " episodes" if self._by_episodes else " steps"
            self._bar = tqdm(
                total=self._total, initial=count, unit=unit, desc="Collecting", mininterval=0.5
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _Flag:
    """An event with no lock, which a signal handler could not safely take."""

    def __init__(self) -> None:
        self._is_set = False

    def set(self) -> None:
        self._is_set = True

    def is_set(self) -> bool:
        return self._is_set


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[StopFlag]:
    """Holds a first Ctrl-C, setting the flag, until the block ends. A second is immediate."""
    pressed = _Flag()
    can_defer = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )

    def note(*_: object) -> None:
        if pressed.is_set():
            raise KeyboardInterrupt
        pressed.set()

    if can_defer:
        signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        if can_defer:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed.is_set():
        raise KeyboardInterrupt
