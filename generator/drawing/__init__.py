"""Renders results as pixel arrays and diagram layouts."""
