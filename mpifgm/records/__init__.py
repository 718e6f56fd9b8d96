"""A run's folder: the HDF5 logs, the checkpoints, and the claim that keeps other jobs out."""
