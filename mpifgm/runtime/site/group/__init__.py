"""The ranks inside one site. The first speaks for the site, and the others follow it. Start at `meetings.py`."""
