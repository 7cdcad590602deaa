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
        """An observation, with the reward and discount that came with it.

        Attributes:
            step_type: A `StepType`.
            reward: The reward for the action that led here.
            discount: 0 if that action terminated the episode. A time limit leaves it 1.
            observation: An array, or a nest of arrays.
        """

        step_type: Array
        reward: Any
        discount: Any
        observation: Any

    class PolicyStep(NamedTuple):
        """What a policy chose.

        Attributes:
            action: An array, or a nest of arrays.
            state: Always `()` in our items. A recorded recurrent state is in `info`.
            info: The row's `policy_info`.
        """

        action: Any
        state: Any
        info: Any

    class Trajectory(NamedTuple):
        """One or more rows: an observation, the action taken on it, and what followed.

        An episode of N actions has N + 1 rows. The last is the boundary row, which holds the final
        observation. Its action, reward and policy info are filler.

        Attributes:
            step_type: The observation's `StepType`.
            observation: An array, or a nest of arrays.
            action: An array, or a nest of arrays.
            policy_info: What else was recorded, such as log-probabilities, or `()`.
            next_step_type: The `StepType` of the next observation.
            reward: The reward that followed the action.
            discount: 0 if the action terminated the episode. A time limit leaves it 1.
        """

        step_type: Array
        observation: Any
        action: Any
        policy_info: Any
        next_step_type: Array
        reward: Any
        discount: Any

    class Transition(NamedTuple):
        """An action, with the observations before and after it.

        Attributes:
            time_step: The `TimeStep` that the action was taken on. Its reward and discount are 0.
            action_step: The `PolicyStep` that holds the action.
            next_time_step: The `TimeStep` that it led to, which has its reward and discount.
        """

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
