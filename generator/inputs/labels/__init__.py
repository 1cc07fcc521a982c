"""Reads labels and class names, and matches them to a model's outputs."""
