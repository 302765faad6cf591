"""Notes that a few nodes together are one layer, which ONNX has an op for.

A layer such as `interpolate` is written in simple ops, and so needs no rules of its own. Another
runtime is quicker with its one op for the whole, and the file is easier to read.
"""

from collections.abc import Callable
from weakref import WeakKeyDictionary

from nbtensor.graph.node import Node
from nbtensor.graph.op import Value

# For a layer's last node: a rule such as `Op.onnx`, and the inputs of the layer.
AS_ONE_OP: WeakKeyDictionary[Node, tuple[Callable[..., Value], tuple[Node, ...]]]
AS_ONE_OP = WeakKeyDictionary()
