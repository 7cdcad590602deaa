"""A driver's actors. Each has at most one call in flight, and is replaced when it dies."""

import dataclasses
import secrets
import time
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from trajectory_tools.collectors.remote.actor import Collector, Order, Report
from trajectory_tools.collectors.remote.cluster import check_connected, ray
from trajectory_tools.collectors.remote.plan import Plan
from trajectory_tools.collectors.seeding import Purpose, Seeding
from trajectory_tools.schema.rows import Block
from trajectory_tools.schema.specs import Array

POLL_SECONDS = 0.05
_CLOSE_SECONDS = 10.0
_DEATHS = (
    ray.exceptions.RayActorError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.OutOfMemoryError,
)


class ActorStatus(NamedTuple):
    """The state of one actor of a `RayDriver`.

    Attributes:
        pid: Its process id.
        node: Ray's id of the node that it runs on.
        steps: The environment steps that it has reported.
        restarts: How often it has been replaced.
        staleness: How often weights have been published since those behind its latest rows.
    """

    pid: int
    node: str
    steps: int
    restarts: int
    staleness: int


class _Weights(NamedTuple):
    version: int
    reference: Any  # In Ray's object store. None if the policies have no weights.


@dataclasses.dataclass(eq=False)
class Member:
    """One place in the pool, held by an actor and then by its replacements."""

    index: int
    handle: Any = None
    call: Any = None
    order: Order | None = None  # That of the call in flight; None while the actor opens.
    started_at: float = 0.0
    starts: int = 0
    deaths: int = 0  # Since it last finished an episode.
    sent_version: int = 0  # The version of the weights that the actor was last given.
    used_version: int = 0  # That behind its latest report.
    resumes: bool = False
    cut: bool = False
    seeding: Seeding | None = None  # For its next order.
    steps: int = 0
    pid: int = 0
    node: str = ""

    @property
    def ready(self) -> bool:
        return self.handle is not None and self.call is None


class Received(NamedTuple):
    member: Member
    report: Report


@dataclasses.dataclass(eq=False)
class ActorPool:
    plan: Plan
    size: int
    copies: int  # Of the environment, in each actor.
    seeding: Seeding
    options: Mapping[str, Any]
    max_restarts: int
    start_timeout: float

    def __post_init__(self) -> None:
        self.members = [Member(index) for index in range(self.size)]
        self.name = secrets.token_hex(4)
        self._class = ray.remote(Collector).options(**self.options)
        self._weights = _Weights(version=0, reference=None)
        self._turn = 0  # Who is heard first, so that a busy learner starves no actor.

    def publish(self, weights: dict[str, Array]) -> int:
        check_connected()
        self._weights = _Weights(self._weights.version + 1, ray.put(weights) if weights else None)
        return self._weights.version

    def status(self) -> tuple[ActorStatus, ...]:
        return tuple(
            ActorStatus(
                pid=member.pid,
                node=member.node,
                steps=member.steps,
                restarts=member.starts - 1,
                staleness=self._weights.version - member.used_version,
            )
            for member in self.members
        )

    def idle(self) -> list[Member]:
        return [member for member in self.members if member.ready]

    def reserved(self) -> int:
        """The most steps that the calls in flight can bring."""
        return sum(member.order.steps for member in self.members if member.order is not None)

    def fill(self) -> None:
        """Starts an actor in every empty place, with seeds that no other has had."""
        check_connected()
        for member in self.members:
            if member.handle is None:
                number = member.starts * self.size + member.index
                seeding = self.seeding.branch(Purpose.ACTOR, number)
                member.handle, member.seeding = self._class.remote(), None
                member.call = member.handle.open.remote(self.plan, seeding, f"{self.name}_{number}")
                member.starts, member.started_at = member.starts + 1, time.monotonic()

    def restart(self, seeding: Seeding) -> None:
        """Has every actor start new episodes, with seeds from this one."""
        self.seeding = seeding
        for member in self.members:
            member.seeding = seeding.branch(Purpose.ACTOR, member.index)

    def send(
        self, member: Member, steps: int, total: int, deterministic: bool, episodes: int | None
    ) -> None:
        version, weights = self._weights
        resumes = member.resumes and episodes is not None
        order = Order(steps, total, deterministic, episodes, resumes, member.cut, member.seeding)
        member.call = member.handle.collect.remote(
            order, weights if member.sent_version != version else None
        )
        member.order, member.sent_version = order, version
        member.resumes, member.cut, member.seeding = episodes is not None, False, None

    def receive(self) -> Received | None:
        """The next report, if one comes soon. Raises what the user's code raised in the actor."""
        check_connected()
        self._check_starts()
        in_turn = self.members[self._turn :] + self.members[: self._turn]
        busy = {member.call: member for member in in_turn if member.call is not None}
        ready, _ = ray.wait(list(busy), timeout=POLL_SECONDS)
        if not ready:
            return None
        member = busy[ready[0]]
        self._turn = member.index + 1
        try:
            report: Report = ray.get(member.call)
        except ray.exceptions.RayTaskError:
            if member.order is None:
                self._kill(member)
            raise
        except _DEATHS as error:
            self._note_death(member, error)
            return None
        if member.order is not None:
            member.used_version = member.sent_version
        member.call = member.order = None
        member.pid, member.node = report.pid, report.node
        self.seeding.position += report.result.steps
        member.steps += report.result.steps
        if report.result.finished:
            member.deaths = 0
        return Received(member, report)

    def blocks_of(self, member: Member, report: Report) -> Iterator[tuple[Hashable, Block]]:
        """As from one writer, with a lane for each copy of each actor."""
        for agent, block in report.blocks:
            row_info = block.row_info.copy()
            row_info["lane"] += member.index * self.copies
            lanes = self.size * self.copies
            yield agent, block._replace(row_info=row_info, writer=self.name, lanes=lanes)

    def _check_starts(self) -> None:
        for member in self.members:
            opening = member.call is not None and member.order is None
            late = opening and time.monotonic() > member.started_at + self.start_timeout
            if late and not ray.wait([member.call], timeout=0)[0]:
                self._kill(member)
                raise TimeoutError(
                    f"actor {member.index} did not start within start_timeout, "
                    f"{self.start_timeout:g} s. It asks for {dict(self.options)}, and the cluster "
                    f"has {ray.available_resources()} free."
                )

    def _note_death(self, member: Member, error: Exception) -> None:
        self._kill(member)
        member.deaths += 1
        if member.deaths > self.max_restarts:
            raise RuntimeError(
                f"actor {member.index} died {member.deaths} times without finishing an episode in "
                f"between, and max_restarts is {self.max_restarts}. The last time: {error}"
            ) from error

    def _kill(self, member: Member) -> None:
        ray.kill(member.handle)  # It may only have been unreachable.
        member.handle = member.call = member.order = None
        member.sent_version, member.resumes, member.cut = 0, False, False

    def abandon(self) -> None:
        """Gives up the reports in flight. Rows are lost, so every open episode is cut."""
        for member in self.members:
            if member.order is not None:
                member.call = member.order = None
            member.sent_version, member.resumes, member.cut = 0, False, True

    def close(self) -> None:
        """Lets the actors close their environments and files, then kills them."""
        handles = [member.handle for member in self.members if member.handle is not None]
        if not handles or not ray.is_initialized():
            return
        calls = [handle.close.remote() for handle in handles]
        try:
            ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_SECONDS)
        finally:
            for member in self.members:
                if member.handle is not None:
                    self._kill(member)
