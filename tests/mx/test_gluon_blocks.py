"""Blocks where recorded answers cannot serve: compiling, files, and life as a module."""

import copy
import json
import logging
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as nbt
from nbtensor import mx
from nbtensor.mx import autograd, gluon, nd, npx
from nbtensor.mx.gluon import nn

FILES = Path(__file__).with_name("files")
MODELS = json.loads((FILES / "expected.json").read_text())["models"]
IMAGES = np.cos(np.arange(4 * 36.0) ** 2).reshape(4, 1, 6, 6).astype(np.float32)


def network():
    mx.random.seed(0)
    net = nn.HybridSequential()
    net.add(nn.Conv2D(2, 3, activation="tanh"), nn.BatchNorm(), nn.MaxPool2D())
    net.add(nn.Dropout(0.25), nn.Dense(3))
    net.initialize(mx.init.Xavier())
    return net


def called(net):
    net(nd.array(IMAGES))
    return net


def values(recorded):
    return np.reshape(recorded["values"], recorded["shape"])


@pytest.mark.parametrize("name", MODELS)
def test_files_of_real_mxnet_give_the_recorded_outputs(name, tmp_path):
    model, scope = MODELS[name], {"gluon": gluon}
    exec(model["architecture"], scope)
    scope["net"].load_parameters(FILES / name)
    assert_allclose(scope["net"](nd.array(values(model["input"]))), values(model["output"]), 1e-4)
    scope["net"].save_parameters(tmp_path / name)
    assert (tmp_path / name).read_bytes() == (FILES / name).read_bytes()


def test_a_file_that_does_not_fit_changes_nothing(tmp_path):
    def two_layers(width, value):
        net = nn.Sequential()
        net.add(nn.Dense(2, in_units=2), nn.Dense(width, in_units=2))
        net.initialize(mx.init.Constant(value))
        return net

    two_layers(3, 1).save_parameters(tmp_path / "p")
    net = two_layers(4, 7)
    with pytest.raises(AssertionError, match=r"\(4, 2\), but the saved one is \(3, 2\)"):
        net.load_parameters(tmp_path / "p")
    assert_array_equal(net[0].weight.data(), np.full((2, 2), 7))


def test_weights_that_mxnet_exported_load_by_their_full_names(tmp_path):
    nd.save(tmp_path / "p", {"arg:fc_weight": nd.ones((1, 2)), "arg:fc_bias": nd.array([3])})
    net = nn.Dense(1, prefix="fc_")
    net.load_parameters(tmp_path / "p")
    assert net(nd.ones((1, 2))).asscalar() == 5


def test_hybridized_training_is_native_and_equals_eager_training():
    def train(net):
        trainer, x = gluon.Trainer(net.collect_params(), "nag", {"momentum": 0.5}), nd.array(IMAGES)
        for _ in range(4):
            with autograd.record():
                loss = gluon.loss.SoftmaxCELoss()(net(x), nd.array([0, 1, 2, 0]))
            loss.backward()
            trainer.step(4)
        return net.state_dict()

    eager, net = train(network()), network()
    net.hybridize()
    for name, weights in train(net).items():
        assert_allclose(weights, eager[name], atol=1e-5)
    assert nbt.explain(net).backend == "llvm"


def test_a_hybridized_block_sees_every_change(caplog):
    net, x = nn.HybridSequential(), nd.ones((1, 2))
    net.add(nn.Dense(1))
    net.initialize(mx.init.One())
    net.hybridize()
    assert [net(x).asscalar() for _ in range(3)] == [2, 2, 2]
    net[0].bias.set_data(nd.array([1]))
    assert net(x).asscalar() == 3
    net.initialize(mx.init.Constant(3), force_reinit=True)
    assert net(x).asscalar() == 6
    net.add(nn.HybridLambda("negative"))
    assert net(x).asscalar() == -6
    for request, expected in (("null", False), ("write", True)):
        net[0].bias.grad_req = request
        with autograd.record():
            net(x).backward()
        assert net[0].bias.data()._fresh_grad == expected
    assert net[0].bias.grad().asscalar() == -1 and not caplog.records


def test_what_cannot_be_compiled_runs_eagerly_and_says_so(caplog):
    net = nn.HybridLambda(lambda F, x: x if x.sum() > 0 else -x)
    net.hybridize()
    with caplog.at_level(logging.WARNING, "nbtensor"):
        assert [net(nd.array([n])).asscalar() for n in (1, -2, 3, -4)] == [1, 2, 3, 4]
    assert len(caplog.records) == 1 and "HybridLambda" in caplog.text


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_learns_by_itself(clone):
    net, x = nn.Dense(1), nd.ones((1, 2))
    net.initialize(mx.init.One())
    net.hybridize()
    net(x), net(x)
    twin = clone(net)
    with autograd.record():
        twin(x).backward()
    gluon.Trainer(twin.collect_params(), "sgd", {"learning_rate": 1}).step(1)
    assert (net(x).asscalar(), twin(x).asscalar()) == (2, -1)


def test_a_block_may_use_its_free_batch_size_in_shapes():
    class Centred(gluon.HybridBlock):
        def hybrid_forward(self, F, x):
            rows = x.reshape((x.shape[0], -1))
            total = rows.sum(0, keepdims=True)
            return rows - F.broadcast_like(total, rows) + total.broadcast_to(rows.shape)

    graph = nbt.Graph.from_model(Centred(), nbt.ones((2, 2, 2)))
    x = np.arange(12, dtype="float32").reshape(3, 2, 2)
    (feed,), (result,) = graph.placeholders.values(), graph.outputs.values()
    assert_array_equal(nbt.Session(graph).run(result, {feed: x}), x.reshape(3, 4))


