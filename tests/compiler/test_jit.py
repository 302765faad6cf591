import copy
import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.compiler import programs, variants
from nbtensor.compiler.llvm import engine

jit = nbt.jit(strict=True)
k = 2


def same(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    assert_allclose(a.numpy(), b.numpy(), 1e-4, 1e-5)


def leaf(*shape):
    x = nbt.random.normal(shape=shape)
    x.attach_grad()
    return x


@pytest.fixture(params=["llvm", "numpy"])
def backend(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(engine, "is_available", lambda: False)
        monkeypatch.setattr(programs, "_programs", type(programs._programs)())
    return request.param


@pytest.fixture
def traces(monkeypatch):
    made, init = [], variants.Variant.__init__
    monkeypatch.setattr(variants.Variant, "__init__", lambda *a: made.append(1) or init(*a))
    return made


def test_a_captured_value_is_never_stale(monkeypatch):
    f = jit(lambda x: k * x)
    assert f(3.0) == 6 and f(nbt.tensor(3.0)).item() == 6
    monkeypatch.setitem(globals(), "k", 5)
    assert f(3.0) == 15 and f(nbt.tensor(3.0)).item() == 15 and f.backend == "llvm"


def test_a_changed_parameter_is_seen_without_tracing_again(traces):
    layer, x = nn.Linear(3, 2), nbt.ones((4, 3))
    f = jit(layer)
    same(f(x), layer(x))
    layer.weight[0] = 7
    same(f(x), layer(x))
    assert len(traces) == 1
    layer.bias = nn.Parameter([1.0, 2.0])
    same(f(x), layer(x))
    layer.to(nbt.float64)
    same(f(x), layer(x))


def test_randomness_is_not_frozen(backend):
    f = jit(lambda x: nn.dropout(x, 0.5, training=True))

    def masks(f):
        nbt.random.seed(1)
        return [tuple(f(nbt.ones(64)).tolist()) for _ in range(5)]

    assert len(set(masks(f))) == 5 and masks(f) == masks(f.function) and f.backend == backend
    x = leaf(64)
    with nbt.record():
        first, second = f(x), f(x)
    first.backward()
    assert (x.grad != 0).tolist() == (first != 0).tolist() != (second != 0).tolist()


def test_arguments_and_results_of_every_kind(backend):
    @jit
    def f(pair, scale, *, options):
        a, b = pair
        return {"sum": a * scale + b.T, "rest": [options["name"], None, a.argmax(), 3]}

    a, b = nbt.random.normal(shape=(2, 3)), np.ones((3, 2))
    for scale, name in [(0.5, "x"), (2.5, "x"), (2, "y")]:
        result = f((a[:, ::-1], b), scale, options={"name": name})
        same(result["sum"], a[:, ::-1] * scale + 1)
        assert result["rest"][:2] == [name, None] and result["rest"][2] == a[:, ::-1].argmax()
    assert f.backend == backend


def test_floats_are_inputs_unless_python_needs_their_values(traces):
    x = nbt.ones(3)
    free, needed = jit(lambda x, t: x * (1 - t)), jit(lambda x, t: x * math.exp(t))
    assert [free(x, t)[0].item() for t in (0.0, 0.5, 3.0)] == [1, 0.5, -2] and len(traces) == 1
    assert [needed(x, t)[0].item() for t in (0.0, 1.0, 0.0)] == pytest.approx([1, math.e, 1])


def test_results_do_not_share_memory_with_later_ones():
    f = jit(lambda x: x + 1)
    first = f(nbt.zeros(3))
    f(nbt.ones(3))
    assert first.tolist() == [1, 1, 1]


def training(wrap, style):
    nbt.random.seed(0)
    model = nn.Sequential(
        nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Dropout(0.2), nn.Linear(7, 3)
    )
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.5)

    def forward(x, y):
        with nbt.record():
            return nn.cross_entropy(model(x), y)

    def differentiate(x, y):
        loss = forward(x, y)
        loss.backward(accumulate=style == "accumulate")
        return loss

    def whole(x, y):
        loss = differentiate(x, y)
        optimizer.step()
        return loss

    def by_hand():
        for p in model.parameters():
            p -= 0.1 * p.grad

    compiled = {
        f.__name__: wrap(f) for f in (forward, differentiate, whole, by_hand, optimizer.step)
    }
    seen = []
    for step in range(6):
        x, y = nbt.random.normal(shape=(9, 5)), nbt.random.randint(0, 3, (9,))
        optimizer.lr *= 0.9
        if style == "whole":
            loss = compiled["whole"](x, y)
        elif style == "forward":
            (loss := compiled["forward"](x, y)).backward()
            optimizer.step()
        else:
            loss = compiled["differentiate"](x, y)
            if style == "by_hand":
                compiled["by_hand"]()
            elif step % 3 == 2:
                compiled["step"]()
        seen += [loss, model[0].weight.grad]
    return seen + list(model.state_dict().values()), optimizer


@pytest.mark.parametrize("style", ["whole", "forward", "accumulate", "by_hand"])
def test_training_steps_equal_eager_ones(backend, style, traces):
    (results, optimizer), (expected, eager) = training(jit, style), training(lambda f: f, style)
    for result, wanted in zip(results, expected, strict=True):
        same(result, wanted)
    assert optimizer.steps == eager.steps and 1 <= len(traces) <= 4


def test_a_step_uses_its_gradients_up():
    _, optimizer = training(jit, "whole")
    with pytest.raises(nbt.GradientError, match="fresh"):
        optimizer.step()


def test_a_recorded_call_is_one_node_and_differentiates_to_any_order(backend):
    w, unused = leaf(3, 3), leaf(3)

    def f(x, ignored):
        h = nbt.tanh(x @ w)
        return h * h, nbt.topk(h, 2)[0].sum(), h.argmax(), ignored.detach()

    def results(f):
        nbt.random.seed(3)
        x = leaf(4, 3)
        with nbt.record():
            a, b, place, cut = f(x * 2, unused)
            y = a.sum() * b
        assert not place.requires_grad and not cut.requires_grad
        x[...] = 0
        y.backward()
        slope = nbt.grad(lambda x: f(x, unused)[0])
        return y, x.grad, w.grad, nbt.grad(lambda x: slope(x) ** 2)(nbt.ones((4, 3)))

    for result, expected in zip(results(jit(f)), results(f), strict=True):
        same(result, expected)
    assert unused.grad is None
    with nbt.record():
        assert jit(nbt.tanh)(w)._node().inputs == (w._node(),)


def test_writes_to_arguments_and_arguments_that_overlap():
    def shift(a, b):
        a += 1
        return a + b

    f, x = jit(shift), nbt.zeros((2, 3))
    assert f(x[0], nbt.ones(3)).tolist() == [2, 2, 2] and x.tolist() == [[1, 1, 1], [0, 0, 0]]
    assert f.backend == "llvm"
    assert f(x[1], x[1]).tolist() == [2, 2, 2] and f.backend == "eager"


def test_a_failing_call_raises_the_eager_error_and_changes_nothing(backend):
    total = nbt.zeros(())

    @jit
    def f(x, i):
        total[...] = total + x[i].sum()

    f(nbt.ones(3), nbt.tensor([0, 1]))
    with pytest.raises(IndexError, match="7 is out of range"):
        f(nbt.ones(3), nbt.tensor([0, 7]))
    assert total.item() == 2
    with pytest.raises(nbt.ShapeError, match=r"\(3,\) and \(2,\)"):
        jit(lambda a, b: a + b)(nbt.ones(3), nbt.ones(2))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, log: x if x.sum() > 0 else -x, "branches"),
        (lambda x, log: x * random.random(), "Python's random state"),
        (lambda x, log: log.append(1) or x, "changes an argument"),
        (lambda x, log: (x, object()), "returns a object"),
    ],
)
def test_what_cannot_be_compiled_runs_eagerly_and_says_so_once(function, reason, caplog):
    f, log = nbt.jit(function), []
    f(nbt.ones(2), log), f(nbt.ones(2), [])
    (line,) = caplog.messages
    assert reason in line and f.backend == "eager" and len(log) == ("argument" in reason)
    assert reason in repr(nbt.explain(f))
    with pytest.raises(nbt.CompileError, match=reason):
        jit(function)(nbt.ones(2), [])


