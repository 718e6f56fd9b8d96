"""Named segments of model state, and the codec that makes their differences small."""
