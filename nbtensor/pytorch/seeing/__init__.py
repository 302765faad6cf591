"""Seeing PyTorch: its calls become nodes of our graph, and so every view serves as it is.

1. `recording.py` hears of each call, such as `linear` or `+`, and lets PyTorch compute it.
2. `naming.py` says what our views call it, and `places.py` in which layer it ran.
3. `calls.py` makes it an op, whose value and gradient come from making the same call again.
4. `nodes.py` knows the node of each tensor, and takes what was not seen from PyTorch's own graph.

`probing.py` and `health.py` record a pass in this way, for `probe` and for `live`.
"""
