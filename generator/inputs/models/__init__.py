"""Locates and inspects models without importing TensorFlow."""
