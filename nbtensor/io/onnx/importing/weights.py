"""A file's initialisers as constants, variables, and variables that are trained."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nbtensor.core.tensor import Tensor, symbolic
from nbtensor.graph.definition import Role, Variable
from nbtensor.graph.dtypes import DType, uint64
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.scopes import SCOPE
from nbtensor.graph.sizes import Shape
from nbtensor.io.onnx.importing import trainable
from nbtensor.io.onnx.importing.folding import Folder, as_constant
from nbtensor.ops.random import random_key, uniform
from nbtensor.ops.sources import assign, input_

Use = Literal["parameter", "buffer", "constant", "unknown"]

_HUGE = 1e30  # only a mask holds such numbers
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_STATISTICS = {("BatchNormalization", 3), ("BatchNormalization", 4)}
# Layers that become plain arithmetic here, after which their weights could not be told.
_SPELLED_OUT = (
    "GroupNormalization", "InstanceNormalization", "LayerNormalization", "PRelu", "RMSNormalization"
)  # fmt: skip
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
    from_pytorch: bool  # which keeps the model's own names, and stores buffers as it does weights
    made: dict[tuple[Use, str], Tensor] = field(default_factory=dict)

    @cached_property
    def own_names(self) -> list[str]:
        """What the model called it, or called the tensors that it was folded from."""
        sources = re.findall(r"'([^']*)'", self.notes.get(_FOLDED_FROM, ""))
        return [name for name in sources or [self.name] if not trainable.is_generated(name)]

    def use(self, op: str, position: int) -> Use:
        said = self.notes.get(_KIND)
        if self.values.dtype.kind != "f" or not self.values.size:
            return "constant"
        if (op, position) in _STATISTICS or said in ("BUFFER", "CONSTANT_TENSOR"):
            return "buffer"
        if said == "PARAMETER":
            return "parameter"
        return "constant" if position in _SETTINGS.get(op, ()) else self._by_itself

    @cached_property
    def _by_itself(self) -> Use:
        values, named = self.values, trainable.by_name(self.own_names)
        if not max(float(values.max()), -float(values.min())) < _HUGE:
            return "constant"
        if named is False or trainable.is_fixed_table(values):
            return "buffer" if values.ndim else "constant"
        if named and (values.ndim or self.from_pytorch):
            return "parameter"
        # Exporters store the numbers in a formula too: PyTorch's newer one under names like val_7.
        if values.size == 1 and (not values.ndim or self.name.startswith("val_")):
            folded = "'val_" in self.notes.get(_FOLDED_FROM, "")
            return "unknown" if self.from_pytorch and self.own_names and not folded else "constant"
        filler = _FOLDED_FROM in self.notes and not self.own_names and self.is_uniform
        return "constant" if filler else "unknown"

    @cached_property
    def is_uniform(self) -> bool:
        return bool(self.values.min() == self.values.max())


def source(name: str, shape: Shape, dtype: DType) -> Node:
    return make_node(input_, (), {"shape": shape, "dtype": dtype, "name": name})


class State:
    """The variables of the graph that is being made."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.variables: list[Variable] = []
        self._weights: dict[Node, tuple[Weight, Use]] = {}
        self._in_layers: set[Node] = set()
        self._statistics: set[str] = set()  # the names that BatchNormalization reads as such
        self._generator: tuple[Tensor, Tensor] | None = None
        self._draws = 0

    def read(self, weight: Weight, op: str, position: int) -> Tensor:
        """The tensor for one use. Exporters store equal values once, whatever they are for."""
        use, layer = weight.use(op, position), ""
        # PyTorch's newer exporter would so tie the zero biases of an untrained model.
        if weight.notes.get(_KIND) == "PARAMETER" == use.upper() and weight.is_uniform:
            layer = ".".join(scope.path) if (scope := SCOPE.get()) else ""
        if (use, layer) not in weight.made:
            if use == "constant":
                made = as_constant(weight.values, weight.values.dtype)
            else:
                again = layer and any(other == use for other, _ in weight.made)
                name = f"{layer}.{weight.name.rpartition('.')[2]}" if again else weight.name
                made = self._variable(name, weight.values, "buffer")
                self._folder.initial[made._node()] = weight.values
                self._weights[made._node()] = weight, use
            weight.made[use, layer] = made
        if op in _SPELLED_OUT and position:
            self._in_layers.add(weight.made[use, layer]._node())
        if (op, position) in _STATISTICS:
            self._statistics.add(weight.name)
        return weight.made[use, layer]

    def settled(self, nodes: Sequence[Node]) -> tuple[list[Variable], set[Node]]:
        """The variables among `nodes`, and those of them whose being trained or not is a guess."""
        uses, used = trainable.Uses(nodes), set(nodes)
        # A batch norm that is written out in arithmetic is most often a frozen one.
        frozen = tuple(
            weight.name.removesuffix("running_var")
            for weight, _ in self._weights.values()
            if weight.name.endswith(".running_var") and weight.name not in self._statistics
        )
        variables, guesses = [], set[Node]()
        for variable in (each for each in self.variables if each.node in used):
            weight, use = self._weights.get(node := variable.node, (None, "buffer"))
            trained = use == "parameter"
            if weight and use == "unknown":
                trained = node in self._in_layers or uses.is_in_a_layer(node)
                if not trained or (weight.from_pytorch and weight.own_names):
                    guesses.add(node)
            elif weight and trained and not weight.notes and weight.name.startswith(frozen):
                trained = False
                guesses.add(node)
            if trained:
                variable = replace(variable, trainable=True, role="parameter")
            variables.append(variable)
        return variables, guesses

    def _variable(self, name: str, values: NDArray[Any], role: Role) -> Tensor:
        node = source(name, values.shape, values.dtype)
        self.variables.append(Variable(node, values, False, role))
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
