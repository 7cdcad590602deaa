"""A policy learns from files to steer a sliding puck to any goal, eight actions at a time.

The recordings do not say where the demonstrator was heading. Each episode's final position serves
as its goal, and two observations show the puck's speed.
"""

import argparse
import os
import tempfile

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import gymnasium
import keras
import numpy as np

import trajectory_tools as tt
from trajectory_tools import collectors, datasets

HISTORY, HORIZON, EPISODE, NEAR = 2, 8, 32, 0.1


class Puck(gymnasium.Env):
    """The speed and the target are for the demonstrator, and the learner sees only the position."""

    action_space = gymnasium.spaces.Box(-1, 1, (2,))
    observation_space = gymnasium.spaces.Dict(
        dict.fromkeys(["position", "speed", "target"], gymnasium.spaces.Box(-9, 9, (2,)))
    )

    def observe(self):
        return {"position": self.position, "speed": self.speed, "target": self.target}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.target = np.float32(self.np_random.uniform(-1, 1, (2, 2)))
        self.speed, self.time = np.zeros(2, np.float32), 0
        return self.observe(), {}

    def step(self, action):
        self.speed = 0.8 * self.speed + 0.05 * np.float32(action).clip(-1, 1)
        self.position, self.time = self.position + self.speed, self.time + 1
        is_near = np.linalg.norm(self.position - self.target) < NEAR
        return self.observe(), float(is_near), False, self.time == EPISODE, {}


def demonstrator(seen):
    return (1.5 * (seen["target"] - seen["position"]) - 5 * seen["speed"]).clip(-1, 1)


def record(folder, episodes):
    with tt.TFRecordWriter(folder) as writer:
        policy = collectors.GaussianNoise(demonstrator, 0.05)
        driver = collectors.MultiAgentDriver(
            collectors.make_env(Puck, 16), policy, None, [writer], 0
        )
        driver.run(episodes=episodes, progress=False)


def new_model():
    history, goal = keras.Input((HISTORY, 2)), keras.Input((2,))
    speed = 10 * (history[:, -1] - history[:, -2])
    hidden = keras.layers.concatenate([goal - history[:, -1], speed])
    for _ in range(2):
        hidden = keras.layers.Dense(128, "relu")(hidden)
    actions = keras.layers.Reshape((HORIZON, 2))(keras.layers.Dense(HORIZON * 2)(hidden))
    return keras.Model((history, goal), actions)


def train(model, folder, steps):
    def example(chunk, info):
        inputs = chunk.observation["position"], info.goal["position"]
        return inputs, chunk.action, chunk.horizon_mask  # Padding gets no weight.

    view = tt.Chunks(HISTORY, HORIZON, fields=["position"], goal=tt.Goal("final"))
    examples = datasets.sample(folder, view, batch_size=256, seed=0).map(example)
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(3e-3, steps)), "mse")
    model.fit(examples, steps_per_epoch=steps, shuffle=False, verbose=0)


def success(model, episodes=100):
    """Carries out each chunk in full before it asks for the next."""
    envs = gymnasium.vector.SyncVectorEnv([Puck] * episodes)
    seen, _ = envs.reset(seed=1000)
    history = [seen["position"]] * HISTORY
    for _ in range(EPISODE // HORIZON):
        chunks = model.predict_on_batch((np.stack(history[-HISTORY:], axis=1), seen["target"]))
        for actions in chunks.swapaxes(0, 1):
            seen, is_near, *_ = envs.step(actions)
            history.append(seen["position"])
    return is_near.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1000, help="to record")
    parser.add_argument("--steps", type=int, default=3000, help="of training")
    options = parser.parse_args()
    keras.utils.set_random_seed(0)
    model = new_model()
    print(f"untrained: {success(model):.0%} of goals reached")
    with tempfile.TemporaryDirectory() as folder:
        record(folder, options.episodes)
        train(model, folder, options.steps)
    print(f"trained: {success(model):.0%} of goals reached")


if __name__ == "__main__":
    main()
