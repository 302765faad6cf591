"""Where nodes go, how a run is cut, and how that is saved and drawn. None of it needs a cluster."""

import json

import numpy as np
import onnx
import pytest
from split_problems import FEED, assert_same_state, network

import nbtensor as nbt
from nbtensor import nn
from nbtensor.cluster.split.parts import Partition
from nbtensor.static.plans import RunPlan


def places(g):
    contents = g._contents
    return {name: contents.placement.workers.get(g._node(x)) for name, x in g.nodes.items()}


def cut(g, fetches, **sizes):
    contents = g._contents
    plan = RunPlan(contents, [g._node(x) for x in fetches], contents.placeholders)
    return Partition(plan, plan.graph(sizes), contents.placement.workers.get).parts


def test_gradients_state_and_updates_go_with_their_scope():
    found = places(network(0, "b")[0])
    for scope, worker in (("front", 0), ("back", "b")):
        for start in (f"{scope}/", f"gradients/{scope}/", f"Adam/{scope}."):
            assert {at for name, at in found.items() if name.startswith(start)} == {worker}, start
    assert found["loss"] == "b"  # with its operand
    assert [found[name] for name in ("x", "random/seed", "Adam/steps")] == [None] * 3


def test_a_module_may_place_its_own_layers():
    g = nbt.Graph()

    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(2, 2), nn.BatchNorm1d(2)

        def forward(self, x):
            with g.worker(0):
                x = self.a(x)
            with g.worker(1):
                return self.b(x)

    with g, nbt.train_mode():
        Two()(g.placeholder("x", (4, 2)))
    found = places(g)
    assert {(name[0], found[name]) for name in g.variables} == {("a", 0), ("b", 1)}


@pytest.mark.parametrize("worker", [-1, "", None, True, 1.0, nbt.cpu()])
def test_what_is_no_worker_is_refused(worker):
    with pytest.raises(nbt.GraphError, match="A worker is known by a number"):
        nbt.Graph().worker(worker)


def test_a_step_goes_there_and_back_in_few_parts():
    parts = cut(network()[0], ["step", "loss"], batch=24)
    assert [part.place for part in parts] == [None, 0, 1, 0]
    moved = [
        (n.shape, to) for p in parts[1:] for n, all in p.gives.items() for to in all - {p.place}
    ]
    assert sorted(moved, key=str) == [((), None), ((24, 8), 0), ((24, 8), 1)]


def test_branches_run_side_by_side():
    g = nbt.Graph()
    with g:
        x, halves = g.placeholder("x", (3, 3)), []
        for worker in (0, 1):
            with g.worker(worker):
                halves.append(x @ g.variable(f"w{worker}", np.eye(3, dtype="float32")))
        total = halves[0] + halves[1]
    *products, last = cut(g, [total])
    assert {part.place for part in products} == {0, 1}
    assert all(list(part.takes.values()) == [None] for part in products)
    assert set(last.takes.values()) == set(products)


def test_placement_is_saved_and_needs_no_cluster(tmp_path):
    g, _ = network(0, "0")
    g.save(tmp_path / "g.onnx")
    loaded = nbt.Graph.load(tmp_path / "g.onnx")
    assert places(loaded) == places(g) and set(places(g).values()) == {None, 0, "0"}
    sessions = [nbt.Session(each, seed=0, compile=False) for each in (g, loaded)]
    for session in sessions:
        session.run("step", FEED)
    assert_same_state(*sessions)

    model = onnx.load(tmp_path / "g.onnx")
    entry = next(entry for entry in model.metadata_props if '"worker":0' in entry.value)
    good = entry.value
    for bad in (-1, True, "", [0]):
        entry.value = good.replace('"worker":0', f'"worker":{json.dumps(bad)}')
        onnx.save(model, tmp_path / "bad.onnx")
        with pytest.raises(nbt.FileError):
            nbt.Graph.load(tmp_path / "bad.onnx")


def test_the_picture_names_places_and_sizes_transfers():
    g = nbt.Graph()
    with g:
        x = g.placeholder("x", (None, 5))
        with g.worker(0):
            h = x @ g.variable("w", np.ones((5, 8), "float32"))
        with g.worker("<b>"):
            g.output("out", h.sum(0) * 2 + g["w"])
    view = nbt.show_graph(g)
    shown = view._repr_mimebundle_()
    text, page = shown["text/plain"], shown["text/html"]
    sizes = [line.rpartition(": ")[2] for line in text.splitlines() if "transfer from" in line]
    assert sorted(sizes) == ["160 B", "20 B × batch", "32 B × batch"]
    assert "on worker 0" in text and "on worker <b>" in text and "on client" in text
    assert "transfer, with its size" in page and "worker &lt;b&gt;" in page
    assert "worker <b>" not in page + view.svg()
    assert "32 B × batch" in view.dot() and "worker 0" in view.dot()


def test_a_graph_that_is_not_placed_shows_no_places():
    g = nbt.Graph.from_model(nn.Linear(2, 2), np.ones((1, 2), "float32"))
    shown = "".join(map(str, nbt.show_graph(g)._repr_mimebundle_().values()))
    assert "client" not in shown and "transfer" not in shown
