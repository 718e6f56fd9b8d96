"""Named segments of model state, and the codecs that make their differences small."""
