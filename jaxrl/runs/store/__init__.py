"""Reads and writes run folders. Only this package knows the names of files and stored arrays."""
