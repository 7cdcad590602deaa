"""Which episodes belong to a selection, a side of a split, or a worker. Only their ids count."""

import math
from typing import NamedTuple

import numpy as np

from trajectory_tools.schema import episode_ids
from trajectory_tools.schema.episode_ids import NUMBER_MASK
from trajectory_tools.schema.specs import Array
from trajectory_tools.store.native import inline, kernel, scramble

# Columns of the table of sides.
_KEY, _GROUP, _FRACTION, _IS_VALIDATION = range(4)
_MOST_IN_GROUP = 1 << 31


class Side(NamedTuple):
    """One side of one split."""

    validation: float
    seed: int
    is_validation: bool


class EpisodeFilter(NamedTuple):
    splits: tuple[Side, ...] = ()  # Each divides what the ones before it have left.
    workers: int = 1
    worker: int = 0
    chosen: bytes = b""  # Ascending ids, in a form that can be hashed. With none, all are chosen.

    def choosing(self, episodes: Array) -> "EpisodeFilter":
        """Keeps only these, which are one or more of those that it keeps now."""
        return self._replace(chosen=np.unique(episodes).astype(np.int64).tobytes())

    @property
    def leaves_gaps(self) -> bool:
        """Whether episodes are left out for all workers."""
        return bool(self.splits or self.chosen)

    def arguments(self) -> tuple[Array, Array, int, int]:
        """Those of `keeps`."""
        return self._sides(), np.frombuffer(self.chosen, np.int64), self.workers, self.worker

    def _sides(self) -> Array:
        table = np.zeros((len(self.splits), 4))
        for depth, side in enumerate(self.splits):
            group = min(1 / min(side.validation, 1 - side.validation), _MOST_IN_GROUP)
            key = episode_ids.digest(side.seed, depth)
            table[depth] = key, math.ceil(group), side.validation, side.is_validation
        return table

    def mask(self, episodes: Array) -> Array:
        return _mask(np.ascontiguousarray(episodes), *self.arguments())


ALL_EPISODES = EpisodeFilter()


@inline
def keeps(episode: int, sides: Array, chosen: Array, workers: int, worker: int) -> bool:
    if len(chosen):
        at = int(np.searchsorted(chosen, episode))
        if at == len(chosen) or chosen[at] != episode:
            return False
    number = episode & NUMBER_MASK
    if episode < 0:
        number = NUMBER_MASK - number  # These ids count down.
    for i in range(len(sides)):
        place = _place(number, int(sides[i, _KEY]), int(sides[i, _GROUP]))
        if (place < sides[i, _FRACTION]) != sides[i, _IS_VALIDATION]:
            return False
    return number % workers == worker


@inline
def _place(number: int, key: int, group: int) -> float:
    """A random point of [0, 1) for each episode and key.

    Each `group` of consecutive episodes is spread evenly, so that even a few are split in about
    the right proportion.
    """
    bits = scramble(scramble(np.uint64(key)) + np.uint64(number // group))
    offset = (bits >> np.uint64(11)) * 2.0**-53
    return float((offset + number % group / group) % 1.0)


@kernel
def _mask(episodes: Array, sides: Array, chosen: Array, workers: int, worker: int) -> Array:
    mask = np.empty(len(episodes), np.bool_)
    for i in range(len(episodes)):
        mask[i] = keeps(episodes[i], sides, chosen, workers, worker)
    return mask
