"""What the node tests leave out: free axes, older opsets, functions, control flow and variables."""

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnx_text import function, graph_of, model_of

import nbtensor as nbt

END = 2**63 - 1


def floats(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def ours(graph, feed):
    results = nbt.Session(graph, compile=False).run(list(graph.outputs), feed)
    return [result.numpy() for result in results]


def assert_as_in_onnx_runtime(model, *feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    graph = graph_of(model)
    for feed in feeds:
        for found, wanted in zip(ours(graph, feed), session.run(None, feed), strict=True):
            assert_allclose(found, wanted, rtol=1e-4, atol=1e-5, strict=True)
    return graph


def op_names(graph):
    return [node.op.name for node in graph._definition().nodes]


# Each works on x, of shape (n, 2, h, w). Its free sizes are at hand as the vectors n, h and w.
ON_FREE_AXES = {
    "flatten": (13, "s = Concat<axis=0>(n, last) y = Reshape(x, s)"),
    "merge": (13, "a = Mul(h, w) s = Concat<axis=0>(zero, last, a) y = Reshape(x, s)"),
    "count": (13, "s = Shape(x) a = ReduceProd(s) y = Reshape(x, a)"),
    "tail": (13, "a = Neg(n) y = Slice(x, a, end, two)"),
    "all but one": (13, "a = Sub(h, one) y = Slice(x, zero, a, two)"),
    "half": (13, "a = Div(h, two) y = Slice(x, a, end, two, two)"),
    "backwards": (13, "a = Neg(end) b = Neg(two) y = Slice(x, b, a, two, b)"),
    "old slice": (9, f"y = Slice<starts=[1, -3], ends=[{END}, -1], axes=[2, 3]>(x)"),
    "split": (18, "y, b = Split<axis=2, num_outputs=2>(x)"),
    "tile": (13, "s = Concat<axis=0>(one, n, two, one) y = Tile(x, s)"),
    "expand": (
        13,
        """s = Concat<axis=0>(h, last, last, last, w) m = Equal(s, last) t = Where(m, one, s)
        y = Expand(x, t)""",
    ),
    "scale by size": (13, "a = Cast<to=1>(w) b = Sqrt(a) y = Div(x, b)"),
    "range": (
        13,
        """a = Squeeze(w) b = Squeeze(zero) c = Squeeze(last) r = Range(a, b, c) f = Cast<to=1>(r)
        y = Mul(x, f)""",
    ),
    "reflect": (13, 'p = Constant<value_ints=[0,0,2,-1,0,0,1,3]>() y = Pad<mode="reflect">(x, p)'),
    "pad to even": (18, 'a = Mod(h, two) p = Concat<axis=0>(zero, a) y = Pad(x, p, "", two)'),
    "old pad": (9, "y = Pad<pads=[0,0,1,0,0,0,2,1], value=2.0>(x)"),
    "old softmax": (11, "y = Softmax<axis=2>(x)"),
    "old clip": (9, "y = Clip<min=-0.5>(x)"),
    "old axes": (
        11,
        "a = ReduceSum<axes=[2]>(x) b = Squeeze<axes=[2]>(a) y = Unsqueeze<axes=[0]>(b)",
    ),
    "same": (13, 'y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, k)'),
    "transposed": (
        13,
        "y = ConvTranspose<strides=[2,3], pads=[1,0,1,2], output_padding=[1,1]>(x, k)",
    ),
    "ceil": (13, "y = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0], ceil_mode=1>(x)"),
    "average": (19, "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)"),
    "overhang": (
        19,
        "y = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, count_include_pad=1>(x)",
    ),
    "dilated overhang": (
        19,
        """y = AveragePool<kernel_shape=[2,2], strides=[3,3], dilations=[2,2], ceil_mode=1,
                           count_include_pad=1>(x)""",
    ),
    "upsample": (9, "y = Upsample(x, scales)"),
    "old resize": (10, 'y = Resize<mode="linear">(x, scales)'),
    "resize": (13, 'y = Resize<mode="cubic">(x, "", scales)'),
    "resize by floats": (
        13,
        """s = Shape(x) a = Cast<to=1>(s) b = Mul(a, scales) c = Floor(b) d = Cast<to=7>(c)
        y = Resize<mode="linear">(x, "", "", d)""",
    ),
    "volumes": (
        13,
        """a = Unsqueeze(x, one) b = Unsqueeze(k, one) c = Conv<pads=[1,1,1,0,1,1]>(a, b)
        y = ConvTranspose<strides=[2,1,1], pads=[1,0,0,0,0,0]>(c, b)""",
    ),
    "sequence": (
        13,
        """s = SplitToSequence<axis=1, keepdims=0>(x) i = Squeeze(last) a = SequenceAt(s, i)
        t = SequenceErase(s) m = SequenceLength(t) e = SequenceConstruct(a) j = Sub(m, m)
        b = SequenceAt(t, j) u = SequenceInsert(e, b)
        y = ConcatFromSequence<axis=0, new_axis=1>(u)""",
    ),
    "defined by ONNX": (13, "y = MeanVarianceNormalization(x)"),
}


@pytest.mark.parametrize("name", ON_FREE_AXES)
def test_free_axes_stay_free(name):
    opset, body = ON_FREE_AXES[name]
    sizes = "all = Shape(x) n = Gather(all, zero) h = Gather(all, two) w = Gather(all, last)"
    vectors = {"zero": [0], "one": [1], "two": [2], "last": [-1], "end": [END]}
    model = model_of(
        f"g (float[N, 2, H, W] x) => (y) {{ {sizes} {body} }}",
        opset,
        **vectors,
        k=floats(2, 2, 3, 3),
        scales=np.float32([1, 1, 2, 1.5]),
    )
    assert_as_in_onnx_runtime(model, {"x": floats(3, 2, 7, 6)}, {"x": floats(1, 2, 4, 9)})


@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "settings", "fused"),
    [
        ("RNN", 1, "", True),
        ("GRU", 3, ", linear_before_reset=1", True),
        ("GRU", 3, "", False),
        ("LSTM", 4, "", True),
        ("LSTM", 4, ", clip=0.7, input_forget=1", False),
    ],
)
def test_recurrent_layers_stop_at_each_samples_length(op, gates, settings, fused, direction):
    ways, steps = 1 + (direction == "bidirectional"), "T" if fused else 4
    model = model_of(
        f"""g (float[{steps}, N, 2] x, int32[N] lengths, float[{ways}, N, 3] h) => (y, last) {{
            y, last = {op}<hidden_size=3, direction="{direction}"{settings}>(x, w, r, b, lengths, h)
        }}""",
        w=floats(ways, 3 * gates, 2),
        r=floats(ways, 3 * gates, 3),
        b=floats(ways, 6 * gates),
    )
    feed = {"x": floats(4, 3, 2), "lengths": np.int32([4, 1, 3]), "h": floats(ways, 3, 3)}
    assert (op.lower() in op_names(assert_as_in_onnx_runtime(model, feed))) == fused


