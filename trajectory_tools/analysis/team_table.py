"""The episode tables of several agents as one, with a line for each episode that any played."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from trajectory_tools.analysis.episode_table import Columns, metadata_columns
from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.rows import JOINT
from trajectory_tools.schema.specs import Array
from trajectory_tools.store import episodes
from trajectory_tools.store.episodes import EpisodeTable

_ENDINGS = ["absent", "terminated", "truncated", "cut", "open"]
"""An episode has the last of these that any of its parts has."""


def team_table(tables: Mapping[Hashable, EpisodeTable]) -> dict[Any, Any]:
    """The team's columns, and under each agent's name its own, which have the same lines."""
    agents = {agent: table for agent, table in tables.items() if agent is not JOINT}
    lines = np.concatenate([table.lines for table in agents.values()])
    ids = lines["id"][np.sort(np.unique(lines["id"], return_index=True)[1])]
    metadata: dict[int, Metadata] = {}
    for table in agents.values():
        for episode, values in table.metadata.items():
            metadata[episode] = {**values, **metadata.get(episode, {})}

    by_agent = {agent: _summed(ids, table) for agent, table in agents.items()}
    team = _summed(ids, EpisodeTable(lines, metadata))
    team["length"] = np.max([columns["length"] for columns in by_agent.values()], axis=0)
    if JOINT in tables:  # Only it shows that all of some agent's rows have been evicted.
        steps = tables[JOINT].lines
        is_lacking = (ids >= 0) & ~np.isin(ids, steps["id"][episodes.is_whole(steps)])
        team["ending"][is_lacking & (team["ending"] != "open")] = "cut"
    return {**by_agent, **team}


def _summed(ids: Array, table: EpisodeTable) -> Columns:
    """A line for each id. Where the table has none, the reward is NaN."""
    lines, order = table.lines, ids.argsort()
    places = order[ids.searchsorted(lines["id"], sorter=order)]
    ranks, endings = np.zeros(len(ids), np.int64), episodes.endings(lines)
    for rank, ending in enumerate(_ENDINGS):
        ranks[places[endings == ending]] = rank
    rewards = np.bincount(places, lines["total_reward"], len(ids))
    return {
        "id": ids.copy(),
        "length": np.bincount(places, lines["length"], len(ids)).astype(np.int64),
        "total_reward": np.where(ranks > 0, rewards, np.nan),
        "ending": np.array(_ENDINGS)[ranks],
        **metadata_columns(ids, table.metadata),
    }
