"""Trains and saves a stock agent, where TF-Agents was installed with its own pins."""

import numpy as np
import tensorflow as tf
from tf_agents.agents.dqn import dqn_agent
from tf_agents.networks import q_network
from tf_agents.policies import policy_saver

import trajectory_tools as tt
from trajectory_tools import collectors, datasets

assert "site-packages" in tt.__file__

env = collectors.make_env("CartPole-v1", num_envs=4)
step, action = env.time_step_spec(), env.action_spec()
network = q_network.QNetwork(step.observation, action)
agent = dqn_agent.DqnAgent(step, action, network, tf.keras.optimizers.Adam())
buffers = tt.AgentBuffers()
collectors.MultiAgentDriver(env, agent.collect_policy, buffers).run(episodes=8)
tt.export(buffers, "rlds", format="rlds")

items, _ = next(iter(datasets.sample("rlds", tt.Transitions(), 32)))
assert np.isfinite(agent.train(items).loss)
policy_saver.PolicySaver(agent.policy).save("policy")
