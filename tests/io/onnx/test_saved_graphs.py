"""Our own graphs come back whole, and a record that has been tampered with is refused."""

import json
import random
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_runtime import runner, signature

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.graph import devices
from nbtensor.graph.node import Node

VERSION_1 = Path(__file__).parent / "files" / "v1-graph.onnx"
X = np.float32([[0, 1], [1, 0], [2, -1], [-1, 3]])
Y = X @ np.float32([[2], [-1]])
FEED = {"x": X, "y": Y}


def test_a_version_1_gradient_through_any_number_of_steps_still_runs():
    session = nbt.Session(nbt.Graph.load(VERSION_1.with_name("v1-through-time.onnx")))
    slope = session.run("slope", {"x": np.ones((3, 1, 1), "f")})
    np.testing.assert_allclose(slope.numpy().ravel(), [0.6703352, 0.7275315, 0.6945809], 1e-5)


def regression():
    """A graph with one of everything. VERSION_1 was saved from it once, and stays as it is."""
    g = nbt.Graph()
    with g:
        x, y = g.placeholder("x", (None, 2)), g.placeholder("y", (None, 1))
        with nbt.scope("parameters"):
            w = g.variable("w", nbt.random.uniform(-1, 1, (2, 1)))
            b = g.variable("b", np.float32([0.5]))
            count = g.variable("count", nbt.zeros((), nbt.int64))
        with nbt.scope("outer"), nbt.scope("inner"):
            guess = nn.leaky_relu(x[:, ::-1] @ w + b * g.const("gain", [2.0]), 0.5)
        g.output("guess", guess)
        error = nbt.topk((guess - y).reshape(-1) ** 2, 2)[0]
        loss = g.output("loss", error.sum() / g.size(x))
        with g.control_dependencies(g.assign_add(count, 1, name="tick")):
            slopes = g.gradients(loss, [w, b])
            steps = [
                g.apply_gradient_descent(v, 0.1, s) for v, s in zip([w, b], slopes, strict=True)
            ]
        g.group(steps, name="train")
    return g


def classifier():
    nbt.random.seed(0)
    layers = nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(0.25), nn.Linear(4, 1)
    g, model = nbt.Graph(), nn.Sequential(*layers)
    with g, nbt.train_mode():
        loss = nn.mse_loss(model(g.placeholder("x", (None, 2))), g.placeholder("y", (None, 1)))
        optim.Adam(model.parameters(), lr=0.05).minimize(g.output("loss", loss), name="train")
    return g


def contents(graph):
    """All that a graph holds, as something to compare."""
    d = graph._definition()

    def plain(x):
        if isinstance(x, Node):
            return d.names[x]
        return (x.dtype, x.shape, x.tobytes()) if isinstance(x, np.ndarray | np.generic) else x

    def described(n):
        scope = n.scope and (n.scope.path, n.scope.kind)
        settings = {key: plain(x) for key, x in n.attrs.items()}
        edges = [list(map(plain, sources)) for sources in (n.inputs, n.after)]
        return plain(n), n.op, settings, edges, scope, n.shape, n.dtype, n.device, n in d.paused

    return (
        [described(node) for node in d.nodes],
        list(map(plain, d.placeholders)),
        [(plain(v.node), plain(v.initial), v.trainable, v.role) for v in d.variables],
        {name: plain(node) for name, node in d.outputs.items()},
    )


def losses(session, steps=5):
    return [session.run(["loss", "train"], FEED)[0].item() for _ in range(steps)]


