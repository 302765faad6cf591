"""A file's initialisers as constants, variables, and variables that are trained.

ONNX does not tell weights from buffers. Our evidence, strongest first, is what the exporter noted,
the values, the name, and the use.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nbtensor.core.tensor import Tensor, symbolic
from nbtensor.graph.definition import Variable, VariableRole
from nbtensor.graph.dtypes import DType, uint64
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.op import Kind
from nbtensor.graph.sizes import Shape
from nbtensor.graph.subgraph import bodies_in
from nbtensor.io.onnx.importing import weights
from nbtensor.io.onnx.importing.folding import ConstantFolder, as_constant
from nbtensor.ops.control import Control
from nbtensor.ops.random import random_key, uniform
from nbtensor.ops.sources import assign, constant, input_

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
    made: dict[Use, Tensor] = field(default_factory=dict)
    transposes: "Weight | None" = None  # it is no weight of its own, but the transpose of this

    def twin(self, name: str) -> "Weight":
        """Another parameter with the same values."""
        return replace(self, name=name, made={})

    @cached_property
    def folded_from(self) -> list[str]:
        return re.findall(r"'([^']*)'", self.notes.get(_FOLDED_FROM, ""))

    @property
    def is_folded(self) -> bool:
        return bool(self.folded_from)

    @property
    def is_noted(self) -> bool:
        return self.is_folded or _KIND in self.notes

    @cached_property
    def own_names(self) -> list[str]:
        """What the model called it, or called the tensors that it was folded from."""
        return [name for name in self.folded_from or [self.name] if not weights.is_generated(name)]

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
        values, named = self.values, weights.by_name(self.own_names)
        if not max(float(values.max()), -float(values.min())) < _HUGE:
            return "constant"
        if named is False or weights.is_fixed_table(values):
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


class ModelState:
    """The variables of the graph that is being made."""

    def __init__(self, folder: ConstantFolder) -> None:
        self._folder = folder
        self.variables: list[Variable] = []
        self._weights: dict[Node, tuple[Weight, Use]] = {}
        self._in_layers: set[Node] = set()
        self._statistics: set[str] = set()  # the names that BatchNormalization reads as such
        self._generator: tuple[Tensor, Tensor] | None = None
        self._draws = 0

    def read(self, weight: Weight, op: str, position: int) -> Tensor:
        """The tensor for one use. Exporters store equal values once, whatever they are for."""
        if weight.transposes is not None:
            return self.read(weight.transposes, op, position).T
        if (use := weight.use(op, position)) not in weight.made:
            if use == "constant":
                made = as_constant(weight.values, weight.values.dtype)
            else:
                made = self._variable(weight.name, weight.values, "buffer")
                self._folder.initial[made._node()] = weight.values
                self._weights[made._node()] = weight, use
            weight.made[use] = made
        if op in _SPELLED_OUT and position:
            self._in_layers.add(weight.made[use]._node())
        if (op, position) in _STATISTICS:
            self._statistics.add(weight.name)
        return weight.made[use]

    def settled(self, nodes: Sequence[Node]) -> tuple[list[Variable], set[Node]]:
        """The variables among `nodes`, and those of them whose being trained or not is a guess."""
        uses, used = weights.Uses(nodes), set(nodes)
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

    def _variable(self, name: str, values: NDArray[Any], role: VariableRole) -> Tensor:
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


_GENERATED = re.compile(r"onnx::.*|\d+|(val|_v)_\d+")  # PyTorch's names for what it has folded
# These are matched with the last part of a name, such as "weight" in "mean_head.weight".
_WEIGHT = re.compile(
    r"(.*_)?(weight|bias|gamma|beta|token|embed|embeddings?)(_.*|\d*)|(.*_)?[wb](_?\d+)?"
)
_BUFFER = re.compile(
    r"(?!log_)(.*_)?(mean|std|stddev|var|variance|mask|freqs?|cos|sin)(_cached?)?|pe|transform_matrix"
)
_PRODUCTS = ("matmul", "linear", "conv2d", "conv_transpose2d")
_LAYERS = (*_PRODUCTS, "layer_norm", "batch_norm", "rnn", "gru", "lstm", "embedding", "gather")
_NORMS = ("layer_norm", "batch_norm")
_ROWS = 64  # of a table, that are looked at


def is_generated(name: str) -> bool:
    return _GENERATED.fullmatch(name) is not None


def by_name(names: Iterable[str]) -> bool | None:
    """Whether what was folded from tensors of these names is a weight. None if they do not tell."""
    ends = [re.split(r"[./]", re.sub(r":\d+$", "", name))[-1][-80:].lower() for name in names]
    if any(map(_BUFFER.fullmatch, ends)):
        return False
    return True if any(map(_WEIGHT.fullmatch, ends)) else None


def is_fixed_table(values: NDArray[Any]) -> bool:
    """A causal mask, or sines and cosines of positions. One step of training would spoil either."""
    if values.ndim < 2 or values.shape[-1] < 3:
        return False
    rows = values.reshape(-1, values.shape[-1])[: min(_ROWS, values.shape[-2])].astype(np.float64)
    if len(rows) < 3:
        return False
    triangles = (np.tri(len(rows), rows.shape[1], k, dtype=bool) for k in (-1, 0))
    if any(len({*rows[t]}) == len({*rows[~t]}) == 1 for t in triangles if len({*rows[0]}) <= 2):
        return bool(rows.min() < rows.max())
    with np.errstate(all="ignore"):
        rows = rows[rows.any(axis=1)]  # the row for padding is zeros
        half = rows.shape[1] // 2
        pairs = [(rows[:, ::2], rows[:, 1::2]), (rows[:, :half], rows[:, half:])]
        varied = len(rows) >= 3 and len(np.unique(rows)) > 3 and rows.shape[1] % 2 == 0
        return varied and any(np.allclose(a**2 + b**2, 1, atol=2e-3) for a, b in pairs)


class Uses:
    """What a graph does with its variables."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        self._inside: dict[Node, list[Node]] = defaultdict(list)  # what bodies know a value as
        waiting = list(nodes)
        for node in waiting:
            if not isinstance(node.op, Control):
                for source in node.inputs:
                    self._readers[source].append(node)
            for body in (body for value in node.attrs.values() for body in bodies_in(value)):
                waiting += body.nodes
                for source, own in zip(node.inputs[::-1], body.inputs[::-1], strict=False):
                    self._inside[source].append(own)

    def is_in_a_layer(self, variable: Node) -> bool:
        """Whether it is the weight or bias of a product, a normalisation or a look-up."""
        is_vector = sum(size != 1 for size in variable.shape) <= 1
        waiting, seen = [variable], {variable}
        while waiting:
            node = waiting.pop()
            waiting += self._inside[node]
            for reader in self._readers[node]:
                name, others = reader.op.name, [x for x in reader.inputs if x is not node]
                fits = {"multiply": _is_normalised, "add": _lacks_a_bias}.get(name)
                if name in _LAYERS or (is_vector and fits and any(map(fits, others))):
                    return True
                if _only_moves(reader) and reader not in seen:
                    seen.add(reader)
                    waiting.append(reader)
        return False


