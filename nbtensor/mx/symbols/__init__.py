"""MXNet's `-symbol.json` files: a model as a list of operator calls.

`files.py` reads and writes them, `engine.py` says what each operator's name means, and `tracing.py`
gets the list from a `HybridBlock`. None of this is `mx.sym`, which is left out.
"""
