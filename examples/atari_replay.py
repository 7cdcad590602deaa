"""Atari replay for a stock TF-Agents DQN: stacked frames, three-step returns and priorities.

Each frame is stored once, compressed, and the stacks are made when sampling. This shows how the
parts fit together. Learning Pong takes millions of frames.

    pip install ale-py
    python examples/atari_replay.py --updates 1000
"""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import gymnasium
import numpy as np
import tensorflow as tf

import trajectory_tools as tt
from trajectory_tools import collectors, datasets

# trajectory_tools comes first: it points TF-Agents at the Keras that it needs.
from tf_agents import agents, networks, specs  # isort: skip

GAMMA, N_STEP, HISTORY, BATCH_SIZE = 0.99, 3, 4, 32
WARM_UP_STEPS, STEPS_AN_UPDATE = 400, 4


def pong():
    env = gymnasium.make("ale_py:ALE/Pong-v5", obs_type="grayscale")
    court = gymnasium.spaces.Box(0, 255, (80, 80), np.uint8)
    return gymnasium.wrappers.TransformObservation(env, lambda frame: frame[34:194:2, ::2], court)


def make_agent(env):
    """Returns a DQN and its network. They see stacks, where the environment gives single frames."""
    frame = env.observation_spec()
    stack = specs.BoundedTensorSpec(
        (*frame.shape, HISTORY), frame.dtype, frame.minimum, frame.maximum
    )
    network = networks.q_network.QNetwork(
        stack,
        env.action_spec(),
        preprocessing_layers=tf.keras.layers.Rescaling(1 / 255),
        conv_layer_params=[(16, 8, 4), (32, 4, 2)],
        fc_layer_params=[128],
    )
    agent = agents.DqnAgent(
        env.time_step_spec()._replace(observation=stack),
        env.action_spec(),
        network,
        tf.keras.optimizers.Adam(1e-4),
        gamma=GAMMA,
        target_update_period=250,
    )
    agent.initialize()
    return agent, network


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--updates", type=int, default=1000)
    options = parser.parse_args()

    env = collectors.make_env(pong, num_envs=2)
    agent, network = make_agent(env)
    greedy = collectors.Critic(network, history=HISTORY, join_channels=True)
    policy = collectors.EpsilonGreedy(greedy, collectors.Linear(1.0, 0.1, steps=5000))
    buffers = tt.AgentBuffers(100_000, priorities=tt.Prioritized(0.6, 0.4), compress=True)
    driver = collectors.MultiAgentDriver(env, policy, buffers)
    driver.run(steps=WARM_UP_STEPS)

    buffer = buffers["agent"]
    view = tt.Transitions(N_STEP, GAMMA, history=HISTORY, join_channels=True)
    batches = iter(datasets.sample(buffer, view, BATCH_SIZE))

    @tf.function
    def update():
        items, info = next(batches)
        loss = agent.train(items, weights=info.weights)
        buffer.update_priorities(info.ids, tf.abs(loss.extra.td_error) + 1e-3)

    for number in range(options.updates):
        driver.run(steps=STEPS_AN_UPDATE)
        buffer.priorities.beta = 0.4 + 0.6 * number / options.updates
        update()

    items, info = buffer.sample(view, 256)
    print(f"{int(agent.train_step_counter)} updates from {len(buffer)} stored frames")
    print(f"a stack has the shape {items.time_step.observation.shape[1:]}")
    print(f"the least importance weight is {info.weights.min():.3f}")


if __name__ == "__main__":
    main()
