"""Reading ONNX's messages: attributes, the order of nodes, and their scopes."""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from numpy.typing import NDArray
from onnx import AttributeProto, NodeProto, TensorProto, helper, numpy_helper

from nbtensor.io.files import FileError
from nbtensor.io.onnx.importing.rules import dtype_of

Modules = list[tuple[str, str]]  # the name of each and, if known, its class; outermost first

_DEEPEST_SCOPE = 32
_SCOPES, _CLASSES = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy"
_REWRITE = "pkg.onnxscript.rewriter.rule_name"


def array_of(tensor: TensorProto) -> NDArray[Any]:
    dtype_of(tensor.data_type)
    if tensor.data_location == TensorProto.EXTERNAL:  # onnx would go and open the file
        raise ValueError("its data is in another file, which has not been read")
    return numpy_helper.to_array(tensor)


def value_of(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [item.decode() for item in value]
    if attribute.type == AttributeProto.TENSOR:
        return array_of(value)
    return value.decode() if isinstance(value, bytes) else value


def domain_of(message: Any) -> str:
    return "" if message.domain == "ai.onnx" else message.domain


def opsets_of(message: Any) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in message.opset_import}


def notes_of(message: Any) -> Mapping[str, str]:
    return {entry.key: entry.value for entry in message.metadata_props}


def label(node: NodeProto) -> str:
    """How a message refers to a node."""
    if node.name:
        return f"the {node.op_type[:100]} node {node.name[:200]!r}"
    return f"the {node.op_type[:100]} node that gives {next(iter(node.output), '')[:200]!r}"


def with_inner(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those of the graphs in their attributes."""
    waiting = list(nodes)
    while waiting:
        yield (node := waiting.pop())
        for attribute in node.attribute:
            waiting += attribute.g.node


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The nodes, each after those that it reads from. A file that is in order stays so."""
    makers: dict[str, int] = {}
    for place, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in makers:
                raise FileError(f"The value {name!r} is given twice, also by {label(node)}.")
            makers[name] = place
    readers, unmet = defaultdict(list), []
    for place, node in enumerate(nodes):
        inner = list(with_inner([node]))
        names = {name for each in inner for name in each.input}
        names -= {name for each in inner[1:] for name in each.output}
        unmet.append({makers[name] for name in names if name in makers})
        for maker in unmet[-1]:
            readers[maker].append(place)
    ready, order = [place for place, needs in enumerate(unmet) if not needs], []
    while ready:
        order.append(nodes[place := heapq.heappop(ready)])
        for reader in readers[place]:
            unmet[reader].remove(place)
            if not unmet[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        place, seen = next(place for place, needs in enumerate(unmet) if needs), set()
        while place not in seen:
            seen.add(place)
            place = min(unmet[place])
        raise FileError(f"The nodes form a cycle: {label(nodes[place])} depends on its own result.")
    return order


def scopes_of(nodes: Sequence[NodeProto]) -> list[Modules]:
    """The modules around each node. One that an optimiser added is in those of its neighbours."""
    return between_neighbours(
        [_stated_modules(n) if _SCOPES in notes_of(n) or "/" in n.name else None for n in nodes]
    )


def between_neighbours(stated: list[Modules | None]) -> list[Modules]:
    """With each gap filled by the modules that the nodes on both sides of it share."""
    found = []
    for before, after in zip(_filled(stated), _filled(stated[::-1])[::-1], strict=True):
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(before, after, strict=False))
        found.append([module for module, _ in shared])
    return found


def _filled(stated: list[Modules | None]) -> list[Modules]:
    """With each gap filled from the left."""
    last: Modules = []
    return [last := last if own is None else own for own in stated]


def _stated_modules(node: NodeProto) -> Modules:
    notes = notes_of(node)
    # PyTorch's newer exporter lists the modules, from the model itself to the op.
    names, classes = (
        re.findall(r"'([^']*)'", notes.get(key, ""))[1:-1] for key in (_SCOPES, _CLASSES)
    )
    if names:
        kinds = {name: kind.rpartition(".")[2] for name, kind in zip(names, classes, strict=False)}
        if names[-1] in kinds and notes.get(_REWRITE, "").startswith("FuseBatchNorm"):
            kinds[names[-1]] = (
                f"{node.op_type} + {kinds[names[-1]]}"  # it has only the norm's notes
            )
        parts = names[-1].split(".")[:_DEEPEST_SCOPE]
        return [(part, kinds.get(".".join(parts[: i + 1]), "")) for i, part in enumerate(parts)]
    # The older one writes "/layer1/layer1.0/conv1/Conv" for an op in model.layer1[0].conv1.
    found, outer = [], ""
    for name in filter(None, node.name.split("/")[:-1]):
        found += [(part, "") for part in name.removeprefix(f"{outer}.").split(".") if part]
        outer = name
    return found[:_DEEPEST_SCOPE]
