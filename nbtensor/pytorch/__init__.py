"""PyTorch's models, unported: looking inside them, and training them with our compiler.

The files here import PyTorch. So a lower layer imports one only inside a function, once it has been
handed one of PyTorch's objects, and pyproject.toml lists each such import.
"""
