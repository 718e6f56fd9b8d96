"""Small training loops of many kinds, each trained by mpifgm and by DDP's arithmetic. `__main__.py` runs them."""
