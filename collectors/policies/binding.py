"""From whatever was given as a policy to a `BoundPolicy`."""

from typing import TypeAlias

import numpy as np

from trajectory_tools.collectors.envs.steps import AgentSpec
from trajectory_tools.collectors.policies import stock
from trajectory_tools.collectors.policies.actor import Actor
from trajectory_tools.collectors.policies.bound import BoundPolicy, Policy
from trajectory_tools.collectors.policies.calling import Model
from trajectory_tools.collectors.policies.uniform import BoundRandomPolicy

PolicyLike: TypeAlias = Policy | stock.StockPolicy | Model | None
"""One of ours, one of TF-Agents', a model or a function, or None for random actions."""


def bind(
    policy: PolicyLike, spec: AgentSpec, size: int, random: np.random.Generator
) -> BoundPolicy:
    if policy is None:
        return BoundRandomPolicy(spec, size, random)
    if isinstance(policy, Policy):
        return policy.bind(spec, size, random)
    if stock.is_stock(policy):
        return stock.bind(policy, spec, size, random)
    if hasattr(policy, "collect_policy"):
        raise TypeError("expected a policy, found an agent. Pass its collect_policy or its policy.")
    if isinstance(policy, list | tuple):
        raise TypeError("expected a policy, found a list. Give a dict by agent, or a Pool.")
    if not callable(policy):
        raise TypeError(
            f"expected a policy, or None for random actions, found {policy!r}. The driver's "
            "arguments are the environment, the policies and the buffers, in that order."
        )
    # Bare outputs may be logits or Q-values. The highest is the best of either.
    return Actor(policy, sample=False).bind(spec, size, random)
