"""`SymbolBlock.imports` and `HybridBlock.export`, against real MXNet: see symbol_models.py."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from symbol_models import CHECKED, FOLDER, MODELS, answers, checksum, exported, imported, wave

import nbtensor as nbt
import nbtensor.mx as mx
from nbtensor.mx import autograd, gluon, nd


def assert_as_in_mxnet(name, net):
    with np.load(FOLDER / "answers.npz") as right:
        for key, found in answers(mx, name, net).items():
            assert_allclose(found, right[key], 1e-4, 1e-5, err_msg=key)


@pytest.mark.parametrize("name", [*MODELS, "checkpoint"])
def test_mxnets_files_give_its_outputs_and_gradients_also_once_written_again(name, tmp_path):
    net = imported(mx, name, FOLDER)
    net.hybridize()
    assert_as_in_mxnet(name, net)
    net.collect_params().load(FOLDER / f"{name}-0000.params")  # training has moved the statistics
    net.export(tmp_path / name)
    assert_as_in_mxnet(name, imported(mx, name, tmp_path))


@pytest.mark.parametrize("name", MODELS)
def test_an_export_is_the_file_that_mxnet_has_run(name, tmp_path):
    exported(mx, name, tmp_path)
    assert_as_in_mxnet(name, imported(mx, name, tmp_path))
    assert checksum(name, tmp_path) == json.loads(CHECKED.read_text())[name]
    ours, theirs = (nd.load(folder / f"{name}-0000.params") for folder in (tmp_path, FOLDER))
    assert ours.keys() == theirs.keys()


def test_an_imported_model_is_probed_and_trained_under_a_new_head_and_exported(tmp_path):
    body, x = imported(mx, "checkpoint", FOLDER), nd.array(wave(4, 1, 4, 4))
    inside = nbt.probe(body, nbt.tensor(x))
    assert inside["conv"].value.shape == inside["bn"].grad.shape == (4, 2, 2, 2)
    net, head = gluon.nn.HybridSequential(), gluon.nn.Dense(1)
    net.add(body, head)
    head.initialize()
    net.hybridize()
    trainer, before = gluon.Trainer(net.collect_params(), "sgd"), body.state_dict()
    for _ in range(2):  # the second step is compiled
        with autograd.record():
            loss = net(x) ** 2
        loss.backward()
        trainer.step(1)
    changed = {name for name, now in body.state_dict().items() if (now != before[name]).any()}
    assert {"conv_weight", "fc_weight", "bn_moving_mean"} <= changed
    net.export(tmp_path / "m", epoch=3)
    again = gluon.SymbolBlock.imports(
        tmp_path / "m-symbol.json", "data", tmp_path / "m-0003.params"
    )
    net.hybridize(False)
    assert_allclose(again(x), net(x), atol=1e-6)


def test_without_weights_it_is_initialised_like_any_block():
    net = gluon.SymbolBlock.imports(FOLDER / "checkpoint-symbol.json", "data")
    net.initialize(mx.init.Xavier())
    assert net(nd.ones((3, 1, 5, 5))).shape == (3, 2)
    assert net.collect_params()["fc_weight"].shape == (2, 18)


def node(op, name, *inputs, **settings):
    return {"op": op, "name": name, "inputs": [[i, 0] for i in inputs], "param": settings}


def opened(folder, *nodes, heads=None, weights=None):
    path = folder / "m-symbol.json"
    path.write_text(json.dumps({"nodes": nodes, "heads": heads or [[len(nodes) - 1, 0]]}))
    return gluon.SymbolBlock.imports(path, "data", weights)


DATA = node("null", "data")


def test_the_oldest_form_of_file_opens(tmp_path):
    values = {"arg:g": 2, "arg:b": 1, "aux:bn_moving_mean": 3, "aux:bn_moving_var": 4}
    nd.save(tmp_path / "m.params", {name: nd.array([x]) for name, x in values.items()})
    net = opened(
        tmp_path,
        *(DATA, node("null", "g"), node("null", "b")),
        node("BatchNorm", "bn", 0, 1, 2, eps="0", fix_gamma="False", gamma_lr_mult="0"),
        node("_MulScalar", "twice", 3, scalar="2"),
        node("Reshape", "rows", 4, target_shape="(0L, 2L)"),
        weights=tmp_path / "m.params",
    )
    assert net(nd.array([[5], [7]])).asnumpy().tolist() == [[6, 10]]


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([DATA, node("relu", "r", 1)], "node 1.*does not come before it"),
        ([DATA, node("relu", "r", -1)], "does not come before it"),
        ([DATA, node("Custom", "a", 0), node("_Native", "b", 1)], "lacks: Custom, _Native"),
        ([DATA, node("relu", "r", 0, slope="2")], "relu, 'r'.*slope"),
        ([DATA, node("FullyConnected", "fc", 0)], "'fc'.*weight"),
        ([DATA, node("relu", "r", 0, axis=2)], "2 in place of a str"),
        ([DATA, node("sum", "s", 0, axis="(" * 20_000)], "20,000 characters"),
        ([DATA, node("relu", "r", 0) | {"inputs": [[0, 1]]}], "result 1 of 'data'"),
        ([DATA, 7], "7 in place of a dict"),
    ],
)
def test_a_damaged_model_is_refused_on_loading(tmp_path, nodes, cause):
    with pytest.raises(nbt.FileError, match=cause):
        opened(tmp_path, *nodes)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        ((FOLDER / "text-symbol.json").read_bytes()[:500], "cut off"),
        ((FOLDER / "text-0000.params").read_bytes(), "a .params file"),
        (b"\x80\x04.", "a pickle"),
        (b'{"a":' * 100_000, "nested too deeply"),
        (b'{"model_type": "bert"}', "not a model of MXNet's"),
    ],
    ids=range(6),
)
def test_another_kind_of_file_is_named(tmp_path, content, cause):
    (tmp_path / "m.json").write_bytes(content)
    with pytest.raises(mx.MXNetError, match=cause):
        gluon.SymbolBlock.imports(tmp_path / "m.json", "data")


@pytest.mark.parametrize(
    "axis", ["open({path!r}, 'w')", "{{[]: 1}}", "-" * 9000 + "1"], ids=range(3)
)
def test_a_setting_is_never_run_as_code(tmp_path, axis):
    axis = axis.format(path=str(tmp_path / "made"))
    net = opened(tmp_path, DATA, node("sum", "total", 0, axis=axis))
    with pytest.raises(mx.MXNetError, match="total"):
        net(nd.ones(2))
    assert not (tmp_path / "made").exists()


def test_wrong_names_and_weights_are_refused():
    path = FOLDER / "images-symbol.json"
    with pytest.raises(ValueError, match=r"begin with \['data'\]"):
        gluon.SymbolBlock.imports(path, "x", FOLDER / "images-0000.params")
    with pytest.raises(AssertionError, match="is missing in"):
        gluon.SymbolBlock.imports(path, "data", FOLDER / "text-0000.params")


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda F, x: x.reshape((x.shape[0], -1)), "reads x.shape"),
        (lambda F, x: x[0], "slice_axis"),
        (lambda F, x: nd.relu(x), "should take from F"),
        (lambda F, x: x + nd.ones(2), "gluon.Constant"),
        (lambda F, x: F.moveaxis(x, 0, 1), "F.moveaxis"),
    ],
)
def test_what_mxnet_could_not_export_is_refused_and_nothing_is_written(tmp_path, forward, cause):
    net = gluon.nn.HybridLambda(forward)
    with pytest.raises(RuntimeError, match=r"first call block\.hybridize"):
        net.export(tmp_path / "m")
    net.hybridize()
    net(nd.ones((2, 2)))
    with pytest.raises(NotImplementedError, match=f"{cause}.*export_onnx"):
        net.export(tmp_path / "m")
    assert not list(tmp_path.iterdir())
