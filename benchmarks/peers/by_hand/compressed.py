"""A list of frames, each compressed once against a Zstandard dictionary."""

import numpy as np

from benchmarks import atari
from benchmarks.work import Work, rate


def sample(game: str, shape: tuple[int, ...]) -> Work:
    recorded, random = atari.frames(game, shape), np.random.default_rng(0)
    compress, decompress = atari.codec(recorded)
    held = [compress(frame) for frame in recorded]
    numbers = np.flatnonzero(np.arange(len(held)) % atari.EPISODE < atari.EPISODE - 1)
    rewards_and_discounts = np.ones((len(held), 2), np.float32)

    def draw():
        chosen = numbers[random.integers(len(numbers), size=atari.BATCH)]
        rows = chosen[:, None] + np.arange(1 - atari.HISTORY, 2)
        rows = np.maximum(rows, (chosen - chosen % atari.EPISODE)[:, None])
        pixels = b"".join([decompress(held[row]) for row in rows.ravel().tolist()])
        frames = np.frombuffer(pixels, np.uint8).reshape(*rows.shape, *shape)
        return chosen, frames[:, :-1], frames[:, 1:], rewards_and_discounts[chosen]

    return Work(rate(draw), atari.check(recorded, *draw()[:3]))
