"""Which episodes belong to one side of a split, or to one worker. Only an episode's id counts."""

import math
from typing import NamedTuple

import numpy as np

from trajectory_tools.schema import episode_ids
from trajectory_tools.schema.episode_ids import NUMBER_MASK
from trajectory_tools.schema.specs import Array
from trajectory_tools.store.native import inline, kernel, scramble

# Columns of `EpisodeFilter.sides`.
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

    def sides(self) -> Array:
        """The splits as a table for `keeps`."""
        table = np.zeros((len(self.splits), 4))
        for depth, side in enumerate(self.splits):
            group = min(1 / min(side.validation, 1 - side.validation), _MOST_IN_GROUP)
            key = episode_ids.digest(side.seed, depth)
            table[depth] = key, math.ceil(group), side.validation, side.is_validation
        return table

    def mask(self, episodes: Array) -> Array:
        return _mask(np.ascontiguousarray(episodes), self.sides(), self.workers, self.worker)


ALL_EPISODES = EpisodeFilter()


@inline
def keeps(episode: int, sides: Array, workers: int, worker: int) -> bool:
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
def _mask(episodes: Array, sides: Array, workers: int, worker: int) -> Array:
    mask = np.empty(len(episodes), np.bool_)
    for i in range(len(episodes)):
        mask[i] = keeps(episodes[i], sides, workers, worker)
    return mask
