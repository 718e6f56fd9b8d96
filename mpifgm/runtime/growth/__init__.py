"""Models that gain values during a run. Each file has both ranks' sides of one kind."""
