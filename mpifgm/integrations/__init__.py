"""Callbacks that make a site of a training framework's loop. Each needs its own extra."""
