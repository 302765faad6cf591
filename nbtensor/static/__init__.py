"""Define first, run later: `Graph` and `Session`."""
