"""Injects faults into real datasets and models, to measure how many the diagnosis detects."""
