"""From a graph to a plan: statements, kernels, vectors, memory and threads."""
