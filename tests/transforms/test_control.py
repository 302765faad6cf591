"""`scan`, `cond` and `while_loop`: Python's own control flow when eager, and ops when traced."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn
from nbtensor.core.nests import leaves_of

RNG = np.random.default_rng(0)


def real(*shape):
    return nbt.tensor(RNG.normal(size=shape) / 2)


def compiled(function):
    return nbt.jit(function, strict=True)


def in_a_graph(function):
    def run(*inputs):
        graph = nbt.Graph()
        with graph:
            places = [graph.placeholder(f"x{i}", x.shape, x.dtype) for i, x in enumerate(inputs)]
            results = function(*places)
        return nbt.Session(graph, compile=False).run(
            results, dict(zip(places, inputs, strict=True))
        )

    return run


MODES = pytest.mark.parametrize("mode", [lambda f: f, compiled], ids=["eager", "compiled"])


def assert_same(found, expected, tolerance=1e-9):
    found, expected = leaves_of(found), leaves_of(expected)
    assert len(found) == len(expected)
    for a, b in zip(found, expected, strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, tolerance, tolerance)


def recurrent(w, xs):
    h, ys = nbt.scan(lambda h, x: (nbt.tanh(h @ w.T + x), h * x), xs[0], xs)
    return h.sum() + (ys * ys).sum()


def swapping(w, xs):
    """Each part of the carry reaches the result, and is reached by `w`, only some turns later."""
    step = lambda c, x: ((c[1], c[2], c[0] * x + w[0]), None)  # noqa: E731
    ones = nbt.ones_like(xs[0])
    return nbt.scan(step, (ones, ones * 2, ones * 3), xs, reverse=True)[0][0].sum()


def nested(w, xs):
    def outer(h, rows):
        h, ys = nbt.scan(lambda h, x: (nbt.sin(h @ w + x + rows[0]), h), h, rows)
        return h, ys.sum(0)

    return (nbt.scan(outer, w[0], xs)[1] ** 2).sum()


def branching(w, xs):
    def step(h, x):
        h = nbt.cond(x.sum() > 0, lambda: nbt.tanh(h @ w) * nbt.sqrt(x.sum()), lambda: h + x)
        return h, h

    return nbt.scan(step, xs[0], xs)[1].sum()


def looking_up(w, xs):
    rows = nbt.argmax(xs, axis=2)
    return nbt.scan(lambda h, row: (nbt.tanh(h + w[row]), None), xs[0], rows)[0].sum()


def with_an_unused_result(w, xs):
    """The slope of the norm is infinite at the first carry, but nothing asks for it."""
    step = lambda h, x: (h + x @ w, nbt.sqrt((h * h).sum()))  # noqa: E731
    return (nbt.scan(step, nbt.zeros_like(xs[0]), xs)[0] ** 2).sum()


def with_a_pause(w, xs):
    def step(h, x):
        with nbt.pause():
            scale = (h * h).sum() + 1
        return nbt.tanh(h @ w + x) / scale, None

    return nbt.scan(step, xs[0], xs)[0].sum()


def with_a_gradient_inside(w, xs):
    def step(h, x):
        return h - 0.1 * nbt.grad(lambda h: (nbt.tanh(h @ w - x) ** 2).sum())(h), None

    return (nbt.scan(step, xs[0], xs)[0] ** 2).sum()


PROGRAMS = [
    recurrent, swapping, nested, branching, looking_up, with_an_unused_result, with_a_pause,
    with_a_gradient_inside,
]  # fmt: skip


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("mode", [compiled, in_a_graph])
def test_traced_loops_give_the_gradients_of_pythons_own(program, mode):
    function, inputs = nbt.value_and_grad(program, (0, 1)), (real(5, 5), real(4, 2, 5))
    expected = function(*inputs)
    assert np.isfinite(expected[1][0].numpy()).all() and expected[1][0].numpy().any()
    assert_same(mode(function)(*inputs), expected)


@pytest.mark.parametrize("program", [recurrent, branching])
def test_third_derivatives(program):
    w, xs = real(3, 3), real(3, 1, 3)
    third = nbt.grad(nbt.grad(nbt.grad(lambda s: program(w * s, xs))))
    assert_same(compiled(third)(nbt.tensor(0.7, "float64")), third(nbt.tensor(0.7, "float64")))


@MODES
def test_nests_numbers_and_reverse(mode):
    def step(carry, x):
        total = carry["total"] + x[0] * x[1]
        return {"count": carry["count"] + 1, "total": total}, [total, None]

    xs = nbt.tensor([1.0, 2, 3], "float64"), nbt.tensor([1, 10, 100])
    carry, ys = mode(lambda xs: nbt.scan(step, {"total": 0, "count": 0}, xs, reverse=True))(xs)
    assert_same(carry, {"total": np.float64(321), "count": np.int64(3)})
    assert ys[0].tolist() == [321, 320, 300] and ys[1] is None


@MODES
@pytest.mark.parametrize("length", [0, 1, 3])
def test_a_length_in_place_of_xs(mode, length):
    last, ys = mode(lambda x: nbt.scan(lambda c, _: (c * 2, c), x, length=length))(nbt.ones(2))
    assert last.tolist() == [2**length] * 2 and ys.shape == (length, 2)
    assert ys[:, 0].tolist() == [1, 2, 4][:length]


@MODES
def test_a_write_to_an_argument_reaches_nothing_else(mode):
    def step(c, x):
        x *= 2
        c += x
        return c, c

    init, xs = nbt.zeros(()), nbt.ones(3)
    assert mode(lambda init, xs: nbt.scan(step, init, xs))(init, xs)[1].tolist() == [2, 4, 6]
    assert init == 0 and xs.tolist() == [1, 1, 1]


def test_random_numbers_and_running_statistics_move_on_with_each_turn():
    def results(mode):
        nbt.random.seed(0)
        net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))

        def step(h, _):
            noise = nbt.cond(h.sum() > 0, lambda: nbt.random.normal(shape=h.shape), lambda: h * 0)
            return net(h) + noise, noise

        @mode
        def run(h):
            with nbt.train_mode():
                h, noise = nbt.scan(step, h, length=4)
            tries = nbt.while_loop(lambda n: nbt.random.uniform() < 0.9, lambda n: n + 1, 0)
            return h, noise, tries, nbt.random.uniform(shape=2)

        return [run(nbt.eye(4, 3)), run(nbt.eye(4, 3)), net.state_dict()]

    assert_same(results(compiled), results(lambda f: f), 1e-4)


def test_each_run_of_a_graph_draws_anew_whichever_result_is_fetched():
    graph = nbt.Graph()
    with graph:
        last, ys = nbt.scan(lambda c, _: (c + (u := nbt.random.uniform()), u), 0.0, length=3)
    session = nbt.Session(graph)
    draws = [*session.run(ys), *session.run(ys), session.run(last), session.run(last)]
    assert len({float(x) for x in draws}) == 8


def test_dropout_in_a_loop_is_not_saved_for_other_runtimes_to_predict_with(tmp_path):
    with nbt.Graph() as graph, nbt.train_mode():
        x = graph.placeholder("x", (3,))
        graph.output("y", nbt.scan(lambda h, _: (nn.dropout(h, 0.5), None), x, length=2)[0])
    with pytest.warns(UserWarning, match="as in training"):
        graph.save(tmp_path / "graph.onnx")


def test_a_graph_takes_any_number_of_turns_and_trains_the_layers_inside():
    layer, graph = nn.Linear(2, 2), nbt.Graph()

    def loss_of(xs):
        return (nbt.scan(lambda h, x: (nbt.tanh(layer(h) + x), h), xs[0], xs)[1] ** 2).sum()

    with graph:
        xs = graph.placeholder("xs", (None, 2))
        gradient = graph.gradients(loss_of(xs), [layer.weight])[0]
    for length in (2, 7):
        values = real(length, 2).astype("float32")
        with nbt.record():
            loss_of(values).backward()
        assert_same(nbt.Session(graph).run(gradient, {xs: values}), layer.weight.grad, 1e-5)


def test_fit_compiles_a_model_with_a_loop():
    class Flow(nn.Module):
        def __init__(self):
            self.field = nn.Linear(2, 2)

        def forward(self, x):
            return nbt.scan(lambda x, _: (x + 0.1 * nbt.tanh(self.field(x)), None), x, length=9)[0]

    def trained(compile):
        nbt.random.seed(0)
        model, x = Flow(), nbt.random.normal(shape=(32, 2))
        optimizer = nbt.optim.Adam(model.parameters(), 0.05)
        options = {"steps": 10, "batch_size": 8, "compile": compile}
        nbt.fit(model, (x, -x), loss=nn.mse_loss, optimizer=optimizer, **options)
        return model.state_dict()

    assert_same(trained(True), trained(False), 1e-4)


@MODES
def test_while_loop_turns_as_often_as_the_values_say(mode):
    def collatz(c):
        return nbt.cond(c[0] % 2, lambda n: 3 * n + 1, lambda n: n // 2, c[0]), c[1] + 1

    steps = mode(lambda n: nbt.while_loop(lambda c: c[0] != 1, collatz, (n, 0))[1])
    assert [steps(nbt.tensor(n)).item() for n in (27, 1, 6)] == [111, 0, 8]


@MODES
def test_a_number_from_a_branch_takes_the_dtype_of_the_other(mode):
    clipped = mode(lambda x: nbt.cond(x > 0, lambda: x, lambda: 0))
    assert_same(
        [clipped(nbt.tensor(x, "float64")) for x in (2, -2)], (np.float64(2), np.float64(0))
    )


@MODES
def test_while_loop_says_how_to_get_a_gradient(mode):
    def halved(x):
        return nbt.while_loop(lambda x: x > 1, lambda x: x / 2, x)

    with pytest.raises(nbt.GradientError, match=r"nbt\.scan.*length="):
        mode(nbt.grad(halved))(nbt.tensor(5.0))

    def bounded(x):
        step = lambda c, _: (nbt.cond(c > 1, lambda c: c / 2, lambda c: c, c), None)  # noqa: E731
        return nbt.scan(step, x, length=9)[0]

    assert mode(nbt.grad(bounded))(nbt.tensor(5.0)) == 1 / 8


@MODES
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nbt.scan(lambda c, r: (x, r), x[0], x), nbt.ShapeError, r"\(2,\).*\(3, 2\)"),
        (
            lambda x: nbt.scan(lambda c, r: ({"h": c["h"] > 0}, r), {"h": x}, x),
            nbt.DTypeError,
            r"at \['h'\], is float32.*is bool",
        ),
        (lambda x: nbt.scan(lambda c, r: ((c, c), r), x, x), TypeError, r"\(tensor, tensor\)"),
        (lambda x: nbt.scan(lambda c, r: c, x, x), TypeError, r"\(carry, None\)"),
        (lambda x: nbt.scan(lambda c, r: (c, r), x, (x, x.T)), nbt.ShapeError, "3 rows.*2 rows"),
        (lambda x: nbt.scan(lambda c, r: (c, r), x, x, 4), nbt.ShapeError, "length is 4"),
        (lambda x: nbt.scan(lambda c, r: (c, r), x, length=-1), ValueError, "length is -1"),
        (lambda x: nbt.scan(lambda c, r: (c, r), x), TypeError, "length=n"),
        (lambda x: nbt.cond(True, lambda: x, lambda: x.T), nbt.ShapeError, r"\(3, 2\).*\(2, 3\)"),
        (lambda x: nbt.cond(False, lambda: x, lambda: x > 0), nbt.DTypeError, "float32.*bool"),
        (lambda x: nbt.cond(True, lambda: x, lambda: (x, x)), TypeError, "same structure"),
        (lambda x: nbt.cond(x > 0, lambda: x, lambda: x), nbt.ShapeError, "nbt.where"),
        (lambda x: nbt.cond(True, x, x), TypeError, "must be a function"),
        (lambda x: nbt.while_loop(nbt.any, lambda c: c[1:], x), nbt.ShapeError, r"\(2, 2\)"),
    ],
)
def test_errors_name_the_values(mode, call, error, message):
    with pytest.raises((error, nbt.CompileError), match=message) as caught:
        mode(call)(nbt.ones((3, 2)))
    assert isinstance(caught.value.__cause__ or caught.value, error)


def test_what_a_body_cannot_hold_runs_eagerly():
    def total_of(xs):
        total = xs[0] * 0
        nbt.scan(lambda c, x: (c, total.__iadd__(x)), None, xs)
        return total

    with pytest.raises(nbt.CompileError, match="computed outside"):
        compiled(total_of)(nbt.ones(3))
    assert nbt.jit(total_of)(nbt.ones(3)) == 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nbt.scan(lambda c, _: (nbt.sin(c), None), x, length=2)[0],
        lambda x: nbt.cond(x[0] < 9, nbt.sin, nbt.cos, x),
    ],
)
def test_a_vector_that_is_zero_while_tracing_is_read_again(function):
    x, v = real(2), nbt.zeros(2, nbt.float64)

    def products(x):
        return nbt.vjp(function, x)[1](v), nbt.jvp(function, (x,), (v,))

    native = compiled(products)
    native(x)
    v[...] = 1
    assert_same(native(x), products(x))


@pytest.mark.parametrize("inside", [True, False], ids=["a step", "a recorded call"])
@MODES
def test_what_no_gradient_reaches_through_a_loop_gets_none(mode, inside):
    used, stopped, aside = (nn.Parameter(real(2)) for _ in range(3))

    def turn(c, _):
        return nbt.cond(c[0] < 9, lambda: c * used + stopped.detach(), lambda: c), c * aside

    def loss(x):
        return nbt.scan(turn, x, length=2)[0].sum()

    def step(x, loss=loss if inside else mode(loss)):  # noqa: B008
        with nbt.record():
            total = loss(x)
        total.backward()

    (mode(step) if inside else step)(real(2))
    assert used.grad is not None and stopped.grad is None and aside.grad is None


@MODES
def test_the_branch_that_is_not_taken_gives_zeros(mode):
    """Adam moves a parameter whose gradient is zero, and not one that has none."""
    a, b, c = (nn.Parameter(real(2)) for _ in range(3))

    def step(flag):
        with nbt.record():
            y = nbt.cond(flag, lambda h: a * 2, lambda h: b * h, c * 3)
        y.backward()

    mode(step)(nbt.tensor(True))
    assert [x.grad.tolist() for x in (a, b, c)] == [[2, 2], [0, 0], [0, 0]]


@pytest.mark.parametrize(
    "read",
    [
        lambda w: nbt.cond(w[0] < 9, lambda: w.grad, lambda: w),
        lambda w: nbt.scan(lambda c, _: (w.grad, None), w, length=2)[0],
        lambda w: nbt.vmap(lambda one: one * w.grad)(nbt.ones(1))[0],
    ],
)
@MODES
def test_a_body_reads_the_gradient_of_the_step_around_it(mode, read):
    w = nn.Parameter(real(2))

    @mode
    def step(x):
        with nbt.record():
            y = w * x
        y.backward()
        return read(w)

    for x in (real(2), real(2)):
        assert_same(step(x), x)


def test_a_branch_may_step_an_optimiser_in_eager_code():
    w = nn.Parameter(nbt.zeros(()))
    optimizer = nbt.optim.SGD([w], lr=1.0)
    for flag in (True, False, True):
        with nbt.record():
            y = w * 1
        y.backward()
        nbt.cond(flag, optimizer.step, optimizer.zero_grad)
    assert w == -2 and optimizer.steps == 2


def grown(a, x):
    """Its turns depend on both arguments, and the count in its carry has no tangent."""
    return nbt.while_loop(lambda c: c[0] < 5, lambda c: (c[0] * a + nbt.sin(x), c[1] + 1), (x, 0))[
        0
    ]


def slope_of(function):
    return lambda a, x: nbt.jvp(function, (a, x), (1.0, 0.5))[1]


@pytest.mark.parametrize(
    "function",
    [
        grown,
        slope_of(grown),
        lambda a, x: nbt.vmap(grown, (None, 0))(a, nbt.stack([x, 3 * x, 9 * x])),
        lambda a, x: nbt.scan(lambda c, _: (grown(a, c) / 4, c), x, length=3)[1],
        lambda a, x: nbt.cond(x > 0, grown, nbt.add, a, x),
    ],
    ids=["alone", "twice", "mapped", "in a scan", "in a branch"],
)
@MODES
def test_jvp_goes_through_a_while_loop(mode, function):
    a, x, h = nbt.tensor(1.3, nbt.float64), nbt.tensor(0.7, nbt.float64), 1e-6
    expected = (function(a + h, x + h / 2) - function(a - h, x - h / 2)) / (2 * h)
    assert_same(mode(slope_of(function))(a, x), expected, 1e-6)


@MODES
def test_a_mapped_jvp_goes_through_a_while_loop(mode):
    a, x = nbt.tensor([1.3, 2], nbt.float64), nbt.tensor([0.7, 1], nbt.float64)
    expected = nbt.stack(list(map(slope_of(grown), a, x)))
    assert_same(mode(nbt.vmap(slope_of(grown)))(a, x), expected)


class Summing(nn.Module):
    def forward(self, x):
        self.total = self.total + x
        return self.total


def with_a_layer_that_remembers(xs):
    layer = Summing()
    layer.total = xs[0]
    return nbt.scan(lambda c, x: (c, layer(x)), None, xs)[1]


def with_a_counter(xs):
    count = 0

    def body(total):
        nonlocal count
        count += 1
        return total + count

    return nbt.while_loop(lambda total: total < 9, body, xs[0])


def with_a_note(xs):
    notes = []
    nbt.cond(xs[0] > 9, lambda: notes.append(1), lambda: None)
    return xs * len(notes)


@pytest.mark.parametrize("function", [with_a_layer_that_remembers, with_a_counter, with_a_note])
def test_a_body_that_changes_pythons_objects_is_not_traced(function):
    xs = real(3)
    assert_same(nbt.jit(function)(xs), function(xs))
    for traced in (compiled(function), in_a_graph(function), lambda x: nbt.vmap(function)(x[None])):
        with pytest.raises(nbt.CompileError, match=r"changes .*(total|count|notes) inside"):
            traced(xs)


def test_a_layer_is_no_operand():
    with pytest.raises(TypeError, match=r"operands\[0\] is a ReLU"):
        nbt.cond(True, lambda layer: 0, lambda layer: 1, nn.ReLU())
