"""The limits, progress bar and Ctrl-C of a run."""

import contextlib
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any, Protocol


class StopFlag(Protocol):
    """A `threading.Event` or a `multiprocessing.Event`."""

    def is_set(self) -> bool: ...


def check_limits(steps: int | None, episodes: int | None, stop: StopFlag | None) -> None:
    if steps is None and episodes is None and stop is None:
        raise ValueError("a run needs an end: pass steps, episodes or stop")
    for name, limit in (("steps", steps), ("episodes", episodes)):
        if limit is not None and (isinstance(limit, bool | str) or limit < 0 or limit % 1 != 0):
            raise ValueError(f"{name} must be a whole number from 0 up, found {limit!r}")


class Progress:
    """A bar that suits terminals and notebooks. If `shown` is None, it appears there after 1 s."""

    def __init__(self, steps: int | None, episodes: int | None, shown: bool | None) -> None:
        self._by_episodes = steps is None and episodes is not None
        self._total = episodes if self._by_episodes else steps
        watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        hidden = not watched if shown is None else not shown
        self._due = float("inf") if hidden else time.monotonic() + (shown is None)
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


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[list[bool]]:
    """Holds a first Ctrl-C, noting it in the list, until the block ends. A second is immediate."""
    pressed: list[bool] = []
    ours = threading.current_thread() is threading.main_thread()
    ours = ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def note(*_: object) -> None:
        if pressed:
            raise KeyboardInterrupt
        pressed.append(True)

    if ours:
        signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed:
        raise KeyboardInterrupt
