"""Real Atari frames, recorded once under random play and kept with the benchmarks' output."""

from collections.abc import Callable

import numpy as np
import zstandard

from benchmarks import venvs
from benchmarks.work import Delivery

GAMES = ("pong", "seaquest", "ms_pacman", "riverraid", "zaxxon")
SMALL, SCREEN, LARGE = (84, 84), (210, 160, 3), (224, 224, 3)
RECORDED = {SMALL: 20_000, SCREEN: 4_000, LARGE: 4_000}
EPISODE = 1000
"""Rows. The recording is cut into episodes of this length, wherever the games ended."""
HISTORY, BATCH = 4, 32
_FRAME_SKIP = 4


def frames(game: str, shape: tuple[int, ...]) -> np.ndarray:
    path = venvs.OUTPUT / "atari" / f"{game}-{'x'.join(map(str, shape))}.npy"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".unfinished.npy")
        np.save(unfinished, _record(game, shape))
        unfinished.rename(path)
    return np.load(path)


def _record(game: str, shape: tuple[int, ...]) -> np.ndarray:
    """As DQN sees the game: every fourth screen, pooled with the one before, resized by area."""
    # The peers' environments only read the recordings, and lack these.
    import ale_py
    from PIL import Image

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    console, random = ale_py.ALEInterface(), np.random.default_rng(0)
    console.setInt("random_seed", 0)
    console.loadROM(ale_py.roms.get_rom_path(game))
    actions = console.getMinimalActionSet()
    screen = console.getScreenGrayscale if shape == SMALL else console.getScreenRGB
    recorded = np.empty((RECORDED[shape], *shape), np.uint8)
    for frame in recorded:
        action = actions[random.integers(len(actions))]
        for _ in range(_FRAME_SKIP - 1):
            console.act(action)
        before = screen()
        console.act(action)
        image = Image.fromarray(np.maximum(before, screen()))
        frame[...] = image.resize((shape[1], shape[0]), Image.Resampling.BOX)
        if console.game_over():
            console.reset_game()
    return recorded


def codec(recorded: np.ndarray) -> tuple[Callable, Callable]:
    """The peers' functions that compress and decompress, with a few frames as a dictionary."""
    count = min((1 << 20) // recorded[0].nbytes, 32)
    content = recorded[np.random.default_rng(0).permutation(len(recorded))[:count]].tobytes()
    shared = zstandard.ZstdCompressionDict(content, zstandard.DICT_TYPE_RAWCONTENT)
    level = 5 if recorded.shape[1:] == SMALL else 3
    compressor = zstandard.ZstdCompressor(level, shared)
    return compressor.compress, zstandard.ZstdDecompressor(shared).decompress


def check(recorded: np.ndarray, numbers, stacks, next_stacks) -> Delivery:
    """`numbers` say which row each item acts on. Stacks repeat their episode's first frame."""
    numbers = np.asarray(numbers)[:, None]
    rows = np.maximum(numbers + np.arange(1 - HISTORY, 2), numbers - numbers % EPISODE)
    expected = recorded[rows % len(recorded)]
    np.testing.assert_array_equal(stacks, expected[:, :-1], strict=True)
    np.testing.assert_array_equal(next_stacks, expected[:, 1:], strict=True)
    return Delivery(len(numbers))
