"""What an expert would write with TensorFlow, NumPy and the standard library alone."""
