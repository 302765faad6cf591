"""Writing and parsing the record, which travels in an ONNX model and in a predictor's file.

ONNX has no updates, control dependencies, scopes or devices, and knows our ops only in pieces. The
record has them all. It names ops from the table and holds plain settings, but never code.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, get_args

from numpy.typing import NDArray

from nbtensor import ops
from nbtensor.graph.definition import Definition, Role, Variable, Worker
from nbtensor.graph.devices import CPU, Device
from nbtensor.graph.errors import DeviceError, GradientError
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.op import OPS, Kind, Op, Spec, Value
from nbtensor.graph.scopes import Scope
from nbtensor.io.files import FileError
from nbtensor.io.record import settings
from nbtensor.io.record.soundness import check_graph, check_node, require
from nbtensor.ops.sources import input_
from nbtensor.transforms.custom import _Call

_MOST_SCOPES = 1000  # inside each other
# What reading something malformed may raise, before a check of ours gets to it.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
_MALFORMED_OR_HUGE = (*_MALFORMED, RuntimeError, StopIteration, MemoryError)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong in the block is the fault of this file."""
    try:
        yield
    except FileError as error:
        if str(path) not in str(error):
            error.args = (f"{path}: {error}",)
        raise
    except DeviceError:
        raise
    except _MALFORMED_OR_HUGE as error:
        cause = str(error)[:400] if type(error) is ValueError else f"{error!r:.400}"
        raise FileError(f"{path} is damaged: {cause.rstrip('.')}.") from error


class SavedFunction(Op):
    """What a file keeps of a call of a `Function`: what `forward` did, and no `backward`.

    As in the call itself, the first `count` operands are its inputs and the rest its results.
    """

    kind = Kind.ELEMENTWISE
    promoted = slice(0)
    built_in = False

    def __init__(self, name: str, count: int) -> None:
        super().__init__(name)
        self.count = count

    def infer(self, *operands: Spec) -> Spec | list[Spec]:
        specs = [Spec(y.shape, y.dtype) for y in operands[self.count :]]
        return specs if len(specs) > 1 else specs[0]

    def define(self, *operands: Value) -> Value:
        results = tuple(y.copy() for y in operands[self.count :])
        return results if len(results) > 1 else results[0]

    def vjp(self, *_: Value) -> Value:
        raise GradientError(
            f"{self}.backward is Python code, which a file does not hold. Add the gradients to the "
            "graph before saving it, or build the graph again from its code."
        )


