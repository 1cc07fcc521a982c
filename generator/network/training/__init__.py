"""Trains the six-layer network."""
