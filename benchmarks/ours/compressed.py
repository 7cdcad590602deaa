"""Atari frames in a compressed buffer. Each row's action is its number."""

import functools

import numpy as np

import trajectory_tools as tt
from benchmarks import atari
from benchmarks.data import FIRST, LAST, MID
from benchmarks.work import Work, footprint, rate
from trajectory_tools import datasets

VIEW = tt.Transitions(history=atari.HISTORY)


def _filled(recorded: np.ndarray, rows: int, turns: float = 1) -> tt.ReplayBuffer:
    buffer = tt.ReplayBuffer(capacity=rows, compress=True)
    step_types = np.array([FIRST, *[MID] * (atari.EPISODE - 2), LAST], np.int32)
    ones = np.ones(atari.EPISODE, np.float32)
    for start in range(0, int(rows * turns), atari.EPISODE):
        numbers = np.arange(start, start + atari.EPISODE)
        frames = recorded[start % len(recorded) :][: atari.EPISODE]
        buffer.add_episode(
            tt.Trajectory(step_types, frames, numbers, (), np.roll(step_types, -1), ones, ones)
        )
    return buffer


def _work(recorded: np.ndarray, draw) -> Work:
    for _ in range(3):
        (step, action, next_step), _ = draw()
        delivery = atari.check(recorded, action.action, step.observation, next_step.observation)
    return Work(rate(draw), delivery)


def memory(game: str, rows: int, turns: float) -> Work:
    recorded = atari.frames(game, atari.SMALL)

    def sampled(capacity: int) -> tt.ReplayBuffer:
        buffer = _filled(recorded, capacity, turns)
        _work(recorded, lambda: buffer.sample(VIEW, atari.BATCH))
        return buffer

    return footprint(sampled, rows)


@functools.lru_cache(1)
def _shared(game: str, shape: tuple[int, ...], rows: int) -> tuple[np.ndarray, tt.ReplayBuffer]:
    recorded = atari.frames(game, shape)
    return recorded, _filled(recorded, rows)


def sample(game: str, shape: tuple[int, ...], rows: int) -> Work:
    recorded, buffer = _shared(game, shape, rows)
    return _work(recorded, lambda: buffer.sample(VIEW, atari.BATCH))


def dataset(game: str, shape: tuple[int, ...], rows: int) -> Work:
    recorded, buffer = _shared(game, shape, rows)
    return _work(recorded, iter(datasets.sample(buffer, VIEW, atari.BATCH)).__next__)
