"""Environments, policies and the drivers that bring them together."""

from typing import TYPE_CHECKING

from trajectory_tools import _lazy

if TYPE_CHECKING:
    from trajectory_tools.collectors import wrappers
    from trajectory_tools.collectors.driver import MultiAgentDriver
    from trajectory_tools.collectors.envs.batch import Environment
    from trajectory_tools.collectors.envs.make import make_env
    from trajectory_tools.collectors.labels import Labels
    from trajectory_tools.collectors.policies.actor import Actor
    from trajectory_tools.collectors.policies.critic import Critic
    from trajectory_tools.collectors.policies.exploration import (
        Boltzmann,
        EpsilonGreedy,
        GaussianNoise,
        Linear,
        OrnsteinUhlenbeck,
    )
    from trajectory_tools.collectors.policies.parameter_noise import ParameterNoise
    from trajectory_tools.collectors.policies.pool import Pool
    from trajectory_tools.collectors.remote.driver import RayDriver
    from trajectory_tools.collectors.results import Episode, Result
    from trajectory_tools.collectors.rollouts import RolloutInfo
else:
    __getattr__ = _lazy.exports(
        __name__,
        {
            "driver": ["MultiAgentDriver"],
            "envs.make": ["make_env"],
            "envs.batch": ["Environment"],
            "policies.exploration": [
                "Boltzmann",
                "EpsilonGreedy",
                "GaussianNoise",
                "Linear",
                "OrnsteinUhlenbeck",
            ],
            "policies.actor": ["Actor"],
            "policies.critic": ["Critic"],
            "policies.pool": ["Pool"],
            "rollouts": ["RolloutInfo"],
            "policies.parameter_noise": ["ParameterNoise"],
            "labels": ["Labels"],
            "remote.driver": ["RayDriver"],
            "results": ["Episode", "Result"],
            "wrappers": ["wrappers"],
        },
    )

__all__ = [
    "Actor",
    "Boltzmann",
    "Critic",
    "Environment",
    "Episode",
    "EpsilonGreedy",
    "GaussianNoise",
    "Labels",
    "Linear",
    "MultiAgentDriver",
    "OrnsteinUhlenbeck",
    "ParameterNoise",
    "Pool",
    "RayDriver",
    "Result",
    "RolloutInfo",
    "make_env",
    "wrappers",
]


def __dir__() -> list[str]:
    return __all__
