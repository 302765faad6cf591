"""`read_table`: from bytes to text, to a dialect, to a layout, to rows, to arrays."""
