"""What `import mpifgm` offers: a place in the run, a site in the user's loop, monitors, and trained models."""
