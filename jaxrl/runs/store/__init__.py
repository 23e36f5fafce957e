"""What is on the disk. Only this package knows the stored names and the format's version."""

FORMAT = 3  # of config.toml, summary.json and the checkpoints; docs/storage.md describes it
