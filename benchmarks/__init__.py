"""Benchmarks of convatlas and peer libraries: `python -m benchmarks DATA_DIRECTORY`."""
