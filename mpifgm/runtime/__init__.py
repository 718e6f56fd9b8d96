"""One driver for MPI, the simulator and `join`. It wires together everything below it."""
