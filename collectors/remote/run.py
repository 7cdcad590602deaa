"""One run's limits, shared out among the actors."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator

from trajectory_tools.collectors.remote.pool import POLL_SECONDS, ActorPool, Member, Received
from trajectory_tools.collectors.remote.rate_limiter import RateLimiter
from trajectory_tools.collectors.results import Episode, Result

_ORDER_STEPS = 1 << 16  # An actor reports sooner, after a short time or a few megabytes.


class Run:
    def __init__(
        self,
        pool: ActorPool,
        steps: int | None,
        episodes: int | None,
        deterministic: bool,
        steps_before: int,
    ) -> None:
        self._pool, self._deterministic, self._steps_before = pool, deterministic, steps_before
        self._most = math.inf if steps is None else steps
        # Shares are fixed beforehand: giving more to whoever ends first would favour short ones.
        self._owed = [
            None if episodes is None else len(range(index, episodes, pool.size))
            for index in range(pool.size)
        ]
        self.steps = 0
        self.finished: list[Episode] = []
        self._agents: tuple[Hashable, ...] = ()

    @property
    def complete(self) -> bool:
        return self.steps >= self._most or all(owed == 0 for owed in self._owed)

    def reports(
        self, limiter: RateLimiter, stopped: Callable[[], bool], closed: Callable[[], bool]
    ) -> Iterator[Received]:
        """Gives an actor its next order before its report is delivered, so that both overlap."""
        pool, ending = self._pool, False
        received: Received | None = None
        while not closed():
            ending = ending or self.complete or stopped()
            total = self._steps_before + self.steps
            if ending:
                self._wind_down(total)
            else:
                pool.fill()
                taken = pool.reserved() + (received.report.result.steps if received else 0)
                self._order(total, limiter.room(taken) if limiter.running else math.inf)
            if received:
                yield received
            if ending and all(member.order is None for member in pool.members):
                return
            if len(pool.idle()) == pool.size:
                received = None
                limiter.rest(POLL_SECONDS)
            elif received := pool.receive():
                self._count(received.member, received.report.result)

    def _order(self, total: int, room: float) -> None:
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

    def _wind_down(self, total: int) -> None:
        """Fetches the last rows of actors that were stopped short of their episodes."""
        for member in self._pool.idle():
            if member.resumes:
                self._pool.send(member, 0, total, self._deterministic, None)

    def _count(self, member: Member, result: Result) -> None:
        first = member.index * self._pool.copies
        self.steps, self._agents = self.steps + result.steps, result.agents
        self.finished += [
            dataclasses.replace(episode, env=first + episode.env) for episode in result.finished
        ]
        if (owed := self._owed[member.index]) is not None:
            self._owed[member.index] = owed - result.episodes
            if result.episodes >= owed:
                member.resumes = False

    def result(self) -> Result:
        return Result(self.steps, tuple(self.finished), self._agents)
