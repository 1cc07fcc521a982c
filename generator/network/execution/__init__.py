"""The TensorFlow backend, and the execution of its graph."""
