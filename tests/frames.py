"""Made-up frames and buffers of them, for the tests of compression."""

import numpy as np

import trajectory_tools as tt
from tests import twin
from tests.twin import assert_same, stack
from trajectory_tools.buffers import saved_rows
from trajectory_tools.store import compressed


def noise(random, count, shape=(64, 64)):
    return random.integers(256, size=(count, *shape), dtype=np.uint8)


class Scene:
    """A background of noise with a few bytes changed, so only a dictionary makes it smaller."""

    def __init__(self, seed, shape=(64, 64)):
        self.random = np.random.default_rng(seed)
        self.background = noise(self.random, 1, shape)

    def frames(self, count):
        frames = np.repeat(self.background, count, axis=0)
        lines = frames.reshape(count, self.background.size)
        places = self.random.integers(lines.shape[1], size=(count, 4))
        np.put_along_axis(lines, places, noise(self.random, count, (4,)), axis=1)
        return frames


VIEWS = [
    tt.Windows(3),
    tt.Windows(3, pad="zeros"),
    tt.Transitions(),
    tt.Transitions(3, 0.5, history=4),
    tt.Transitions(history=2, pad="zeros", join_channels=True),
    tt.Episodes(),
    tt.Rollouts(4),
]
BACKGROUNDS = noise(np.random.default_rng(0), 3, (32, 32, 2))


def hasten(monkeypatch):
    """Dictionaries come and go, and saves have several chunks, within a few rows."""
    monkeypatch.setattr(compressed, "REVIEW_ROWS", 8)
    monkeypatch.setattr(compressed, "_SAMPLE_ROWS", 2)
    monkeypatch.setattr(compressed, "_CODEC_BYTES", 0)
    monkeypatch.setattr(saved_rows, "CHUNK_BYTES", 10_000)


def with_frames(row, tick):
    number = int(row.observation)
    frame = BACKGROUNDS[tick // 12 % 3].copy()
    frame.reshape(-1)[:8] = np.array([number]).view(np.uint8)
    depth = np.full((300, 1), number, np.float32)
    observation = {"depth": depth, "frame": frame, "number": np.array([number])}
    return row._replace(observation=observation, policy_info=np.array(b"%d" % number, object))


def fill(buffers, ticks=41, seed=0, lanes=3):
    random = np.random.default_rng(seed)
    streams = [twin.random_stream(random, lane) for lane in range(lanes)]
    for tick in range(ticks):
        rows = stack([with_frames(next(stream), tick) for stream in streams])
        for buffer in buffers:
            buffer.add_batch(rows)


def pair(capacity=60, **options):
    buffers = [
        tt.ReplayBuffer(capacity=capacity, seed=0, compress=x, **options) for x in (True, False)
    ]
    fill(buffers)
    return buffers


def assert_same_samples(found, expected):
    for view in VIEWS:
        assert_same(found.sample(view, 20), expected.sample(view, 20))
    assert_same(found.gather_all(), expected.gather_all())
