"""Loads a model from a file, name or object, and converts it to a flat graph."""
