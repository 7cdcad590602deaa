"""Copies in subprocesses."""

import contextlib
import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from trajectory_tools.collectors.envs import launching, serving
from trajectory_tools.collectors.envs.mailbox import Mailbox
from trajectory_tools.collectors.envs.steps import Actions, AgentSpec, Copies, Tick
from trajectory_tools.schema.rows import JOINT, label
from trajectory_tools.schema.specs import Array


class WorkerError(RuntimeError):
    """The environment raised in a worker, or the worker died."""


class _Worker:
    def __init__(self, make: Callable[[], Copies], core: int | None) -> None:
        payload = cloudpickle.dumps(make)
        self.mailbox = Mailbox()
        self._process, self._pipe = launching.start(serving.serve, self.mailbox)
        if core is not None:
            _keep_on(core, self._process.pid)
        self.stop = weakref.finalize(
            self, _stop, self._pipe, self.mailbox, self._process, os.getpid()
        )
        self.busy = False
        self.send(payload)

    def send(self, message: Any) -> None:
        self.busy = True
        try:
            self._pipe.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
        except OSError:
            raise self._death() from None

    def receive(self) -> Any:
        try:
            while not self._pipe.poll(0.5):  # A child of its own may hold a dead worker's pipe.
                if self._process.poll() is not None:
                    raise EOFError
            failure, reply = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            raise self._death() from None
        self.busy = False
        if failure:
            raise WorkerError(f"the environment failed in a worker:\n\n{failure}")
        return reply

    def _death(self) -> WorkerError:
        self.stop()
        return WorkerError(
            f"a worker died with exit code {self._process.returncode}. If it crashed, its "
            "traceback is on standard error; -9 often means that memory ran out."
        )


def _cores(workers: int) -> list[int | None]:
    """A core for each worker, if they fill the cores that this process may use, and evenly.

    With no core to spare, Linux often wakes two workers on one core while another is idle.
    """
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if len(cores) < 2 or workers % len(cores):
        return [None] * workers
    return [cores[worker % len(cores)] for worker in range(workers)]


def _keep_on(core: int, process: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # Some sandboxes refuse, which costs only speed.
            os.sched_setaffinity(process, {core})


def _stop(pipe: Any, mailbox: Mailbox, process: "subprocess.Popen[bytes]", parent: int) -> None:
    pipe.close()
    mailbox.close()
    if os.getpid() == parent:
        try:
            process.wait(2)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


class Workers:
    def __init__(self, makers: Sequence[Callable[[], Copies]]) -> None:
        self._makers, self._cores = makers, _cores(len(makers))
        self._workers = list(map(_Worker, makers, self._cores))
        try:
            sizes, traits, self._env_counts = zip(*(worker.receive() for worker in self._workers))
        except BaseException:
            self.close()
            raise
        edges = [0, *np.cumsum(sizes).tolist()]
        self._spans = [slice(start, stop) for start, stop in zip(edges, edges[1:])]
        self.size, self.traits = edges[-1], traits[0]
        self.specs: dict[Hashable, AgentSpec] = {}
        self._shared_specs: dict[Hashable, AgentSpec] = {}  # By identity.

    def _replace_broken(self) -> None:
        for i, worker in enumerate(self._workers):
            if worker.busy or not worker.stop.alive:  # Interrupted in mid-reply, dead or closed.
                worker.stop()
                self._workers[i] = _Worker(self._makers[i], self._cores[i])
                self._workers[i].receive()

    def reset(self, seeds: Sequence[int] | None) -> Tick:
        self._replace_broken()
        for worker, span in zip(self._workers, self._spans):
            worker.send(("reset", None if seeds is None else seeds[span]))
        return self._collect()

    def step(self, actions: Actions, active: Array | None) -> Tick:
        for worker, span in zip(self._workers, self._spans):
            share = {
                agent: [leaf[span].tobytes() for leaf in leaves]
                for agent, leaves in actions.items()
            }
            worker.send(("step", share, None if active is None else active[span]))
        return self._collect()

    def _collect(self) -> Tick:
        finals, actings = [], []
        for worker in self._workers:
            new_specs, final, acting, sizes = worker.receive()
            for agent, spec in new_specs.items():
                self._learn(agent, spec)
            parts = worker.mailbox.take(sizes)
            finals.append(dict(zip(final, parts)))
            actings.append(dict(zip(acting, parts[len(final) :])))
        return Tick(final=self._joined(finals), acting=self._joined(actings))

    def _learn(self, agent: Hashable, spec: AgentSpec) -> None:
        spec = self._shared_specs.setdefault(spec.identity(), spec)
        known = self.specs.setdefault(agent, spec)
        difference = known.observation.difference(spec.observation)
        if difference := difference or known.extras.difference(spec.extras):
            who = "the global state: " if agent is JOINT else label(agent)
            raise ValueError(
                f"{who}two workers disagree on {difference}. Every copy must have the same spaces, "
                "and the same mask, state and kept infos after its first reset."
            )

    def _joined(self, tables: Sequence[dict[Hashable, memoryview]]) -> dict[Hashable, Array]:
        """All workers' records by agent, with idle ones where a worker has none."""
        joined = {}
        for agent in {agent: None for table in tables for agent in table}:
            dtype = self.specs[agent].dtype
            chunks = [
                table.get(agent) or bytes((span.stop - span.start) * dtype.itemsize)
                for table, span in zip(tables, self._spans)
            ]
            joined[agent] = np.frombuffer(bytearray().join(chunks), dtype)
        return joined

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    def local_envs(self) -> list[Any]:
        return []

    def statistics(self) -> list[Any]:
        self._replace_broken()
        for worker in self._workers:
            worker.send(("statistics",))
        return [one for worker in self._workers for one in worker.receive()]

    def freeze_statistics(self, statistics: list[Any]) -> None:
        self._replace_broken()
        start = 0
        for worker, count in zip(self._workers, self._env_counts):
            share = [statistics[i % len(statistics)] for i in range(start, start + count)]
            worker.send(("freeze_statistics", share))
            start += count
        for worker in self._workers:
            worker.receive()
