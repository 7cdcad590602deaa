"""`RayDriver`: the ordinary driver in Ray actors, behind the same `run`."""

import atexit
import contextlib
import os
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

import cloudpickle

from trajectory_tools.collectors.base import Driver
from trajectory_tools.collectors.envs.batch import Environment
from trajectory_tools.collectors.envs.make import EnvSource
from trajectory_tools.collectors.observers import Observers, Target
from trajectory_tools.collectors.policies.multi_agent import Assignment, Policies
from trajectory_tools.collectors.progress import (
    Progress,
    StopFlag,
    checked_limit,
    checked_limits,
    deferred_interrupt,
)
from trajectory_tools.collectors.remote import cluster
from trajectory_tools.collectors.remote.actor import Report
from trajectory_tools.collectors.remote.background import Background
from trajectory_tools.collectors.remote.plan import Plan, WriterOptions, pickled, writer_arguments
from trajectory_tools.collectors.remote.pool import ActorPool, ActorStatus, Member
from trajectory_tools.collectors.remote.rate_limiter import RateLimiter
from trajectory_tools.collectors.remote.run import Run
from trajectory_tools.collectors.remote.weights import Published
from trajectory_tools.collectors.results import Result
from trajectory_tools.collectors.seeding import Seeding
from trajectory_tools.schema.arguments import whole_number


