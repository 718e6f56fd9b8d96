"""Where examples come from, how they are shared among sites, and how they change."""
