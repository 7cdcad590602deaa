"""An environment that costs nothing, and the DQN policies that act in it."""

from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf
from tf_agents.agents.dqn.dqn_agent import DqnAgent
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.networks.q_network import QNetwork
from tf_agents.specs import ArraySpec, BoundedArraySpec, tensor_spec
from tf_agents.trajectories import time_step as ts

from benchmarks import data, tick_tables
from benchmarks.work import Delivery, Work, rate

LANE_CAPACITY = 250
EPSILON = 0.1
OBSERVATION = ArraySpec(data.SMALL.shape, np.float32)
ACTION = BoundedArraySpec((), np.int64, 0, 4)


class FreeEnvironment(PyEnvironment):
    """Replays one prebuilt episode in every copy, and counts its ticks."""

    def __init__(self, copies: int, agents: int = 4) -> None:
        super().__init__()
        self.agents = [f"agent_{index:02}" for index in range(agents)]
        self.ticks = 0
        self._copies = copies
        self._position = 0
        random = np.random.default_rng(0)
        shape = (copies, *OBSERVATION.shape)
        self._episode = [
            ts.TimeStep(
                step_type=np.full(copies, kind, np.int32),
                reward=np.full((copies, agents), kind != data.FIRST, np.float32),
                discount=np.full(copies, kind != data.LAST, np.float32),
                observation={agent: random.random(shape, np.float32) for agent in self.agents},
            )
            for kind in data.STEP_TYPES
        ]

    @property
    def batched(self) -> bool:
        return True

    @property
    def batch_size(self) -> int:
        return self._copies

    def observation_spec(self):
        return dict.fromkeys(self.agents, OBSERVATION)

    def action_spec(self):
        return dict.fromkeys(self.agents, ACTION)

    def reward_spec(self):
        return ArraySpec((len(self.agents),), np.float32)

    def _reset(self) -> ts.TimeStep:
        self.ticks += 1
        self._position = 0
        return self._episode[0]

    def _step(self, action) -> ts.TimeStep:
        self.ticks += 1
        self._position = (self._position + 1) % data.EPISODE_ROWS
        return self._episode[self._position]


def fill(table: np.ndarray, step: ts.TimeStep) -> None:
    table[..., tick_tables.STEP_TYPE] = step.step_type[:, None]
    table[..., tick_tables.REWARD] = step.reward
    table[..., tick_tables.DISCOUNT] = step.discount[:, None]
    for index, observation in enumerate(step.observation.values()):
        table[:, index, tick_tables.OBSERVATION] = observation


def time_steps(table: tf.Tensor) -> list[ts.TimeStep]:
    """Each agent's."""
    step_types = tf.cast(table[..., tick_tables.STEP_TYPE], tf.int32)
    columns = tick_tables.REWARD, tick_tables.DISCOUNT, tick_tables.OBSERVATION
    fields = [step_types, *(table[..., column] for column in columns)]
    return list(map(ts.TimeStep, *(tf.unstack(field, axis=1) for field in fields)))


def actions(policies: dict, table: tf.Tensor) -> tf.Tensor:
    """`[copies, agents]`."""
    pairs = zip(policies.values(), time_steps(table), strict=True)
    return tf.stack([policy.action(step).action for policy, step in pairs], axis=1)


def dqn_policies(env: FreeEnvironment) -> dict:
    """An epsilon-greedy collect policy with its own network for each agent."""
    observation, action = tensor_spec.from_spec((OBSERVATION, ACTION))
    return {
        agent: DqnAgent(
            ts.time_step_spec(observation),
            action,
            QNetwork(observation, action, fc_layer_params=(64, 64)),
            tf.keras.optimizers.Adam(),
            epsilon_greedy=EPSILON,
        ).collect_policy
        for agent in env.agents
    }


def collecting(
    env: FreeEnvironment, step: Callable[[], object], buffers: Mapping, units: int
) -> Work:
    """Counts the rows that `step` stores for each tick, then wraps the rings."""

    def rows_after(ticks: int) -> tuple[int, int]:
        while env.ticks < ticks:
            step()
        return env.ticks, sum(int(buffer.num_frames()) for buffer in buffers.values())

    ticks, rows = np.subtract(rows_after(2), rows_after(LANE_CAPACITY // 2)).tolist()
    rows_after(LANE_CAPACITY + 10)
    return Work(rate(step, units), Delivery(rows / ticks))
