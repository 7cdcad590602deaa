"""Collects, windows, exports, reads back and feeds Keras 3, in a plain installation."""

import importlib.util
import sys

import keras
import numpy as np

import trajectory_tools as tt
from trajectory_tools import collectors, datasets

assert importlib.util.find_spec("tf_agents") is None
assert importlib.util.find_spec("datasets") is None
assert "site-packages" in tt.__file__

model = keras.Sequential([keras.Input((3, 4)), keras.layers.Flatten(), keras.layers.Dense(2)])
buffers = tt.AgentBuffers()
with collectors.make_env("CartPole-v1", num_envs=4, workers=2) as env:
    collectors.MultiAgentDriver(env, collectors.Actor(model, history=3), buffers).run(steps=400)
tt.export(buffers, sys.argv[1])
assert tt.check(sys.argv[1]) == []

((stored, _),), ((read, _),) = (
    datasets.single_pass(source, tt.Windows(3), 1000) for source in (buffers, sys.argv[1])
)
assert read.observation.shape == (400, 3, 4)
np.testing.assert_array_equal(read.observation, stored.observation)

windows = datasets.rows(sys.argv[1]).batch(3, drop_remainder=True).map(datasets.filter_episodes)
examples = windows.batch(16).map(lambda window: (window.observation, window.action[:, -1]))
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
assert np.isfinite(model.fit(examples, verbose=0, shuffle=False).history["loss"]).all()
