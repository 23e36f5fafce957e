"""Trains in chunks of compiled updates, with logging and checkpoints between the chunks."""
