"""A graph as one ONNX file: its forward part in ONNX's ops, and the whole of it in a record."""

import warnings
import zlib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, numpy_helper

from nbtensor.graph.definition import Definition
from nbtensor.graph.devices import CPU, Device, gpu
from nbtensor.graph.errors import DeviceError
from nbtensor.graph.node import Node
from nbtensor.graph.walk import ancestry, uncollected
from nbtensor.io.files import AGAIN, FileError, check_version, with_plain_booleans
from nbtensor.io.onnx import reading, writing
from nbtensor.io.onnx.emitting import Emitter
from nbtensor.io.onnx.lowering import Lowering
from nbtensor.io.record import graphs as record
from nbtensor.ops.activations import dropout
from nbtensor.ops.sources import assign, group, pick

VERSION = "1"  # of the record
VERSION_KEY, RECORD_KEY = "nbtensor.version", "nbtensor.graph"
RECORD_CRC_KEY, FORWARD_CRC_KEY = "nbtensor.crc32", "nbtensor.forward_crc32"


@uncollected()
def save(
    path: Path,
    graph: Definition,
    outputs: Mapping[str, Node],
    values: Mapping[Node, NDArray[Any]],
    *,
    exporting: bool,
    insist: bool,
) -> None:
    """Write `graph`, with a forward part that computes `outputs` from the variables' `values`.

    Args:
        exporting: Keep the placeholders that no output needs, and forget the devices.
        insist: Refuse an output that ONNX cannot compute, rather than leave it out.
    """
    lowering = Lowering([*graph.placeholders, *values])
    if not insist:
        able = dict(zip(outputs, lowering.can_export(list(outputs.values())), strict=True))
        if lost := [name for name in outputs if not able[name]]:
            warnings.warn(
                f"{path.name} holds the whole graph, but other runtimes will not find "
                f"{', '.join(map(repr, lost))} in it, as ONNX lacks some of the ops.",
                stacklevel=5,
            )
        outputs = {name: node for name, node in outputs.items() if able[name]}
    emitter = Emitter(graph.names, graph.placeholders, values, lowering)
    emitter.write(outputs, keep_inputs=exporting)

    names = {id(array): name for name, array in emitter.arrays.items()}
    owners = {id(v.initial): graph.names[v.node] for v in graph.variables}
    others: dict[str, NDArray[Any]] = {}

    def store(array: NDArray[Any]) -> str:
        if id(array) not in names:
            owner = owners.get(id(array))
            free = owner is not None and owner not in emitter.arrays
            names[id(array)] = name = owner if owner and free else emitter.spare.fresh("constant")
            others[name] = array
        return names[id(array)]

    text = record.written(graph, store, placed=not exporting)
    model = ModelProto(ir_version=writing.IR_VERSION, producer_name="nbtensor")
    metadata = {
        VERSION_KEY: VERSION,
        RECORD_KEY: text,
        RECORD_CRC_KEY: _crc(text.encode()),
        FORWARD_CRC_KEY: _forward_crc(emitter.graph),
    }
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=value)
    writing.write(path, model, emitter.graph, emitter.arrays, others)


@uncollected()
def load(
    path: Path,
    device: Device | None,
    build: Callable[[Definition], Any],
    layers: bool = False,
    **inputs: Any,
) -> Any:
    """What `build` makes of the graph in a file: our own, or else a translation of ONNX's ops.

    Only a translation can follow the options in `inputs`, so with any of them it is always made.
    """
    model, weights = reading.read(path)
    text = None if any(inputs.values()) else _record(path, model)
    with record.reading(path):
        if text is None:
            from nbtensor.io.onnx.importing import import_model

            graph = import_model(model, weights, layers=layers, **inputs)
            if device is not None:
                sources = [*graph.placeholders, *(v.node for v in graph.variables)]
                for node in ancestry([*graph.nodes, *graph.outputs.values(), *sources]):
                    node.device = device
            return build(graph)
        return build(record.parsed(text, _fetcher(model, weights), _placer(path, device)))


