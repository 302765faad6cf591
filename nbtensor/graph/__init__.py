"""The vocabulary that every other layer shares: nodes, ops, sizes, dtypes, devices and errors."""
