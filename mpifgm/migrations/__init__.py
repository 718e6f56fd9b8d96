"""Bringing what earlier releases stored up to date, as it is loaded. No other code asks which format a run is in."""
