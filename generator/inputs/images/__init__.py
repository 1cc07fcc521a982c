"""Finds, decodes and resizes images."""
