"""Decides what to run: the settings, the runs of a sweep, and the choices for this machine."""

FORMAT = 3  # the version of config.toml, summary.json and the checkpoints; see docs/runs.md
