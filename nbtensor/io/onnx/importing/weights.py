"""Which of a file's initialisers are variables, and which of those are trained.

ONNX does not say. It is told from an initialiser's dtype, its size, and the op that reads it.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.tensor import Tensor, symbolic
from nbtensor.graph.definition import Role, Variable
from nbtensor.graph.dtypes import DType, uint64
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.sizes import Shape
from nbtensor.io.onnx.importing.folding import Folder, as_constant
from nbtensor.ops.random import random_key, uniform
from nbtensor.ops.sources import assign, input_

Use = Literal["parameter", "buffer", "constant"]

_HUGE = 1e30  # only a mask holds such numbers
_STATISTICS = {("BatchNormalization", 3), ("BatchNormalization", 4)}
# The inputs that are settings, by their positions.
_SETTINGS = {
    "Clip": (1, 2), "Dropout": (1,), "OneHot": (1, 2), "Pad": (2,), "Pow": (1,), "Resize": (1, 2),
    "Upsample": (1,), "RNN": (5,), "GRU": (5,), "LSTM": (5, 6), "Attention": (3,),
    "RotaryEmbedding": (1, 2), "QuantizeLinear": (1,), "DequantizeLinear": (1,),
    "QLinearConv": (1, 4, 6), "QLinearMatMul": (1, 4, 6), "NegativeLogLikelihoodLoss": (2,),
    "SoftmaxCrossEntropyLoss": (2,),
}  # fmt: skip


@dataclass
class Weight:
    """An initialiser. It becomes a node where it is first read."""

    name: str
    values: NDArray[Any]
    notes: Mapping[str, str]
    made: dict[Use, Tensor] = field(default_factory=dict)

    def use(self, op: str, position: int) -> Use:
        said = self.notes.get("pkg.torch.export.graph_signature.InputSpec.kind")
        if self.values.dtype.kind != "f" or not self.values.size:
            return "constant"
        if (op, position) in _STATISTICS or said == "BUFFER":
            return "buffer"
        if said == "PARAMETER":
            return "parameter"
        # PyTorch's newer exporter stores the numbers in a formula so, under names like val_7.
        number = self.values.size == 1 and (not self.values.ndim or re.match(r"val_\d", self.name))
        if number or position in _SETTINGS.get(op, ()):
            return "constant"
        fine = "parameter" in self.made or float(np.abs(self.values).max()) < _HUGE
        return "parameter" if fine else "constant"


def source(name: str, shape: Shape, dtype: DType) -> Node:
    return make_node(input_, (), {"shape": shape, "dtype": dtype, "name": name})


class State:
    """The variables of the graph that is being made."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.variables: list[Variable] = []
        self._generator: tuple[Tensor, Tensor] | None = None
        self._draws = 0

    def read(self, weight: Weight, op: str, position: int) -> Tensor:
        """The tensor for one use. Exporters store equal values once, whatever they are for."""
        use = weight.use(op, position)
        if use not in weight.made:
            if use == "constant":
                weight.made[use] = as_constant(weight.values, weight.values.dtype)
            else:
                weight.made[use] = self._variable(weight.name, weight.values, use)
                self._folder.initial[weight.made[use]._node()] = weight.values
        return weight.made[use]

    def _variable(self, name: str, values: NDArray[Any], role: Role) -> Tensor:
        node = source(name, values.shape, values.dtype)
        self.variables.append(Variable(node, values, role == "parameter", role))
        return symbolic(node)

    def draw(self, shape: Shape, dtype: DType) -> Tensor:
        """Numbers in [0, 1), from the session's generator, which a run that needs them moves on."""
        zero = np.zeros((), uint64)
        seed, draws = self._generator = self._generator or (
            self._variable("random/seed", zero, "seed"),
            self._variable("random/draws", zero, "draws"),
        )
        key = random_key(seed, draws + self._draws)
        self._draws += 1
        advance = make_node(assign, (draws._node(), (draws + self._draws)._node()))
        attrs = {"shape": shape, "dtype": dtype}
        return symbolic(make_node(uniform, (key._node(),), attrs, after=(advance,)))
