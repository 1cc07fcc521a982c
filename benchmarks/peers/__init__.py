"""Peer libraries, each run in its own process and virtual environment.

A `with_*` module defines jobs, named `prepare_*`. A job takes picklable arguments, does its setup
and returns the function to time. `inputs` are preprocessed, as [image, row, column, channel].
"""
