"""A coordinator that sites dial in to. They come and go, and are trusted with no more than their training."""
