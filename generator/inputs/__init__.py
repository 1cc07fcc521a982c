"""Reads user inputs: images, labels, class names and model files."""
