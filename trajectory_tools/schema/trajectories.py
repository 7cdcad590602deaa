"""TF-Agents' classes when it is installed, and otherwise namedtuples with the same fields."""

import collections
import contextlib
import functools
import io
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

from trajectory_tools import _legacy_keras
from trajectory_tools.schema.specs import Array

tf_agents: Any = None
if _legacy_keras.wanted():
    try:
        # Importing it prints gym's notice of retirement.
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            import tf_agents as _installed
    except ImportError as error:
        raise ImportError(
            f"TF-Agents is installed but cannot be imported ({error}). Install what it needs with "
            "the `agents` extra of trajectory-tools, or uninstall it."
        ) from error
    tf_agents = _installed

if TYPE_CHECKING or tf_agents is None:
    # A field whose type is `Any` is an array, or any nest of arrays. In tf.data, all are tensors.

    class TimeStep(NamedTuple):
        step_type: Array
        reward: Any
        discount: Any
        observation: Any

    class PolicyStep(NamedTuple):
        action: Any
        state: Any
        info: Any

    class Trajectory(NamedTuple):
        step_type: Array
        observation: Any
        action: Any
        policy_info: Any
        next_step_type: Array
        reward: Any
        discount: Any

    class Transition(NamedTuple):
        time_step: TimeStep
        action_step: PolicyStep
        next_time_step: TimeStep

else:
    TimeStep = tf_agents.trajectories.TimeStep
    PolicyStep = tf_agents.trajectories.PolicyStep
    Trajectory = tf_agents.trajectories.Trajectory
    Transition = tf_agents.trajectories.Transition


@functools.cache
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """The one class with this name and these fields."""
    for known in (TimeStep, PolicyStep, Trajectory, Transition):
        if (known.__name__, known._fields) == (name, fields):
            return known
    return collections.namedtuple(name, fields)
