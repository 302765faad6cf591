"""Reverse-mode differentiation: the chain rule, applied to a graph from its end to its start."""
