"""Files that PyTorch exported (see scripts/export_from_pytorch.py) load, run, draw and learn."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx_runtime import runner

import nbtensor as nbt
from nbtensor import nn, optim

FOLDER = Path(__file__).parent / "files" / "pytorch_onnx"
OPS = {
    "mlp": {"linear", "tanh"},
    "cnn": {"conv2d", "batch_norm", "max_pool2d"},
    "lstm": {"embedding", "lstm"},
    "transformer": {"embedding", "layer_norm", "softmax", "gelu"},
}
SCOPES = {"mlp": "1", "cnn": "5", "lstm": "lstm", "transformer": "encoder/norm2"}

each_exporter = pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
each_network = pytest.mark.parametrize("name", OPS)


def load(name, exporter):
    return nbt.Graph.load(FOLDER / f"{name}_{exporter}.onnx")


def answer(name, key):
    with np.load(FOLDER / "answers.npz") as answers:
        return answers[f"{name}_{key}"]


@each_exporter
@each_network
def test_it_answers_as_pytorch_does_before_and_after_a_step(name, exporter):
    graph, feed = load(name, exporter), {"x": answer(name, "x")}
    with graph:
        loss = (graph["scores"] ** 2).mean()
        step = optim.SGD(graph.trainable_variables.values(), lr=0.1).minimize(loss)
    session = nbt.Session(graph, compile=False)
    assert_allclose(session.run("scores", feed), answer(name, "scores"), atol=2e-6)
    session.run(step, feed)
    assert_allclose(session.run("scores", feed), answer(name, "stepped"), atol=2e-6)


@each_exporter
@each_network
def test_it_is_made_of_our_layers_and_is_drawn_in_its_scopes(name, exporter):
    graph = load(name, exporter)
    assert OPS[name] <= {node.op.name for node in graph._definition().nodes}
    assert any(node.startswith(f"{SCOPES[name]}/") for node in graph.nodes)
    assert str(graph["scores"].shape) == "(batch, 3)"
    assert "batch" in nbt.show_graph(graph).svg()


@each_exporter
def test_batch_norm_statistics_are_variables_that_are_not_trained(exporter):
    graph = load("cnn", exporter)
    frozen = graph.variables.keys() - graph.trainable_variables.keys()
    assert frozen == {"4.running_mean", "4.running_var"}


def test_a_node_that_the_exporters_optimiser_added_joins_its_neighbours_scope():
    assert [name for name in load("transformer", "dynamo") if name.startswith("index")] == []


def test_a_convolution_that_a_batch_norm_was_folded_into_is_called_so():
    assert "Conv + BatchNorm2d" in nbt.show_graph(load("cnn", "dynamo")).svg()


def test_a_second_free_axis_stays_free():
    tokens = np.arange(27).reshape(3, 9) % 7
    scores = nbt.Session(load("transformer", "dynamo"), compile=False).run("scores", {"x": tokens})
    assert_allclose(scores, runner(FOLDER / "transformer_dynamo.onnx")(tokens)[0], atol=2e-6)


def test_an_axis_that_the_exporter_only_called_free_is_shown_as_fixed():
    # The older exporter writes the example's length into the reshapes of nn.MultiheadAttention.
    assert str(load("transformer", "torchscript")["x"].shape) == "(batch, 4)"


def test_a_network_is_fine_tuned_in_native_code_and_saved_for_other_runtimes(tmp_path):
    graph, x, labels = load("mlp", "dynamo"), answer("mlp", "x"), np.array([0, 1, 2, 0, 1])
    with graph:
        loss = nn.cross_entropy(graph["scores"], graph.placeholder("y", ("batch",), nbt.int64))
        step = optim.Adam(graph.trainable_variables.values(), lr=0.05).minimize(loss)
    session = nbt.Session(graph)
    for _ in range(100):
        session.run(step, {"x": x, "y": labels})
    graph.save(tmp_path / "tuned.onnx", session=session)
    assert runner(tmp_path / "tuned.onnx")(x)[0].argmax(1).tolist() == labels.tolist()
