"""Running a graph: fetches, feeds, the order of updates, and failures."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import native, nn
from nbtensor.static import session as sessions


@pytest.fixture(params=[True, False], ids=["compiled", "op by op"])
def start(request):
    return lambda graph, **options: nbt.Session(graph, compile=request.param, **options)


def test_results_are_arranged_as_the_fetches_are(start):
    with nbt.Graph() as g:
        a, b = g.const("a", 3), g.const("b", 4)
        total, nothing = a + b, g.group(a)
    found = start(g).run({"one": total, "more": [a, ("b", nothing)], "again": total})
    assert (found["one"].item(), found["again"].item(), found["more"][0].item()) == (7, 7, 3)
    assert found["more"][1][0].item() == 4 and found["more"][1][1] is None
    assert start(g).run(nothing) is None and start(g).run([]) == []


def test_only_what_is_needed_runs_and_any_node_can_be_fed(start):
    with nbt.Graph() as g:
        x, count = g.placeholder("x", (None,)), g.variable("count", 0)
        g.placeholder("unused", ())
        g.assign_add(count, 1)
        hidden = x * 2
        out = hidden + 1
    session = start(g)
    assert session.run(out, {"x": [1, 2]}).tolist() == [3, 5]
    assert session.run(out, {hidden: [10]}).tolist() == [11]
    assert session.run(out, {x: np.zeros(0)}).shape == (0,)
    assert session.run(count, {count: 5}).item() == 5
    assert session.run(count).item() == 0


def test_each_session_keeps_its_own_variables_and_results_are_copies(start):
    g = nbt.Graph()
    count = g.variable("count", 0)
    tick = g.assign_add(count, 1)
    first, second = start(g), start(g)
    ticks = [first.run(tick) for _ in range(3)]
    first.run(count)[...] = 99
    assert [t.item() for t in ticks] == [1, 2, 3]
    assert (first.run(count).item(), second.run(count).item()) == (3, 0)
    with g:
        later = g.variable("later", count * 10)
    assert (first.run(later).item(), second.run(later).item()) == (30, 0)


def test_reads_see_the_values_from_before_the_run(start):
    with nbt.Graph() as g:
        a, b = g.variable("a", [1.0, 2.0]), g.variable("b", [3.0, 4.0])
        swap = g.group(g.assign(a, b[::-1]), g.assign(b, a))
        with g.control_dependencies(swap):
            seen = a + 0
    session = start(g)
    assert [x.tolist() for x in session.run([seen, b])] == [[1, 2], [3, 4]]
    assert [x.tolist() for x in session.run([a, b])] == [[4, 3], [1, 2]]


def test_two_updates_of_one_variable_need_an_order(start):
    g = nbt.Graph()
    w = g.variable("w", 1.0)
    up, down = g.assign_add(w, 1, name="up"), g.assign_sub(w, 1, name="down")
    with g.control_dependencies(up):
        last = g.assign(w, up * 10)
    session = start(g)
    with pytest.raises(nbt.GraphError, match=r"'w' twice, in the node 'up' and in the node 'down'"):
        session.run([up, down])
    session.run(last)
    assert session.run(w).item() == 20


def test_an_update_that_would_undo_an_earlier_one_is_refused(start):
    with nbt.Graph() as g:
        w = g.variable("w", 5.0)
        step = g.apply_gradient_descent(w, 1.0, g.const("slope", 4.5))
        with g.control_dependencies(step):
            stale = [g.assign(w, nbt.clip(w, -1, 1)), g.assign_add(w, 1)]
            reset = g.assign(w, 3)
        clipped = g.assign(w, nbt.clip(step, -1, 1))
    session = start(g)
    for update in stale:
        with pytest.raises(nbt.GraphError, match="from the result of the first"):
            session.run(update)
    for update, value in ((clipped, 0.5), (reset, 3)):
        session.run(update)
        assert session.run(w).item() == value


def test_outputs_constants_and_sizes_wait_for_their_control_dependencies(start, tmp_path):
    with nbt.Graph() as g:
        x, count = g.placeholder("x", (None,)), g.variable("count", 0)
        double = 2 * x
        with g.control_dependencies(g.assign_add(count, 1)):
            g.output("y", double), g.const("c", 7), g.size(x)
    g.save(tmp_path / "g.onnx")
    for graph in (g, nbt.Graph.load(tmp_path / "g.onnx")):
        session = start(graph)
        found = [session.run(name, {"x": [1, 2]}).tolist() for name in ("y", "c", "size")]
        session.run("multiply", {"x": [1, 2]})
        assert found == [[2, 4], 7, 2] and session.run("count").item() == 3
        assert "control dependency" in nbt.show_graph(graph).html()


def test_pythons_floats_are_fed_without_rounding():
    with nbt.Graph() as g:
        pair, count = g.placeholder("pair", (2,), nbt.float64), g.placeholder("n", (), nbt.int64)
    session = nbt.Session(g, compile=False)
    assert session.run(pair, {pair: (0.1, 0.2)}).tolist() == [0.1, 0.2]
    assert session.run(count, {count: 2.0**24 + 1}).item() == 2**24 + 1
    with pytest.raises(nbt.DTypeError, match="cannot hold"):
        session.run(count, {count: 1 + 1e-9})


def test_a_failed_run_names_its_node_and_changes_nothing(start):
    with nbt.Graph() as g:
        labels, count = g.placeholder("labels", (None,), nbt.int64), g.variable("count", 0)
        with nbt.scope("loss"):
            loss = nn.cross_entropy(nbt.zeros((labels.shape[0], 3)), labels) + labels[1]
        with g.control_dependencies(loss):
            tick = g.assign_add(count, 1)
    session = start(g)
    with pytest.raises(nbt.LabelError, match=r"(?s)7.*node 'loss/.*line \d+: loss = nn.cross"):
        session.run(tick, {labels: [0, 7]})
    with pytest.raises(nbt.ShapeError, match=r"batch = 1, the node 'loss/index' cannot run"):
        session.run(tick, {labels: [0]})
    assert session.run(tick, {labels: [0, 1]}).item() == 1


@pytest.mark.parametrize(
    ("feed", "error", "words"),
    [
        ({"x": np.ones((2, 3))}, nbt.GraphError, "'out' needs a value for the placeholder 'y'"),
        ({}, nbt.GraphError, "placeholder 'x'.* and the placeholder 'y'"),
        ({"x": np.ones((2, 4)), "y": [1, 2]}, nbt.ShapeError, r"'x' has shape \(batch, 3\).*2, 4"),
        ({"x": np.ones(3), "y": [1]}, nbt.ShapeError, r"'x'.*x\[None\]"),
        (
            {"x": np.ones((2, 3)), "y": [1]},
            nbt.ShapeError,
            "'y'.*batch is 2 in the placeholder 'x'",
        ),
        ({"x": np.ones((1, 3)), "y": [0.5]}, nbt.DTypeError, "'y' is int8, which cannot hold"),
        ({"x": np.ones((1, 3)), "y": [300]}, nbt.DTypeError, "'y' is int8, which cannot hold"),
        ({"x": "text", "y": [1]}, nbt.DTypeError, "'x' cannot be fed 'text'"),
        ({"x": None, "y": [1]}, nbt.DTypeError, "'x' cannot be fed None"),
        ({"x": [[1, 2, 3], [4]], "y": [1]}, nbt.ShapeError, "'x' cannot be fed"),
        ({"z": 1}, nbt.GraphError, "no node 'z'"),
        ([1, 2], TypeError, "feed is a dict"),
    ],
)
def test_a_bad_feed_is_named(feed, error, words):
    with nbt.Graph() as g:
        x, y = g.placeholder("x", (None, 3)), g.placeholder("y", (None,), nbt.int8)
        out = g.output("out", x.sum(1) + y)
    with pytest.raises(error, match=words):
        nbt.Session(g).run(out, feed)


def test_a_size_needs_a_feed_and_named_axes_may_differ(start):
    with nbt.Graph() as g:
        x, y = g.placeholder("x", (None,)), g.placeholder("y", ("others",))
        both, rows = x.mean() + y.mean(), g.size(x)
    session = start(g)
    assert session.run(both, {x: np.ones(2), y: nbt.ones(5)}).item() == 2
    with pytest.raises(nbt.GraphError, match=r"'size' needs the size.*Feed the placeholder 'x'"):
        session.run(rows)
    with pytest.raises(nbt.GraphError, match="'x' is fed twice"):
        session.run(rows, {x: [1], "x": [2]})


def test_runs_are_compiled_and_few_are_kept(monkeypatch):
    monkeypatch.setattr(sessions, "_MOST_RUNS", 6)
    with nbt.Graph() as g:
        total = g.placeholder("x", (None,)).sum()
    session, backends = nbt.Session(g), []
    for rows in range(1, 12):
        assert session.run(total, {"x": np.ones(rows)}).item() == rows
        backends.append(session.backend)
    assert backends == ["llvm"] * 4 + ["numpy"] * 7 and len(list(session._prepared)) == 6
    for _ in range(25):
        assert session.run(total, {"x": np.ones(11)}).item() == 11
    assert session.backend == "llvm"


def test_without_llvmlite_it_runs_on_numpy(monkeypatch):
    monkeypatch.setattr(native, "is_available", lambda: False)
    g = nbt.Graph()
    tick, session = g.assign_add(g.variable("w", [0.0] * 7), 0.375), nbt.Session(g)
    session.run(tick)
    assert session.run(tick).tolist() == [0.75] * 7 and session.backend == "numpy"


def test_threads_can_share_a_session(start):
    g = nbt.Graph()
    tick, session = g.assign_add(g.variable("count", 0), 1), start(g)
    with ThreadPoolExecutor(4) as pool:
        seen = pool.map(lambda _: session.run(tick).item(), range(200))
    assert sorted(seen) == list(range(1, 201))


def test_state_is_loaded_whole_or_not_at_all(start):
    g = nbt.Graph()
    a, b = g.variable("a", [1.0]), g.variable("b", [2.0])
    with start(g) as session:
        session.run([a, b])
        with pytest.raises(nbt.ShapeError, match=r"a is missing; c is not.*b has shape \(2,\)"):
            session.load_state_dict({"b": [0, 0], "c": 1})
        session.load_state_dict({"a": [5]}, strict=False)
        assert [x.item() for x in session.run([a, b])] == [5, 2]
    with pytest.raises(nbt.GraphError, match="closed"):
        session.run(a)
