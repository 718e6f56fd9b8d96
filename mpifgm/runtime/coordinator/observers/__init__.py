"""The parts of rank 0 that only watch: logs, alerts and status. They read the run's state, and change none of it."""
