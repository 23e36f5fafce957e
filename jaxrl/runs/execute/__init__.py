"""Training in chunks, with the host's work between them."""
