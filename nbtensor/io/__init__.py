"""Files. Reading one never runs code, and writing one never leaves half of it."""
