"""The samples-per-insert limit between a learner and its background collection."""

import math
import threading

from trajectory_tools.schema.arguments import whole_number


class RateLimiter:
    """The learner waits for the steps that its samples need; actors stay `slack` ahead of those.

    A request raises the actors' ceiling before it waits, so the two never wait for each other.
    """

    def __init__(self, ratio: float | None, warmup: int, slack: int) -> None:
        if ratio is not None and not 0 < ratio < math.inf:
            raise ValueError(f"samples_per_insert must be None or positive, found {ratio!r}")
        self._ratio = ratio
        self._warmup = whole_number("warmup_steps", warmup, least=0, most=None)
        self._slack = whole_number("slack_steps", slack, least=0, most=None)
        self._changed = threading.Condition()
        self._inserted = self._asked = 0
        self.running = False

    def _needed(self) -> int:
        if self._ratio is None:
            return max(self._warmup, 1)
        return self._warmup + math.ceil(self._asked / self._ratio)

    def room(self, taken: int) -> float:
        """How many steps may be ordered, beyond the `taken` that are ordered and not inserted."""
        if self._ratio is None:
            return math.inf
        with self._changed:
            room = self._needed() + self._slack - self._inserted - taken
        return room if 2 * room >= self._slack else 0  # Rather a few large orders than many small.

    def rest(self, seconds: float) -> None:
        """Waits for the learner to ask for more."""
        with self._changed:
            self._changed.wait_for(lambda: self.room(0) > 0, seconds)

    def insert(self, steps: int) -> None:
        with self._changed:
            self._inserted += steps
            self._changed.notify_all()

    def set_running(self, running: bool) -> None:
        with self._changed:
            self.running = running
            self._changed.notify_all()

    def take(self, samples: int, timeout: float | None) -> bool:
        with self._changed:
            self._asked += samples
            needed, granted = self._needed(), False
            self._changed.notify_all()
            try:
                if not self._changed.wait_for(
                    lambda: self._inserted >= needed or not self.running, timeout
                ):
                    raise TimeoutError(
                        f"after {timeout} s the actors have sent {self._inserted:,} of the "
                        f"{needed:,} steps that this sample needs"
                    )
                granted = self._inserted >= needed and (self.running or self._ratio is not None)
            finally:
                if not granted:
                    self._asked -= samples
            return granted
