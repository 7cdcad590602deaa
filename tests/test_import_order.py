import os
import subprocess
import sys

import pytest

from tests.versions import needs_keras_3

pytestmark = pytest.mark.slow

BUILD = """
from tf_agents.networks import q_rnn_network
import tensorflow as tf, trajectory_tools as tt, tf_agents
assert tt.Trajectory is tf_agents.trajectories.Trajectory
action = tf_agents.specs.BoundedTensorSpec([], tf.int64, 0, 1)
network = q_rnn_network.QRnnNetwork(tf.TensorSpec([3]), action, lstm_size=(4,))
network.create_variables()
assert network.trainable_variables
"""


def run(code):
    plain = {key: value for key, value in os.environ.items() if key != "TF_USE_LEGACY_KERAS"}
    return subprocess.run([sys.executable, "-c", code], env=plain, capture_output=True, text=True)


@pytest.mark.parametrize("order", ["tensorflow, trajectory_tools", "trajectory_tools, tensorflow"])
def test_tf_agents_works_in_either_order(order):
    done = run(f"import {order}\n{BUILD}")
    assert done.returncode == 0, done.stderr


@needs_keras_3
def test_keras_3_already_in_use_fails_at_once_with_the_fix():
    done = run("import tensorflow as tf; tf.keras.layers; import trajectory_tools")
    assert "import trajectory_tools first" in done.stderr
