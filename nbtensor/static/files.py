"""Graphs and models to and from ONNX files."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from os import PathLike as OsPath
from typing import Any, TypeVar

from nbtensor.arrays.modes import train_mode
from nbtensor.arrays.nests import leaves_of
from nbtensor.graph.definition import Definition
from nbtensor.graph.devices import Device, as_device
from nbtensor.graph.errors import GraphError, ShapeError
from nbtensor.graph.node import Node
from nbtensor.graph.sizes import symbol
from nbtensor.io.files import FileError, PathLike, as_path
from nbtensor.nn.module import Module
from nbtensor.nn.pinning import none_pinned_to_training
from nbtensor.ops.recurrence import Recurrence
from nbtensor.static.graph import Graph
from nbtensor.static.session import Session

_G = TypeVar("_G", bound=Graph)


def export_onnx(
    model: Callable[..., Any],
    path: PathLike,
    example: Any,
    *,
    batch: bool = True,
    shapes: Mapping[str, Any] | None = None,
) -> None:
    """Write what a model computes in evaluation mode, with its weights, as an ONNX file.

    Inputs are named after the arguments of `forward`, and outputs as in `Graph.from_model`. If the
    export fails, a file that was there stays as it was.

    Args:
        model: A module, or a function of tensors.
        path: The file, usually with the suffix ".onnx".
        example: An input, or a tuple of inputs. Only shapes and dtypes count.
        batch: Leave the first axis free, in each input that agrees on it with the first. Where
            that axis is a recurrent layer's steps, the batch axis after it is free too.
        shapes: For inputs with other free axes, their shapes by name, as in
            `{"x": ("steps", "batch", 65)}`.
    """
    if isinstance(model, str | OsPath):
        raise TypeError("export_onnx takes the model first and the path second.")
    if isinstance(model, Graph):
        raise TypeError("export_onnx takes a model. To write a Graph, call graph.save(path).")
    target = as_path(path, "export_onnx")
    from nbtensor.io.onnx import graphs
    from nbtensor.io.onnx.lowering import upstream

    owner = getattr(model, "__self__", model)
    modules = owner.modules() if isinstance(owner, Module) else ()
    with train_mode(False), none_pinned_to_training(modules):
        whole = Graph.from_model(model, example, batch=batch, shapes=shapes)._definition()
        if shapes is None and (shapes := _steps_first(whole)):
            with suppress(ShapeError):
                whole = Graph.from_model(model, example, shapes=shapes)._definition()
    read = set(upstream(whole.outputs.values()))
    state = read & {v.node for v in whole.variables if v.role not in ("seed", "draws")}
    if changed := {whole.names[n.inputs[0]] for n in whole.updates if n.inputs[0] in state}:
        raise FileError(
            f"The model both reads and changes {', '.join(sorted(changed))}, but an ONNX model "
            "keeps nothing from one run to the next. Pass that state in, and return the new one."
        )
    graphs.save(target, whole, whole.outputs, _values(whole), exporting=True, insist=True)


def save_graph(graph: Graph, path: PathLike, session: Session | None, outputs: Any) -> None:
    target = as_path(path, "Graph.save")
    from nbtensor.io.onnx import graphs
    from nbtensor.io.onnx.forward import forward_ends

    if session is not None and getattr(session, "graph", None) is not graph:
        raise GraphError(f"Graph.save: {session!r:.80} is not a session of this graph.")
    working = graph._contents.working_nodes()
    whole = (session or graph)._definition()
    values = _values(whole)
    if len(values) < len(whole.variables):  # other runtimes cannot run the initialisers
        values = _values(Session(graph, seed=0)._definition()) | values
    if outputs is not None:
        ends = {whole.names[node]: node for node in map(graph._node, leaves_of(outputs))}
    else:
        ends = whole.outputs or {whole.names[n]: n for n in forward_ends(whole, working)}
    graphs.save(target, whole, ends, values, exporting=False, insist=outputs is not None)


def load_graph(kind: type[_G], path: PathLike, device: Device | None, **inputs: Any) -> _G:
    source = as_path(path, "Graph.load")
    from nbtensor.io.onnx import graphs

    place = None if device is None else as_device(device)
    return graphs.load(source, place, kind._from_definition, **inputs)


def _steps_first(graph: Definition) -> dict[str, Any]:
    """If the free axis has turned out to count a recurrent layer's steps, the batch is the next."""
    drives = [node.inputs[0] for node in graph.nodes if isinstance(node.op, Recurrence)]
    if not drives or drives[0].shape[0] != symbol("batch"):
        return {}
    rows, shapes = drives[0].shape[1], {}
    for node in graph.placeholders:
        shape = ["steps" if size == symbol("batch") else size for size in node.shape]
        if shape[1:2] == [rows]:
            shape[1] = "batch"
        shapes[graph.names[node]] = shape
    return shapes


def _values(graph: Definition) -> dict[Node, Any]:
    return {v.node: v.initial for v in graph.variables if not isinstance(v.initial, Node)}
