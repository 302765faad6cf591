"""A well-formed file with a senseless or hostile model in it is refused, with the cause."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_text import function, graph_of, model_of

import nbtensor as nbt
from nbtensor.io.onnx.importing import rules


def refused(text, words, opset=18, **initialisers):
    with pytest.raises(nbt.FileError, match=words):
        graph_of(model_of(text, opset, **initialisers))


def test_all_unsupported_ops_are_listed_at_once():
    text = """g (float[2] x, bool c) => (y) {
        a = NonZero(x) b = NonZero(x) d = com.example.Relu(x) e = own.Used(x)
        y = If<then_branch = t () => (r) { r = Unique(x) },
               else_branch = f () => (r) { r = Neg(x) }>(c)
    }"""
    text += function("Used (x) => (y)", "y = Nonsense(x)") + function(
        "Idle (x) => (y)", "y = Other(x)"
    )
    refused(text, r"cannot import: NonZero \(2 nodes\), Nonsense, Unique, com.example.Relu\. ")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = Neg(a) a = Neg(b) b = Add(x, a)", "cycle: the Neg node that gives 'a'"),
        ("y = Neg(y)", "cycle"),
        ("y = Add(x, ghost)", "Nothing in the model gives 'ghost', which the Add node"),
        ("a = Neg(x)", "Nothing in the model gives 'y', which an output needs"),
        ("y = Neg(x) y = Abs(x)", "'y' is given twice"),
        ("y = Add(x)", "its input B is missing"),
        ("y = Neg(x, x)", "it has 2 inputs, but takes 1"),
        ("y, z = Neg(x)", "it has 2 outputs, but gives 1"),
        ("y = Concat(x, x)", "its attribute axis is missing"),
        ("y = Softmax<axis=1.5>(x)", "has no float attribute 'axis'"),
        ("y = Relu<tilt=1>(x)", "has no int attribute 'tilt'"),
        ("y = Softmax<axis=5>(x)", r"Softmax node that gives 'y'.*\(2, 3\) has no axis 5"),
        ("y = MatMul(x, x)", "the left has 3 columns but the right has 2 rows"),
        ("y = Cast<to=16>(x)", "no dtype for the element type bfloat16"),
        ("y = Gelu(x)", "opset 18 has no such op"),
        ("y = SequenceConstruct(x)", "The output 'y' is not a tensor"),
        ("y = MaxPool<kernel_shape=[2]>(x)", "do not fit an image"),
        ("y = Where(x, x, x)", "the operands do not fit where"),
        ("y = LRN<size=0>(x)", "makes no sense|does not fit"),
        ("y = ConstantOfShape(huge)", r"\(1000000, 1000000\), beyond the limit"),
        ("a = Neg(huge) y = ConstantOfShape(a)", "negative size"),
        ("a = Unsqueeze(one, first) y = Expand(a, huge)", "beyond the limit"),
        ("y = Tile(x, huge)", "beyond the limit"),
        ("y = Range(zero, end, one)", "beyond the limit"),
        ("y = Range(zero, one, zero)", "a step of 0"),
        ("a = Range(zero, billion, one) b = ReduceMin(a) y = Reshape(x, b)", "to work out"),
        ("y = OneHot(one, end, huge)", "beyond the limit"),
        ("y = Split<num_outputs=1000000000>(x)", "1,000,000,000 parts"),
    ],
)
def test_a_bad_node_is_named(body, words):
    numbers = {"zero": 0, "one": 1, "billion": 10**9, "end": 2**62, "first": [0]}
    refused(f"g (float[2, 3] x) => (y) {{ {body} }}", words, **numbers, huge=[10**6, 10**6])


def test_a_large_constant_is_not_made_while_loading():
    graph = graph_of(
        model_of("g () => (y) { a = ConstantOfShape(s) y = Exp(a) }", s=[2**16, 2**16])
    )
    assert graph["y"].shape == (2**16, 2**16)


def test_functions_that_call_each_other():
    ring = function("A (x) => (y)", "y = own.B(x)") + function("B (x) => (y)", "y = own.A(x)")
    refused("g (float[2] x) => (y) { y = own.A(x) }" + ring, "The function 'A' calls itself")


def test_functions_that_double_at_each_level():
    text = "g (float[2] x) => (y) { y = own.F0(x) }" + function("F60 (x) => (y)", "y = Neg(x)")
    for i in range(60):
        text += function(f"F{i} (x) => (y)", f"a = own.F{i + 1}(x) y = own.F{i + 1}(a)")
    refused(text, "With its functions written out.*The limit is 200,000")


# Steps that no body can hold, so that their loops are written out.
GROWING, DRAWING = "Concat<axis=0>(v, v)", "RandomUniformLike(v)"


def loop(count, condition, start, step, on="Identity(c)"):
    body = f"b (int64 i, bool c, float[2] v) => (on, u) {{ on = {on} u = {step} }}"
    return f"Loop<body = {body}>({count}, {condition}, {start})"


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (loop("million", '""', "x", GROWING), "1,000,000 rounds"),
        (loop('""', "yes", "x", "Identity(v)"), "rounds, and the limit is 4,096"),
        (loop("some", '""', "x", loop("some", '""', "v", DRAWING)), "With its loops written out"),
    ],
    ids=["long", "endless", "nested"],
)
def test_loops_that_are_too_long(node, words):
    refused(f"g (float[2] x) => (y) {{ y = {node} }}", words, million=10**6, some=4000, yes=True)


def test_a_loop_whose_condition_never_turns_false(monkeypatch):
    monkeypatch.setattr(rules, "_MOST_ROUNDS", 50)
    node = loop('""', "yes", "x", "Neg(v)", on="And(c, c)")
    refused(f"g (float[2] x) => (y) {{ y = {node} }}", "51 rounds, and the limit is 50", yes=True)


def test_the_first_round_of_a_loop_shows_that_all_will_be_too_many(monkeypatch):
    made, neg = [], rules.RULES["Neg"]
    monkeypatch.setitem(rules.RULES, "Neg", lambda *given: made.append(1) or neg(*given))
    inner = loop('""', "yes", "v", "Neg(v)", on="Less(i, few)")
    node = loop("some", '""', "x", f"{inner} noise = {DRAWING}")
    refused(
        f"g (float[2] x) => (y) {{ y = {node} }}", "loops written out", some=4000, few=19, yes=True
    )
    assert len(made) == 20


def test_a_size_that_is_squared_again_and_again():
    steps = " ".join(f"a{i} = Add(s{i}, one) s{i + 1} = Mul(a{i}, a{i})" for i in range(40))
    text = f"g (float[N] x) => (y) {{ s0 = Shape(x) {steps} y = ConstantOfShape(s40) }}"
    refused(text, "the formula of a size has grown", one=[1])


def test_opsets_that_are_too_old_or_too_new():
    text = "g (float[2] x) => (y) { y = Add(x, x) }"
    refused(text, "its form of opset 6 is too old", opset=6)
    refused(text, "opset 999, and the package onnx knows up to", opset=999)


def test_inputs_that_cannot_be_placeholders():
    refused("g (string[2] x) => (y) { y = Identity(x) }", "input 'x'.*element type string")
    refused("g (seq(float[2]) x) => (y) { y = Identity(x) }", "input 'x' has sequence type")
    refused("g (float[] x) => (y) { y = Identity(x) }", r"how many axes.*shapes=\{'x'")


def test_the_importer_opens_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").write_bytes(bytes(8))
    model = model_of("g () => (y) { y = Neg(w) }", w=np.zeros(2, np.float32))
    weight = model.graph.initializer[0]
    weight.data_location = TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="data")
    with pytest.raises(nbt.FileError, match="initialiser 'w': its data is in another file"):
        graph_of(model)
