"""`read_table`: from text to a dialect, a layout, cells, columns of a kind, and arrays."""
