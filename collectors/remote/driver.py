"""`RayDriver`: the ordinary driver in Ray actors, behind the same `run`."""

import atexit
import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import cloudpickle

from trajectory_tools.collectors.envs.batch import Environment
from trajectory_tools.collectors.envs.make import make_env
from trajectory_tools.collectors.observers import Outlets
from trajectory_tools.collectors.progress import (
    Progress,
    StopFlag,
    check_limits,
    deferred_interrupt,
)
from trajectory_tools.collectors.remote import cluster, weights
from trajectory_tools.collectors.remote.actor import Report
from trajectory_tools.collectors.remote.fleet import POLL_SECONDS, ActorStatus, Fleet, Member
from trajectory_tools.collectors.remote.pace import Pace
from trajectory_tools.collectors.remote.plan import Plan, pickled, writer_arguments
from trajectory_tools.collectors.remote.run import Run
from trajectory_tools.collectors.results import Result
from trajectory_tools.schema.arguments import whole_number


class RayDriver:
    """Collects in Ray actors, each with its own copies of `env`. Arguments as for
    `MultiAgentDriver`, and:

    Args:
        actors: How many.
        address: A cluster to join. By default the one that Ray is connected to, or else a new one
            on this machine that listens on loopback only.
        policy_factory: Makes an actor's policies from its environment, where `policies` cannot be
            pickled. Their weights are replaced by those of `policies`, by default its result here.
        directory: Each actor writes its own shards into this folder, which all must see.
        writer_options: Further arguments for their `TFRecordWriter`s.
        samples_per_insert: Items that the learner may sample for each step; see `wait_to_sample`.
        warmup_steps: Steps that come before any sample, and that earn none.
        slack_steps: How far the actors may run ahead of the learner under that limit.
        max_restarts: Replacements in a row of one actor, with no episode finished in between.
        start_timeout: Seconds for an actor to find a place and start.
        actor_options: Ray's options for each actor, such as `num_cpus`.
    """

    def __init__(
        self,
        env: Any,
        policies: Any = None,
        buffers: Any = None,
        observers: Any = (),
        seed: int | None = 0,
        *,
        actors: int = 2,
        address: str | None = None,
        policy_factory: Callable[[Environment], Any] | None = None,
        directory: str | os.PathLike[str] | None = None,
        writer_options: Mapping[str, Any] | None = None,
        samples_per_insert: float | None = None,
        warmup_steps: int = 0,
        slack_steps: int = 1000,
        max_restarts: int = 3,
        start_timeout: float = 300.0,
        actor_options: Mapping[str, Any] | None = None,
        deterministic: bool = False,
        jit_compile: bool | None = None,
    ) -> None:
        whole_number("actors", actors)
        writer = writer_arguments(directory, writer_options or {})
        self._pace = Pace(samples_per_insert, warmup_steps, slack_steps)
        self.env: Environment = env if isinstance(env, Environment) else make_env(env)
        if policies is None and policy_factory is not None:
            policies = policy_factory(self.env)
        self.policies, self.buffers, self.deterministic = policies, buffers, deterministic
        self.steps = 0  # Of all actors. Schedules follow it; set it when resuming.
        self._outlets = Outlets(buffers, observers, self.env.copies.traits.several_agents)
        self._outlets.check_agents(self.env.agents)
        weights.read(policies)  # Refuses unbuilt models before anything has started.
        plan = Plan(
            cloudpickle.dumps(self.env.origin),
            pickled(policies) if policy_factory is None else cloudpickle.dumps(policy_factory),
            policy_factory is not None,
            jit_compile,
            buffers is not None or observers not in ((), []),
            writer,
        )
        self._background: tuple[threading.Thread, Run] | None = None
        self._error: BaseException | None = None
        self._stopping, self._closed = threading.Event(), False
        with contextlib.ExitStack() as stack:
            private = stack.enter_context(cluster.connection(address))
            # On our own cluster nothing competes for cores, and no driver should wait for one.
            options = {"num_cpus": 0 if private else 1, "scheduling_strategy": "SPREAD"}
            self._fleet = fleet = Fleet(
                plan, actors, self.env.num_envs, seed,
                options | dict(actor_options or {}), max_restarts, start_timeout,
            )  # fmt: skip
            stack.callback(fleet.close)
            while len(fleet.idle()) < actors:
                fleet.fill()
                if received := fleet.receive():
                    self._deliver(*received)
            stack.callback(self.env.close)
            self._resources = stack.pop_all()
        atexit.register(self.close)

    @property
    def actors(self) -> tuple[ActorStatus, ...]:
        """Each actor's `pid`, `node`, `steps`, `restarts` and `staleness`."""
        return self._fleet.status()

    def run(
        self,
        steps: int | None = None,
        episodes: int | None = None,
        *,
        stop: StopFlag | None = None,
        deterministic: bool | None = None,
        progress: bool | None = None,
    ) -> Result:
        """As `MultiAgentDriver.run`, with the weights as they are now. Limits are totals."""
        check_limits(steps, episodes, stop)
        run, bar = self._begin(steps, episodes, deterministic), Progress(steps, episodes, progress)
        with deferred_interrupt() as interrupted, contextlib.closing(bar):
            self._collect(
                run,
                lambda: bool(interrupted) or (stop is not None and stop.is_set()),
                lambda: bar.update(run.steps, len(run.finished)),
            )
        return run.result()

    def start(
        self,
        steps: int | None = None,
        episodes: int | None = None,
        *,
        deterministic: bool | None = None,
    ) -> None:
        """Collects in the background until a limit is reached, or until `stop`."""
        check_limits(steps, episodes, self._stopping)
        run = self._begin(steps, episodes, deterministic)

        def work() -> None:
            try:
                self._collect(run, self._stopping.is_set, lambda: None)
            except BaseException as error:
                self._error = error
            finally:
                self._pace.set_running(False)

        self._stopping.clear()
        self._pace.set_running(True)
        self._background = threading.Thread(target=work, name="RayDriver", daemon=True), run
        self._background[0].start()

    def wait_to_sample(self, items: int, timeout: float | None = None) -> bool:
        """Call it before each batch. Waits until `samples_per_insert` allows that many items.

        Returns False once collection has ended and allows no more. Raises its error if it failed.
        """
        whole_number("items", items)
        granted = self._pace.take(items, timeout)
        self._raise_failure()
        return granted

    def publish(self) -> int:
        """Gives the actors the current weights for their next blocks. Returns their version."""
        self._check_open()
        self._raise_failure()
        return self._fleet.publish(weights.read(self.policies))

    def stop(self) -> Result:
        """Takes in the blocks under way, and returns all that was collected since `start`."""
        if self._background is None:
            return Result(0, ())
        thread, run = self._background
        self._stopping.set()
        thread.join()
        self._background = None
        self._raise_failure()
        return run.result()

    def close(self) -> None:
        """Ends the actors, and Ray if it was started for them. Blocks under way are dropped."""
        self._closed = True
        atexit.unregister(self.close)
        with self._resources:
            self.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the driver is closed")

    def _raise_failure(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _begin(self, steps: int | None, episodes: int | None, greedy: bool | None) -> Run:
        self._check_open()
        if self._background is not None:
            raise RuntimeError("background collection was started; call stop() first")
        self.publish()
        return Run(self._fleet, steps, episodes, self.deterministic if greedy is None else greedy)

    def _collect(self, run: Run, stopped: Callable[[], bool], show: Callable[[], None]) -> None:
        try:
            for member, report in self._reports(run, stopped):
                self._deliver(member, report)
                show()
        except BaseException:
            self._fleet.abandon()
            raise

    def _reports(self, run: Run, stopped: Callable[[], bool]) -> Iterator[tuple[Member, Report]]:
        """Gives an actor its next order before its report is delivered, so that both overlap."""
        fleet, received, ending = self._fleet, None, False
        while not self._closed:
            ending = ending or run.complete or stopped()
            if ending:
                run.wind_down(self.steps)
            else:
                fleet.fill()
                taken = fleet.reserved() + (received[1].result.steps if received else 0)
                run.order(self.steps, self._pace.room(taken) if self._pace.running else math.inf)
            if received:
                yield received
            if ending and all(member.order is None for member in fleet.members):
                return
            if len(fleet.idle()) == fleet.size:
                received = None
                self._pace.rest(POLL_SECONDS)
            elif received := fleet.receive():
                run.count(received[0], received[1].result)
                self.steps += received[1].result.steps

    def _deliver(self, member: Member, report: Report) -> None:
        """Outlets see one writer, with a lane for each copy of each actor."""
        fleet = self._fleet
        for agent, block in report.blocks:
            marks = block.marks.copy()
            marks["lane"] += member.index * fleet.copies
            lanes = fleet.size * fleet.copies
            self._outlets.deliver(
                {agent: block._replace(marks=marks, writer=fleet.name, lanes=lanes)}
            )
        self._pace.insert(report.result.steps)
