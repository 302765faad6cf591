"""ONNX files that are damaged or hostile are refused, with the cause."""

import os
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import nbtensor as nbt

WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)


def foreign(weight=None):
    """y = x + w, as another program would write it."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (2, 3)) for name in "xy")
    weights = [weight or numpy_helper.from_array(WEIGHT, "w")]
    graph = helper.make_graph([helper.make_node("Add", ["x", "w"], ["y"])], "g", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def external(location, dims=(2, 3), name="w", **more):
    tensor = TensorProto(name=name, dims=dims, data_type=TensorProto.FLOAT, data_location=1)
    for key, value in {"location": location, **more}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


@pytest.fixture
def path(tmp_path):
    """A model's place, with data beside it, and more that is outside its folder."""
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "data").write_bytes(bytes(8) + WEIGHT.tobytes())
    (tmp_path / "outside").write_bytes(WEIGHT.tobytes())
    return tmp_path / "model" / "m.onnx"


def refusal(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    with pytest.raises(nbt.FileError) as caught:
        nbt.Graph.load(path)
    assert str(path) in str(caught.value)
    return str(caught.value)


def test_a_file_that_is_cut_anywhere_is_refused_as_cut_off(path):
    nbt.export_onnx(nbt.nn.Linear(2, 1), path, example=nbt.ones((1, 2)))
    for whole in (path.read_bytes(), foreign().SerializeToString()):
        for size in range(1, len(whole)):
            assert "cut off" in refusal(path, whole[:size])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (b"version https://git-lfs", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (b"\x93NUMPY\x01\x00", "np.load"),
        (b"\x02" + bytes(7) + b"{}", "nbt.load"),
        (b"a,b\n1,2\n", "begins with b'a,b"),
        (b"\x08\x09\xff\xff\xff\x00", "damaged"),
        (b"\x08\x09\x3a" + b"\xff" * 8 + b"\x7f", "claims 9,223,372,036,854,775,819"),
    ],
)
def test_another_format_is_named(path, content, cause):
    assert cause in refusal(path, content)


def test_load_points_from_an_onnx_file_to_graph_load(path):
    path.write_bytes(foreign().SerializeToString())
    with pytest.raises(nbt.FileError, match=r"Graph\.load"):
        nbt.load(path)


def test_a_pickle_is_not_run(path, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    assert "pickle" in refusal(path, pickle.dumps(Trap()))
    assert not (tmp_path / "sprung").exists()


def test_a_missing_file_a_folder_and_a_pipe_are_refused(path):
    with pytest.raises(FileNotFoundError):
        nbt.Graph.load(path)
    os.mkfifo(path)
    for place in (path, path.parent):
        with pytest.raises(nbt.FileError, match="folder or a device"):
            nbt.Graph.load(place)


def test_a_file_over_the_limit_is_refused_unread(path):
    with path.open("wb") as file:
        file.write(b"\x08\x09")
        file.truncate(2**31)  # a hole, which takes no room
    with pytest.raises(nbt.FileError, match="over the 2 GB"):
        nbt.Graph.load(path)


@pytest.mark.parametrize("dims", [(10**9,), (10**6, 10**6), (2**62, 4), (-2, -3), (1,) * 99])
@pytest.mark.parametrize("held", [{"raw_data": bytes(24)}, {"float_data": [0] * 6}, None])
def test_an_absurd_size_sets_no_memory_aside(path, dims, held):
    weight = (
        TensorProto(name="w", dims=dims, data_type=1, **held) if held else external("data", dims)
    )
    refusal(path, b"")  # so that the imports are not counted
    tracemalloc.start()
    try:
        message = refusal(path, foreign(weight))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    assert "damaged" in message or "cut off" in message


def test_a_sparse_tensor_may_not_stand_for_terabytes(path):
    model, values = foreign(), numpy_helper.from_array(WEIGHT[0], "s")
    places = numpy_helper.from_array(np.arange(3))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [10**12]))
    assert "too large" in refusal(path, model)