@pytest.mark.parametrize(
    ("op", "gates", "compile"), [("RNN", 1, "auto"), ("GRU", 3, False), ("LSTM", 4, False)]
)
def test_a_recurrent_layer_has_gradients_for_any_number_of_steps(op, gates, compile):
    settings = "hidden_size=3" + ", linear_before_reset=1" * (op == "GRU")
    model = model_of(
        f"g (float[T, N, 2] x) => (y) {{ y = {op}<{settings}>(x, w, r, b) }}",
        w=floats(1, 3 * gates, 2),
        r=floats(1, 3 * gates, 3),
        b=floats(1, 6 * gates),
    )
    free, fixed = graph_of(model), graph_of(model, shapes={"x": (4, 5, 2)})
    found, wanted = (
        nbt.Session(graph, compile=compile).run(graph.gradients("y"), {"x": floats(4, 5, 2)})
        for graph in (free, fixed)
    )
    for name in "wrb":
        assert_allclose(found[name], wanted[name], rtol=1e-4, atol=1e-5)
    found, wanted = (
        nbt.Session(g, compile=False).run(
            g.gradients(g.gradients("y", "r")), {"x": np.ones((4, 5, 2), "f")}
        )
        for g in (free, fixed)
    )
    assert_allclose(found["w"], wanted["w"], rtol=1e-4, atol=1e-5)


def test_a_reshape_that_fits_only_some_sizes_is_checked_when_it_runs():
    graph = graph_of(model_of("g (float[N] x) => (y) { y = Reshape(x, s) }", s=[-1, 2]))
    assert ours(graph, {"x": [1, 2, 3, 4]})[0].tolist() == [[1, 2], [3, 4]]
    with pytest.raises(nbt.ShapeError, match=r"shape \(3,\) holds 3 elements"):
        ours(graph, {"x": [1, 2, 3]})


