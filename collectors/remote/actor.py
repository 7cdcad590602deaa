"""What runs in a Ray actor: an ordinary driver, a short stretch at a time."""

import contextlib
import os
import time
from collections.abc import Generator, Hashable
from typing import NamedTuple

import cloudpickle
import tensorflow as tf

from trajectory_tools.collectors.driver import MultiAgentDriver
from trajectory_tools.collectors.envs.batch import Environment
from trajectory_tools.collectors.remote.cluster import ray
from trajectory_tools.collectors.remote.plan import UNSENDABLE, Plan
from trajectory_tools.collectors.remote.weights import assign
from trajectory_tools.collectors.results import Result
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
    def open(self, plan: Plan, seed: int | None, name: str) -> Report:
        """Not `__init__`, whose errors Ray reports as deaths. Its blocks declare the agents."""
        if not ray.get_gpu_ids():
            with contextlib.suppress(RuntimeError):  # TensorFlow has already chosen its devices.
                tf.config.set_visible_devices([], "GPU")
        self._stack, self._outbox = contextlib.ExitStack(), _Outbox()
        env = self._stack.enter_context(Environment(cloudpickle.loads(plan.make_copies)))
        try:
            sent = cloudpickle.loads(plan.policies)
        except Exception as error:
            if plan.by_factory:
                raise
            raise TypeError(UNSENDABLE.format(error)) from error
        self._policies = sent(env) if plan.by_factory else sent
        self._writer = None
        if plan.writer is not None:
            self._writer = self._stack.enter_context(TFRecordWriter(name=name, **plan.writer))
        self._driver = MultiAgentDriver(
            env,
            self._policies,
            self._outbox if plan.sends_rows else None,
            self._writer or (),
            seed,
            jit_compile=plan.jit_compile,
        )
        self._ticks: Generator[int, None, None] | None = None
        return self._report(0)

    def collect(self, order: Order, weights: dict[str, Array] | None) -> Report:
        driver = self._driver
        if weights is not None:
            assign(self._policies, weights)
        if not order.resumes:
            self._end_ticks()
        if order.cut:
            driver.env.request_reset()
            driver.take_result(0)
            self._outbox.take()
        driver.steps = order.total
        if order.steps:
            self._advance(order)
        if order.episodes is None:
            self._end_ticks()
        return self._report(order.total)

    def _advance(self, order: Order) -> None:
        # One run of the driver spans all the orders of a run by episodes. Starting it again for
        # each would choose anew which episodes count, and so favour short ones.
        if self._ticks is None:
            self._ticks = self._driver.ticks(None, order.episodes, None, order.deterministic)
            self._owed = order.episodes
        due = time.monotonic() + (_REPORT_SECONDS if self._writer is None else _FLUSH_SECONDS)
        for ended in self._ticks:
            if ended == self._owed:
                self._end_ticks()
                return
            if (
                self._driver.steps >= order.total + order.steps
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
        return Report(
            self._driver.take_result(steps_before), self._outbox.take(), os.getpid(), node
        )

    def close(self) -> None:
        self._stack.close()
