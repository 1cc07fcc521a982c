"""Writes a study's results as report.json, images, Markdown and HTML."""
