"""`Subgraph`, by itself and as the body of an op."""

import json
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor.capture.fingerprints import fingerprint
from nbtensor.capture.tracing import Trace
from nbtensor.compiler.passes.simplify import simplify
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import symbol, symbolic
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.node import make_node
from nbtensor.graph.op import OPS, Kind, Op, Spec
from nbtensor.graph.subgraph import Subgraph, bodies_in, compute, symbols_needed
from nbtensor.io.record import graphs as record

n = symbol("n")
X = np.array([1.0, 2.0, 3.0], np.float32)


class Repeat(Op):
    """Each of the `bodies` in turn, or the one `body`, `count` times over."""

    kind = Kind.MOVEMENT

    def infer(self, x, *, count, body=None, bodies=()):
        for each in bodies or [body]:
            if [(node.shape, node.dtype) for node in each.inputs] != [(x.shape, x.dtype)]:
                raise ShapeError("The body takes something else.")
        return Spec(x.shape, x.dtype)

    def compute(self, xp, x, *, count, body=None, bodies=()):
        for each in (bodies or (body,)) * count:
            (x,) = each.evaluate([x])
        return xp.array(x)


@pytest.fixture
def repeat():
    yield Repeat("repeat_body")
    del OPS["repeat_body"]


def traced(function, *shapes):
    trace = Trace()
    with Switch(trace=trace):
        inputs = [trace.input(shape, nbt.float32) for shape in shapes]
        return Subgraph(inputs, [function(*map(symbolic, inputs))._node()])


def stateful(function, shape):
    """A body whose one result is an update of its input."""
    graph = traced(function, shape)
    return Subgraph(graph.inputs, [], dict(zip(graph.inputs, graph.outputs, strict=True)))


def nested(repeat, shape, factor=2.0):
    """A function of x with bodies two deep. The innermost needs the size of x."""
    scale = stateful(lambda x: x * factor * 1 + x.shape[0], shape)
    negate = traced(lambda x: -x, shape)
    middle = traced(lambda x: repeat(x, bodies=(scale, negate), count=1), shape)
    return lambda x: repeat(x, body=middle, count=2) + 1


def expected(x, factor=2.0):
    for _ in range(2):
        x = -(x * factor + len(x))
    return (x + 1).tolist()


def all_ops(graph):
    for node in graph.nodes:
        yield node.op.name
        for body in (body for value in node.attrs.values() for body in bodies_in(value)):
            yield from all_ops(body)


def test_updates_follow_the_outputs_and_see_the_old_values():
    a, b = traced(lambda a, b: a + b, (), ()).inputs
    total = make_node(OPS["add"], (a, b))
    assert Subgraph([a, b], [total], {a: b, b: a}).evaluate([1.0, 2.0]) == [3, 2, 1]


def test_any_node_can_be_an_input():
    graph = traced(lambda x: nbt.exp(x) * 2, (3,))
    inner, two = graph.outputs[0].inputs
    part = Subgraph([inner, two], graph.outputs)
    for each in (part, simplify(part, lambda node: True), pickle.loads(pickle.dumps(part))):
        assert each.evaluate([X, np.float32(5)])[0].tolist() == [5, 10, 15]
    assert fingerprint(part) == fingerprint(traced(lambda a, b: a * b, (3,), ()))


def test_a_value_is_dropped_after_its_last_use():
    made, alive = [], []

    def counting(node, inputs):
        alive.append(sum(each() is not None for each in made))
        made.append(weakref.ref(value := compute(node, inputs)))
        return value

    traced(lambda x: nbt.sin(nbt.sin(nbt.sin(nbt.sin(x)))), (3,)).evaluate([X], counting)
    assert alive == [0, 1, 1, 1]


def test_a_deep_graph_can_be_pickled():
    def deep(x):
        for _ in range(5000):
            x = -x
        return x

    assert pickle.loads(pickle.dumps(traced(deep, (3,)))).evaluate([X])[0].tolist() == [1, 2, 3]


def test_fingerprints_look_into_bodies(repeat):
    first, again, other = (traced(nested(repeat, (3,), k), (3,)) for k in (2.0, 2.0, 3.0))
    assert fingerprint(first) == fingerprint(again) != fingerprint(other)
    assert fingerprint(traced(nbt.sin, (3,))) != fingerprint(stateful(nbt.sin, (3,)))


def test_binding_goes_into_bodies(repeat):
    graph = traced(nested(repeat, (n,)), (n,))
    for x in (X, X[:2]):
        bound = graph.bind({"n": len(x)})
        assert bound.evaluate([x])[0].tolist() == expected(x) and not symbols_needed(bound.nodes)


def test_a_size_that_only_a_body_needs_is_found_and_checked(repeat):
    body = traced(lambda x: x + nbt.ones(n).max(), (3,))
    graph = traced(lambda x: repeat(x, body=body, count=1), (3,))
    assert symbols_needed(graph.nodes) == {"n"}
    with pytest.raises(ShapeError, match=r"n = 0.*no elements"):
        graph.bind({"n": 0})


def test_rewriting_goes_into_bodies_and_leaves_the_original(repeat):
    graph = traced(nested(repeat, (3,)), (3,))
    simple = simplify(graph, lambda node: False)
    assert [list(all_ops(each)).count("multiply") for each in (graph, simple)] == [2, 1]
    assert simple.evaluate([X])[0].tolist() == expected(X)


def test_pickling_goes_into_bodies(repeat):
    graph = traced(nested(repeat, (n,)), (n,))
    copy = pickle.loads(pickle.dumps(graph))
    assert fingerprint(copy) == fingerprint(graph)
    assert copy.bind({"n": 3}).evaluate([X])[0].tolist() == expected(X)


def test_compiled_code_tells_bodies_apart(repeat):
    def both(x):
        bodies = [traced(lambda x, k=k: x * k, (3,)) for k in (2.0, 3.0)]
        return [repeat(x, body=body, count=2) for body in bodies]

    compiled = nbt.jit(both, strict=True)
    assert [y.tolist() for y in compiled(nbt.tensor(X))] == [[4, 8, 12], [9, 18, 27]]


@pytest.fixture
def static(repeat):
    function = nested(repeat, (n,))
    with nbt.Graph() as g:
        g.output("y", function(g.placeholder("x", ("n",))))
    return g


@pytest.mark.parametrize("compile", [True, False])
def test_a_file_holds_bodies_and_a_session_runs_them(static, tmp_path, compile):
    with pytest.warns(UserWarning, match="ONNX lacks"):
        static.save(tmp_path / "g.onnx")
    for graph in (static, nbt.Graph.load(tmp_path / "g.onnx")):
        session = nbt.Session(graph, compile=compile)
        for x in (X, X[:2]):
            assert session.run("y", {"x": x}).tolist() == expected(x)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"inputs": 0}, "inputs do not add up"),
        ({"inputs": 2}, "inputs do not add up"),
        ({"outputs": [99]}, "no entry 99"),
        ({"updates": [[1, 0]]}, "update does not fit"),
        ({"nodes": [{"op": "os.system"}]}, "is unknown"),
    ],
)
def test_a_damaged_body_is_refused(static, damage, message):
    saved = json.loads(record.written(static._definition(), None, placed=False))
    (holder,) = (node for node in saved["nodes"] if node["op"] == "repeat_body")
    holder["settings"]["body"]["body"] |= damage
    with pytest.raises(nbt.FileError, match=message), record.reading(Path("g.onnx")):
        record.parsed(json.dumps(saved), None, lambda index: nbt.cpu())
