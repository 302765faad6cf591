"""`read_table`: from a source to a layout, cells, columns of a kind, and arrays."""
