"""vmap, alone and with the other transforms. tests/ops/ has the rule of each op."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as nbt
from nbtensor import nn
from nbtensor.graph.op import Kind, Op, Spec

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(5, 3)), RNG.normal(size=(3, 3))


def compiled(function):
    return nbt.jit(function, strict=True)


both_ways = pytest.mark.parametrize("run", [lambda f: f, compiled], ids=["eager", "compiled"])


def looped(function, *columns):
    rows = zip(*map(nbt.tensor, columns), strict=True)
    return np.stack([function(*row).numpy() for row in rows])


def test_the_function_runs_once_and_sees_one_row():
    seen = []
    found = nbt.vmap(lambda x: seen.append(x.shape) or x @ x)(X)
    assert seen == [(3,)]
    assert_allclose(found.numpy(), (X * X).sum(1), strict=True)
    assert nbt.vmap(lambda x: x @ W)(X[:0]).shape == (0, 3)
    convolved = nbt.vmap(nn.conv2d)(nbt.ones((0, 1, 1, 4, 4)), nbt.ones((0, 2, 1, 3, 3)))
    assert convolved.shape == (0, 1, 2, 2, 2)


def test_axes_follow_the_structure_of_arguments_and_results():
    def function(p, name, *, shift):
        return {"y": p["w"] @ p["xs"][0] + shift, "same": (p["w"] * 2, 1.5), "name": name}

    in_axes = ({"w": None, "xs": -1}, None)
    mapped = nbt.vmap(function, in_axes, {"y": 1, "same": (None, 0), "name": None})
    found = mapped({"w": nbt.tensor(W), "xs": [X.T]}, "text", shift=X[:, 0])
    assert_allclose(found["y"].numpy(), W @ X.T + X[:, 0])
    assert_allclose(found["same"][0].numpy(), 2 * W)
    assert (found["same"][1].tolist(), found["name"]) == ([1.5] * 5, "text")


def test_results_have_memory_of_their_own():
    x, shared = nbt.zeros((2, 3)), nbt.zeros(3)
    results = nbt.vmap(lambda row: (row, row[::-1], shared, *[row + 0] * 2, nbt.zeros(3)))(x)
    for y in results:
        y += 1
    assert [y.sum().item() for y in (x, shared, *results)] == [0, 0] + [6] * 6


@both_ways
def test_it_nests_and_closes_over_outer_rows(run):
    table = run(nbt.vmap(lambda a: nbt.vmap(lambda b: ((a - b) ** 2).sum())(W)))(nbt.tensor(X))
    assert_allclose(table.numpy(), ((X[:, None] - W) ** 2).sum(-1))


@both_ways
@pytest.mark.parametrize("order", ["grad inside", "grad outside", "jit inside"])
def test_it_composes_with_grad_and_jit(run, order):
    def f(x):
        return nbt.tanh(W @ x).sum() + (x.detach() ** 2).sum()

    function = {
        "grad inside": nbt.vmap(nbt.grad(f)),
        "grad outside": nbt.grad(nbt.vmap(f)),
        "jit inside": nbt.vmap(nbt.jit(nbt.grad(f))),
    }[order]
    assert_allclose(run(function)(nbt.tensor(X)).numpy(), (1 - np.tanh(X @ W.T) ** 2) @ W)


def test_gradients_reach_what_the_function_closes_over():
    w = nn.Parameter(W)

    def function(x):
        with nbt.pause():
            scale = (w * w).sum()
        return (square @ x).sum() * scale

    with nbt.record():
        square = w * w
        loss = nbt.vmap(function)(X).sum()
    loss.backward()
    assert_allclose(w.grad.numpy(), 2 * W * X.sum(0) * (W * W).sum())


def small_cnn():
    layers = nn.Conv2d(1, 2, 3), nn.GroupNorm(1, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 3)).to("float64")


@both_ways
@pytest.mark.parametrize("way", ["grad", "gradients"])
def test_per_sample_gradients_are_those_of_a_loop(run, way):
    model, images, labels = small_cnn(), RNG.normal(size=(4, 1, 6, 6)), np.array([2, 0, 1, 2])
    weights = dict(model.named_parameters())

    def loss(weights, x, y):
        return nn.cross_entropy(nn.functional_call(model, weights, x[None]), y[None])

    def of_one(x, y):
        if way == "grad":
            return nbt.grad(loss)(weights, x, y)
        with nbt.record():
            value = nn.cross_entropy(model(x[None]), y[None])
        return nbt.gradients(value, weights)

    found = run(nbt.vmap(of_one))(nbt.tensor(images), nbt.tensor(labels))
    assert all(p.grad is None for p in model.parameters())
    for row in range(4):
        with nbt.record():
            value = nn.cross_entropy(model(nbt.tensor(images[[row]])), labels[[row]])
        value.backward()
        for name, p in weights.items():
            assert not found[name].requires_grad
            assert_allclose(found[name][row].numpy(), p.grad.numpy(), atol=1e-12)


@both_ways
def test_an_ensemble_trains_as_its_members_do_alone(run):
    def network():
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))

    def step(optimizer, loss):
        with nbt.record():
            value = loss(x).sum()
        value.backward()
        optimizer.step()

    x, members, base = nbt.tensor(X, "float32"), [network() for _ in range(2)], network()
    state = {name: nbt.stack([m.state_dict()[name] for m in members]) for name in base.state_dict()}
    learned = {name: nn.Parameter(state[name]) for name, _ in base.named_parameters()}
    state |= learned
    each = nbt.vmap(lambda state, x: (nn.functional_call(base, state, x) ** 2).mean(), (0, None))
    optimizer = nbt.optim.SGD(learned.values(), lr=0.1)
    together = run(lambda: step(optimizer, lambda x: each(state, x)))
    together(), together()
    for row, member in enumerate(members):
        alone = nbt.optim.SGD(member.parameters(), lr=0.1)
        for _ in range(2):
            step(alone, lambda x, member=member: (member(x) ** 2).mean())
        for name, value in member.state_dict().items():
            assert_allclose(state[name][row].numpy(), value.numpy(), 1e-4, 1e-5)


def test_each_row_draws_its_own_numbers_eager_or_compiled():
    def noise(_):
        inner = nbt.vmap(lambda _: nbt.random.uniform(shape=50, dtype="float64"))(nbt.arange(2))
        return nbt.concat([inner, nbt.random.uniform(shape=(1, 50), dtype="float64")])

    draws = []
    for function in (nbt.vmap(noise), compiled(nbt.vmap(noise))):
        nbt.random.seed(3)
        draws.append(np.stack([function(nbt.arange(4)).numpy() for _ in range(2)]))
    assert np.array_equal(*draws) and len(np.unique(draws[0])) == draws[0].size == 1200
    assert abs(draws[0].mean() - 0.5) < 0.03
    assert abs(np.corrcoef(draws[0].reshape(24, 50)) - np.eye(24)).max() < 0.55


def test_dropout_uses_the_same_mask_for_a_rows_gradient():
    with nbt.train_mode():
        total, slopes = nbt.vmap(nbt.value_and_grad(lambda x: nn.dropout(x)))(nbt.ones((6, 40)))
    assert total.tolist() == slopes.tolist() and len(set(map(tuple, total.tolist()))) == 6


def test_a_model_that_is_made_inside_gets_other_weights_in_each_row():
    weights = nbt.vmap(lambda _: nn.Linear(2, 3).state_dict())(nbt.arange(4))
    assert weights["weight"].shape == (4, 3, 2) and len(np.unique(weights["weight"].numpy())) == 24


@both_ways
def test_writes_reach_the_caller(run):
    calls = nbt.tensor(0)

    def outer(x):
        local = nbt.zeros(())

        def function(row):
            calls[...] += 1
            local[...] += 2
            row[0] = row[1] + local
            return row.sum()

        return nbt.vmap(function, 1)(x), local

    x = nbt.tensor([[0.0, 0.0], [1.0, 5.0]])
    sums, local = run(outer)(x)
    assert (sums.tolist(), local.item(), calls.item()) == ([4, 12], 2, 1)
    assert x.tolist() == [[3, 7], [1, 5]]


def test_it_builds_a_static_graph_for_any_number_of_rows():
    with nbt.Graph() as graph:
        x = graph.placeholder("x", (None, 3), "float64")
        y = nbt.vmap(lambda row: nbt.tanh(W @ row)[1:].sum())(x)
        slope = graph.gradients(y, x)
    found = nbt.Session(graph).run(slope, {x: X})
    assert_allclose(np.asarray(found), (1 - np.tanh(X @ W.T) ** 2)[:, 1:] @ W[1:])


def test_a_model_that_maps_a_layer_can_be_probed():
    class Rowwise(nn.Module):
        def __init__(self):
            self.inner, self.head = nn.Linear(3, 2), nn.Linear(2, 1)

        def forward(self, x):
            return self.head(nbt.vmap(self.inner)(x))

    model, x = Rowwise(), nbt.ones((4, 3))
    assert nbt.probe(model, x)["head"].value.tolist() == model(x).tolist()


def test_searching_each_rows_own_line_agrees_at_ties_and_nan():
    lines = np.sort([[1, 2, 2, 2, np.nan], [0, 0, 3, np.nan, np.nan], [-1, 0, 1, 2, 3]])
    values = np.array([2, np.nan, 0, -5, 9])
    for side in ("left", "right"):
        found = nbt.vmap(lambda line, side=side: nbt.searchsorted(line, values, side=side))(lines)
        assert found.tolist() == [np.searchsorted(line, values, side).tolist() for line in lines]


def test_the_padding_row_of_a_mapped_embedding_gets_no_gradient():
    embedded = nbt.vmap(lambda table: nn.embedding(nbt.tensor([0, 1, 1]), table, padding_idx=0))
    assert nbt.grad(embedded)(nbt.ones((2, 3, 1)))[..., 0].tolist() == [[0, 2, 0]] * 2


# Loops and branches


def recurrence(xs, w):
    def step(carry, x):
        h, late, count = carry  # `late` differs from row to row only after a turn
        return (nbt.tanh(w @ h + x), late * 0.5 + h.sum(), count + 1), (h * late, count)

    (h, late, _), (ys, counts) = nbt.scan(step, (nbt.zeros(3, "float64"), 1.0, 0), xs, reverse=True)
    return h.sum() * late + (ys * counts[:, None]).sum()


@both_ways
def test_it_composes_with_scan_in_any_order(run):
    xs, w = nbt.tensor(RNG.normal(size=(2, 4, 3))), nbt.tensor(W)
    expected = looped(lambda x: nbt.grad(recurrence, 1)(x, w), xs)
    assert_allclose(run(nbt.vmap(nbt.grad(recurrence, 1), (0, None)))(xs, w).numpy(), expected)
    assert_allclose(
        run(nbt.grad(nbt.vmap(recurrence, (0, None)), 1))(xs, w).numpy(), expected.sum(0)
    )
    slopes = nbt.vmap(lambda x: nbt.jvp(lambda w: recurrence(x, w), (w,), (w,))[1])
    assert_allclose(run(slopes)(xs).numpy(), (expected * W).sum((1, 2)))

    def inside(w):
        return nbt.scan(
            lambda h, _: (nbt.vmap(lambda row: nbt.tanh(w @ row))(h), None), X, length=2
        )[0]

    by_hand = nbt.jacobian(lambda w: nbt.tanh(nbt.tanh(X @ w.T) @ w.T))(w)
    assert_allclose(run(nbt.jacobian(inside))(w).numpy(), by_hand.numpy())


@both_ways
def test_each_row_and_each_turn_draws_its_own_numbers(run):
    def walk(x):
        return nbt.scan(lambda c, _: (c, nbt.random.normal(dtype="float64")), x, length=4)[1]

    assert len(np.unique(run(nbt.vmap(walk))(nbt.zeros(3)).numpy())) == 12


@both_ways
@pytest.mark.filterwarnings("error")
def test_a_branch_never_sees_the_rows_that_its_flag_keeps_away(run):
    table = nbt.tensor([1.0, 2.0, 3.0])

    def f(x, w, i):
        return nbt.cond(x > 0, lambda: nbt.sqrt(w * x) * table[i], lambda: w * x)

    total = run(nbt.value_and_grad(nbt.vmap(f, (0, None, 0)), (0, 1)))
    w, places = nbt.tensor(1.0), nbt.tensor([99, 1, 99])
    y, (of_x, of_w) = total(nbt.tensor([-1.0, 4.0, 0.0]), w, places)
    assert (y.tolist(), of_x.tolist(), of_w.item()) == ([-1, 4, 0], [1, 0.5, 1], 1)
    y, (of_x, of_w) = total(nbt.tensor([-1.0, -4.0, 0.0]), w, places)
    assert (y.tolist(), of_x.tolist(), of_w.item()) == ([-1, -4, 0], [1, 1, 1], -5)


@both_ways
def test_each_row_leaves_a_while_loop_when_it_is_done(run):
    def collatz(n):
        def step(c):
            return nbt.cond(c[0] % 2 == 0, lambda: c[0] // 2, lambda: 3 * c[0] + 1), c[1] + 1

        return nbt.while_loop(lambda c: c[0] != 1, step, (n, 0))[1]

    def cubed(x):
        return nbt.while_loop(lambda c: c[1] < 3, lambda c: (c[0] * x, c[1] + 1), (1, 0))[0]

    assert run(nbt.vmap(collatz))(nbt.arange(1, 8)).tolist() == [0, 1, 7, 2, 5, 8, 16]
    assert run(nbt.vmap(cubed))(nbt.arange(3)).tolist() == [0, 1, 8]


# The user's own


class Scaled(nbt.Function):
    """Its gradient is not that of its forward, so that a test can tell which was used."""

    def forward(self, x, w, *, gain):
        self.mask = nbt.random.uniform(shape=x.shape, dtype=x.dtype)
        return x * self.mask, x @ w

    def backward(self, g, out, x, w, *, gain):
        return g[0] * self.mask * gain, 3 * g[1] * x


@both_ways
def test_a_function_keeps_its_own_gradient_and_what_it_holds(run):
    def total(x, w):
        noisy, product = nbt.vmap(lambda row: Scaled()(row, w, gain=row[0].detach()))(x)
        return noisy.sum() + product.sum(), noisy

    slopes = run(nbt.grad(total, (0, 1), has_aux=True))
    (of_x, of_w), noisy = slopes(nbt.tensor(X), nbt.tensor(W[0]))
    assert_allclose(of_x.numpy(), noisy.numpy() / X * X[:, :1])
    assert_allclose(of_w.numpy(), 3 * X.sum(0))


class Cube(nbt.Function):
    def forward(self, x):
        return x**3

    def backward(self, g, out, x):
        return g * 3 * x**2


class CubeByNumPy(Cube):
    def forward(self, x):
        return x.numpy() ** 3


class SlopeByNumPy(Cube):
    def backward(self, g, out, x):
        return g.numpy() * 3 * x.numpy() ** 2


@pytest.mark.parametrize("kind", [Cube, CubeByNumPy, SlopeByNumPy])
def test_a_function_may_compute_in_numpy(kind):
    cubes = nbt.vmap(nbt.vmap(kind()))
    assert_allclose(cubes(X).numpy(), X**3)
    assert_allclose(nbt.grad(cubes)(X).numpy(), 3 * X**2)
    assert_allclose(nbt.vmap(nbt.grad(kind()))(X).numpy(), 3 * X**2)
    assert_allclose(nbt.jacobian(kind())(X[0]).numpy(), np.diag(3 * X[0] ** 2))
    if kind is SlopeByNumPy:
        with pytest.raises(nbt.GradientError, match="only once"):
            nbt.grad(nbt.grad(cubes))(X)
    else:
        assert_allclose(nbt.grad(nbt.grad(cubes))(X).numpy(), 6 * X)
        assert_allclose(nbt.jvp(cubes, (X,), (X,))[1].numpy(), 3 * X**3)


class Total(Op):
    """An op with no batching rule, and a gradient that is not that of its definition."""

    kind = Kind.REDUCTION
    built_in = False

    def infer(self, x):
        return Spec((), x.dtype)

    def define(self, x):
        return x.sum()

    def vjp(self, wrt, g, out, x):
        return 7 * g + np.zeros(x.shape)


@both_ways
def test_an_op_without_a_rule_is_called_for_each_row(run):
    total, slopes = run(nbt.value_and_grad(nbt.vmap(Total("total"))))(nbt.tensor(X))
    assert_allclose(total.numpy(), X.sum(1))
    assert slopes.tolist() == [[7] * 3] * 5


# Mistakes


def training(model, x):
    with nbt.train_mode():
        return model(x)


def stepping(x, w=nn.Parameter(1.0)):  # noqa: B008
    with nbt.record():
        loss = w * x
    loss.backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: nbt.vmap(lambda a, p: a, (0, 1))(X, {"w": W}),
            nbt.ShapeError,
            r"argument 0 has 5 \(axis 0 of shape \(5, 3\)\), but argument 1\['w'\] has 3.* None",
        ),
        (lambda: nbt.vmap(nbt.add)(X, 2.0), nbt.ShapeError, "argument 1 is of type float"),
        (lambda: nbt.vmap(nbt.sum)(X, axis=0), nbt.ShapeError, "'axis'.* by position"),
        (lambda: nbt.vmap(nbt.sin)(nbt.ones(())), nbt.ShapeError, "a scalar"),
        (lambda: nbt.vmap(nbt.sin, 2)(X), nbt.ShapeError, r"argument 0: shape \(5, 3\) has no"),
        (lambda: nbt.vmap(nbt.sin, 0, 2)(X), nbt.ShapeError, "result.* no axis 2"),
        (lambda: nbt.vmap(nbt.sin, (0, 0))(X), ValueError, r"\(0, 0\).* 1 positional"),
        (lambda: nbt.vmap(nbt.sin, ({"a": 0},))({"b": X}), ValueError, r"\{'b': \(5, 3\)\}"),
        (lambda: nbt.vmap(nbt.sin, "0")(X), ValueError, "in_axes has '0'"),
        (lambda: nbt.vmap(nbt.sin, None)(X), ValueError, "no argument has rows"),
        (lambda: nbt.vmap(nbt.sin, 0, None)(X), ValueError, "differ from row to row"),
        (lambda: nbt.vmap(X), TypeError, r"vmap\(f\)\(x\)"),
        (lambda: nbt.vmap(lambda x: object())(X), TypeError, "returned a object"),
        (lambda: nbt.vmap(lambda x: x[0] > 0 and x)(X), nbt.CompileError, "branches.*nbt.where"),
        (lambda: nbt.vmap(stepping)(X), nbt.CompileError, r"backward\(\).*nbt.grad"),
        (
            lambda: nbt.vmap(training, (None, 0))(nn.BatchNorm1d(3), nbt.ones((2, 4, 3))),
            nbt.ShapeError,
            r"shape \(3,\), which all rows share.*eval",
        ),
    ],
)
def test_bad_calls_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert not nbt.is_recording() and (nbt.ones(1) + 1).item() == 2
