"""`nbt.playground()`: its data (`samples`), its model (`experiment`) and its controls."""