def test_weights_move_on_to_safetensors_and_onnx(tmp_path):
    net = network()
    with pytest.raises(gluon.DeferredInitializationError):
        nbt.save(net, tmp_path / "m.safetensors")
    with autograd.train_mode():
        called(net)
    expected = net(nd.array(IMAGES)).asnumpy()
    nbt.save(net, tmp_path / "m.safetensors")
    fresh = network()
    fresh.load_state_dict(nbt.load(tmp_path / "m.safetensors"))
    assert_array_equal(fresh(nd.array(IMAGES)), expected)
    nbt.export_onnx(net, tmp_path / "m.onnx", example=nd.array(IMAGES))
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: IMAGES[:3]})
    assert_allclose(found, expected[:3], atol=1e-5)


def test_a_block_is_a_module_that_fit_can_train():
    net, labels = called(network()), np.array([0, 1, 2, 0])
    assert [name for name, _ in net.named_buffers()] == ["1.running_mean", "1.running_var"]
    optimizer = nbt.optim.Adam(net.parameters(), 0.05)
    options = {"steps": 30, "batch_size": 4, "live": False, "compile": False}
    nbt.fit(net, (IMAGES, labels), loss=nbt.nn.cross_entropy, optimizer=optimizer, **options)
    assert_array_equal(net(nd.array(IMAGES)).argmax(1), labels)
    assert type(net(nbt.tensor(IMAGES))) is nbt.Tensor


def test_a_block_has_a_card_and_a_graph_with_scopes():
    net, x = network(), nd.array(IMAGES)
    net.hybridize()
    text = repr(nbt.show_graph(net, x))
    assert "Conv2D[0](x)" in text and "Dense[4]" in text and "51 parameters" in text
    card = net._repr_mimebundle_()
    assert card["text/plain"] == repr(net) and "8 -&gt; 3, linear" in card["text/html"]


def test_a_subclass_may_give_parameters_another_meaning():
    class Model(nn.Dense):
        def parameters(self):
            return self.collect_params()

    (net := Model(1)).initialize()
    assert "3 parameters" in repr(nbt.show_graph(net, nd.ones((1, 2))))


def test_a_subclass_may_keep_its_own_training_flag():
    block = gluon.Block()
    assert not block.training
    block.training = "mine"
    assert block.training == "mine"


def test_mistakes_name_the_way_out():
    class Hidden(gluon.Block):
        def __init__(self):
            super().__init__()
            self.layers = [nn.Dense(1)]

    class Opaque(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.w = self.params.get("w", shape=(0,), allow_deferred_init=True)

        def hybrid_forward(self, F, x, w):
            return x + w.sum()

    with pytest.warns(UserWarning, match=r"Hidden\.layers\.0.*register_child"):
        Hidden().initialize()
    (opaque := Opaque()).initialize()
    with pytest.raises(ValueError, match=r"Opaque\.infer_shape"):
        opaque(nd.ones(2))
    with pytest.raises(ValueError, match="batch axis"):
        network()(nd.ones((1, 6, 6)))
    with pytest.raises(TypeError, match="not a block"):
        nn.Sequential().add(nn.Flatten)


def test_channels_last_is_channels_first_transposed():
    first, last = nn.Conv2D(2, (2, 3)), nn.Conv2D(2, (2, 3), layout="NHWC")
    first.initialize(), last.initialize()
    x = nd.array(IMAGES.reshape(1, 4, 6, 6))
    expected = first(x).transpose((0, 2, 3, 1))
    last.weight.set_data(first.weight.data().transpose((0, 2, 3, 1)))
    assert_allclose(last(x.transpose((0, 2, 3, 1))), expected, atol=1e-6)


def test_recurrent_layers_stop_at_each_length_and_clip_their_state():
    x = nd.array(IMAGES[:, 0, :2])
    padded, clipped = (
        gluon.rnn.LSTM(2, bidirectional=True, use_sequence_length=True),
        gluon.rnn.LSTM(2, state_clip_min=-0.01, state_clip_max=0.01),
    )
    padded.initialize(), clipped.initialize(mx.init.Normal(1))
    out = padded(x, None, nd.array([4, 2]))
    assert_allclose(out[:2, 1:], padded(x[:2, 1:], None, nd.array([2])), atol=1e-6)
    assert not out[2:, 1].asnumpy().any()
    _, (_, c) = clipped(x, clipped.begin_state(2))
    assert c.abs().max().asscalar() == pytest.approx(0.01)


def test_cells_unroll_np_arrays_too():
    def unrolled(array):
        mx.random.seed(0)
        cell = gluon.rnn.BidirectionalCell(gluon.rnn.LSTMCell(2), gluon.rnn.GRUCell(2))
        cell.initialize()
        return cell.unroll(6, array(IMAGES[:2, 0]), valid_length=array([6, 3]))[0]

    expected = unrolled(nd.array)
    npx.set_np()
    try:
        found = unrolled(mx.np.array)
    finally:
        npx.reset_np()
    assert type(found) is mx.np.ndarray
    assert_array_equal(found.asnumpy(), expected.asnumpy())


def test_mixed_and_load_choose_by_name():
    net = nn.Sequential()
    net.add(*(nn.Dense(1, in_units=1, prefix=prefix) for prefix in ("a_", "b_", "c_")))
    rest = mx.init.Mixed(["b_", ".*"], [mx.init.Constant(2), mx.init.Constant(3)])
    net.initialize(mx.init.Load({"arg:a_weight": nd.ones((1, 1))}, rest))
    assert [p.data().asscalar() for p in net.collect_params().values()] == [1, 0, 2, 0, 3, 0]
