"""A run in a thread of its own, whose failure is raised in the learner's."""

import threading
from collections.abc import Callable

from trajectory_tools.collectors.remote.rate_limiter import RateLimiter
from trajectory_tools.collectors.remote.run import Run

Collect = Callable[[Run, Callable[[], bool], Callable[[], None]], None]
"""Takes a run, a function that says whether to stop, and one that shows progress."""


class Background:
    def __init__(self, run: Run, collect: Collect, limiter: RateLimiter) -> None:
        self.run, self._collect, self._limiter = run, collect, limiter
        self._stopping = threading.Event()
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, name="RayDriver", daemon=True)

    def start(self) -> None:
        self._limiter.set_running(True)
        self._thread.start()

    def _work(self) -> None:
        try:
            self._collect(self.run, self._stopping.is_set, lambda: None)
        except BaseException as error:
            self._error = error
        finally:
            self._limiter.set_running(False)

    def stop(self) -> None:
        """Waits for the blocks that are under way."""
        self._stopping.set()
        self._thread.join()

    def raise_failure(self) -> None:
        """Raises the run's error, if it had one, and only once."""
        error, self._error = self._error, None
        if error is not None:
            raise error
