"""Which of the model's parameters each use of an initialiser stands for.

A file does not hold one tensor for each parameter. Folding constants gives each use of a tied
weight its own copy, often transposed, and then an exporter may store equal tensors once, although
they are only copies of a layer. Either way the model would train unlike the original.

So the uses of equal values are gathered, and parted again by what the file says of their owners.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto

from nbtensor.io.onnx.importing import protos
from nbtensor.io.onnx.importing.weights import Weight, is_generated

Place: TypeAlias = tuple[str, int, str]  # a node's first output, and its input's position and name

_SIGNATURE, _CALL = "pkg.torch.export.ExportedProgram.graph_signature", "pkg.torch.onnx.fx_node"
_PRODUCTS = ("MatMul", "Gemm")
_FEWEST_VALUES = 8  # that differ. Simpler tensors, such as zeros or an identity, agree by chance.
_MOST_COMPARED = 8  # tensors that begin alike


class _Read(NamedTuple):
    node: NodeProto
    position: int
    weight: Weight
    layer: str

    @property
    def place(self) -> Place:
        return self.node.output[0], self.position, self.weight.name


class Ties:
    """What the file shows of its parameters.

    Attributes:
        meant: The weight to read at some places, where that is not just the one that is named.
        undecided: Groups of layers that may share a weight or hold copies. They are left apart.
    """

    def __init__(self, graph: GraphProto, stored: Mapping[str, Weight]) -> None:
        self.meant: dict[Place, Weight] = {}
        self.undecided: list[list[str]] = []
        signature = protos.notes_of(graph).get(_SIGNATURE, "")
        self._paths = dict(re.findall(r"^(\w+): PARAMETER target='(.*)'$", signature, re.M))
        self._order = {path: place for place, path in enumerate(self._paths.values())}
        self._weights, self._twins = dict(stored), set[str]()
        for node in graph.node:
            if _is_twin(node, self._weights):
                name = node.output[0]
                self._weights[name] = self._weights[node.input[0]].twin(name)
                self._twins.add(name)
        self._has_copies = any(_is_named(self._weights[name]) for name in self._twins)
        nodes = list(graph.node)
        layers = [".".join(name for name, _ in each) for each in protos.scopes_of(nodes)]
        reads = [
            _Read(node, position, self._weights[name], layer)
            for outer, layer in zip(nodes, layers, strict=True)
            for node in protos.with_inner([outer])
            if node.output and node.output[0] not in self._twins
            for position, name in enumerate(node.input)
            if name in self._weights and self._weights[name].values.dtype.kind == "f"
        ]
        self._biases = {
            name: read.weight
            for read in reads
            if read.node.op_type == "Add" and _is_named(read.weight)
            for name in read.node.input
        }
        for equal in _with_equal_values(reads):
            if any(read.weight.is_noted for read in equal):
                self._follow_notes(equal)
            elif len({read.weight.name for read in equal}) > 1 and _is_varied(equal[0].weight):
                self._follow_layers(equal)

    def _tie(self, read: _Read, root: Weight) -> None:
        weight = read.weight
        as_is = _is_same(weight.values, root.values)
        # A linear layer's weight was transposed as it was folded, even if that changed nothing.
        is_folded = is_generated(weight.name) and not is_generated(root.name)
        if as_is and is_folded and read.node.op_type == "MatMul" and root.values.ndim == 2:
            as_is = not _is_same(root.values, root.values.T)
        self.meant[read.place] = root if as_is else replace(weight, transposes=root)

    def _follow_notes(self, equal: Sequence[_Read]) -> None:
        """PyTorch's newer exporter notes what a tensor was folded from, and what a node reads."""
        told = [(read, owners) for read in equal if (owners := self._owners(read))]
        seen: dict[str, list[tuple[str, ...]]] = defaultdict(list)
        for read, owners in told:
            seen[read.weight.name].append(owners)
        keepers = {}  # for each tensor, the owner that keeps its name
        for name, found in seen.items():
            sources = self._sources(self._weights[name])
            keepers[name] = sources if sources in found else found[0]
        roots: dict[Hashable, Weight] = {}
        for read, owners in sorted(told, key=lambda pair: pair[0].weight.is_folded):
            weight, other = read.weight, owners[0]
            # Slices of one tensor of zeros are equal too.
            key = owners, weight.name if weight.is_uniform and weight.folded_from[1:] else ""
            if owners == keepers[weight.name]:
                roots.setdefault(key, weight)
            elif key not in roots:
                is_free = not weight.is_folded and other not in self._weights
                roots[key] = weight.twin(other if is_free else f"onnx::Copy_{len(self.meant)}")
            self._tie(read, roots[key])

    def _sources(self, weight: Weight) -> tuple[str, ...]:
        return tuple(sorted(x for x in weight.own_names if x in self._order or not self._order))

    def _owners(self, read: _Read) -> tuple[str, ...]:
        """The parameters that the original code read here."""
        node, weight, sources = read.node, read.weight, self._sources(read.weight)
        call = protos.notes_of(node).get(_CALL, "")
        named = [self._paths[x] for x in re.findall(r"%(\w+)", call) if x in self._paths]
        # Zeros may be stored under the name of any other zeros. addmm has its bias first.
        places = [place for place, name in enumerate(node.input) if name in self._order]
        is_in_order = len(places) == len(named) and node.op_type != "Gemm"
        if weight.is_uniform and is_in_order and read.position in places:
            return (named[places.index(read.position)],)
        if set(sources) <= set(named):
            return sources
        ends = [source.rpartition(".")[2] for source in sources]
        in_layer = [f"{read.layer}.{end}" for end in ends] if read.layer else []
        if not named:
            # It read a slice or a view. A tied parameter goes by the last of its names, so a later
            # one in the node's own layer is another parameter.
            least = min(self._order.get(source, 0) for source in sources)
            named = [path for path in in_layer if self._order.get(path, -1) >= least]
        found = sorted({path for path in named if path.rpartition(".")[2] in ends})
        if len(found) == len(sources):
            return tuple(found)
        return tuple(in_layer) if weight.is_uniform and in_layer else sources

    def _follow_layers(self, equal: Sequence[_Read]) -> None:
        """With no notes, a tensor that has no name of its own belongs to one that it equals."""
        first = equal[0].weight

        def is_own(weight: Weight) -> bool:
            if weight.name in self._twins:
                return _is_named(weight)
            is_turned = not weight.from_pytorch and not _is_same(weight.values, first.values)
            return not (is_generated(weight.name) or is_turned)

        own = {name for name, x in {r.weight.name: r.weight for r in equal}.items() if is_own(x)}
        layers = {read.layer for read in equal}
        homes = [self._home(read, layers) for read in equal]
        is_one = len(own) < 2 and not self._are_copies(equal, homes)
        roots: dict[Hashable, Weight] = {}
        pairs = zip(equal, homes, strict=True)
        for read, home in sorted(pairs, key=lambda pair: pair[0].weight.name not in own):
            weight = read.weight
            root = roots.setdefault(None if is_one else home, roots.get(weight.name, weight))
            self._tie(read, roots.setdefault(weight.name, weight if weight.name in own else root))

    def _home(self, read: _Read, layers: set[str]) -> tuple[str, str]:
        """Its layer and that one's bias. The older exporter calls the second call of fc "fc_1"."""
        layer, node = read.layer, read.node
        first_call = re.sub(r"_\d+(?=\.|$)", "", layer), re.sub(r"_\d+$", "", layer)
        layer = next((name for name in first_call if name in layers), layer)
        bias = self._biases.get(node.output[0]) if node.op_type == "MatMul" else None
        if node.op_type == "Gemm" and node.input[2:]:
            bias = self._weights.get(node.input[2])
        return (layer, bias.name) if bias else (layer or read.weight.name, "")

    def _are_copies(self, equal: Sequence[_Read], homes: Sequence[tuple[str, str]]) -> bool:
        """Whether layers with this weight are copies of one, and do not share it."""
        pairs = list(zip(equal, homes, strict=True))
        if not any(is_generated(read.weight.name) for read in equal):
            return False
        # An embedding is no copy of a linear layer.
        layers = {home for read, home in pairs if read.node.op_type != "Gather"}
        if len(layers) < 2:
            return False
        if any(read.node.op_type not in (*_PRODUCTS, "Gather") for read in equal):
            return True  # recurrent layers and convolutions are shared whole, or not at all
        if all(bias for _, bias in layers):  # a copy has a bias of its own, with the same values
            biases = [self._weights[name].values for name in {bias for _, bias in layers}]
            return len({values.tobytes() for values in biases}) < len(biases)
        # Copies stay equal only until they are trained, and PyTorch starts within this bound.
        values = equal[0].weight.values
        if self._has_copies or abs(values).max() <= min(values.shape) ** -0.5:
            self.undecided.append(sorted({layer for layer, _ in layers}))
            return True
        return False