def test_ever_new_shapes_end_up_eager(caplog, traces):
    f = nbt.jit(lambda x: x.sum())
    assert [f(nbt.ones(n)).item() for n in range(40)] == list(range(40))
    assert len(traces) < 20 and "keep changing" in caplog.text


def test_methods_nesting_copies_and_fit():
    class Net(nn.Module):
        def __init__(self):
            self.layer = nn.Linear(2, 1)

        @jit
        def forward(self, x):
            return jit(nn.relu)(self.layer(x))

    a, b, x = Net(), Net(), nbt.random.normal(shape=(8, 2))
    for net in (a, b, copy.deepcopy(a)):
        same(net(x), nn.relu(net.layer(x)))
    options = {"loss": nn.mse_loss, "optimizer": optim.SGD(a.parameters()), "compile": True}
    assert nbt.fit(a, (x, x[:, :1]), **options).backend == "llvm"


def test_training_mode_is_part_of_the_key():
    f, x = jit(nn.Dropout(0.5)), nbt.ones(64)
    with nbt.train_mode():
        assert f(x).min() == 0
    assert f(x).min() == 1


def test_calls_from_several_threads():
    f = jit(lambda x: (x @ x).sum())
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: f(nbt.full((16, 16), float(n % 9))).item(), range(200))
    assert list(results) == [16**3 * (n % 9) ** 2 for n in range(200)]


def test_bad_input():
    with pytest.raises(TypeError, match="got int"):
        nbt.jit(3)
    with pytest.raises(ValueError, match="threads is 0"):
        nbt.jit(abs, threads=0)
    with pytest.raises(TypeError, match="got function"):
        nbt.explain(same)


def test_what_another_thread_prints_during_a_trace_is_not_lost(capsys):
    def f(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(print, "meanwhile")
        return x + 1

    jit(f)(nbt.ones(2))
    assert "meanwhile" in capsys.readouterr().out
