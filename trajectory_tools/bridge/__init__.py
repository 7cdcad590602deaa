"""The way between NumPy and TensorFlow: tf.data, ops in `tf.function`, and private names."""
