"""Comparison of two models on one dataset: predictions, filters and findings."""