def _is_twin(node: NodeProto, weights: Mapping[str, Weight]) -> bool:
    is_identity = node.op_type == "Identity" and len(node.input) == len(node.output) == 1
    return is_identity and node.input[0] in weights


def _is_named(weight: Weight) -> bool:
    """Whether its name is a path in a model, and not one that an exporter made up."""
    return not is_generated(weight.name) and re.fullmatch(r"[\w.]+", weight.name) is not None


def _is_varied(weight: Weight) -> bool:
    values = weight.values
    return len(np.unique(values.flat[:: values.size // 4096 | 1])) >= _FEWEST_VALUES


def _is_same(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return a is b or np.array_equal(a, b)


def _with_equal_values(reads: Sequence[_Read]) -> Iterator[list[_Read]]:
    """Groups of several reads, of weights that are equal up to a transpose."""
    alike: dict[Hashable, list[list[_Read]]] = defaultdict(list)
    groups: dict[int, list[_Read]] = {}
    for read in reads:
        values = read.weight.values
        if id(values) not in groups:
            start = values.diagonal()[:64] if values.ndim == 2 else values.flat[:64]
            others = alike[values.dtype, *sorted(values.shape), start.tobytes()]
            for group in others[:_MOST_COMPARED]:
                known = group[0].weight.values
                if _is_same(values, known) or (values.ndim == 2 and _is_same(values.T, known)):
                    break
            else:
                others.append(group := [])
            groups[id(values)] = group
        groups[id(values)].append(read)
    for group in (group for others in alike.values() for group in others if len(group) > 1):
        uses = [read.weight.use(read.node.op_type, read.position) for read in group]
        if learnt := [r for r, u in zip(group, uses, strict=True) if u in ("parameter", "unknown")]:
            yield learnt