def test_a_slice_that_falls_outside_a_free_axis_is_refused_when_it_runs():
    graph = graph_of(model_of("g (float[N] x) => (y) { y = Slice(x, a, b) }", a=[-5], b=[-4]))
    assert ours(graph, {"x": np.arange(6)})[0].tolist() == [1]
    with pytest.raises(nbt.ShapeError, match="With N = 3, the node 'y' cannot run"):
        ours(graph, {"x": np.arange(3)})


def test_a_recurrent_layer_takes_other_activations():
    model = model_of(
        """g (float[3, N, 2] x) => (y) {
            y = LSTM<hidden_size=1, activations=["HardSigmoid", "LeakyRelu", "Softsign"],
                     activation_alpha=[0.3, 0.1], activation_beta=[0.4]>(x, w, r)
        }""",
        w=floats(1, 4, 2),
        r=floats(1, 4, 1),
    )
    assert_as_in_onnx_runtime(model, {"x": floats(3, 5, 2)})


def test_local_functions_become_scopes_and_pass_their_attributes_on():
    model = model_of(
        "g (float[N, 3] x) => (y) { a = own.Block<slope=0.5>(x, w) y = own.Block(a, w) }"
        + function(
            "Block <slope: float = 0.25> (x, w) => (y)",
            "a = MatMul(x, w) y = own.Bend<by: float = @slope>(a)",
        )
        + function("Bend <by> (x) => (y)", "y = LeakyRelu<alpha: float = @by>(x)"),
        w=floats(3, 3),
    )
    graph, x = graph_of(model), floats(4, 3)
    a = x @ floats(3, 3)
    b = np.maximum(a, 0.5 * a) @ floats(3, 3)
    assert_allclose(ours(graph, {"x": x})[0], np.maximum(b, 0.25 * b), rtol=1e-5)
    assert "Block/Bend/leaky_relu" in graph
    assert list(graph.variables) == ["w"]


def test_functions_may_nest_deeper_than_pythons_stack():
    chain = [function(f"F{i} (x) => (y)", f"y = own.F{i + 1}(x)") for i in range(1200)]
    text = "g (float[2] x) => (y) { y = own.F0(x) }" + function("F1200 (x) => (y)", "y = Neg(x)")
    assert ours(graph_of(model_of(text + "".join(chain))), {"x": [1, 2]})[0].tolist() == [-1, -2]


def test_a_branch_that_the_data_chooses_and_a_loop():
    model = model_of(
        """g (float[N] x) => (y, trail) {
            total = ReduceSum<keepdims=0>(x)
            up = Greater(total, nought)
            z = If<then_branch = a () => (float[N] r) { r = Exp(x) },
                   else_branch = b () => (float[N] r) { r = Neg(x) }>(up)
            y, trail = Loop<body = c (int64 i, bool go, float[N] v)
                => (bool on, float[N] u, float[N] t) {
                on = Less(i, two)
                u = Mul(v, x)
                t = Identity(v)
            }>(many, yes, z)
        }""",
        nought=np.float32(0),
        two=2,
        many=END,
        yes=True,
    )
    assert_as_in_onnx_runtime(model, {"x": np.float32([1, 2])}, {"x": np.float32([1, -2, -3])})


def ops_in(graph):
    return {node.op.name for node in graph._definition().nodes}


def test_a_scan_of_any_length_stays_a_loop_whose_weights_are_trained():
    model = model_of(
        """g (float[2, T, 3] x, float[2, 3] first) => (last, y) {
            last, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
                           scan_output_axes=[-1], body = b (float[2, 3] h, float[2, 3] row)
                => (float[2, 3] next, float[2, 3] shown) {
                product = MatMul(h, m)
                next = Add(product, row)
                shown = Tanh(next)
            }>(first, x)
        }""",
        m=floats(3, 3),
    )
    feeds = [{"x": floats(2, steps, 3), "first": floats(2, 3)} for steps in (1, 5)]
    graph = assert_as_in_onnx_runtime(model, *feeds)
    assert "scan" in ops_in(graph) and list(graph.gradients("y")) == ["m"]


