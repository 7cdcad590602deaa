"""`Environment`: what `make_env` returns."""

from collections.abc import Hashable
from typing import Any, Self

import numpy as np

from trajectory_tools.collectors.envs.steps import AgentSpec, Copies
from trajectory_tools.schema.rows import JOINT
from trajectory_tools.schema.specs import Spec

STEP_TYPE, REWARD = Spec((), np.dtype(np.int32)), Spec((), np.dtype(np.float32))
DISCOUNT = Spec((), np.dtype(np.float32), np.float32(0), np.float32(1))


class Environment:
    """Copies of an environment, with TF-Agents' specs for each agent.

    Masks and some spaces show only after a reset, so asking for agents or specs before a driver
    has started resets the copies once.
    """

    def __init__(self, copies: Copies, origin: tuple[Any, int, int]) -> None:
        self.copies, self.origin = copies, origin
        self.user: object = None  # Whoever reset it last.

    @property
    def num_envs(self) -> int:
        return self.copies.size

    @property
    def agents(self) -> list[Hashable]:
        """Those known so far. A lone agent is named "agent"."""
        if not self.copies.specs:
            self.copies.reset(0)
        return [agent for agent in self.copies.specs if agent is not JOINT]

    def spec(self, agent: Hashable = None) -> AgentSpec:
        agents = self.agents
        if agent is None and len(agents) == 1:
            (agent,) = agents
        if agent not in agents:
            raise KeyError(f"expected one of the agents {agents}, found {agent!r}")
        return self.copies.specs[agent]

    def observation_spec(self, agent: Hashable = None) -> Any:
        return self.time_step_spec(agent).observation

    def time_step_spec(self, agent: Hashable = None) -> Any:
        # Workers import this module, and not TensorFlow.
        from trajectory_tools.bridge.tensors import tensor_specs
        from trajectory_tools.schema import trajectories

        observation = self.spec(agent).observation.spec
        return tensor_specs(trajectories.TimeStep(STEP_TYPE, REWARD, DISCOUNT, observation))

    def action_spec(self, agent: Hashable = None) -> Any:
        from trajectory_tools.bridge.tensors import tensor_specs

        return tensor_specs(self.spec(agent).action.spec)

    def close(self) -> None:
        self.user = None
        self.copies.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Environment: {self.num_envs} copies>"
