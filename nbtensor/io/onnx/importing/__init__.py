"""Importing ONNX models that other tools made: each ONNX node becomes some of our own.

`model.py` is the way in. `walking.py` goes through the nodes, and `rules.py` holds the table that
the files named after families of ops fill.
"""

from nbtensor.io.onnx.importing.model import import_model

__all__ = ["import_model"]
