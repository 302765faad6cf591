"""Writing and parsing the record, which travels in an ONNX model and in a predictor's file.

ONNX has no updates, control dependencies, scopes or devices, and knows our ops only in pieces. The
record has them all. It names ops from the table and holds plain settings, but never code.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from nbtensor import ops
from nbtensor.core.tensor import symbol
from nbtensor.graph.definition import Definition, Variable, VariableRole, WorkerId
from nbtensor.graph.devices import CPU, Device
from nbtensor.graph.dtypes import DType
from nbtensor.graph.errors import DeviceError, GradientError
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.op import OPS, Kind, Op, Spec, Value
from nbtensor.graph.scopes import Scope
from nbtensor.graph.sizes import Size, Symbol
from nbtensor.graph.subgraph import Subgraph, bodies_in
from nbtensor.io.files import FileError
from nbtensor.io.record import former
from nbtensor.io.record.soundness import check_body, check_graph, check_node, require
from nbtensor.ops.sources import input_
from nbtensor.transforms.custom import _Call

_DTYPES = {
    name: np.dtype(name)
    for name in (
        "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
        "float16", "float32", "float64", "complex64", "complex128",
    )
}  # fmt: skip
_MOST_DEPTH = 32
_MOST_TERMS = 64  # in a size, and factors in a term
_MOST_SCOPES = 1000  # inside each other
# What reading something malformed may raise, before a check of ours gets to it.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
_MALFORMED_OR_HUGE = (*_MALFORMED, RuntimeError, StopIteration, MemoryError)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong in the block is the fault of this file, whose path the error gets."""
    try:
        yield
    except FileError as error:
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

    def setting(value: Any) -> Any:
        if not (bodies := bodies_in(value)):
            return encode(CPU if isinstance(value, Device) and not placed else value, store)
        entries = [
            {"nodes": [entry(*row) for row in rows], **wiring._asdict()}
            for rows, wiring in map(Subgraph.flattened, bodies)
        ]
        return {"bodies": entries} if type(value) is tuple else {"body": entries[0]}

    def entry(node: Node, inputs: Sequence[int], **more: Any) -> dict[str, Any]:
        attrs = {key: setting(None if key == "owner" else x) for key, x in node.attrs.items()}
        if not node.op.built_in and not isinstance(node.op, _Call | SavedFunction):
            raise TypeError(f"{node.op} is Python code")
        optional = {
            "settings": attrs,
            "inputs": list(inputs),
            "scope": _number(node.scope, scopes),
            "gpu": node.device.index if placed and node.device is not CPU else None,
            "function": getattr(node.op, "count", None),
            **more,
        }
        present = {key: x for key, x in optional.items() if x not in (None, [], {})}
        return {"op": node.op.name, **present}

    def named_entry(node: Node) -> dict[str, Any]:
        name = graph.names[node]
        try:
            return {"name": name} | entry(
                node,
                [places[source] for source in node.inputs],
                after=[places[source] for source in node.after],
                worker=graph.workers.get(node) if placed else None,
                paused=node in graph.paused or None,
            )
        except TypeError as error:
            raise FileError(f"The node {name!r} cannot be saved: {error}.") from None

    record = {
        "nodes": [named_entry(node) for node in graph.nodes],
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
    scopes, nodes = _scopes(record["scopes"]), graph.nodes

    def setting(value: Any, depth: int) -> Any:
        match value:
            case {"body": entry}:
                return body(entry, depth + 1)
            case {"bodies": list(entries)}:
                return tuple(body(entry, depth + 1) for entry in entries)
        return decode(value, fetch, device)

    def body(entry: dict[str, Any], depth: int) -> Subgraph:
        require(depth <= _MOST_DEPTH, "bodies are nested too deeply")
        own: list[Node] = []
        for each in entry["nodes"]:
            own.append(node_from(each, own, depth))
        count, outputs = entry["inputs"], [_at(own, place) for place in entry["outputs"]]
        updates = {_at(own, old): _at(own, new) for old, new in entry["updates"]}
        require(type(count) is int and 0 <= count <= len(own), "a body's inputs do not add up")
        check_body(subgraph := Subgraph(own[:count], outputs, updates))
        return subgraph

    def node_from(entry: dict[str, Any], older: list[Node], depth: int) -> Node:
        require(type(entry.get("gpu", 0)) is int, "it is on no device")
        inputs, after = (
            tuple(_at(older, place) for place in entry.get(key, ())) for key in ("inputs", "after")
        )
        attrs = {key: setting(value, depth) for key, value in entry.get("settings", {}).items()}
        if entry["op"] == "through_time" and "function" not in entry:
            node = former.through_time(inputs, attrs, device(entry.get("gpu")))
        else:
            node = make_node(_op(entry), inputs, attrs, device=device(entry.get("gpu")))
        node.after = after
        check_node(node)
        node.scope = _at(scopes, entry["scope"]) if "scope" in entry else None
        return node

    for entry in record["nodes"]:
        name = _text(entry["name"])
        try:
            node = node_from(entry, nodes, 0)
        except (ValueError, TypeError, LookupError) as error:
            raise ValueError(f"in the node {name!r:.100}, {error}") from None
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


def _worker(value: Any) -> WorkerId:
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
    require(node.op is input_ and role in get_args(VariableRole), "a variable makes no sense")
    return Variable(node, initial, entry["trainable"] is True, role)


def _at(items: list[Any], place: Any) -> Any:
    require(type(place) is int and 0 <= place < len(items), f"there is no entry {place!r:.20}")
    return items[place]


def _text(value: Any) -> str:
    require(type(value) is str, f"{value!r:.60} is not a name")
    return value.encode().decode()  # which refuses half of a surrogate pair


# Settings. Only the plain kinds of value here can come out of a file.


def encode(value: Any, store: Callable[[NDArray[Any]], str]) -> Any:
    """`value` as JSON. Arrays are handed to `store`, which gives their names."""
    match value:
        case np.generic():
            return {"number": [value.dtype.name, encode(value.item(), store)]}
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else {"float": repr(value)}
        case complex():
            return {"complex": encode((value.real, value.imag), store)}
        case tuple() | list():
            return [encode(item, store) for item in value]
        case slice():
            return {"slice": encode((value.start, value.stop, value.step), store)}
        case np.dtype():
            return {"dtype": value.name}
        case np.ndarray():
            return {"array": store(value)}
        case Device():
            return {"device": None if value.kind == "cpu" else value.index}
        case Symbol():
            terms = [
                [
                    factor,
                    *(a if isinstance(a, str) else encode((a.top, a.bottom), store) for a in atoms),
                ]
                for atoms, factor in sorted(value.terms, key=str)
            ]
            return {"size": terms}
    raise TypeError(f"a {type(value).__name__} cannot be written to a file")


def decode(
    value: Any,
    fetch: Callable[[str], NDArray[Any]],
    device: Callable[[int | None], Device],
    depth: int = 0,
) -> Any:
    """What `encode` was given, with tuples for lists. Anything else raises."""

    def inner(part: Any) -> Any:
        return decode(part, fetch, device, depth + 1)

    if depth > _MOST_DEPTH:
        raise ValueError("a setting is nested too deeply")
    match value:
        case int() if abs(value) >= 2**64:
            raise ValueError("a number is too large")
        case None | bool() | int() | float() | str():
            return value
        case list():
            return tuple(map(inner, value))
        case {"number": [str(name), number]}:
            return _DTYPES[name].type(inner(number))
        case {"float": "nan" | "inf" | "-inf" as text}:
            return float(text)
        case {"complex": [real, imag]}:
            return complex(inner(real), inner(imag))
        case {"slice": [_, _, _] as bounds}:
            return slice(*inner(bounds))
        case {"dtype": str(name)}:
            dtype: DType = _DTYPES[name]
            return dtype
        case {"array": str(name)}:
            return fetch(name)
        case {"device": None | int() as index}:
            return device(index)
        case {"size": list(terms)} if len(terms) <= _MOST_TERMS:
            return sum(_term(*inner(term)) for term in terms)
    raise ValueError(f"{str(value)[:60]} is not a setting")


def _term(factor: Any, *atoms: Any) -> Size:
    if type(factor) is not int or len(atoms) > _MOST_TERMS:
        raise ValueError("a size makes no sense")
    term: Size = factor
    for atom in atoms:
        part = symbol(atom) if isinstance(atom, str) else _quotient(*atom)
        if not isinstance(part, Symbol) or len(part.terms) != 1:  # or the product could explode
            raise ValueError("a size makes no sense")
        term *= part
    return term


def _quotient(top: Any, bottom: Any) -> Any:
    return top // bottom if all(type(n) in (int, Symbol) for n in (top, bottom)) else None
