"""One run's limits, shared out among the actors."""

import dataclasses
import math

from trajectory_tools.collectors.remote.pool import ActorPool, Member
from trajectory_tools.collectors.results import Episode, Result

_ORDER_STEPS = 1 << 16  # An actor reports sooner, after a short time or a few megabytes.


class Run:
    def __init__(
        self, pool: ActorPool, steps: int | None, episodes: int | None, deterministic: bool
    ) -> None:
        self._pool, self._deterministic = pool, deterministic
        self._most = math.inf if steps is None else steps
        # Shares are fixed beforehand: giving more to whoever ends first would favour short ones.
        self._owed = [
            None if episodes is None else len(range(index, episodes, pool.size))
            for index in range(pool.size)
        ]
        self.steps = 0
        self.finished: list[Episode] = []

    @property
    def complete(self) -> bool:
        return self.steps >= self._most or all(owed == 0 for owed in self._owed)

    def order(self, total: int, room: float) -> None:
        """Sets idle actors to work on at most `room` steps, rounded up to whole ticks."""
        pool = self._pool
        room = min(room, self._most - self.steps - pool.reserved())
        idle = [member for member in pool.idle() if self._owed[member.index] != 0]
        for i, member in enumerate(sorted(idle, key=lambda member: member.steps)):
            if room > 0:
                share = min(room / (len(idle) - i), _ORDER_STEPS)
                steps = math.ceil(share / pool.copies) * pool.copies
                pool.send(member, steps, total, self._deterministic, self._owed[member.index])
                room -= steps

    def wind_down(self, total: int) -> None:
        """Fetches the last rows of actors that were stopped short of their episodes."""
        for member in self._pool.idle():
            if member.resumes:
                self._pool.send(member, 0, total, self._deterministic, None)

    def count(self, member: Member, result: Result) -> None:
        first = member.index * self._pool.copies
        self.steps += result.steps
        self.finished += [
            dataclasses.replace(episode, env=first + episode.env) for episode in result.finished
        ]
        if (owed := self._owed[member.index]) is not None:
            self._owed[member.index] = owed - result.episodes
            if result.episodes >= owed:
                member.resumes = False

    def result(self) -> Result:
        return Result(self.steps, tuple(self.finished))
