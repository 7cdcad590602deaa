"""`Pool`: a policy drawn for each episode."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from trajectory_tools.collectors.envs.steps import ACTING, AgentSpec
from trajectory_tools.collectors.policies.binding import PolicyLike
from trajectory_tools.collectors.policies.bound import BoundPolicy, Policy
from trajectory_tools.collectors.policies.contents import is_variable
from trajectory_tools.schema.specs import Array

_NO_EPISODE = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Pool(Policy):
    """A policy that draws one of several for each episode, as self-play needs.

    The index is stored as `policy_info["pool_index"]`. Agents that share a pool share its draw. To
    change a pool, give `MultiAgentDriver.set_policy` a new one.

    Args:
        policies: The policies to draw from. Put any exploration around each, and not around the
            pool.
        weights: A number from 0 up for each policy. By default all are equally likely.
    """

    policies: Sequence[PolicyLike]
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "policies", tuple(self.policies))
        if not self.policies or any(isinstance(policy, Pool) for policy in self.policies):
            raise ValueError("a Pool needs at least one policy, and none may be a Pool")
        if is_variable(self.weights):
            raise ValueError(
                "a Pool's weights are fixed. Pass numbers, and a new Pool to change them."
            )
        if self.weights is not None:
            weights = np.array(self.weights, float)
            is_valid = np.isfinite(weights).all() and (weights >= 0).all() and weights.any()
            if weights.shape != (len(self.policies),) or not is_valid:
                raise ValueError(
                    f"expected {len(self.policies)} weights, none negative and not all zero, "
                    f"found {self.weights}"
                )
            object.__setattr__(self, "weights", tuple(weights.tolist()))

    def bind(self, spec: AgentSpec, size: int, random: np.random.Generator) -> BoundPolicy:
        raise ValueError("a Pool goes outermost. Put the exploration around each of its policies.")


class Draws:
    """Which of a pool's policies plays in each copy."""

    def __init__(self, pool: Pool, copies: int, random: np.random.Generator) -> None:
        self._random, self._count = random, len(pool.policies)
        self._chances = None if pool.weights is None else np.divide(pool.weights, sum(pool.weights))
        self._episodes = np.full(copies, _NO_EPISODE)
        self._indices = np.zeros(copies, np.int32)

    def restart(self) -> None:
        self._episodes[:] = _NO_EPISODE

    def indices(self, records: Array) -> Array:
        is_new = (records["status"] == ACTING) & (records["episode"] != self._episodes)
        if count := int(is_new.sum()):
            self._episodes[is_new] = records["episode"][is_new]
            self._indices[is_new] = self._random.choice(self._count, count, p=self._chances)
        return self._indices.copy()