def written(graph: Definition, store: Callable[[NDArray[Any]], str], placed: bool) -> str:
    """The record of a complete definition. Unless `placed`, all of it goes on the CPU."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    scopes: dict[Scope, int] = {}

    def encode(value: Any) -> Any:
        return settings.encode(CPU if isinstance(value, Device) and not placed else value, store)

    def entry(node: Node) -> dict[str, Any]:
        name = graph.names[node]
        try:
            attrs = {key: encode(None if key == "owner" else x) for key, x in node.attrs.items()}
        except TypeError as error:
            raise FileError(f"The node {name!r} cannot be saved: {error}.") from None
        if not node.op.built_in and not isinstance(node.op, _Call | SavedFunction):
            raise FileError(f"The node {name!r} cannot be saved: {node.op} is Python code.")
        optional = {
            "settings": attrs,
            "inputs": [places[source] for source in node.inputs],
            "after": [places[source] for source in node.after],
            "scope": _number(node.scope, scopes),
            "gpu": node.device.index if placed and node.device is not CPU else None,
            "worker": graph.workers.get(node) if placed else None,
            "paused": node in graph.paused or None,
            "function": getattr(node.op, "count", None),
        }
        present = {key: x for key, x in optional.items() if x not in (None, [], {})}
        return {"name": name, "op": node.op.name, **present}

    record = {
        "nodes": [entry(node) for node in graph.nodes],
        "scopes": [[s.name, s.parent and scopes[s.parent], s.kind] for s in scopes],
        "placeholders": [places[node] for node in graph.placeholders],
        "variables": [
            {
                "node": places[v.node],
                "initial": places[v.initial] if isinstance(v.initial, Node) else store(v.initial),
                "trainable": v.trainable,
                "role": v.role,
            }
            for v in graph.variables
        ],
        "outputs": {name: places[node] for name, node in graph.outputs.items()},
    }
    return json.dumps(record, separators=(",", ":"), allow_nan=False)


def _number(scope: Scope | None, scopes: dict[Scope, int]) -> int | None:
    """The place of `scope` in the list of them, where it comes after its parent."""
    new, each = [], scope
    while each is not None and each not in scopes:
        new.append(each)
        each = each.parent
    for each in reversed(new):
        scopes[each] = len(scopes)
    return None if scope is None else scopes[scope]


def parsed(
    text: str, fetch: Callable[[str], NDArray[Any]], device: Callable[[int | None], Device]
) -> Definition:
    """The graph in a record. Each node goes through its op's shape rule again."""
    ops.load_all()
    record, graph = json.loads(text), Definition()
    decode = partial(settings.decode, fetch=fetch, device=device)
    scopes, nodes = _scopes(record["scopes"]), graph.nodes
    for entry in record["nodes"]:
        name = _text(entry["name"])
        require(type(entry.get("gpu", 0)) is int, f"the node {name!r:.100} is on no device")
        place = device(entry.get("gpu"))
        inputs, after = (
            tuple(_at(nodes, place) for place in entry.get(key, ())) for key in ("inputs", "after")
        )
        attrs = {key: decode(value) for key, value in entry.get("settings", {}).items()}
        try:
            node = make_node(_op(entry), inputs, attrs, device=place, after=after)
            check_node(node)
        except (ValueError, TypeError, LookupError) as error:
            raise ValueError(f"in the node {name!r:.100}, {error}") from None
        node.scope = _at(scopes, entry["scope"]) if "scope" in entry else None
        nodes.append(node)
        graph.names[node] = name
        if entry.get("paused"):
            graph.paused.add(node)
        if "worker" in entry:
            graph.workers[node] = _worker(entry["worker"])
    graph.placeholders = [_at(nodes, place) for place in record["placeholders"]]
    graph.variables = [_variable(entry, nodes, fetch) for entry in record["variables"]]
    graph.outputs = {name: _at(nodes, place) for name, place in record["outputs"].items()}
    check_graph(graph)
    return graph


def _op(entry: dict[str, Any]) -> Op:
    name = _text(entry["op"])
    if "function" in entry:
        count = entry["function"]
        require(type(count) is int and count >= 0, "the count of inputs makes no sense")
        return SavedFunction(name, count)
    require(name in OPS, f"the op {name!r:.100} is unknown. A later nbtensor may have it")
    return OPS[name]


def _worker(value: Any) -> Worker:
    if type(value) is int and value >= 0:
        return value
    require(type(value) is str and value != "", f"{value!r:.60} is not a worker")
    return _text(value)


def _scopes(entries: list[Any]) -> list[Scope]:
    scopes: list[Scope] = []
    depths: list[int] = []
    for name, parent, kind in entries:
        depths.append(0 if parent is None else _at(depths, parent) + 1)
        require(depths[-1] < _MOST_SCOPES, "scopes are nested too deeply")
        scopes.append(Scope(_text(name), None if parent is None else scopes[parent], _text(kind)))
    return scopes


def _variable(
    entry: dict[str, Any], nodes: list[Node], fetch: Callable[[str], NDArray[Any]]
) -> Variable:
    node, start, role = _at(nodes, entry["node"]), entry["initial"], entry["role"]
    initial = fetch(start) if isinstance(start, str) else _at(nodes, start)
    require(node.op is input_ and role in get_args(Role), "a variable makes no sense")
    return Variable(node, initial, entry["trainable"] is True, role)


def _at(items: list[Any], place: Any) -> Any:
    require(type(place) is int and 0 <= place < len(items), f"there is no entry {place!r:.20}")
    return items[place]


def _text(value: Any) -> str:
    require(type(value) is str, f"{value!r:.60} is not a name")
    return value.encode().decode()  # which refuses half of a surrogate pair
