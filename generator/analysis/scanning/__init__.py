"""A single batched pass over a dataset, which caches one fixed-size record per image."""
