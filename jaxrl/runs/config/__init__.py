"""What to run: settings from their layers, the runs of a sweep, and this machine's choices."""
