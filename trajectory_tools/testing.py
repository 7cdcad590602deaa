"""Valid dummy experience, for your own tests."""

import numpy as np

from trajectory_tools.schema.arguments import whole_number
from trajectory_tools.schema.rows import FIRST, LAST, MID
from trajectory_tools.schema.specs import Array
from trajectory_tools.schema.trajectories import Trajectory

__all__ = ["dummy_trajectory"]


def dummy_trajectory(
    batch_size: int = 2,
    length: int = 5,
    observation_size: int = 4,
    *,
    action_size: int = 1,
    num_actions: int | None = None,
    policy_info: bool = False,
    seed: int = 0,
) -> Trajectory:
    """Makes valid random experience, for testing a learner.

    Args:
        batch_size: The number of episodes. Each of them terminates.
        length: The number of rows in each, its boundary row included.
        observation_size: The number of floats in an observation.
        action_size: The number of floats in an action, each from -1 to 1.
        num_actions: Makes each action one integer below this number instead.
        policy_info: Adds what PPO stores: distribution parameters and value predictions.
        seed: Decides the values.

    Returns:
        A NumPy `Trajectory [batch_size, length]`.
    """
    batch_size, length = whole_number("batch_size", batch_size), whole_number("length", length)
    observation_size = whole_number("observation_size", observation_size)
    random = np.random.default_rng(seed)

    def floats(*shape: int) -> Array:
        return random.uniform(-1, 1, (batch_size, length, *shape)).astype(np.float32)

    step_types = np.array([FIRST, *[MID] * (length - 2), LAST, FIRST], np.int32)
    step_type = np.tile(step_types[:length], (batch_size, 1))
    next_step_type = np.tile(step_types[1 : length + 1], (batch_size, 1))
    if num_actions is None:
        action = floats(action_size)
        parameters = {"loc": floats(action_size), "scale": floats(action_size) / 4 + 0.75}
    else:
        action = random.integers(num_actions, size=(batch_size, length))
        parameters = {"logits": floats(num_actions)}
    return Trajectory(
        step_type=step_type,
        observation=floats(observation_size),
        action=action,
        policy_info={"dist_params": parameters, "value_prediction": floats()}
        if policy_info
        else (),
        next_step_type=next_step_type,
        reward=np.where(step_type == LAST, np.float32(0), floats()),
        discount=(next_step_type != LAST).astype(np.float32),
    )
