"""A network's graph and receptive fields, as plain data that needs no TensorFlow."""