@pytest.mark.parametrize(
    ("count", "condition", "step", "op"),
    [
        ("many", "", "Mul(v, x)", "scan"),
        ("many", "always", "Add(v, x)", "scan"),
        ("", "yes", "Add(v, x)", "while_loop"),
        ("n", "", "Add(v, x)", "while_loop"),
        ("few", "yes", "Add(v, x)", "while_loop"),
        ("few", "", "Concat<axis=0>(v, x)", "concat"),
    ],
)
def test_a_loop_stays_one_unless_its_carry_grows(count, condition, step, op):
    going = {"yes": "Less(total, limit)", "always": "Identity(always)", "": "Identity(go)"}[
        condition
    ]
    model = model_of(
        f"""g (float[2] x, int64 n) => (y) {{
            y = Loop<body = b (int64 i, bool go, float[K] v) => (bool on, float[L] u) {{
                u = {step}
                total = ReduceSum<keepdims=0>(u)
                on = {going}
            }}>({count or '""'}, {condition or '""'}, x)
        }}""",
        many=50,
        few=4,
        yes=True,
        always=True,
        limit=np.float32(9),
    )
    feeds = [{"x": np.float32(x), "n": np.array(n)} for x, n in (([1, 1], 0), ([1, 0], 7))]
    assert op in ops_in(assert_as_in_onnx_runtime(model, *feeds))


def test_our_own_loops_and_branches_come_back_from_onnx_alone(tmp_path):
    def model(xs):
        def step(h, x):
            h = nbt.cond(x.sum() > 0, lambda: nbt.tanh(h + x), lambda: h * xs.mean())
            return h, nbt.while_loop(lambda v: v.sum() < 9, lambda v: v * 2, h * h + 1)

        return nbt.scan(step, xs[0], xs, reverse=True)[1]

    nbt.export_onnx(model, tmp_path / "loops.onnx", nbt.ones((4, 3)))
    stripped = onnx.load(tmp_path / "loops.onnx")
    del stripped.metadata_props[:]
    xs, name = floats(7, 3), stripped.graph.input[0].name
    graph = assert_as_in_onnx_runtime(stripped, {name: xs})
    assert_allclose(ours(graph, {name: xs})[0], model(nbt.tensor(xs)).numpy(), rtol=1e-5)


def test_nodes_may_come_in_any_order():
    graph = graph_of(model_of("g (float[1] x) => (y) { y = Neg(a) a = Abs(x) }"))
    assert ours(graph, {"x": [-2]})[0].tolist() == [-2]


def test_layers_that_are_spelled_out_are_known_again():
    def text(axis):
        return f"""g (float[N, 4, 4] x) => (y) {{
            m = ReduceMean<axes=[{axis}]>(x) d = Sub(x, m) s = Pow(d, two)
            v = ReduceMean<axes=[{axis}]>(s) e = Add(v, eps) r = Sqrt(e) z = Div(d, r) a = Mul(z, w)
            n = Add(b, a) q = Div(n, root) f = Erf(q) p = Add(f, one) t = Mul(n, p) y = Mul(t, half)
        }}"""

    numbers = {"two": 2, "eps": 0.1, "root": 2**0.5, "one": 1, "half": 0.5, "b": [1, 2, 3, 4]}
    weights = {name: np.float32(value) for name, value in numbers.items()} | {"w": floats(4)}
    last, other = (
        assert_as_in_onnx_runtime(model_of(text(axis), 13, **weights), {"x": floats(2, 4, 4)})
        for axis in (-1, 1)
    )
    assert op_names(last) == ["input", "input", "input", "layer_norm", "gelu"]
    assert "layer_norm" not in op_names(other)


def test_only_weights_are_trained():
    model = model_of(
        """g (float[N, 2] x) => (y) {
            twin = Identity(zeros)
            a = BatchNormalization(x, ones, zeros, zeros, ones)
            b = PRelu(a, twin) c = Mul(b, number) d = Add(c, mask) y = Add(d, bias)
        }""",
        ones=np.ones(2, np.float32),
        zeros=np.zeros(2, np.float32),
        number=np.float32(2),
        mask=np.float32([0, -np.inf]),
        bias=np.float32([1]),
        unused=floats(3),
    )
    graph = graph_of(model)
    assert graph.trainable_variables.keys() == {"ones", "zeros", "twin", "bias"}
    assert len(graph.variables) == 6  # the statistics do not move with the weights that equal them


