"""A graph gives the numbers of eager code: for each op, layer and optimiser."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from op_cases import all_cases, as_tuple

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.graph.op import OPS

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(6, 3)).astype(np.float32), RNG.normal(size=(6, 1)).astype(np.float32)


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.op)
def test_each_op_and_its_gradient(case):
    arrays = case.draw()
    tensors = [nbt.tensor(a) for a in arrays]
    floats = [i for i, a in enumerate(arrays) if a.dtype.kind == "f"]
    floats = floats if case.smooth and OPS[case.op].differentiable else []

    def results(*inputs):
        ys = as_tuple(case.call(*inputs))
        return ys, sum(nbt.sin(y).sum() for y in ys if y.dtype.kind == "f")

    with nbt.Graph() as g:
        inputs = [g.placeholder(f"x{i}", a.shape, a.dtype) for i, a in enumerate(arrays)]
        ys, loss = results(*inputs)
        floats = floats if isinstance(loss, nbt.Tensor) else []  # a cast to whole numbers has none
        grads = g.gradients(loss, [inputs[i] for i in floats]) if floats else []
    found = nbt.Session(g, compile=False).run([*ys, *grads], dict(zip(inputs, arrays, strict=True)))
    expected = [*results(*tensors)[0]]
    if floats:
        expected += nbt.grad(lambda *xs: results(*xs)[1], floats)(*tensors)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_allclose(ours.numpy(), theirs.numpy(), 1e-9, 1e-12)


def test_gradients_of_any_node_to_any_order():
    with nbt.Graph() as g:
        x, idle = g.placeholder("x", ()), g.variable("idle", [1.0, 2.0])
        with nbt.scope("f"):
            square = x * x
            with nbt.pause():
                fixed = x * 100
            y = square * x + x.detach() + fixed
        by_function = nbt.grad(lambda t: t**3)(x)
    first = g.gradients(y, {"x": x, "square": square, "idle": idle})
    fetches = [*first.values(), g.gradients(first["x"], x), g.gradients(by_function, x)]
    assert [v.tolist() for v in nbt.Session(g).run(fetches, {x: 2})] == [12, 2, [0, 0], 12, 12]
    assert g.name_of(first["square"]).startswith("gradients/f/")
    with pytest.raises(nbt.DTypeError, match="'n' is int64"):
        g.gradients(y, g.variable("n", 1))


def eager_steps(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        with nbt.record():
            loss = nn.mse_loss(model(X), Y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def as_graph(model, optimizer):
    with nbt.Graph() as g, nbt.train_mode():
        loss = nn.mse_loss(model(g.placeholder("x", (None, 3))), g.placeholder("y", (None, 1)))
    return g, [loss, optimizer.minimize(loss)]


def graph_steps(session, fetches, steps):
    return [session.run(fetches, {"x": X, "y": Y})[0].item() for _ in range(steps)]


def assert_same_state(session, model, expected):
    state = session.state_dict(model)
    assert state.keys() == expected.state_dict().keys()
    for name, value in expected.state_dict().items():
        assert_allclose(state[name], value, 1e-4, 1e-5, err_msg=name)


OPTIMISERS = [
    lambda p: optim.SGD(p, 0.1, 0.9, nesterov=True, weight_decay=0.1),
    lambda p: optim.SGD([{"params": p[:1], "lr": 0.3}, {"params": p[1:]}], 0.1, clip_value=0.1),
    lambda p: optim.Adam(p, 0.1, amsgrad=True, clip_norm=0.5, schedule=optim.CosineDecay(5)),
    lambda p: optim.AdamW(p, 0.1),
    lambda p: optim.RMSprop(p, 0.01, momentum=0.5, centered=True),
    lambda p: optim.Adagrad(p, 0.1, 0.1, initial_accumulator_value=0.2),
    lambda p: optim.Adadelta(p),
]


@pytest.mark.parametrize("make", OPTIMISERS)
def test_minimize_carries_on_from_eager_steps_and_follows_the_rate(make):
    nbt.random.seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = make(model.parameters())
    eager_steps(model, optimizer, 1)
    g, fetches = as_graph(model, optimizer)
    session = nbt.Session(g)
    for _ in range(2):
        assert_allclose(graph_steps(session, fetches, 2), eager_steps(model, optimizer, 2), 1e-4)
        optimizer.lr /= 3
    assert_same_state(session, model, model)
    assert session.backend == "llvm"


def test_minimize_moves_the_graphs_own_variables():
    g = nbt.Graph()
    w, fixed = g.variable("w", 0.0), g.variable("fixed", 3.0, trainable=False)
    loss = (w - fixed) ** 2
    step = optim.SGD([w, fixed], 0.25).minimize(loss, name="step")
    session = nbt.Session(g, compile=False)
    assert session.run(["step", w])[1].item() == 0 and session.run(step) is None
    assert [x.item() for x in session.run([w, fixed])] == [2.25, 3]
    with pytest.raises(nbt.GradientError, match="depends on none of its 2 parameters"):
        optim.SGD(nn.Linear(1, 1).parameters()).minimize(loss)
    with pytest.raises(nbt.GraphError, match="no node"):
        optim.SGD([w]).minimize(nbt.ones(()))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_dropout_and_batch_statistics_move_on_as_they_do_eagerly(momentum):
    nbt.random.seed(0)
    norm = nn.BatchNorm1d(8, momentum=momentum)
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), norm, nn.Dropout(0.2), nn.Linear(8, 1))
    model[0].bias.requires_grad = False
    twin, before = copy.deepcopy(model), copy.deepcopy(model)
    g, fetches = as_graph(model, optim.SGD(model.parameters(), 0.1))
    with g:
        evaluated = model(g.placeholder("other", (None, 3)))
    session = nbt.Session(g, seed=5)
    losses = graph_steps(session, fetches, 4)
    nbt.random.seed(5)
    assert_allclose(losses, eager_steps(twin, optim.SGD(twin.parameters(), 0.1), 4), 1e-4)
    assert_allclose(session.run(evaluated, {"other": X[:2]}), twin(X[:2]), 1e-4, 1e-5)
    assert_same_state(session, model, twin)
    assert_array_equal(model[0].weight.numpy(), before[0].weight.numpy())

    resumed = nbt.Session(g)
    resumed.load_state_dict(session.state_dict())
    assert graph_steps(resumed, fetches, 2) == graph_steps(session, fetches, 2)


@pytest.mark.parametrize(("momentum", "compile"), [(0.1, True), (None, False)])
def test_batch_statistics_follow_every_call_that_a_run_computes(momentum, compile):
    norm, twin = (nn.BatchNorm1d(3, momentum=momentum) for _ in range(2))
    with nbt.Graph() as g, nbt.train_mode():
        x = g.placeholder("x", (None, 3))
        calls = [norm(x), norm(3 * x + 10), norm(norm(x - 5) + 1)]
    session = nbt.Session(g, compile=compile)
    session.run(calls, {x: X})
    session.run(calls[1], {x: X})
    with nbt.train_mode():
        twin(X), twin(3 * X + 10), twin(twin(X - 5) + 1), twin(3 * X + 10)
    assert twin.num_batches_tracked.item() == 5
    assert_same_state(session, norm, twin)


def test_a_rate_that_is_a_node_is_refused_with_the_way_out():
    with nbt.Graph() as g, pytest.raises(TypeError, match=r"set optimizer\.lr between runs"):
        optim.SGD([g.variable("w", 1.0)], lr=g.placeholder("rate", ()))


def test_draws_are_new_at_each_run_and_share_no_dependency():
    with nbt.Graph() as g:
        with g.control_dependencies(g.placeholder("x", ()) + 1):
            nbt.random.uniform(shape=4)
        with nbt.pause():
            draws = [nbt.random.uniform(shape=4) for _ in range(2)]
    session = nbt.Session(g, compile=False)
    seen = [tuple(x.tolist()) for _ in range(3) for x in session.run(draws)]
    assert len(set(seen)) == 6


class Counting(nn.Module):
    def __init__(self):
        self.scale = nn.Parameter(nbt.full(3, 2.0))
        self.register_buffer("total", nbt.zeros(3))

    def forward(self, x):
        y = x * self.scale
        self.total += y.sum(0)
        return y


def test_layers_can_be_made_inside_the_block_and_write_last():
    with nbt.Graph() as g, nbt.scope("net"):
        layer, shift = Counting(), nn.Parameter(nbt.arange(3.0) * 2)
        out = layer(g.placeholder("x", (None, 3))) + shift
    session = nbt.Session(g, compile=False)
    for _ in range(2):
        assert session.run(out, {"net/x": np.ones((1, 3))}).tolist() == [[2, 4, 6]]
    assert session.run(layer.total).tolist() == [4, 4, 4] and not layer.total.any()
    assert g.name_of(layer.scale) == "net/scale" and shift.tolist() == [0, 2, 4]


class Reader(nn.Module):
    def __init__(self):
        self.embed, self.lstm = nn.Embedding(7, 4), nn.LSTM(4, 4, batch_first=True)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, tokens, scale):
        steps, (hidden, _) = self.lstm(self.embed(tokens))
        return {"steps": self.block(steps) * scale, "hidden": hidden}


def test_from_model_runs_at_another_batch_size():
    images = RNG.normal(size=(5, 1, 6, 6))
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 2)
    model = nn.Sequential(*layers)
    g = nbt.Graph.from_model(model, images[:2])
    assert list(g.variables) == list(model.state_dict())
    assert_allclose(nbt.Session(g).run("output", {"x": images}), model(images), 1e-4, 1e-6)

    tokens, reader = RNG.integers(7, size=(5, 3)), Reader()
    g = nbt.Graph.from_model(reader, (tokens[:2], 2.0))
    found = nbt.Session(g, compile=False).run(g.outputs, {"tokens": tokens})
    for name, expected in reader(tokens, 2.0).items():
        assert_allclose(found[name], expected, 1e-4, 1e-6)


def test_from_model_freezes_nothing_silently():
    calls = []

    def counts(x):
        calls.append(1)
        return x

    with pytest.raises(nbt.GraphError, match="changes calls"):
        nbt.Graph.from_model(counts, X)
    with pytest.raises(nbt.GraphError, match="random"):
        nbt.Graph.from_model(lambda x: x + np.random.rand(), X)
    assert not calls


def test_a_graph_is_rebuilt_whole_from_its_definition():
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.BatchNorm1d(4), nn.Linear(4, 1))
    g, fetches = as_graph(model, optim.Adam(model.parameters(), 0.1))
    session = nbt.Session(g, compile=False)
    graph_steps(session, fetches, 2)
    rebuilt = nbt.Graph._from_definition(session._definition())
    assert list(rebuilt) == list(g)
    again = nbt.Session(rebuilt, compile=False)
    assert_array_equal(again.state_dict(model)["0.weight"], session.run(model[0].weight))
    again.load_state_dict(session.state_dict())
    names = [g.name_of(x) for x in fetches]
    assert graph_steps(again, names, 2) == graph_steps(session, fetches, 2)
