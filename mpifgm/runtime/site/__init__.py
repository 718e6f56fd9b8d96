"""A site's side of a run. `runner.py` is the place to start reading."""
