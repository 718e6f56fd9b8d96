"""What runs the ranks' generators: a rank under MPI, the simulator, and the launcher."""
