"""A site's side of a run. `turns.py` is the place to start reading."""
