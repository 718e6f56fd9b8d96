"""The built-in networks, a file each, and how a config becomes a network and its optimiser."""
