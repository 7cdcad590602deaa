"""Limits of collecting: the environment alone, and that with the training alone."""

import multiprocessing
from multiprocessing.connection import Connection

from benchmarks import particles
from benchmarks.work import Work


def _play_on_request(pipe: Connection, copies: int, agents: int) -> None:
    episodes = particles.bare_episodes(copies, agents)
    while pipe.recv():
        episodes()
        pipe.send(None)


class _BareProcesses:
    """Each plays an episode in each of its copies, and waits for nobody meanwhile."""

    def __init__(self, copies: int, agents: int, workers: int) -> None:
        context, self._pipes = multiprocessing.get_context("spawn"), []
        with particles.pinning_new_processes():
            for _ in range(workers):
                ours, theirs = context.Pipe()
                share = theirs, copies // workers, agents
                context.Process(target=_play_on_request, args=share, daemon=True).start()
                self._pipes.append(ours)

    def play(self) -> None:
        for pipe in self._pipes:
            pipe.send(True)
        for pipe in self._pipes:
            pipe.recv()

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.send(False)


def spread(copies: int, workers: int) -> Work:
    processes = _BareProcesses(copies, particles.AGENTS, workers)
    measure = particles.steady_rate(processes.play, copies * particles.EPISODE_STEPS)
    return Work(measure, close=processes.close)


def job(workers: int) -> Work:
    """A round's steps, and then its updates on items that are at hand."""
    from benchmarks import demo_job  # Here, so that the processes do not load TensorFlow.

    demo, (team, update) = demo_job.demo, demo_job.learners()
    processes = _BareProcesses(demo.STEPS_A_ROUND // particles.EPISODE_STEPS, len(team), workers)
    items = demo_job.some_items()

    def one_round() -> None:
        processes.play()
        update(items)

    return demo_job.training(one_round, team, processes.close)
