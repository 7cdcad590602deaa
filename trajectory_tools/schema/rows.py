"""Rows on their way between drivers, stores and files, with what a `Trajectory` does not say."""

import contextlib
import enum
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from trajectory_tools.schema.metadata import Metadata
from trajectory_tools.schema.specs import Array, Layout

FIRST, MID, LAST = 0, 1, 2


class StepType:
    """The values of `step_type`, which are TF-Agents' too.

    Attributes:
        FIRST: 0, an episode's first observation.
        MID: 1, any observation between its first and its last.
        LAST: 2, its final observation, whether it terminated or was truncated.
    """

    FIRST, MID, LAST = FIRST, MID, LAST


# A row's flags. Files and saves hold these values, so they never change. A writer sets those that
# it knows, and the episode rule adds the rest.
ACTS = 1  # The row holds a real action.
STARTS = 2  # It is the first of its episode.
ENDS = 4  # It is the last of its episode.
BREAK = 8  # It does not follow the row before it in its lane.
UNNUMBERED = 16  # `episode` and `step` are unknown, and the rule is to count them.
TERMINAL = 32  # Its discount is zero; on a boundary row, that of the row before.
HEADLESS = 64  # In a row index: the start of the row's episode never reached it.
HAS_METADATA = 128  # In a TFRecord shard: the record also holds its episode's metadata.

WRITERS_FLAGS = ACTS | STARTS | ENDS | BREAK

ROW_INFO = np.dtype(
    [
        ("episode", np.int64),  # Its id, which the agents of one environment share.
        ("step", np.int32),  # The environment's step within that episode.
        ("lane", np.int32),  # Which of the writer's streams the row extends.
        ("peers", np.uint16),  # In the joint stream: how many agents have a row for this step.
        ("flags", np.uint8),
    ]
)

LONE_AGENT = "agent"


class _Joint(enum.Enum):
    JOINT = "joint"
    __hash__ = object.__hash__  # An enum's own is in Python, and each tick looks this one up.


JOINT = _Joint.JOINT
"""Stands in for an agent's name on the stream that has one row for each environment step.

Its observation is the environment's global state. Joint samples are views on this stream.
"""


class Block(NamedTuple):
    """Checked rows of one agent. Within a lane they are in order."""

    layout: Layout
    leaves: list[Array]
    row_info: Array
    writer: str = ""  # Two writers never share a stream.
    lanes: int = 1  # How many streams the writer has.
    metadata: Mapping[int, Metadata] = {}
    """Of the episodes that have some, by id. The id of an unnumbered one is 0."""

    @property
    def size(self) -> int:
        return len(self.row_info)

    def take(self, index: Array | slice) -> "Block":
        row_info, metadata = self.row_info[index], self.metadata
        if metadata:
            episodes = np.unique(row_info["episode"]).tolist()
            metadata = {episode: metadata[episode] for episode in episodes if episode in metadata}
        leaves = [leaf[index] for leaf in self.leaves]
        return self._replace(leaves=leaves, row_info=row_info, metadata=metadata)


def concatenate(blocks: list[Block]) -> Block:
    """The rows of blocks that have one layout, and numbered episodes."""
    return blocks[0]._replace(
        leaves=[np.concatenate(parts) for parts in zip(*(block.leaves for block in blocks))],
        row_info=np.concatenate([block.row_info for block in blocks]),
        metadata={key: value for block in blocks for key, value in block.metadata.items()},
    )


def by_lane(block: Block) -> tuple[Array, Array, Array]:
    """The order that groups rows by lane, where each lane starts in it, and how many it has."""
    lanes = block.row_info["lane"]
    counts = np.bincount(lanes, minlength=block.lanes)
    return np.argsort(lanes, kind="stable"), np.cumsum(counts) - counts, counts


@runtime_checkable
class Sink(Protocol):
    """Takes the rows of every agent, as they come: `AgentBuffers`, `TFRecordWriter`, or yours."""

    def add_block(self, agent: Hashable, block: Block) -> None: ...


def unnumbered(lanes: Array) -> Array:
    """The info of plain rows, one for each entry of `lanes`."""
    row_info = np.zeros(len(lanes), ROW_INFO)
    row_info["lane"] = lanes
    row_info["flags"] = UNNUMBERED
    return row_info


def choose_agents(known: list[Hashable], chosen: Collection[Hashable] | None) -> list[Hashable]:
    if chosen is None:
        return known
    if not chosen or not set(chosen) <= set(known):
        raise ValueError(f"expected a list of some of the agents {known}, found {chosen!r}")
    if isinstance(chosen, set | frozenset):  # Its own order would differ between runs.
        return [agent for agent in known if agent in chosen]
    return list(dict.fromkeys(chosen))


def label(agent: Hashable) -> str:
    """The start of an error message about an agent."""
    return "" if agent is None else f"agent {agent!r}: "


@contextlib.contextmanager
def naming(agent: Hashable) -> Iterator[None]:
    """Puts the agent's name before the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        error.args = (f"{label(agent)}{error}",)
        raise
