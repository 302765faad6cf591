"""Our own graph as JSON, for the metadata of a file."""
