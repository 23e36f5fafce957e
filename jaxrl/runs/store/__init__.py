"""What is on the disk. Only this package knows the names of files and of stored arrays."""