def started(graph, seed=1):
    return nbt.Session(graph, seed=seed, compile=False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "graph.onnx"


@pytest.mark.parametrize("build", [regression, classifier])
def test_a_graph_comes_back_whole_and_trains_alike(path, build):
    graph = build()
    graph.save(path, outputs="loss")
    loaded, first = nbt.Graph.load(path), path.read_bytes()
    assert contents(loaded) == contents(graph)
    assert losses(started(loaded)) == losses(started(graph))
    assert losses(nbt.Session(loaded, seed=1)) == pytest.approx(losses(started(graph)), rel=1e-4)
    assert losses(started(loaded, 2)) != losses(started(loaded))
    loaded.save(path, outputs="loss")
    assert path.read_bytes() == first
    assert runner(path)(X, Y)[-1].shape == ()


def test_with_a_session_training_goes_on_where_it_was(path):
    graph = regression()
    losses(session := started(graph))
    graph.save(path, session=session)
    for found, y in zip(runner(path)(X[:3], Y[:3]), ("guess", "loss"), strict=True):
        np.testing.assert_allclose(found, session.run(y, {"x": X[:3], "y": Y[:3]}), rtol=1e-5)
    loaded = nbt.Graph.load(path)
    assert list(loaded) == list(graph)
    assert losses(resumed := started(loaded, 2)) == losses(session)
    assert resumed.run("parameters/count").item() == 10
    with pytest.raises(nbt.GraphError, match="not a session of this graph"):
        loaded.save(path, session=session)


def test_a_loaded_graph_can_grow(path):
    classifier().save(path, outputs=[])
    graph = nbt.Graph.load(path)
    assert graph.gradients("loss")["0.weight"].shape == (4, 2)


def test_the_forward_part_can_be_chosen_or_is_found(path):
    graph = nbt.Graph()
    with graph:
        x, y = graph.placeholder("x", (None, 2)), graph.placeholder("y", (None, 1))
        guess = x @ (w := graph.variable("w", nbt.ones((2, 1))))
        loss = ((guess - y) ** 2).sum()
        optim.SGD([w], lr=0.1, momentum=0.5).minimize(loss)
    graph.save(path)
    assert signature(path) == [{"x": ("batch", 2), "y": ("batch", 1)}, {"sum": ()}]
    graph.save(path, outputs=[guess, w, x])
    assert signature(path)[0] == {"x": ("batch", 2)}
    assert [y.tolist() for y in runner(path)(X[:1])] == [[[1]], [[1], [1]], [[0, 1]]]


def test_an_empty_graph_is_a_sound_file(path):
    nbt.Graph().save(path)
    onnx.checker.check_model(path, full_check=True)
    assert not nbt.Graph.load(path).nodes


def test_odd_names_numbers_and_sizes_survive(path):
    graph = nbt.Graph()
    with graph, nbt.scope('a/b "<é>"\n'):
        x = graph.placeholder("constant", ("rows", "columns"))
        rows, columns = x.shape
        graph.output("size", nbt.zeros(((rows * 3 + 1) // 2 // columns + 1,)) + np.nan)
        graph.output("far", nn.hardtanh(x[1:-1], -np.inf, 1))
        graph.const("complex", [1 + 2j]) * 1j
        graph.variable("flags", np.array([True, False]))
    graph.save(path)
    assert contents(nbt.Graph.load(path)) == contents(graph)
    assert [y.shape for y in runner(path)(X)] == [(4,), (2, 2)]


def test_placement_is_kept_and_can_be_overruled(path, monkeypatch):
    monkeypatch.setattr(devices, "_GPUS", {})
    monkeypatch.setattr(devices, "_count_gpus", lambda: 2)
    graph = nbt.Graph()
    with graph:
        x = graph.placeholder("x", (None, 2))
        with graph.device(nbt.gpu(1)):
            graph.output("far", nbt.tanh(x) + x)
    graph.save(path)
    assert contents(loaded := nbt.Graph.load(path)) == contents(graph)
    assert loaded["far"].device is nbt.gpu(1)
    monkeypatch.undo()
    monkeypatch.setattr(devices, "_count_gpus", lambda: 0)
    with pytest.raises(nbt.DeviceError, match=r"on gpu\(1\).*device=nbt.cpu\(\)"):
        nbt.Graph.load(path)
    near = started(nbt.Graph.load(path, device=nbt.cpu())).run("far", {"x": X})
    np.testing.assert_allclose(near, runner(path)(X)[0], rtol=1e-5)


def test_version_1_still_loads_and_trains():
    session = started(nbt.Graph.load(VERSION_1))
    session.load_state_dict({"parameters/w": [[1.0], [1.0]]}, strict=False)
    guess, loss, _ = session.run(["guess", "loss", "train"], FEED)
    assert guess.tolist() == [[2], [2], [2], [3]] and loss.item() == (8**2 + 3**2) / 4
    assert losses(session)[-1] < 1
    assert session.run("parameters/count").item() == 6


def with_metadata(path, **changes):
    model = onnx.load(path)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    metadata |= {f"nbtensor.{key}": value for key, value in changes.items()}
    onnx.helper.set_model_props(model, metadata)
    path.write_bytes(model.SerializeToString())


def record_of(path):
    return json.loads(next(e.value for e in onnx.load(path).metadata_props if "graph" in e.key))


def forge(path, record):
    """Someone who means harm can put the checksum right."""
    text = record if isinstance(record, str) else json.dumps(record)
    with_metadata(path, graph=text, crc32=f"{zlib.crc32(text.encode()):08x}")


def test_a_later_version_and_a_changed_record_are_refused(path):
    regression().save(path)
    with_metadata(path, graph=json.dumps(record_of(path)).replace("multiply", "add"))
    with pytest.raises(nbt.FileError, match="does not match its checksum"):
        nbt.Graph.load(path)
    with_metadata(path, version="2")
    with pytest.raises(nbt.FileError, match=r"version 2, but this nbtensor reads version 1"):
        nbt.Graph.load(path)


def test_what_another_tool_changes_is_not_ignored(path):
    nbt.export_onnx(nn.Sequential(nn.Linear(2, 1, bias=False), nn.Tanh()), path, X)
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    model.graph.initializer[0].raw_data = np.float32([2, -1]).tobytes()
    onnx.save(model, path)
    found = started(nbt.Graph.load(path)).run("output", {"x": X})
    np.testing.assert_allclose(found, np.tanh(Y), rtol=1e-6)
    model.graph.node[-1].op_type = "Relu"
    onnx.save(model, path)
    with pytest.warns(UserWarning, match="was changed after nbtensor wrote it"):
        graph = nbt.Graph.load(path)
    assert started(graph).run("output", {"x": X}).tolist() == Y.clip(0).tolist()


def test_options_for_the_inputs_load_the_onnx_ops(path):
    nbt.export_onnx(lambda x, y: x + y, path, (X, X))
    graph = nbt.Graph.load(path, shapes={"x": (4, 2)}, constants={"y": X})
    assert {name: x.shape for name, x in graph.placeholders.items()} == {"x": (4, 2)}
    assert started(graph).run("output", {"x": X}).tolist() == (2 * X).tolist()


def pictures():
    graph, conv = nbt.Graph(), nn.Conv2d(1, 2, 2)
    with graph:
        x = graph.placeholder("x", (2, 1, 5, 5))
        hidden = nn.max_pool2d(conv(x), 2)[:, [1, 0]].reshape(2, 2, 4)
        graph.gradients(graph.output("loss", nn.GRU(4, 2)(hidden)[0].sum()), [x, conv.weight])
    return graph


@pytest.mark.parametrize(
    ("op", "change", "cause"),
    [
        ("conv2d", {"op": "os.system"}, "'os.system' is unknown"),
        ("conv2d", {"inputs": [-1, 0]}, "no entry -1"),
        ("conv2d", {"inputs": [9999]}, "no entry 9999"),
        ("conv2d", {"name": "x"}, "one name"),
        ("conv2d", {"dilation": [-9, 1]}, "makes no sense"),
        ("conv2d", {"groups": {"pickle": "cos\nsystem"}}, "is not a setting"),
        ("conv_transpose2d", {"size": [2, 2]}, "do not fit"),
        ("conv2d_weight", {"kernel": [4, 4]}, "do not fit"),
        ("fold", {"size": [2, 2]}, "do not fit"),
        ("scatter_add", {"shape": [2, 1, 1, 1]}, "do not fit"),
        ("index", {"key": []}, "makes no sense"),
        ("sum", {"axes": [0, 0]}, "makes no sense"),
        ("constant", {"shape": [10**7, 10**7]}, "absurdly large"),
        ("constant", {"dtype": {"dtype": "object"}}, "object"),
        ("constant", {"value": {"array": "gone"}}, "'gone' is missing"),
    ],
)
def test_a_forged_record_cannot_name_code_or_lead_a_kernel_astray(path, op, change, cause):
    pictures().save(path)
    record = record_of(path)
    node = next(node for node in record["nodes"] if node["op"] == op)
    (node if change.keys() <= node.keys() else node["settings"]).update(change)
    forge(path, record)
    with pytest.raises(nbt.FileError, match=f"is damaged: .*{cause}"):
        nbt.Graph.load(path)


@pytest.mark.parametrize("text", ["", "[]", "{}", "[" * 100_000, "9" * 10_000], ids=len)
def test_a_record_that_is_no_graph_is_refused(path, text):
    nbt.Graph().save(path)
    forge(path, text)
    with pytest.raises(nbt.FileError, match="is damaged"):
        nbt.Graph.load(path)


ODD = [None, True, -1, 0, 1, 2, 7, 2**62, 1.5, "", "add", "pick", "input", [], [0], [[0]], {}]
ODD += [{"size": [[1, "n"]]}, {"dtype": "int8"}, {"slice": [None, None, 0]}, {"array": "x"}]


def mutated(record, rng):
    """The record with one value, anywhere in it, replaced or gone."""
    record, spots = json.loads(json.dumps(record)), []
    waiting = [record]
    while waiting:
        holder = waiting.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            spots.append((holder, key))
            waiting += [holder[key]] * isinstance(holder[key], dict | list)
    holder, key = rng.choice(spots)
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice(ODD)
    return record


def outcome(path):
    with warnings.catch_warnings(), suppress(nbt.FileError, nbt.DeviceError):
        warnings.simplefilter("ignore")
        return repr(nbt.Graph.load(path))[:6]
    return "refused"


@pytest.mark.parametrize("build", [regression, pictures])
def test_a_fuzzed_record_loads_or_is_refused(path, build):
    build().save(path)
    rng, record, seen = random.Random(0), record_of(path), set()
    for _ in range(100):
        forge(path, mutated(record, rng))
        seen.add(outcome(path))
    assert seen == {"<Graph", "refused"}


@pytest.mark.parametrize("ours", [True, False])
def test_fuzzed_bytes_load_or_are_refused(path, ours):
    model, rng, seen = onnx.load(VERSION_1), random.Random(0), set()
    if not ours:
        del model.metadata_props[:]
    for _ in range(200):
        data = bytearray(model.SerializeToString())
        data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        path.write_bytes(data)
        seen.add(outcome(path))
    assert seen == {"<Graph", "refused"}


class Noise(nn.Module):
    def forward(self, x):
        return x + nbt.random.normal(shape=(3,)) if self.training else x


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(3), Noise()], ids=repr)
def test_other_runtimes_get_training_mode_only_if_asked(path, layer):
    g, x = nbt.Graph(), np.arange(300, dtype=np.float32).reshape(100, 3)
    with g:
        fed = g.placeholder("x", (None, 3))
        with nbt.train_mode():
            g.output("learning", layer(fed) * 1)
            g.output("plain", fed + 1)
        g.output("guess", layer(fed) * 1)
    with pytest.warns(UserWarning, match="will not find 'learning' in it"):
        g.save(path)
    assert list(signature(path)[1]) == ["plain", "guess"]
    np.testing.assert_allclose(runner(path)(x)[1], x, 1e-4)
    assert "learning" in nbt.Graph.load(path).outputs
    g.save(path, outputs="learning")
    assert not np.allclose(runner(path)(x)[0], x, 1e-2)


def test_large_weights_are_read_from_where_they_lie(path):
    g, w = nbt.Graph(), np.random.default_rng(0).normal(size=(130, 130)).astype("f")
    with g:
        g.output("y", g.placeholder("x", (None, 130)) @ g.variable("w", w))
        g.variable("unused", w.T.astype("float64"))
    g.save(path)
    onnx.checker.check_model(path)
    (link := path.parent / "elsewhere" / "link.onnx").parent.mkdir()
    link.symlink_to(path)
    state = nbt.Session(nbt.Graph.load(link)).state_dict()
    assert np.array_equal(state["w"], w) and np.array_equal(state["unused"], w.T)
    model = onnx.load(path)
    model.graph.initializer[0].dims[0] = 131
    onnx.save(model, path)
    with pytest.raises(nbt.FileError, match=r"is damaged.*'w' of shape \(131, 130\)"):
        nbt.Graph.load(path)
