"""The entry points: the CLI and the Python API."""
