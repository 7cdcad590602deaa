"""The experience pipeline for reinforcement learning on TensorFlow."""

from typing import TYPE_CHECKING

# optree stops working in its exit handler. Imported now, it outlasts the handlers that users add.
import optree  # noqa: F401

from trajectory_tools import _lazy, _legacy_keras

if TYPE_CHECKING:
    from trajectory_tools import plots, testing
    from trajectory_tools.analysis.checks import check
    from trajectory_tools.analysis.episode_table import episode_table
    from trajectory_tools.analysis.problems import Problem
    from trajectory_tools.buffers.agent_buffers import AgentBuffers
    from trajectory_tools.buffers.replay_buffer import ReplayBuffer
    from trajectory_tools.formats.tfrecord.writer import TFRecordWriter
    from trajectory_tools.schema.rows import StepType
    from trajectory_tools.schema.trajectories import PolicyStep, TimeStep, Trajectory, Transition
    from trajectory_tools.sources.arrays import from_arrays
    from trajectory_tools.sources.constructors import from_transitions
    from trajectory_tools.sources.exporting import export
    from trajectory_tools.sources.files import Files
    from trajectory_tools.sources.loading import load
    from trajectory_tools.store.priorities import Prioritized
    from trajectory_tools.views.chunks import Chunk, Chunks
    from trajectory_tools.views.episodes import Episodes
    from trajectory_tools.views.goals import Goal, Hindsight
    from trajectory_tools.views.joint import JointInfo
    from trajectory_tools.views.on_policy import gae, minibatches
    from trajectory_tools.views.reader import FutureInfo, Info
    from trajectory_tools.views.rollouts import Rollouts
    from trajectory_tools.views.sequences import Sequences
    from trajectory_tools.views.steps import Steps
    from trajectory_tools.views.transitions import Transitions
    from trajectory_tools.views.windows import Windows
else:
    __getattr__ = _lazy.exports(
        __name__,
        {
            "buffers.agent_buffers": ["AgentBuffers"],
            "buffers.replay_buffer": ["ReplayBuffer"],
            "analysis.checks": ["check"],
            "analysis.problems": ["Problem"],
            "collectors": ["collectors"],
            "datasets": ["datasets"],
            "schema.rows": ["StepType"],
            "schema.trajectories": ["PolicyStep", "TimeStep", "Trajectory", "Transition"],
            "sources.arrays": ["from_arrays"],
            "sources.constructors": ["from_transitions"],
            "sources.exporting": ["export"],
            "sources.files": ["Files"],
            "formats.tfrecord.writer": ["TFRecordWriter"],
            "views.joint": ["JointInfo"],
            "views.on_policy": ["gae", "minibatches"],
            "plots": ["plots"],
            "views.reader": ["FutureInfo", "Info"],
            "sources.loading": ["load"],
            "store.priorities": ["Prioritized"],
            "testing": ["testing"],
            "views.chunks": ["Chunk", "Chunks"],
            "views.goals": ["Goal", "Hindsight"],
            "views.sequences": ["Sequences"],
            "views.episodes": ["Episodes"],
            "views.rollouts": ["Rollouts"],
            "views.steps": ["Steps"],
            "views.transitions": ["Transitions"],
            "views.windows": ["Windows"],
            "analysis.episode_table": ["episode_table"],
        },
    )

__all__ = [
    "AgentBuffers",
    "Chunk",
    "Chunks",
    "Episodes",
    "Files",
    "FutureInfo",
    "Goal",
    "Hindsight",
    "Info",
    "JointInfo",
    "PolicyStep",
    "Prioritized",
    "Problem",
    "ReplayBuffer",
    "Rollouts",
    "Sequences",
    "StepType",
    "Steps",
    "TFRecordWriter",
    "TimeStep",
    "Trajectory",
    "Transition",
    "Transitions",
    "Windows",
    "check",
    "episode_table",
    "export",
    "from_arrays",
    "from_transitions",
    "gae",
    "load",
    "minibatches",
    "plots",
    "testing",
]


def __dir__() -> list[str]:
    return __all__


_legacy_keras.select()
