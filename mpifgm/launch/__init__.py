"""`mpifgm launch`: an unchanged script for torchrun, with sites in place of its ranks."""