def _only_moves(node: Node) -> bool:
    return (node.op.kind is Kind.MOVEMENT and node.op.name != "gather") or node.op.name == "astype"


def _maker(node: Node) -> Node:
    while _only_moves(node) and len(node.inputs) == 1:
        node = node.inputs[0]
    return node


def _is_root(node: Node) -> bool:
    """A square root, or one over it."""
    node = _maker(node)
    if node.op.name in ("divide", "reciprocal"):
        node = _maker(node.inputs[-1])
    return node.op.name in ("sqrt", "rsqrt")


def _is_normalised(node: Node) -> bool:
    node = _maker(node)
    # PyTorch writes a group norm as an instance norm with constant ones and zeros.
    while node.op.name in ("add", "multiply") and _maker(node.inputs[1]).op is constant:
        node = _maker(node.inputs[0])
    scaled = node.op.name in ("divide", "multiply") and any(map(_is_root, node.inputs))
    return scaled or node.op.name in _NORMS


def _lacks_a_bias(node: Node) -> bool:
    node = _maker(node)
    if node.op.name == "fold":  # the last step of a transposed convolution in three axes
        return _lacks_a_bias(node.inputs[0])
    if node.op.name == "multiply":
        return any(map(_is_normalised, node.inputs))
    return node.op.name in _PRODUCTS and len(node.inputs) == 2
