"""Every kind of environment, behind one interface. Imports no TensorFlow."""
