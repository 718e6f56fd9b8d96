"""Models, how they train, and how their state is measured and exchanged."""