@pytest.mark.parametrize(("kind", "cause"), [(8, "STRING"), (17, "FLOAT8E4M3FN"), (99, "type 99")])
def test_a_dtype_that_we_lack_is_named(path, kind, cause):
    assert cause in refusal(path, foreign(TensorProto(name="w", data_type=kind, raw_data=b"0")))


@pytest.mark.parametrize("location", ["data", "./data", "inner/link"])
def test_external_data_in_the_folder_is_read(path, location):
    (path.parent / "inner").mkdir()
    (path.parent / "inner" / "link").symlink_to("../data")
    path.write_bytes(foreign(external(location, offset=8)).SerializeToString())
    graph = nbt.Graph.load(path)
    np.testing.assert_array_equal(nbt.Session(graph).run("y", feed={"x": WEIGHT}), 2 * WEIGHT)


@pytest.mark.parametrize(
    "location",
    ["../outside", "a/../../outside", "..\\outside", "{top}/outside", "link", "up/outside"],
)
def test_external_data_may_not_leave_the_folder(path, tmp_path, location):
    (path.parent / "link").symlink_to(tmp_path / "outside")
    (path.parent / "up").symlink_to(tmp_path)
    model = foreign(external(location.format(top=tmp_path)))
    assert "outside the model's folder" in refusal(path, model)


@pytest.mark.parametrize("hiding_place", ["attribute", "subgraph", "function", "training"])
def test_a_tensor_is_checked_wherever_it_is(path, hiding_place):
    model, tensor = foreign(), external("../outside")
    node = helper.make_node("Constant", [], ["c"], value=tensor)
    if hiding_place == "attribute":
        model.graph.node.append(node)
    elif hiding_place == "subgraph":
        branch = helper.make_graph([node], "branch", [], [])
        model.graph.node.append(helper.make_node("If", ["x"], ["z"], then_branch=branch))
    elif hiding_place == "function":
        model.functions.add(name="f").node.append(node)
    else:
        model.training_info.add().algorithm.initializer.append(tensor)
    assert "outside the model's folder" in refusal(path, model)


@pytest.mark.parametrize(
    ("location", "place", "cause"),
    [
        ("gone", {}, "missing"),
        ("a\0b", {}, "missing"),
        ("ring", {}, "missing"),
        ("", {}, "folder or a device"),
        ("pipe", {}, "folder or a device"),
        ("data", {"offset": 9}, "cut off"),
        ("data", {"offset": 10**30}, "cut off"),
        ("data", {"offset": -1}, "offset or length"),
        ("data", {"offset": "eight"}, "offset or length"),
        ("data", {"length": 10**12}, "offset or length"),
    ],
)
def test_unusable_external_data_is_refused(path, location, place, cause):
    os.mkfifo(path.parent / "pipe")
    (path.parent / "ring").symlink_to("ring")
    assert cause in refusal(path, foreign(external(location, **place)))


def test_a_small_data_file_cannot_be_read_over_and_over(path):
    model = foreign()
    model.graph.initializer.extend(external("data", name=f"w{n}") for n in range(100))
    assert "many times over" in refusal(path, model)


def test_without_the_extra_the_error_names_it(tmp_path):
    code = "import sys; sys.modules['onnx'] = None; import nbtensor; nbtensor.Graph.load('m.onnx')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'nbtensor[onnx]'" in done.stderr


def test_a_safetensors_file_is_known_whatever_the_length_of_its_header(tmp_path):
    path, first_bytes = tmp_path / "weights.onnx", set()
    for length in range(1, 257, 8):
        nbt.save({"w" * length: nbt.ones(3)}, path)
        first_bytes.add(path.read_bytes()[0])
        with pytest.raises(nbt.FileError, match=r"but a safetensors file\. Read it with nbt\.load"):
            nbt.Graph.load(path)
    assert 8 in first_bytes  # as an ONNX model's is
