"""TorchRL's CompressedListStorage, set up for speed.

In place of its own codec it gets zstandard, with contexts that are kept. An item is one plain
tensor of a transition's five frames, which spares TensorDicts and takes one call to decompress,
though it holds each frame five times. Actions and rewards stay outside, uncompressed.
"""

import functools
import warnings

import numpy as np
import torch
from torchrl.data import CompressedListStorage, ReplayBuffer

from benchmarks import atari
from benchmarks.work import Work, rate

warnings.filterwarnings("ignore", "The given buffer is not writable")  # Stacking copies it.


class _Storage(CompressedListStorage):
    def __len__(self) -> int:
        """Its own visits every item, several times for each batch."""
        return len(self._storage)


@functools.lru_cache(2)
def _filled(game: str, shape: tuple[int, ...]) -> tuple[ReplayBuffer, np.ndarray]:
    """The whole recording, and the number of the row that each item acts on."""
    recorded = atari.frames(game, shape)
    rows = len(recorded)
    compress, decompress = atari.codec(recorded)
    storage = _Storage(
        rows,
        compression_fn=lambda frames: compress(frames.numpy()),
        decompression_fn=lambda held, _: torch.frombuffer(decompress(held), dtype=torch.uint8),
    )
    buffer = ReplayBuffer(storage=storage, batch_size=atari.BATCH, collate_fn=torch.stack)
    numbers = np.flatnonzero(np.arange(rows) % atari.EPISODE < atari.EPISODE - 1)
    for number in numbers:
        held = np.maximum(number + np.arange(1 - atari.HISTORY, 2), number - number % atari.EPISODE)
        buffer.add(torch.from_numpy(recorded[held % len(recorded)]))
    return buffer, numbers


def sample(game: str, shape: tuple[int, ...], threads: int) -> Work:
    """`threads` share the stacking. They gain on idle cores, and lose much on busy ones."""
    recorded, (buffer, numbers) = atari.frames(game, shape), _filled(game, shape)
    actions, rewards_and_discounts = torch.from_numpy(numbers), torch.ones(len(numbers), 2)

    def draw():
        frames, info = buffer.sample(return_info=True)
        frames, index = frames.view(atari.BATCH, -1, *shape), info["index"]
        return actions[index], frames[:, :-1], frames[:, 1:], rewards_and_discounts[index]

    torch.set_num_threads(threads)
    for _ in range(3):
        delivery = atari.check(recorded, *(leaf.numpy() for leaf in draw()[:3]))
    draws = rate(draw)

    def measure(seconds: float) -> float:
        torch.set_num_threads(threads)
        return draws(seconds)

    return Work(measure, delivery)
