"""Limits of collecting: the policies alone, and the environment alone."""

import itertools

import numpy as np
import tensorflow as tf

from benchmarks import arena, particles
from benchmarks.work import Work, rate


def policy_call(copies: int) -> Work:
    env = arena.FreeEnvironment(copies)
    policies = arena.dqn_policies(env)
    first = tf.nest.map_structure(tf.constant, env.reset())

    @tf.function(jit_compile=True)
    def act(*observations):
        observation = dict(zip(env.agents, observations, strict=True))
        steps = arena.by_agent(first._replace(observation=observation))
        return tf.stack([policies[agent].action(step).action for agent, step in steps.items()])

    inputs = list(first.observation.values())
    call = act.get_concrete_function(*inputs)
    return Work(rate(lambda: call(*inputs).numpy()))


def spread(copies: int) -> Work:
    envs = [particles.make() for _ in range(copies)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    agents = envs[0].possible_agents
    draws = np.random.default_rng(0).integers(5, size=(1000, len(agents))).tolist()
    actions = itertools.cycle([dict(zip(agents, draw, strict=True)) for draw in draws])

    def tick() -> None:
        for env in envs:
            env.step(next(actions))
            if not env.agents:
                env.reset()

    return Work(rate(tick, copies))
