"""The explorer in a notebook: `show_graph`, `%%graph`, and the picture of a static graph."""
