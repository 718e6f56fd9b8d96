"""The ranks inside one site. The first speaks for the site, and the other members follow it. Start at `leader.py`."""