def loaded(model, tmp_path, producer="", **options):
    model.producer_name = producer
    onnx.save(model, tmp_path / "m.onnx")
    return nbt.Graph.load(tmp_path / "m.onnx", **options)


def test_without_names_the_use_tells_weights_from_buffers(tmp_path, caplog):
    model = model_of(
        """g (float[N, 4] x) => (y) {
            a = Sub(x, t0) b = Div(a, t1) w = Transpose(t2) c = MatMul(b, w) d = Add(t3, c)
            s = Mul(d, d) m = ReduceMean<axes=[1]>(s) r = Sqrt(m) n = Div(d, r) e = Mul(t4, n)
            f = Add(e, t5) h = Mul(f, t6) y = Add(h, t7)
        }""",
        13,
        **{f"t{n}": floats(4, 4) if n == 2 else floats(4) for n in range(8)},
    )
    assert list(loaded(model, tmp_path).trainable_variables) == ["t2", "t3", "t4", "t5"]
    assert "trainable: none. Taken as fixed: 't0', 't1', 't6', 't7'." in caplog.text
    caplog.clear()
    graph = loaded(model, tmp_path, trainable={"*": False, "t[67]": True})
    assert list(graph.trainable_variables) == ["t6", "t7"] and not caplog.text
    with graph:
        step = nbt.optim.SGD(graph.variables.values(), lr=1).minimize(graph["y"].sum())
    session = nbt.Session(graph, compile=False)
    session.run(step, {"x": floats(1, 4)})
    assert_allclose(session.run(["t0", "t7"]), [floats(4), floats(4) - 1], atol=1e-6)
    graph.save(path := tmp_path / "own.onnx")
    assert list(nbt.Graph.load(path, trainable={"t6": False}).trainable_variables) == ["t7"]
    with pytest.raises(nbt.GraphError, match=r"'t9', which matches no variable.*'t0'"):
        nbt.Graph.load(path, trainable={"t9": True})
    with pytest.raises(TypeError, match="Pass a dict"):
        nbt.Graph.load(path, trainable=["t0"])


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_the_bias_of_a_convolution_in_three_axes_is_trained(op, tmp_path):
    text = f"g (float[N, 2, D, 4, 4] x) => (y) {{ y = {op}(x, t0, t1) }}"
    model = model_of(text, t0=floats(2, 2, 3, 3, 3), t1=floats(2))
    assert list(loaded(model, tmp_path).trainable_variables) == ["t0", "t1"]


ANGLES = np.arange(4)[:, None] / np.array([1, 100])
TABLES = {
    "mean": (floats(4), False),
    "norm.running_var": (floats(4), False),
    "rope.inv_freq": (floats(4), False),
    "attn.bias": (np.tri(4), False),
    "h.bias": (-1e4 * (1 - np.tri(4)), False),
    "embed_positions.weight": (np.hstack([np.sin(ANGLES), np.cos(ANGLES)]), False),
    "pos_embed": (floats(4, 4), True),
    "mask_token": (floats(4), True),
    "mean.bias": (floats(4), True),
    "zero.weight": (np.zeros((4, 4)), True),
    "eye.weight": (np.eye(4), True),
}


@pytest.mark.parametrize("name", TABLES)
def test_names_and_values_tell_weights_from_buffers(name, tmp_path, caplog):
    values, trained = TABLES[name]
    model = model_of("g (float[4, 4] x) => (y) { y = Add(x, t) }", **{name: np.float32(values)})
    model.graph.node[0].input[1] = name
    graph = loaded(model, tmp_path, "pytorch")
    assert name in graph.variables and (name in graph.trainable_variables) == trained
    assert not caplog.text


def test_pytorchs_notes_decide_and_equal_biases_come_apart(tmp_path):
    text = "g (float[N, 2] x) => (y) { a = Add(x, b) c = Add(a, b) d = MatMul(c, w) y = Mul(d, v) }"
    model = model_of(text, b=np.zeros(2, "f"), w=floats(2, 2), v=floats(2))
    model.graph.node[0].name, model.graph.node[1].name = "/one/Add", "/two/Add"
    kind = "pkg.torch.export.graph_signature.InputSpec.kind"
    for name, key, value in (
        ("b", kind, "PARAMETER"),
        ("w", kind, "CONSTANT_TENSOR"),
        ("v", "pkg.onnxscript.optimizer.folded_from", "['norm.weight', 'val_3']"),
    ):
        model.graph.value_info.add(name=name).metadata_props.add(key=key, value=value)
    assert list(loaded(model, tmp_path, "pytorch").trainable_variables) == ["b", "two.b", "v"]


