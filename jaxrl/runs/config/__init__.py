"""What to run: settings from their layers, the runs of a sweep, and this machine's choices."""

FORMAT = 3  # of config.toml, summary.json and the checkpoints; docs/storage.md describes it