def _record(path: Path, model: ModelProto) -> str | None:
    """The record, if the file has one that still tells the truth about it."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if metadata.keys().isdisjoint((VERSION_KEY, RECORD_KEY, RECORD_CRC_KEY, FORWARD_CRC_KEY)):
        return None
    check_version(path, metadata.get(VERSION_KEY, VERSION), VERSION)
    text = metadata.get(RECORD_KEY)
    if not isinstance(text, str) or metadata.get(RECORD_CRC_KEY) != _crc(text.encode()):
        raise FileError(
            f"{path} is damaged: its record of the graph does not match its checksum. {AGAIN}."
        )
    if metadata.get(FORWARD_CRC_KEY) != _forward_crc(model.graph):
        warnings.warn(
            f"{path} was changed after nbtensor wrote it, so its ONNX ops are loaded as they are "
            "now, without the updates and other parts that only nbtensor knows.",
            stacklevel=5,
        )
        return None
    return text


def _crc(data: bytes) -> str:
    return f"{zlib.crc32(data):08x}"


def _forward_crc(graph: GraphProto) -> str:
    """It leaves out the weights, which may be edited, and the shapes that tools work out."""
    parts = [part.SerializeToString() for part in (*graph.input, *graph.node)]
    return _crc(b"".join(parts) + "\n".join(str(out.name) for out in graph.output).encode())


def _fetcher(model: ModelProto, weights: writing.Arrays) -> Callable[[str], NDArray[Any]]:
    graphs = [*(info.algorithm for info in model.training_info), model.graph]
    tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}

    @cache
    def fetch(name: str) -> NDArray[Any]:
        if name not in tensors:
            raise ValueError(f"the tensor {name!r:.100} is missing")
        array = weights[name] if name in weights else numpy_helper.to_array(tensors[name])
        return with_plain_booleans(array)

    return fetch


def _placer(path: Path, device: Device | None) -> Callable[[int | None], Device]:
    @cache
    def place(index: int | None) -> Device:
        if device is not None or index is None:
            return device or CPU
        try:
            return gpu(index)
        except DeviceError as error:
            raise DeviceError(
                f"{path} has nodes on gpu({index}). {error} To put the whole graph on the CPU, "
                "pass device=nbt.cpu()."
            ) from None

    return place


# Which part of a graph another runtime should run, where nobody has said


def forward_ends(graph: Definition, nodes: list[Node]) -> list[Node]:
    """The last of `nodes` that are no part of the gradients or of the updates."""
    readers: dict[Node, list[Node]] = {node: [] for node in nodes}
    fed, learning = set(graph.placeholders), set[Node]()
    for node in nodes:
        for source in node.inputs:
            readers[source].append(node)
        if not fed.isdisjoint(node.inputs):
            fed.add(node)
        in_gradients = node.scope is not None and "gradients" in node.scope.path
        if node.op in (assign, group) or in_gradients or not learning.isdisjoint(node.inputs):
            learning.add(node)
    ends = []
    for node in reversed(nodes):
        if node in learning or not learning.issuperset(readers[node]):
            continue
        if readers[node] and (node in graph.paused or node not in fed):
            learning.add(node)  # such as a rate times a gradient
        elif node.inputs and not node.parts and not _is_spare(node, readers):
            ends.append(node)
    return ends[::-1]


def as_in_training(graph: Definition, draws: set[Node]) -> set[Node]:
    """The nodes that depend on dropout, on `draws`, or on a layer that moves its statistics."""
    buffers = {variable.node for variable in graph.variables if variable.role == "buffer"}
    found = draws | {node for node in graph.updates if node.inputs[0] in buffers}
    for node in graph.nodes:
        if node.op is dropout or not found.isdisjoint((*node.inputs, *node.after)):
            found.add(node)
    return found


def _is_spare(node: Node, readers: dict[Node, list[Node]]) -> bool:
    """An output that came along with the one that was wanted."""
    siblings = readers[node.inputs[0]] if node.op is pick and not readers[node] else []
    return any(readers[sibling] for sibling in siblings)
