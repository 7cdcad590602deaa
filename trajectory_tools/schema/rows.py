"""Rows on their way between drivers, stores and files, with what a `Trajectory` does not say."""

import enum
from collections.abc import Collection, Hashable
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from trajectory_tools.schema.specs import Array, Layout

FIRST, MID, LAST = 0, 1, 2

# Flags that a writer may set. Files hold these values, so they never change. The store also
# derives the first three from step types; they matter where those do not tell the whole story.
ACTS = 1  # The row holds a real action.
STARTS = 2  # It is the first of its episode.
ENDS = 4  # It is the last of its episode.
BREAK = 8  # It does not follow the row before it in its lane.
UNNUMBERED = 16  # `episode` and `step` are unknown, and the store counts them itself.

MARK = np.dtype(
    [
        ("episode", np.int64),  # Shared by the agents of one environment; negative if unnumbered.
        ("step", np.int32),  # The environment's step within that episode.
        ("lane", np.int32),  # Which of the writer's streams the row extends.
        ("peers", np.uint16),  # In the joint stream: how many agents have a row for this step.
        ("flags", np.uint8),
    ]
)

LONE_AGENT = "agent"


class _Joint(enum.Enum):
    JOINT = "joint"


JOINT = _Joint.JOINT
"""Stands in for an agent's name on the stream that has one row for each environment step.

Its observation is the environment's global state. Joint samples are views on this stream.
"""


class Block(NamedTuple):
    """Checked rows of one agent. Within a lane they are in order."""

    layout: Layout
    leaves: list[Array]
    marks: Array
    writer: str  # Two writers never share a stream.
    lanes: int  # How many streams the writer has.

    def take(self, index: Array | slice) -> "Block":
        return self._replace(leaves=[leaf[index] for leaf in self.leaves], marks=self.marks[index])


@runtime_checkable
class Sink(Protocol):
    """Takes the rows of every agent, as they come: `AgentBuffers`, `TFRecordWriter`, or yours."""

    def add_block(self, agent: Hashable, block: Block) -> None: ...


def unnumbered(lanes: Array) -> Array:
    """Marks for plain rows, one for each entry of `lanes`."""
    marks = np.zeros(len(lanes), MARK)
    marks["lane"] = lanes
    marks["flags"] = UNNUMBERED
    return marks


def whole_episode(length: int) -> Array:
    """Marks for plain rows that make one episode."""
    marks = unnumbered(np.zeros(length, np.int32))
    marks["flags"][:1] |= STARTS
    marks["flags"][-1:] |= ENDS
    return marks


def choose_agents(known: list[Hashable], chosen: Collection[Hashable] | None) -> list[Hashable]:
    if chosen is not None and not (chosen and set(chosen) <= set(known)):
        raise ValueError(f"expected a list of some of the agents {known}, found {chosen!r}")
    return known if chosen is None else list(chosen)


def label(agent: Hashable) -> str:
    """The start of an error message about an agent."""
    return "" if agent is None else f"agent {agent!r}: "
