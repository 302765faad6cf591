"""`Session(graph, cluster=client)`: one graph, run in parts on the workers that it names."""
