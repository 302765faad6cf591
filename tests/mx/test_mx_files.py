"""MXNet's binary files: those that it wrote, every older layout, and damaged ones."""

import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from mx_cases import FOLDER, encode, same

import nbtensor as nbt
import nbtensor.mx as mx
from nbtensor.mx import MXNetError, nd

FILES = FOLDER / "files"
EXPECTED = json.loads((FILES / "expected.json").read_text())
WRITTEN = sorted(path for path in FILES.iterdir() if path.suffix in (".nd", ".params"))
DTYPES = ["float16", "float32", "float64", "uint8", "int8", "int32", "int64", "bool"]
SIX = np.arange(6, dtype="<f4")


def file_of(*entries):
    return struct.pack("<3Q", 0x112, 0, len(entries)) + b"".join(entries) + bytes(8)


@pytest.mark.parametrize("name", EXPECTED["arrays"])
def test_arrays_that_mxnet_saved(name):
    assert encode(nd.load(FILES / name)) == EXPECTED["arrays"][name]


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_models_that_mxnet_saved(name):
    model, scope = EXPECTED["models"][name], {"gluon": mx.gluon}
    assert {k: list(v.shape) for k, v in nd.load(FILES / name).items()} == model["parameters"]
    exec(model["architecture"], scope)
    scope["net"].load_parameters(str(FILES / name))
    x = nd.array(model["input"]["values"]).reshape(model["input"]["shape"])
    assert same(model["output"], encode(scope["net"](x)))


@pytest.mark.parametrize("name", [*EXPECTED["arrays"], *EXPECTED["models"]])
def test_we_write_the_very_bytes_that_mxnet_does(name, tmp_path):
    nd.save(tmp_path / name, nd.load(FILES / name))
    assert (tmp_path / name).read_bytes() == (FILES / name).read_bytes()


@pytest.mark.parametrize(
    "head",
    [
        struct.pack("<3I", 2, 2, 3),
        struct.pack("<2I2q", 0xF993FAC8, 2, 2, 3),
        struct.pack("<3I2q", 0xF993FAC9, 0, 2, 2, 3),
        struct.pack("<3I2q", 0xF993FACA, 0, 2, 2, 3),
    ],
    ids=["unversioned", "1", "2", "3"],
)
def test_every_version_is_read_even_if_its_gpu_is_gone(head):
    (x,) = nd.load_frombuffer(file_of(head + struct.pack("<3i", 2, 99, 0) + SIX.tobytes()))
    assert (x.asnumpy().tolist(), x.context) == ([[0, 1, 2], [3, 4, 5]], mx.cpu())


def test_sparse_arrays_become_dense():
    loaded = nd.load(FILES / "sparse.nd")  # MXNet's `tostype` of this matrix, and of zeros
    for name in ("csr", "row_sparse"):
        assert loaded[name].asnumpy().tolist() == [[0, 1.5, 0], [0, 0, 0], [2, 0, -3]]
        assert loaded[f"empty_{name}"].asnumpy().tolist() == [[0, 0], [0, 0]]


def test_bfloat16_becomes_float32():
    entry = struct.pack("<3Iq3i2H", 0xF993FAC9, 0, 1, 2, 1, 0, 12, 0x3FC0, 0xC040)
    assert nd.load_frombuffer(file_of(entry))[0].asnumpy().tolist() == [1.5, -3]


@settings(max_examples=30)
@given(
    st.dictionaries(
        st.text(max_size=5),
        arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(min_side=0, max_side=3)),
        min_size=1,
        max_size=3,
    )
)
def test_what_is_saved_comes_back(tmp_path, named):
    nd.save(tmp_path / "a", {name: nd.array(x, dtype=x.dtype) for name, x in named.items()})
    loaded = nd.load(tmp_path / "a")
    assert list(loaded) == list(named)
    for name, x in named.items():
        np.testing.assert_array_equal(loaded[name].asnumpy(), x, strict=True)
        loaded[name][:] = 0  # it owns its memory


@pytest.mark.parametrize("name", ["dict.nd", "sparse.nd"])
def test_a_file_cut_anywhere_is_refused(name):
    data = (FILES / name).read_bytes()
    for end in range(len(data)):
        with pytest.raises(MXNetError, match=r"damaged|empty"):
            nd.load_frombuffer(data[:end])


_PATCHES = st.binary(min_size=1, max_size=8) | st.sampled_from(
    [struct.pack("<q", n) for n in (-1, 0, 1, 2, 33, 2**31, 2**40, 2**62, -(2**63))]
)


@settings(max_examples=400)
@given(st.sampled_from(WRITTEN), st.lists(st.tuples(st.integers(8, 700), _PATCHES), max_size=3))
def test_a_changed_file_loads_or_is_refused(path, patches):
    data = bytearray(path.read_bytes())
    for at, patch in patches:
        data[at % len(data) : at % len(data) + len(patch)] = patch
    try:
        loaded = nd.load_frombuffer(data)
    except MXNetError as error:
        assert isinstance(error, nbt.FileError) and "The buffer" in str(error)
    else:
        found = loaded.values() if isinstance(loaded, dict) else loaded
        assert all(isinstance(x, nd.NDArray) for x in found)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (struct.pack("<3Q", 0x112, 0, 2**60), "arrays needs"),
        (file_of(struct.pack("<3I2q3i", 0xF993FAC9, 0, 2, 2**20, 2**20, 1, 0, 0)), "are left"),
        (file_of(struct.pack("<3Iq3i", 0xF993FAC9, 0, 1, 1, 1, 0, 77)), "dtype number 77"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (struct.pack("<Q", 2) + b'{"a": 1}', "safetensors"),
        (b"<!DOCTYPE html>", "web page"),
    ],
)
def test_a_refusal_says_what_is_wrong(data, words):
    with pytest.raises(MXNetError, match=words):
        nd.load_frombuffer(data)


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(MXNetError, match="No such file"):
        nd.load(tmp_path / "missing")
    with pytest.raises(MXNetError, match="folder"):
        nd.load(tmp_path)


@pytest.mark.parametrize(
    "bad", [[np.ones(2)], {1: nd.ones(1)}, 5, [nd.ones(1), nd.ones(1, dtype="complex64")]]
)
def test_a_failed_save_leaves_the_old_file(tmp_path, bad):
    nd.save(tmp_path / "a", nd.arange(3))
    with pytest.raises((TypeError, ValueError, MXNetError)):
        nd.save(tmp_path / "a", bad)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    assert nd.load(tmp_path / "a")[0].asnumpy().tolist() == [0, 1, 2]