def test_scopes_come_from_the_names_of_nodes():
    model = model_of("g (float[1] x) => (y) { a = Abs(x) b = Exp(a) y = Neg(b) }")
    model.graph.node[0].name = "/layer1/layer1.0/conv/Abs"
    model.graph.node[1].name = "tower/dense/Exp"
    assert list(graph_of(model)) == ["x", "layer1/0/conv/abs", "tower/dense/exp", "y"]


def test_free_sizes_that_must_agree_become_one():
    model = model_of(
        "g (float[rows, ?] x, float[others, 1] b) => (y) { a = MatMul(x, w) y = Add(a, b) }",
        w=floats(3, 2),
    )
    graph = assert_as_in_onnx_runtime(model, {"x": floats(5, 3), "b": floats(5, 1)})
    assert str([x.shape for x in graph.placeholders.values()]) == "[(rows, 3), (rows, 1)]"


def test_an_input_that_decides_a_shape_is_given_when_loading(tmp_path):
    path = tmp_path / "sum.onnx"
    onnx.save(model_of("g (float[N, 3] x, int64[1] axes) => (y) { y = ReduceSum(x, axes) }"), path)
    with pytest.raises(nbt.FileError, match=r"input 'axes'.*constants=\{'axes': \.\.\.\}"):
        nbt.Graph.load(path)
    graph = nbt.Graph.load(path, constants={"axes": [1]}, shapes={"x": (2, 3)})
    assert (list(graph.placeholders), graph["y"].shape) == (["x"], (2, 1))
    for options, words in [
        ({"constants": {"axis": [1]}}, r"no input 'axis'. Its inputs are \['x', 'axes'\]"),
        ({"constants": {"axes": [0.5]}}, r"holds int64, but was given \[0.5\]"),
        ({"constants": {"axes": 1}}, r"has shape \(1,\), but its value has shape \(\)"),
        ({"shapes": {"x": (2,)}}, r"has 2 axes, but was given the shape \(2,\)"),
    ]:
        with pytest.raises(nbt.FileError, match=words):
            nbt.Graph.load(path, **options)


def test_a_question_about_a_free_size_asks_for_a_shape():
    model = model_of(
        """g (float[N] x) => (y) {
            n = Shape(x) few = Less(n, three) m = Where(few, n, three) y = ConstantOfShape(m)
        }""",
        three=[3],
    )
    with pytest.raises(nbt.FileError, match=r"whether N is at least 3.*shapes="):
        graph_of(model)
    assert graph_of(model, shapes={"x": (7,)})["y"].shape == (3,)


def test_random_ops_draw_afresh_from_the_sessions_generator():
    model = model_of(
        """g (float[N] x, bool training) => (dropped, mask, normal, uniform, coins) {
            dropped, mask = Dropout(x, ratio, training)
            normal = RandomNormalLike<mean=3.0, scale=2.0>(x)
            uniform = RandomUniform<shape=[4000], low=-1.0>()
            p = Mul(x, ratio)
            coins = Bernoulli(p)
        }""",
        ratio=np.float32(0.25),
    )
    graph, feed = graph_of(model), {"x": np.ones(4000), "training": True}
    session, twin = (nbt.Session(graph, seed=1, compile=False) for _ in range(2))
    first = {name: x.numpy() for name, x in session.run(graph.outputs, feed).items()}
    assert_allclose(first["dropped"], first["mask"] / 0.75, rtol=1e-6)
    means = [first[name].mean() for name in ("mask", "uniform", "coins")]
    assert_allclose(means, [0.75, 0, 0.25], atol=0.03)
    assert_allclose([first["normal"].mean(), first["normal"].std()], [3, 2], atol=0.1)
    assert (twin.run(graph.outputs, feed)["uniform"].numpy() == first["uniform"]).all()
    assert (session.run("uniform", feed).numpy() != first["uniform"]).mean() > 0.99
    assert (session.run("dropped", feed | {"training": False}).numpy() == 1).all()
