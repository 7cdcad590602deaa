"""The experience pipeline for reinforcement learning on TensorFlow."""

from typing import TYPE_CHECKING

# optree stops working in its exit handler. Imported now, it outlasts the handlers that users add.
import optree  # noqa: F401

from trajectory_tools import _lazy, _legacy_keras

if TYPE_CHECKING:
    from trajectory_tools import plots, testing
    from trajectory_tools.agent_buffers import AgentBuffers
    from trajectory_tools.buffer import ReplayBuffer
    from trajectory_tools.checks import Problem, check
    from trajectory_tools.compat import PolicyStep, TimeStep, Trajectory, Transition
    from trajectory_tools.constructors import from_transitions
    from trajectory_tools.exporting import export
    from trajectory_tools.files.source import Files
    from trajectory_tools.files.writer import TFRecordWriter
    from trajectory_tools.joint import JointInfo
    from trajectory_tools.reader import Info
    from trajectory_tools.sources import load
    from trajectory_tools.store.priorities import Prioritized
    from trajectory_tools.views import Episodes, Rollouts, Steps, Transitions, Windows
else:
    __getattr__ = _lazy.exports(
        __name__,
        {
            "agent_buffers": ["AgentBuffers"],
            "buffer": ["ReplayBuffer"],
            "checks": ["Problem", "check"],
            "collectors": ["collectors"],
            "datasets": ["datasets"],
            "compat": ["PolicyStep", "TimeStep", "Trajectory", "Transition"],
            "constructors": ["from_transitions"],
            "exporting": ["export"],
            "files.source": ["Files"],
            "files.writer": ["TFRecordWriter"],
            "joint": ["JointInfo"],
            "plots": ["plots"],
            "reader": ["Info"],
            "sources": ["load"],
            "store.priorities": ["Prioritized"],
            "testing": ["testing"],
            "views": ["Episodes", "Rollouts", "Steps", "Transitions", "Windows"],
        },
    )

__all__ = [
    "AgentBuffers",
    "Episodes",
    "Files",
    "Info",
    "JointInfo",
    "PolicyStep",
    "Prioritized",
    "Problem",
    "ReplayBuffer",
    "Rollouts",
    "Steps",
    "TFRecordWriter",
    "TimeStep",
    "Trajectory",
    "Transition",
    "Transitions",
    "Windows",
    "check",
    "export",
    "from_transitions",
    "load",
    "plots",
    "testing",
]


def __dir__() -> list[str]:
    return __all__


_legacy_keras.select()
