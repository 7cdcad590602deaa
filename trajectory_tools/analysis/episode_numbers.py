"""The numbers by which `inspect` and the plots know episodes."""

from collections.abc import Hashable, Mapping

import numpy as np

from trajectory_tools.schema.episode_ids import NUMBER_BITS
from trajectory_tools.schema.specs import Array
from trajectory_tools.store.episodes import EpisodeTable


def numbers(tables: Mapping[Hashable, EpisodeTable]) -> dict[Hashable, Array]:
    """Counts episodes from 0, oldest first. Agents that played together share a number.

    Only a driver's ids say who played together. Other episodes are matched by their order.
    """
    keys = {}
    for agent, table in tables.items():
        keys[agent] = table.lines["id"].copy()
        is_plain = keys[agent] < 0
        keys[agent][is_plain] = -1 - np.arange(is_plain.sum())
    every = np.concatenate(list(keys.values()))
    # Runs go in the order of their first appearance, and a run's ids count from its first episode.
    _, firsts, runs = np.unique(every >> NUMBER_BITS, return_index=True, return_inverse=True)
    _, ranks = np.unique(np.stack([firsts[runs], abs(every)], axis=1), axis=0, return_inverse=True)
    edges = np.cumsum([len(ids) for ids in keys.values()])
    return dict(zip(keys, np.split(ranks.ravel(), edges[:-1])))
