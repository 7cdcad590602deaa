"""`Environment`: what `make_env` returns."""

import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Self

import numpy as np

from trajectory_tools.collectors.envs.steps import AgentSpec, Copies
from trajectory_tools.schema.rows import JOINT
from trajectory_tools.schema.specs import Spec, SpecNest

if TYPE_CHECKING:
    from trajectory_tools.schema.trajectories import TimeStep

STEP_TYPE, REWARD = Spec((), np.dtype(np.int32)), Spec((), np.dtype(np.float32))
DISCOUNT = Spec((), np.dtype(np.float32), np.float32(0), np.float32(1))


class Environment:
    """Copies of an environment, with TF-Agents' specs for each agent. `make_env` makes one.

    A driver steps it. Masks and some spaces show only after a reset, so asking for agents or specs
    before a driver has started resets the copies once. It is a context manager.
    """

    def __init__(self, make_copies: Callable[..., Copies]) -> None:
        self.make_copies = make_copies  # Ray actors call it to make their own.
        self.copies = make_copies()
        self._claimant: object = None

    @property
    def num_envs(self) -> int:
        """The number of copies."""
        return self.copies.size

    @property
    def agents(self) -> list[Hashable]:
        """The names of the agents that are known so far. A lone agent is named "agent"."""
        return [agent for agent in self._specs() if agent is not JOINT]

    def spec(self, agent: Hashable = None) -> AgentSpec:
        if agent is None and len(self.agents) == 1:
            (agent,) = self.agents
        if agent is JOINT or agent not in self._specs():
            raise KeyError(f"expected one of the agents {self.agents}, found {agent!r}")
        return self.copies.specs[agent]

    def _specs(self) -> dict[Hashable, AgentSpec]:
        if not self.copies.specs:
            self.copies.reset(range(self.copies.size))
        return self.copies.specs

    def observation_spec(self, agent: Hashable = None) -> SpecNest:
        """Returns the tensor specs of one observation, after any wrappers.

        Args:
            agent: The agent's name. It may be left out if there is only one.
        """
        return _tensor_specs(self.spec(agent).observation.spec)

    def action_spec(self, agent: Hashable = None) -> SpecNest:
        """Returns the tensor specs of one action, after any wrappers.

        Args:
            agent: The agent's name. It may be left out if there is only one.
        """
        return _tensor_specs(self.spec(agent).action.spec)

    def time_step_spec(self, agent: Hashable = None) -> "TimeStep":
        """Returns the `TimeStep` of tensor specs that a TF-Agents agent is built with.

        Args:
            agent: The agent's name. It may be left out if there is only one.
        """
        from trajectory_tools.schema.trajectories import TimeStep  # Loads TensorFlow.

        specs = STEP_TYPE, REWARD, DISCOUNT, self.spec(agent).observation.spec
        return TimeStep._make(map(_tensor_specs, specs))

    def twin(self) -> "Environment":
        """As many copies again, which share no environment object with these."""
        return Environment(functools.partial(self.make_copies, in_use=self.copies.local_envs()))

    def check_stand_in(self, other: "Environment") -> None:
        """Refuses copies that the policies of these cannot be evaluated in."""
        in_use = {id(env) for env in self.copies.local_envs()}
        if other is self or any(id(env) in in_use for env in other.copies.local_envs()):
            raise ValueError(
                "evaluating in the driver's own env would cut its episodes. Omit env=."
            )
        for agent in set(self.agents) & set(other.agents):
            ours, theirs = self.copies.specs[agent], other.copies.specs[agent]
            for part in ("observation", "action"):
                if difference := getattr(ours, part).difference(getattr(theirs, part)):
                    raise ValueError(
                        f"agent {agent!r} has another {part} in this env: {difference}"
                    )

    def sync_twin(self, twin: "Environment") -> None:
        """Gives a twin the running statistics of these copies' normalising wrappers, frozen."""
        twin.copies.freeze_statistics(self.copies.statistics())

    def request_reset(self) -> None:
        """Makes the next driver to use it start new episodes, and cut those that it has open."""
        self._claimant = None

    def claim(self, claimant: object) -> None:
        """Notes whose episodes the copies are in."""
        self._claimant = claimant

    def is_claimed_by(self, claimant: object) -> bool:
        return self._claimant is claimant

    def close(self) -> None:
        """Closes every copy, and ends any worker processes."""
        self.request_reset()
        self.copies.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Environment: {self.num_envs} copies>"


def _tensor_specs(specs: SpecNest) -> SpecNest:
    # Workers import this module, and not TensorFlow.
    from trajectory_tools.bridge.tensors import tensor_specs

    converted: SpecNest = tensor_specs(specs)
    return converted
