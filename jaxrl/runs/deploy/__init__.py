"""A trained agent outside training: as an object to call, and as a file to ship."""
