"""`load`: files into buffers."""

import os
from collections.abc import Hashable, Mapping, Sequence

from trajectory_tools.buffers.agent_buffers import AgentBuffers
from trajectory_tools.buffers.replay_buffer import ReplayBuffer
from trajectory_tools.formats.format import ReadOptions
from trajectory_tools.formats.last_rows import LastRows
from trajectory_tools.formats.series import Series
from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.sources.source import Part, Source
from trajectory_tools.store.priorities import Prioritized


def load(
    path: Source,
    *,
    capacity: float | None = None,
    seed: int | None = None,
    priorities: Prioritized | None = None,
    directory: str | os.PathLike[str] | None = None,
    compress: bool = False,
    salvage: bool = False,
    last_rows: LastRows | None = None,
    split: str | None = None,
    fields: Sequence[str] | None = None,
    image_size: tuple[int, int] | None = None,
) -> ReplayBuffer | AgentBuffers:
    """Reads a whole source into new buffers. To sample files in place, see `datasets.sample`.

    Args:
        path: A file, a glob, a folder or a list of them, or any other source.
        capacity: The buffers' capacity in rows. By default it is just enough.
        seed, priorities, directory, compress: As for `ReplayBuffer`.
        salvage, last_rows, split, fields, image_size: How to read a path, as for `tt.Files`.

    Returns:
        `AgentBuffers` if the source has several agents, and otherwise a `ReplayBuffer`.

    Raises:
        ValueError: The source has more rows than `capacity`.
    """
    part = Part.of(path, ReadOptions(salvage, last_rows, split, fields, image_size))
    with part.held_still():
        found = part.series()
        needed = rows_needed(found)
        if capacity is not None and whole_number("capacity", capacity) < needed:
            raise ValueError(
                f"the source holds {needed:,} rows, and a capacity of {capacity:,} would lose "
                "some. Raise it, or draw from the source with datasets.sample."
            )
        buffers = AgentBuffers(
            capacity or needed, seed, priorities=priorities, directory=directory, compress=compress
        )
        fill(buffers, found)
    return buffers if len(part.agents) > 1 else buffers[part.agents[0]]


def rows_needed(found: Mapping[Hashable, Series]) -> int:
    return max(1, *(series.rows for series in found.values()))


def fill(buffers: AgentBuffers, found: Mapping[Hashable, Series]) -> None:
    for agent, series in found.items():
        store, chains = buffers.store_for(agent), series.chains(whole_streams=True)
        ring = store.declare(series.layout)
        for lane, chain in enumerate(chains):
            for block in chain:
                block.row_info["lane"] = lane
                store.add_block(block._replace(writer="files", lanes=len(chains)))
        if ring.index.oldest or (series.rows and not len(store)):
            store.refuse("the files have changed since they were opened. Open them again.")
