"""The parts that are left out, and the small modules round the edge of `mx`."""

import json
import threading
import zipfile

import numpy as np
import pytest

from nbtensor import data, mx


@pytest.mark.parametrize(
    ("path", "alternative"),
    [
        ("sym.var", "HybridBlock"),
        ("symbol.random.normal", "nbtensor.Graph"),
        ("AttrScope", "HybridBlock"),
        ("mod.Module", "gluon.Trainer"),
        ("mod.Module.load", "gluon.Trainer"),
        ("model.load_checkpoint", "SymbolBlock.imports"),
        ("kv.create", "cluster="),
        ("nd.sparse.csr_matrix", "dense"),
        ("contrib.text.vocab.Vocabulary", "dict"),
        ("contrib.onnx.export_model", "export_onnx"),
        ("gluon.model_zoo.vision.resnet18_v2", "load_parameters"),
        ("gluon.contrib.estimator.Estimator", "nbtensor.fit"),
        ("viz.plot_network", "show_graph"),
        ("test_utils.check_numeric_gradient", "gradcheck"),
    ],
)
def test_using_what_is_left_out_names_the_alternative(path, alternative):
    thing = mx
    for name in path.split("."):
        thing = getattr(thing, name)
    with pytest.raises(NotImplementedError, match=f"does not support .*{alternative}"):
        thing("x", size=1)


def test_a_zip_file_unpacks_only_inside_its_folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    with zipfile.ZipFile(folder / "set.zip", "w") as archive:
        for name in ("set/a.txt", "../b.txt", str(tmp_path / "c.txt")):
            archive.writestr(name, "text")
    # The file is there already, so nothing is fetched.
    mx.test_utils.get_zip_data(str(folder), "set.zip", str(folder / "set"))
    assert list(tmp_path.iterdir()) == [folder]
    assert sorted(file.name for file in folder.rglob("*.txt")) == ["a.txt", "b.txt", "c.txt"]


def test_what_is_left_out_can_be_tested_for_and_subclassed():
    class Mine(mx.operator.CustomOp):
        pass

    assert not isinstance(mx.nd.ones(1), mx.sym.Symbol)
    assert mx.sym is mx.symbol and mx.sym.Symbol is mx.sym.Symbol
    assert not hasattr(mx, "nothing") and not hasattr(mx.sym, "_repr_html_")
    with pytest.raises(NotImplementedError, match=r"autograd\.Function"):
        Mine()


def test_set_np_reaches_other_threads_and_a_scope_does_not():
    def elsewhere():
        seen = []
        thread = threading.Thread(target=lambda: seen.append(mx.is_np_array()))
        thread.start()
        thread.join()
        return seen[0]

    with mx.np_array():
        assert mx.is_np_array() and not elsewhere()
    mx.npx.set_np()
    try:
        assert elsewhere()
        with pytest.raises(ValueError, match="reset_np"):
            mx.set_np_shape(False)
    finally:
        mx.npx.reset_np()


def test_get_mnist_has_mxnets_keys_and_dtypes(monkeypatch):
    def mnist(folder, *, train, download):
        return np.zeros((2 + train, 1, 28, 28), np.float32), np.arange(2 + train)

    monkeypatch.setattr(data, "mnist", mnist)
    assert {k: (len(v), v.dtype.name) for k, v in mx.test_utils.get_mnist().items()} == {
        "train_data": (3, "float32"),
        "train_label": (3, "int8"),
        "test_data": (2, "float32"),
        "test_label": (2, "int8"),
    }
    train, _ = mx.test_utils.get_mnist_iterator(2, (784,))
    assert [batch.data[0].shape for batch in train] == [(2, 784)]


def test_download_keeps_a_file_that_is_there(tmp_path):
    (tmp_path / "cat.jpg").write_text("mine")
    path = mx.test_utils.download("http://127.0.0.1/cat.jpg", dirname=str(tmp_path))
    assert path == str(tmp_path / "cat.jpg") and (tmp_path / "cat.jpg").read_text() == "mine"


def test_the_profiler_counts_calls_while_it_runs(tmp_path):
    x = mx.nd.ones(2)
    mx.profiler.set_config(profile_all=True, filename=tmp_path / "profile.json")
    mx.profiler.set_state("run")
    x.asnumpy(), x.asnumpy()
    mx.profiler.dump()
    x.asnumpy()
    rows = json.loads((tmp_path / "profile.json").read_text())
    assert [row["count"] for row in rows if row["name"].endswith("asnumpy")] == [2]
    assert "asnumpy" in mx.profiler.dumps(reset=True)
    assert "asnumpy" not in mx.profiler.dumps()


def test_the_engine_remembers_its_bulk_size():
    with mx.engine.bulk(7):
        assert mx.engine.set_bulk_size(7) == 7
    assert mx.engine.set_bulk_size(0) == 0
