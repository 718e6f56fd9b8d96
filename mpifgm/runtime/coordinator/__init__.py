"""Rank 0's side of a run. `run.py` is the place to start reading."""
