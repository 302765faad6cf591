import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import twin_networks as twins
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import nbtensor as nbt
from nbtensor import nn, optim

FILES = Path(__file__).with_name("files")
DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", ">f4", ">i8"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


@given(
    array=hnp.arrays(st.sampled_from(DTYPES), hnp.array_shapes(min_dims=0, min_side=0)),
    view=st.sampled_from([lambda x: x, lambda x: x.T, lambda x: x[::-2] if x.ndim else x]),
    as_tensor=st.booleans(),
)
def test_every_dtype_shape_and_layout_comes_back_bit_for_bit(folder, array, view, as_tensor):
    nbt.save(view(nbt.tensor(array) if as_tensor else array), folder / "x")
    found, expected = nbt.load(folder / "x"), view(array).astype(array.dtype.newbyteorder("="))
    assert (type(found), found.dtype, found.shape) == (nbt.Tensor, expected.dtype, expected.shape)
    assert found.numpy().tobytes() == expected.tobytes()


def test_dicts_keep_their_nesting_and_loaded_tensors_are_their_own(path):
    model = nn.Linear(2, 3)
    optimizer = optim.Adam(model.parameters(), 0.25)
    nbt.save({"model": model, "optimizer": optimizer, "at": {"epoch": 3, "é.b": 0.1}}, path)
    found = nbt.load(path)
    assert {name: value.item() for name, value in found["at"].items()} == {"epoch": 3, "é.b": 0.1}
    (twin := optim.Adam(model.parameters())).load_state_dict(found["optimizer"])
    assert twin.lr == 0.25
    found["model"]["weight"][...] = 0
    assert (nbt.load(path)["model"]["weight"] == model.weight).all()
    for value in ({}, {"tensor": 1}, {"a/b": 1, "": 2}):
        nbt.save(value, path)
        assert {name: x.item() for name, x in nbt.load(path).items()} == value


def test_tied_weights_are_saved_under_each_name(path):
    def build():
        model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5, bias=False))
        model[1].weight = model[0].weight
        return model

    nbt.save(model := build(), path)
    (twin := build()).load_state_dict(nbt.load(path))
    assert list(nbt.load(path)) == ["0.weight", "1.weight"]
    assert twin[0].weight is twin[1].weight and (twin[0].weight == model[0].weight).all()
    with pytest.raises(nbt.ShapeError, match=r"0\.weight and 1\.weight differ"):
        twin.load_state_dict(nbt.load(path) | {"1.weight": nbt.zeros((5, 2))})


def test_all_that_does_not_fit_is_listed_and_nothing_is_loaded(path):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    before = model.state_dict()
    state = {name: value + 1 for name, value in before.items() if name != "1.bias"}
    nbt.save(state | {"1.weight": np.ones((2, 3)), "extra": 1}, path)
    words = r"1.bias is missing.*extra is not in the model.*1.weight has shape \(2, 3\)"
    with pytest.raises(nbt.ShapeError, match=words):
        model.load_state_dict(nbt.load(path))
    assert all((value == before[name]).all() for name, value in model.state_dict().items())


@pytest.mark.parametrize("name", ["from-pytorch", "from-pytorch-bfloat16", "from-nbtensor"])
def test_the_same_file_gives_the_outputs_that_pytorch_gave(name):
    state, model = nbt.load(FILES / f"{name}.safetensors"), twins.build(nn)
    model.load_state_dict(state)
    assert {str(x.dtype) for x in state.values()} == {"float32", "int64"}
    outputs = model(nbt.tensor(twins.IMAGES), nbt.tensor(twins.TOKENS))
    expected = nbt.load(FILES / "pytorch-outputs.safetensors")[name]
    np.testing.assert_allclose(outputs.numpy(), expected.numpy(), atol=1e-5)


def test_save_still_writes_what_pytorch_read(path):
    (model := twins.build(nn)).load_state_dict(nbt.load(FILES / "from-nbtensor.safetensors"))
    nbt.save(model, path)
    now, then = (
        dict(safetensors.deserialize(file.read_bytes()))
        for file in (path, FILES / "from-nbtensor.safetensors")
    )
    assert now == then


def test_version_1_still_loads():
    """Never write these files again."""
    assert nbt.load(FILES / "v1-tensor.safetensors").tolist() == [[1, 2], [3, 4]]
    nested = nbt.load(FILES / "v1-nested.safetensors")
    assert (nested["a"]["b.c"].tolist(), nested["d"].item()) == ([0.5, -1], True)


@pytest.mark.parametrize(
    ("value", "error", "words"),
    [
        ("weights.safetensors", TypeError, "value first"),
        ([nbt.ones(2)], TypeError, "the value is a list"),
        ({"a": {"b": "text"}}, TypeError, r"\['a'\]\['b'\] is a str"),
        ({"a": np.array([None])}, TypeError, "ndarray of object"),
        ({1: 1}, TypeError, r"\[1\] is not text"),
        ({"a": {"b/c": 1}}, ValueError, "b/c.*Rename"),
        ({"__metadata__": 1}, ValueError, "__metadata__"),
        ({"a": {}}, ValueError, "holds no tensors"),
        ({"z": np.ones(1, np.complex128)}, nbt.DTypeError, "'z' is complex128"),
    ],
)
def test_what_cannot_be_saved(path, value, error, words):
    with pytest.raises(error, match=words):
        nbt.save(value, path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_write_that_fails_leaves_the_old_file_and_no_litter(path, monkeypatch, error):
    def fail(arrays, name, metadata):
        Path(name).write_bytes(b"half")
        raise error

    nbt.save(1, path)
    monkeypatch.setattr(safetensors.numpy, "save_file", fail)
    with pytest.raises(error):
        nbt.save(2, path)
    assert nbt.load(path).item() == 1 and list(path.parent.iterdir()) == [path]


def test_bad_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"Make this folder.*nowhere"):
        nbt.save(1, tmp_path / "nowhere" / "x")
    with pytest.raises(FileNotFoundError):
        nbt.load(tmp_path / "x")
    for call in (lambda: nbt.save(1, tmp_path), lambda: nbt.load(tmp_path)):
        with pytest.raises(nbt.FileError, match="is a folder"):
            call()


@pytest.mark.skipif(os.name == "nt", reason="it has no such modes or pipes")
def test_modes_links_and_pipes(path):
    (plain := path.with_name("plain")).touch()
    nbt.save(1, path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    nbt.save(2, link)
    assert link.is_symlink() and nbt.load(path).item() == 2
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(nbt.FileError, match="device"):
        nbt.load(pipe)


PEAKS = """
import sys, nbtensor as nbt
def peak(call):
    def read(key):
        return next(int(line.split()[1]) for line in open("/proc/self/status") if key in line)
    open("/proc/self/clear_refs", "w").write("5")
    before = read("VmRSS")
    call()
    return (read("VmHWM") - before) / 2**10
for width in (2, 3600):  # the first round does the imports
    model, path, x = nbt.nn.Linear(width, width), sys.argv[1], nbt.ones((1, width))
    calls = (lambda: nbt.save(model, path), lambda: model.load_state_dict(nbt.load(path)),
             lambda: nbt.export_onnx(model, path, x), lambda: nbt.Graph.load(path))
    peaks = [peak(call) for call in calls]
print(max(peaks))
"""


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="it reads Linux's peak")
def test_saving_and_loading_take_at_most_the_size_of_the_file(path):
    megabytes = float(subprocess.check_output([sys.executable, "-c", PEAKS, path]))
    assert 0.8 < megabytes / (path.stat().st_size / 2**20) < 1.2
