"""From a Python function to its graph, with what it takes to know that the graph still holds."""
