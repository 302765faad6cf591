"""Graphs and models to and from ONNX files."""

import logging
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from os import PathLike as OsPath
from pathlib import Path
from typing import Any, TypeVar

from nbtensor.core.modes import Switch
from nbtensor.core.nests import leaves_of
from nbtensor.core.tensor import symbol
from nbtensor.graph.definition import Definition
from nbtensor.graph.devices import CPU, Device, as_device
from nbtensor.graph.errors import GraphError, ShapeError
from nbtensor.graph.node import Node
from nbtensor.graph.walk import upstream
from nbtensor.io.files import FileError, PathLike, as_path
from nbtensor.nn.parameter import outside_graph
from nbtensor.ops.recurrence import Recurrence
from nbtensor.static.graph import Graph
from nbtensor.static.session import Session

_G = TypeVar("_G", bound=Graph)
_MOST_LISTED = 12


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

    with Switch(training=False, evaluating=True):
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
        ends = whole.outputs or {whole.names[n]: n for n in graphs.forward_ends(whole, working)}
        training = graphs.as_in_training(whole, graph._contents.drawn_in_training)
        lost = [name for name, node in ends.items() if node in training]
        ends = {name: node for name, node in ends.items() if node not in training}
        if lost and (whole.outputs or not ends):
            warnings.warn(
                f"{target.name} holds the whole graph, but other runtimes will not find "
                f"{_listed(lost)} in it, which would behave as in training, with dropout or a "
                "batch's own statistics. Call the model outside training mode too, or choose what "
                "they compute with outputs=.",
                stacklevel=3,
            )
    graphs.save(target, whole, ends, values, exporting=False, insist=outputs is not None)


def load_graph(
    kind: type[_G],
    path: PathLike,
    device: Device | None,
    trainable: Mapping[str, bool] | None,
    **inputs: Any,
) -> _G:
    source = as_path(path, "Graph.load")
    from nbtensor.io.onnx import graphs

    chosen = _checked_choices(trainable, "Graph.load")
    guessed: list[str] = []

    def build(whole: Definition) -> _G:
        graph = kind._from_definition(whole)
        pairs = zip(whole.variables, graph.variables, strict=True)
        guessed.extend(name for variable, name in pairs if variable.node in whole.guesses)
        return graph

    graph = graphs.load(source, None if device is None else as_device(device), build, **inputs)
    settled, trained = _choose_trainable(graph, chosen), graph.trainable_variables
    _tell_guesses(source, [name for name in guessed if name not in settled], trained, "Graph.load")
    return graph


def from_onnx(
    path: PathLike,
    *,
    outputs: str | Sequence[str] | None = None,
    shapes: Mapping[str, Any] | None = None,
    constants: Mapping[str, Any] | None = None,
    trainable: Mapping[str, bool] | None = None,
) -> Any:
    """The model in an ONNX file as an `nn.Module`, to call, probe and train. Loading runs no code.

    It takes the file's inputs by position or by name, and gives its output, or a dict of several.
    Its layers have the paths of the model that was exported, and any can be replaced, as in
    `model.fc = nn.Linear(512, 10)`.

    Args:
        path: The file. Any data that it keeps in other files must be inside its folder.
        outputs: The name of the one output to give, or a list of names to give a dict of.
        shapes: Shapes for inputs, in place of the file's. None leaves an axis free.
        constants: Values for inputs that are to be fixed, and so are no arguments. An input that
            decides a shape, such as the axes of a sum, must be.
        trainable: Which tensors are parameters and which buffers, by their paths or by patterns,
            as in `{"encoder.*": False, "scale": True}`. The last match counts.
    """
    source, chosen = as_path(path, "from_onnx"), _checked_choices(trainable, "from_onnx")
    from nbtensor.io.onnx import graphs, modules, naming

    with outside_graph():
        graph = graphs.load(
            source, CPU, lambda graph: graph, True, shapes=shapes, constants=constants
        )
        ends = graph.outputs or {graph.names[n]: n for n in graphs.forward_ends(graph, graph.nodes)}
        wanted = (
            [outputs] if isinstance(outputs, str) else list(ends if outputs is None else outputs)
        )
        if not wanted or not all(name in ends for name in wanted):
            raise ValueError(
                f"from_onnx: outputs is {outputs!r}. Choose from {_listed(list(ends))}."
            )
        layered = naming.layered(graph, {name: ends[name] for name in wanted})
        floats = [name for name, v in layered.variables.items() if v.node.dtype.kind == "f"]
        flags = {name: v.trainable for name, v in layered.variables.items()}
        flags |= (settled := _matched(chosen, floats, "from_onnx"))
        trained = {name for name, flag in flags.items() if flag}
        _tell_guesses(
            source, [n for n in layered.guesses if n not in settled], trained, "from_onnx"
        )
        as_dict = len(ends) > 1 if outputs is None else not isinstance(outputs, str)
        return modules.OnnxModel(layered, trained, as_dict)


def _checked_choices(trainable: Any, call: str) -> Mapping[str, bool]:
    chosen = {} if trainable is None else trainable
    if not isinstance(chosen, Mapping) or not all(
        isinstance(name, str) and isinstance(flag, bool) for name, flag in chosen.items()
    ):
        raise TypeError(
            f"{call}: trainable is {trainable!r:.80}. Pass a dict such as {{'scale': True}}."
        )
    return chosen


def _matched(chosen: Mapping[str, bool], names: list[str], call: str) -> dict[str, bool]:
    """What `chosen` says of each of the names that it speaks of."""
    flags: dict[str, bool] = {}
    for pattern, flag in chosen.items():
        found = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not found:
            raise GraphError(
                f"{call}: trainable has {pattern!r}, which matches no variable. They are: "
                f"{_listed(names)}."
            )
        flags |= dict.fromkeys(found, flag)
    return flags


def _tell_guesses(source: Path, guessed: list[str], trained: Container[str], call: str) -> None:
    if guessed:
        logging.getLogger("nbtensor").warning(
            "nbtensor: %s does not say whether these are weights or buffers. Taken as trainable: "
            "%s. Taken as fixed: %s. This matters only for training; to decide, pass "
            "trainable={%r: %s} to %s.",
            source.name,
            _listed([name for name in guessed if name in trained]),
            _listed([name for name in guessed if name not in trained]),
            guessed[0],
            guessed[0] not in trained,
            call,
        )


def _choose_trainable(graph: Graph, chosen: Mapping[str, bool]) -> set[str]:
    """Returns the names of the variables that `chosen` speaks of."""
    variables = graph._contents.variables
    able = {
        graph._contents.names[node]: node
        for node, variable in variables.items()
        if node.dtype.kind == "f" and variable.role in ("own", "parameter", "buffer")
    }
    flags = _matched(chosen, list(able), "Graph.load")
    for name, flag in flags.items():
        variables[able[name]] = replace(variables[able[name]], trainable=flag)
    return set(flags)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" * (len(names) > _MOST_LISTED)
    return ", ".join(repr(name[:100]) for name in names[:_MOST_LISTED]) + more or "none"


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
