"""What differs between the oldest and the newest libraries that the tests run on."""

import keras
import pytest

HAS_KERAS_3 = not keras.__version__.startswith("2.")
needs_keras_3 = pytest.mark.skipif(not HAS_KERAS_3, reason="TensorFlow 2.15 has Keras 2")

if HAS_KERAS_3:
    import tf_keras

    ops = keras.ops
else:
    tf_keras, ops = keras, keras.backend