class RayDriver(Driver):
    """Collects in Ray actors, each with its own copies of `env`. It needs the `ray` extra.

    Args:
        env, policies, buffers, observers, seed, record: As for `MultiAgentDriver`.
        variables: The models, variables and arrays that the policies' functions use.
        actors: The number of actors.
        address: A cluster to join. By default the one that Ray is connected to, the one that
            `RAY_ADDRESS` names, or else a new one on this machine that listens on loopback only.
        policy_factory: Makes an actor's policies from its environment, where `policies` cannot be
            pickled. Their weights are replaced by those of `policies`, by default its result here.
        directory: Each actor writes its own shards into this folder, which all must see.
        writer_options: Further arguments for each actor's `TFRecordWriter`.
        samples_per_insert: Items that the learner may sample for each step; see `wait_to_sample`.
        warmup_steps: Steps that come before any sample, and that earn none.
        slack_steps: How far the actors may run ahead of the learner under that limit.
        max_restarts: Replacements in a row of one actor, with no episode finished in between.
        start_timeout: Seconds for an actor to find a place and start.
        actor_options: Ray's options for each actor, such as `num_cpus`.
        deterministic, jit_compile: As for `MultiAgentDriver`.
    """

    def __init__(
        self,
        env: Environment | EnvSource,
        policies: Policies = None,
        buffers: Target | None = None,
        observers: Target | Sequence[Target] = (),
        seed: int | None = None,
        *,
        record: Collection[Hashable] | None = None,
        variables: Sequence[object] = (),
        actors: int = 2,
        address: str | None = None,
        policy_factory: Callable[[Environment], Policies] | None = None,
        directory: str | os.PathLike[str] | None = None,
        writer_options: WriterOptions | None = None,
        samples_per_insert: float | None = None,
        warmup_steps: int = 0,
        slack_steps: int = 1000,
        max_restarts: int = 3,
        start_timeout: float = 300.0,
        actor_options: Mapping[str, object] | None = None,
        deterministic: bool = False,
        jit_compile: bool | None = None,
    ) -> None:
        actors = whole_number("actors", actors)
        max_restarts = whole_number("max_restarts", max_restarts, least=0)
        writer = writer_arguments(directory, writer_options or {})
        self._limiter = RateLimiter(samples_per_insert, warmup_steps, slack_steps)
        super().__init__(env, jit_compile)
        if policies is None and policy_factory is not None:
            policies = policy_factory(self.env)
        self.buffers, self.deterministic = buffers, deterministic
        self._policies, self._steps = policies, 0
        self._observers = Observers(buffers, observers, self.env.copies.traits.several_agents)
        self._observers.check_agents(self.env.agents)
        self._published = Published(policies, variables)
        self._published.watch_the_rest()
        plan = Plan(
            make_copies=cloudpickle.dumps(self.env.make_copies),
            policies=pickled((policy_factory or policies, variables)),
            by_factory=policy_factory is not None,
            record=self._recorded(record),
            jit_compile=jit_compile,
            sends_rows=len(self._observers) > 0,
            writer=writer,
        )
        self._background: Background | None = None
        self._closed = False
        with contextlib.ExitStack() as stack:
            private = stack.enter_context(cluster.connection(address))
            # On our own cluster nothing competes for cores, and no driver should wait for one.
            options = {"num_cpus": 0 if private else 1, "scheduling_strategy": "SPREAD"}
            self._pool = pool = ActorPool(
                plan=plan,
                size=actors,
                copies=self.env.num_envs,
                seeding=Seeding.of(seed),
                options={**options, **(actor_options or {})},
                max_restarts=max_restarts,
                start_timeout=start_timeout,
            )
            stack.callback(pool.close)
            while len(pool.idle()) < actors:
                pool.fill()
                if received := pool.receive():
                    self._deliver(*received)
            stack.callback(super().close)
            self._resources = stack.pop_all()
        atexit.register(self.close)

    @property
    def steps(self) -> int:
        """All actors' steps, which schedules follow. To resume without a checkpoint, set it."""
        return self._steps

    @steps.setter
    def steps(self, steps: int) -> None:
        if not self._seeding.position and steps:
            self._pool.restart(Seeding(self.seed, int(steps)))
        self._steps = int(steps)

    @property
    def policies(self) -> Policies:
        """The policies as they were given, or as `policy_factory` made them here."""
        return self._policies

    @policies.setter
    def policies(self, _: object) -> None:
        raise AttributeError("the actors' policies cannot be replaced. Change their weights.")

    @property
    def _assignment(self) -> Assignment:
        return Assignment(self._policies)

    @property
    def _seeding(self) -> Seeding:
        return self._pool.seeding

    def _restart(self, seeding: Seeding, steps: int) -> None:
        self._check_idle()
        self._pool.restart(seeding)
        self._steps = steps

    @property
    def actors(self) -> tuple[ActorStatus, ...]:
        """An `ActorStatus` for each actor."""
        return self._pool.status()

    def run(
        self,
        steps: int | None = None,
        episodes: int | None = None,
        *,
        stop: StopFlag | None = None,
        deterministic: bool | None = None,
        progress: bool | None = None,
    ) -> Result:
        """Publishes the current weights, collects up to a limit, and returns the `Result`.

        Args:
            steps, episodes: As for `MultiAgentDriver.run`, in total over the actors.
            stop, deterministic, progress: As for `MultiAgentDriver.run`.
        """
        steps, episodes = checked_limits(steps, episodes, stop)
        run, bar = self._begin(steps, episodes, deterministic), Progress(steps, episodes, progress)
        with deferred_interrupt() as interrupted, contextlib.closing(bar):
            self._collect(
                run,
                lambda: interrupted.is_set() or (stop is not None and stop.is_set()),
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
        """Publishes the current weights, and collects in the background while you train.

        Args:
            steps, episodes, deterministic: As for `run`. With no limit, it goes on until `stop`.
        """
        steps, episodes = checked_limit("steps", steps), checked_limit("episodes", episodes)
        run = self._begin(steps, episodes, deterministic)
        self._background = Background(run, self._collect, self._limiter)
        self._background.start()

    def wait_to_sample(self, items: int, timeout: float | None = None) -> bool:
        """Waits until `samples_per_insert` allows another batch. Call it before each one.

        Args:
            items: The number of items in the batch.
            timeout: Seconds after which to raise `TimeoutError`. By default there is no limit.

        Returns:
            False once collection has ended and allows no more. If it failed, its error is raised.
        """
        granted = self._limiter.take(whole_number("items", items), timeout)
        self._raise_failure()
        return granted

    def publish(self) -> int:
        """Sends the current weights to the actors, and returns their version number."""
        self._check_open()
        self._raise_failure()
        return self._pool.publish(self._published.read())

    def stop(self) -> Result:
        """Ends background collection, and returns the `Result` of all of it since `start`."""
        background = self._background  # Another thread may be stopping it too.
        if background is None:
            return Result(0, ())
        background.stop()
        self._background = None
        background.raise_failure()
        return background.run.result()

    def close(self) -> None:
        """Ends the actors, and Ray if it was started for them. Rows under way are dropped."""
        self._closed = True
        atexit.unregister(self.close)
        with self._resources:
            self.stop()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the driver is closed")

    def _raise_failure(self) -> None:
        if (background := self._background) is not None:
            background.raise_failure()

    def _check_idle(self) -> None:
        if self._background is not None:
            raise RuntimeError("background collection was started; call stop() first")

    def _begin(self, steps: int | None, episodes: int | None, deterministic: bool | None) -> Run:
        self._check_idle()
        self.publish()
        if deterministic is None:
            deterministic = self.deterministic
        return Run(self._pool, steps, episodes, deterministic, self._steps)

    def _collect(self, run: Run, stopped: Callable[[], bool], show: Callable[[], None]) -> None:
        try:
            for member, report in run.reports(self._limiter, stopped, lambda: self._closed):
                self._steps += report.result.steps
                self._deliver(member, report)
                show()
        except BaseException:
            self._pool.abandon()
            raise

    def _deliver(self, member: Member, report: Report) -> None:
        for agent, block in self._pool.blocks_of(member, report):
            self._observers.deliver({agent: block})
        self._limiter.insert(report.result.steps)
