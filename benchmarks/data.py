"""The rows that every contestant stores, and the check of what it hands back.

A row is a function of its id, `tick * lanes + lane`, and its observation starts with that id.
So any batch can be compared with what was stored, whichever library made it.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.work import Delivery

FIRST, MID, LAST = 0, 1, 2
EPISODE_STEPS = 200
EPISODE_ROWS = EPISODE_STEPS + 1
STEP_TYPES = np.array([FIRST] + [MID] * (EPISODE_STEPS - 1) + [LAST], np.int32)
PATTERNS = 251
ALPHA, BETA = 0.6, 0.4
CHECKED = "observation", "action", "reward", "next_observation"

Rows = dict[str, np.ndarray]


@dataclass(frozen=True)
class Workload:
    """A kind of row, how many are stored, and how they are written and drawn."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    capacity: int
    batch_size: int
    lanes: int = 8

    def resized(self, capacity: int) -> "Workload":
        return replace(self, capacity=capacity)

    def one_lane(self) -> "Workload":
        return replace(self, lanes=1)


SMALL = Workload("small", (17,), "float32", capacity=1_000_000, batch_size=256)
IMAGE = Workload("image", (84, 84), "uint8", capacity=50_000, batch_size=32)


@functools.cache
def _noise(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return np.random.default_rng(0).uniform(0, 255, (PATTERNS, *shape)).astype(dtype)


def _id_field(observation: np.ndarray) -> np.ndarray:
    """A view of the place in each observation that holds its row's id."""
    if observation.dtype == np.uint8:
        return observation[..., 0, :4].view(np.int32)[..., 0]
    return observation[..., 0]


def rows(load: Workload, ids: np.ndarray) -> Rows:
    """The rows with these ids. Episodes end in turn by termination and by truncation."""
    episode, step = np.divmod(ids // load.lanes, EPISODE_ROWS)
    pattern = ids % PATTERNS
    observation = _noise(load.shape, load.dtype)[pattern]
    _id_field(observation)[...] = ids
    is_image = load.dtype == "uint8"
    terminates = (step == EPISODE_STEPS - 1) & (episode % 2 == 0)
    return {
        "step_type": STEP_TYPES[step],
        "observation": observation,
        "action": pattern % 6 if is_image else _noise((6,), "float32")[pattern],
        "next_step_type": STEP_TYPES[(step + 1) % EPISODE_ROWS],
        "reward": np.where(step == EPISODE_STEPS, 0, pattern / PATTERNS).astype(np.float32),
        "discount": (~terminates).astype(np.float32),
    }


def example(load: Workload) -> Rows:
    """One row, without outer axes."""
    return {name: leaf[0, ...] for name, leaf in rows(load, np.arange(1)).items()}


def row_bytes(load: Workload) -> int:
    return sum(leaf.nbytes for leaf in example(load).values())


def episode_ids(load: Workload, count: int) -> Iterator[np.ndarray]:
    """Ids `[EPISODE_ROWS, lanes]`, one episode in each lane at a time, for `count` rows or more."""
    size = EPISODE_ROWS * load.lanes
    for start in range(0, count, size):
        yield np.arange(start, start + size).reshape(EPISODE_ROWS, load.lanes)


def wrapping_ids(load: Workload) -> Iterator[np.ndarray]:
    """Enough episodes to fill a ring and wrap it."""
    return episode_ids(load, int(1.1 * load.capacity))


def split(block: Rows) -> list[Rows]:
    """Splits rows along their first axis."""
    return [dict(zip(block, leaves, strict=True)) for leaves in zip(*block.values(), strict=True)]


def ticks(load: Workload) -> list[Rows]:
    """Two whole episodes as `[lanes, ...]` batches, which can be added round and round."""
    blocks = episode_ids(load, 2 * EPISODE_ROWS * load.lanes)
    return [tick for ids in blocks for tick in split(rows(load, ids))]


def transitions(load: Workload, ids: np.ndarray) -> Rows:
    """The real actions of a block of episodes, for peers that store the next observation."""
    starts = ids[:-1].T.ravel()
    block = rows(load, starts)
    del block["step_type"], block["next_step_type"]
    return block | {"next_observation": rows(load, starts + load.lanes)["observation"]}


def transition_ticks(load: Workload, ids: np.ndarray | None = None) -> list[Rows]:
    """The same as `[lanes, ...]` batches; by default those of the first episodes."""
    ids = next(wrapping_ids(load)) if ids is None else ids
    by_lane = transitions(load, ids).items()
    shaped = {name: leaf.reshape(load.lanes, -1, *leaf.shape[1:]) for name, leaf in by_lane}
    return split({name: leaf.swapaxes(0, 1).copy() for name, leaf in shaped.items()})


def td_errors(load: Workload) -> np.ndarray:
    return np.random.default_rng(0).uniform(0.1, 2, load.batch_size).astype(np.float32)


def _stored_ids(load: Workload, **fields: np.ndarray) -> np.ndarray:
    ids = _id_field(np.ascontiguousarray(fields["observation"])).astype(np.int64)
    expected = rows(load, ids)
    for name, found in fields.items():
        if not np.array_equal(np.reshape(found, expected[name].shape), expected[name]):
            raise ValueError(f"The delivered {name} is not what was stored.")
    return ids


def _delivery(load: Workload, ids: np.ndarray) -> Delivery:
    if len(np.unique(ids[:, -1])) < len(ids) / 2:
        raise ValueError("Most items of the batch are copies of each other.")
    episodes = ids // load.lanes // EPISODE_ROWS
    in_order = np.isin(np.diff(ids), (0, load.lanes)).all(axis=1)
    return Delivery(ids.size, float(np.mean(in_order & (episodes[:, 0] == episodes[:, -1]))))


def check_windows(load: Workload, observation, action, reward) -> Delivery:
    """Compares `[B, T]` windows with the stored rows, and counts the rows."""
    ids = _stored_ids(load, observation=observation, action=action, reward=reward)
    return _delivery(load, ids)


def check_columns(load: Workload, windows: Rows) -> Delivery:
    return check_windows(load, *(np.asarray(windows[name]) for name in CHECKED[:3]))


def check_transitions(load: Workload, observation, action, reward, next_observation) -> Delivery:
    """Compares `[B]` transitions with the stored rows, and counts the observations."""
    first = _stored_ids(load, observation=observation, action=action, reward=reward)
    second = _stored_ids(load, observation=next_observation)
    return _delivery(load, np.stack([first, second], axis=1))


def check_pass(load: Workload, blocks) -> Delivery:
    """Compares a pass over blocks of Trajectory rows with the stored ones, and counts them."""
    ids = [_stored_ids(load, observation=b.observation, action=b.action) for b in blocks]
    return Delivery(len(np.unique(np.concatenate(ids, axis=None))))
