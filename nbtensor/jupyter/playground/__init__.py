"""The playground: its data (`samples`), its model (`experiment`) and its controls (`bench`)."""
