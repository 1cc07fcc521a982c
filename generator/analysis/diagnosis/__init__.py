"""Detectors of model and dataset defects. Each yields `Finding` objects."""
