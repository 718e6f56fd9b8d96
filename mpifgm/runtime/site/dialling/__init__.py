"""A site that dials in: it may come late, leave early, and outlive its coordinator."""
