"""What runs in a Ray actor: the ordinary loop, a short stretch at a time."""

import contextlib
import os
import time
from collections.abc import Generator, Hashable
from typing import NamedTuple

import cloudpickle
import tensorflow as tf

from trajectory_tools.collectors.envs.batch import Environment
from trajectory_tools.collectors.loop import EnvironmentLoop
from trajectory_tools.collectors.observers import Observers
from trajectory_tools.collectors.policies.multi_agent import Assignment
from trajectory_tools.collectors.remote.cluster import ray
from trajectory_tools.collectors.remote.plan import UNSENDABLE, Plan
from trajectory_tools.collectors.remote.weights import Published
from trajectory_tools.collectors.results import Result
from trajectory_tools.collectors.roster import Roster
from trajectory_tools.collectors.seeding import Seeding
from trajectory_tools.formats.tfrecord.writer import TFRecordWriter
from trajectory_tools.schema.rows import Block
from trajectory_tools.schema.specs import Array

_REPORT_BYTES = 8 << 20
_REPORT_SECONDS = 0.25
_FLUSH_SECONDS = 1.0  # In its place when each report costs a flush.


class Order(NamedTuple):
    steps: int  # At most.
    total: int  # Steps of all actors so far, for schedules.
    deterministic: bool
    episodes: int | None  # How many the actor still owes to this run.
    resumes: bool  # It carries on with the episodes that the last order chose to count.
    cut: bool  # The last report was lost, so no episode may carry on.
    seeding: Seeding | None  # To start again from, as the driver has been restored.


class Report(NamedTuple):
    result: Result
    blocks: list[tuple[Hashable, Block]]
    pid: int
    node: str


class _Outbox:
    def __init__(self) -> None:
        self.blocks: list[tuple[Hashable, Block]] = []
        self.bytes = 0

    def add_block(self, agent: Hashable, block: Block) -> None:
        self.blocks.append((agent, block))
        self.bytes += block.size * block.layout.row_bytes

    def take(self) -> list[tuple[Hashable, Block]]:
        blocks, self.blocks, self.bytes = self.blocks, [], 0
        return blocks


class Collector:
    def open(self, plan: Plan, seeding: Seeding, name: str) -> Report:
        """Not `__init__`, whose errors Ray reports as deaths. Its blocks declare the agents."""
        if not ray.get_gpu_ids():
            with contextlib.suppress(RuntimeError):  # TensorFlow has already chosen its devices.
                tf.config.set_visible_devices([], "GPU")
        self._stack, self._outbox = contextlib.ExitStack(), _Outbox()
        env = self._stack.enter_context(Environment(cloudpickle.loads(plan.make_copies)))
        try:
            sent, variables = cloudpickle.loads(plan.policies)
        except Exception as error:
            if plan.by_factory:
                raise
            raise TypeError(UNSENDABLE.format(error)) from error
        policies = sent(env) if plan.by_factory else sent
        self._published = Published(policies, variables)
        self._writer = None
        if plan.writer is not None:
            self._writer = self._stack.enter_context(TFRecordWriter(name=name, **plan.writer))
        outbox = self._outbox if plan.sends_rows else None
        targets = Observers(outbox, self._writer or (), env.copies.traits.several_agents)
        roster = Roster(env.copies, Assignment(policies), targets, plan.record, plan.jit_compile)
        self._loop = EnvironmentLoop(env, roster, seeding)
        self._ticks: Generator[int, None, None] | None = None
        return self._report(0)

    def collect(self, order: Order, weights: dict[str, Array] | None) -> Report:
        loop = self._loop
        if weights is not None:
            self._published.assign(weights)
            loop.roster.policy.expect_changes()
        if not order.resumes:
            self._end_ticks()
        if order.seeding is not None:
            loop.restart(order.seeding, order.total)
        if order.cut:
            loop.env.request_reset()
            loop.take_result(0)
            self._outbox.take()
        loop.steps = order.total
        if order.steps:
            self._advance(order)
        if order.episodes is None:
            self._end_ticks()
        return self._report(order.total)

    def _advance(self, order: Order) -> None:
        # One run of the driver spans all the orders of a run by episodes. Starting it again for
        # each would choose anew which episodes count, and so favour short ones.
        if self._ticks is None:
            self._ticks = self._loop.ticks(None, order.episodes, None, order.deterministic)
            self._owed = order.episodes
        due = time.monotonic() + (_REPORT_SECONDS if self._writer is None else _FLUSH_SECONDS)
        for ended in self._ticks:
            if ended == self._owed:
                self._end_ticks()
                return
            if (
                self._loop.steps >= order.total + order.steps
                or self._outbox.bytes >= _REPORT_BYTES
                or time.monotonic() > due
            ):
                return

    def _end_ticks(self) -> None:
        ticks, self._ticks = self._ticks, None
        if ticks is not None:
            ticks.close()

    def _report(self, steps_before: int) -> Report:
        if self._writer is not None:
            self._writer.flush()  # The learner hears of no episode that a kill could still lose.
        node = ray.get_runtime_context().get_node_id()
        return Report(self._loop.take_result(steps_before), self._outbox.take(), os.getpid(), node)

    def close(self) -> None:
        self._stack.close()
