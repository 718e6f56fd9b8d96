"""Differential privacy for each of a site's examples, by Opacus's DP-SGD. It needs the `privacy` extra."""
