"""Moving messages between ranks, in order for each pair, and counting their bytes."""
