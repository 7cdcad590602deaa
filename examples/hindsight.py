"""Hindsight replay on bit flipping, against the same DQN without it.

The agent must turn one random string of bits into another, and is paid only when it has. By chance
that hardly ever happens. The two runs differ in one argument of their view.
"""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import gymnasium
import keras
import numpy as np
import tensorflow as tf

import trajectory_tools as tt
from trajectory_tools import collectors, datasets

GAMMA, BATCH_SIZE, STEPS_A_ROUND, UPDATES_A_ROUND = 0.9, 256, 512, 40


def reward(achieved, desired):
    return (achieved == desired).all(axis=-1) - 1.0


class BitFlipping(gymnasium.Env):
    """Each action flips one bit, but for the last, which waits. Only time ends an episode."""

    def __init__(self, bits):
        string = gymnasium.spaces.Box(0, 1, (bits,))
        self.observation_space = gymnasium.spaces.Dict(achieved_goal=string, desired_goal=string)
        self.action_space, self.bits = gymnasium.spaces.Discrete(bits + 1), bits

    def observe(self):
        return {"achieved_goal": self.state, "desired_goal": self.goal}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = np.float32(self.np_random.integers(2, size=(2, self.bits)))
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.state = np.float32(self.state != (np.arange(self.bits) == action))
        self.time += 1
        return self.observe(), reward(self.state, self.goal), False, self.time == self.bits, {}


def q_network(bits):
    inputs = {name: keras.Input((bits,), name=name) for name in ("achieved_goal", "desired_goal")}
    hidden = keras.layers.Dense(256, "relu")(keras.layers.concatenate(list(inputs.values())))
    return keras.Model(inputs, keras.layers.Dense(bits + 1)(hidden))


def train(view, bits, rounds):
    """Returns the share of fresh episodes in which the greedy policy reaches its goal."""
    keras.utils.set_random_seed(0)
    online, target, optimizer = q_network(bits), q_network(bits), keras.optimizers.Adam(3e-3)
    env = collectors.make_env(lambda: BitFlipping(bits), num_envs=16)
    buffers, critic = tt.AgentBuffers(seed=0), collectors.Critic(online)
    driver = collectors.MultiAgentDriver(
        env, collectors.EpsilonGreedy(critic, 0.2), buffers, seed=0
    )
    batches = iter(datasets.sample(buffers["agent"], view, BATCH_SIZE, seed=0))

    @tf.function(jit_compile=True)
    def update(transition):
        before, taken, after = transition
        best = tf.reduce_max(target(after.observation), axis=1)
        wanted = tf.minimum(after.reward + GAMMA * after.discount * best, 0)
        with tf.GradientTape() as tape:
            values = tf.gather(online(before.observation), taken.action, batch_dims=1)
            loss = tf.reduce_mean(tf.square(values - wanted))
        weights = online.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    for _ in range(rounds):
        driver.run(steps=STEPS_A_ROUND, progress=False)
        target.set_weights(online.get_weights())
        for _ in range(UPDATES_A_ROUND):
            update(next(batches)[0])

    fresh = collectors.make_env(lambda: BitFlipping(bits), num_envs=16)
    result = collectors.MultiAgentDriver(fresh, critic, seed=1000).run(episodes=200, progress=False)
    return np.mean(np.asarray(result.returns["agent"]) > -bits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=150)
    options = parser.parse_args()
    views = {"plain": tt.Transitions(), "hindsight": tt.Transitions(goal=tt.Hindsight(reward))}
    for name, view in views.items():
        print(f"{name}: {train(view, options.bits, options.rounds):.0%} of goals reached")


if __name__ == "__main__":
    main()
