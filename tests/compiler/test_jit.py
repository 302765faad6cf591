import copy
import logging
import math
import multiprocessing
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as nbt
from nbtensor import native, nn, optim
from nbtensor.compiler import programs, variants
from nbtensor.compiler.cache import LRU
from nbtensor.graph.op import OPS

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
        monkeypatch.setattr(native, "is_available", lambda: False)
        monkeypatch.setattr(programs, "_programs", LRU(32))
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
        (lambda x, log: (x, time.time()), "reads the clock"),
        (lambda x, log: print(file=sys.stderr) or x, "prints"),
        (lambda x, log: logging.debug("step") or x, "logs"),
        (lambda x, log: (x, object()), "of class object"),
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
    assert len(traces) <= 4 and "keep changing" in caplog.text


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


def test_work_for_another_thread_is_done_at_every_call(capsys):
    @nbt.jit
    def f(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(print, "meanwhile")
        return x + 1

    f(nbt.ones(2)), f(nbt.ones(2))
    assert capsys.readouterr().out == "meanwhile\n" * 2


class Settings(NamedTuple):
    def scale(self):
        return k


class Scaler:
    def __init__(self):
        self.factor = k


def times_k(factor, x):
    return factor * k * x * x / 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: nbt.grad(partial(times_k, 1)),
        lambda: lambda x: Scaler().factor * x,
        lambda: lambda x, settings=Settings(): settings.scale() * x,  # noqa: B008
        lambda: lambda x, get=globals().get: get("k") * x,  # noqa: B008
    ],
)
def test_a_value_is_watched_however_it_is_reached(monkeypatch, make):
    f = nbt.jit(make())
    assert f(nbt.ones(())).item() == 2
    monkeypatch.setitem(globals(), "k", 5)
    assert f(nbt.ones(())).item() == 5


def test_a_module_that_the_function_imports_is_watched(tmp_path, monkeypatch):
    (tmp_path / "late_settings.py").write_text("k = 2")
    monkeypatch.syspath_prepend(tmp_path)

    @nbt.jit
    def f(x):
        import late_settings

        return late_settings.k * x

    assert [f(3.0), f(3.0)] == [6, 6]
    sys.modules["late_settings"].k = 5
    assert (f(3.0), f.backend) == (15, "llvm")
    del sys.modules["late_settings"]


def test_a_global_that_is_named_like_an_attribute_is_not_watched(monkeypatch, traces):
    f = jit(lambda x: x.sum())
    for value in range(3):
        monkeypatch.setitem(globals(), "sum", iter([value]))
        f(nbt.ones(2))
    assert len(traces) == 1


def test_an_optimisers_settings_outside_its_step():
    optimizer = optim.SGD([leaf(1)], 0.1)
    reads = jit(lambda x: x * optimizer.lr)
    assert reads(1.0) == 0.1
    optimizer.lr = 0.5
    assert reads(1.0) == 0.5

    @nbt.jit
    def halve():
        optimizer.lr *= 0.5

    halve(), halve(), halve()
    assert optimizer.lr == 0.0625


@pytest.mark.parametrize(
    "function",
    [
        lambda a: nbt.ones(2) * (2 if isinstance(a, float) else 3),
        lambda a: nbt.full((2,), a),
        lambda a: nbt.exp(a),
        lambda a: nbt.tensor([a, a]),
        lambda a: nbt.ones(2) * ((a > 1) + (a > 2)),
        lambda a: nbt.ones(2, nbt.float64) * (1 - a) ** 2,
    ],
)
def test_a_float_argument_behaves_as_a_float(function):
    f = jit(function)
    for a in (2.5, np.float64(1.5)):
        same(f(a), function(a))


@pytest.mark.parametrize(
    ("function", "compiles"),
    [
        (lambda a, t: t * (a[1] - a[0]), True),
        (lambda a, t: t.astype("float64") + a, True),
        (lambda a, t: a.reshape(1, -1) / 255 * t, True),
        (lambda a, t: nbt.exp(a - a[0]) + nbt.tensor(a), True),
        (lambda a, t: nbt.where(a > a[0], t, 0), True),
        (lambda a, t: t * (2 if isinstance(a, np.ndarray) else 3), True),
        (lambda a, t: nn.mse_loss(t, a.astype(float) - a[0]), True),
        (lambda a, t: a[1] - a[0], False),
        (lambda a, t: t * (a - a.mean()), False),
        (lambda a, t: t * np.diff(a), False),
        (lambda a, t: t * np.sqrt(a), False),
    ],
)
@pytest.mark.parametrize("dtype", ["float64", "float32", "int64"])
def test_a_numpy_argument_gives_what_it_gives_eagerly(function, compiles, dtype):
    f, t = nbt.jit(function), nbt.tensor([1.0, 2.0])
    for a in (np.array([1, 2], dtype), np.array([1_700_000_001, 1_700_000_060], dtype)):
        found, expected = f(a, t), function(a, t)
        assert (type(found), found.dtype) == (type(expected), expected.dtype)
        assert_allclose(found, expected, 1e-6)
    assert (f.backend != "eager") == compiles


def test_writes_reach_a_numpy_argument():
    def with_numpy(a):
        a += 1

    def through_a_tensor(a):
        nbt.asarray(a)[0] = 5

    a = np.zeros(2)
    nbt.jit(with_numpy)(a), jit(through_a_tensor)(a)
    assert a.tolist() == [5, 1]


def test_a_step_on_numpy_batches_is_compiled():
    table, ids, labels = nn.Embedding(5, 3), np.array([4, 0]), np.array([2, 1])
    rows = nbt.arange(5)
    f = lambda ids, labels: nn.cross_entropy(table(ids), labels) + rows[ids].sum()  # noqa: E731
    same(jit(f)(ids, labels), f(ids, labels))


def test_lists_of_booleans_and_of_integers_are_told_apart():
    f, x = nbt.jit(lambda x, key: x[key]), nbt.tensor([10, 20])
    assert [f(x, key).tolist() for key in ([1, 0], [True, False])] == [[20, 10], [10]]


def test_each_result_has_a_backward_pass_of_its_own():
    a, b = nbt.zeros(2), leaf(2)
    a.attach_grad()
    with nbt.record():
        _, doubled, other = jit(lambda a: (nbt.sqrt(a - 1), a * 2, b * 3))(a)
    doubled.backward()
    assert a.grad.tolist() == [2, 2] and b.grad is None
    other.backward()
    assert b.grad.tolist() == [3, 3]


def test_backward_inside_uses_up_only_what_it_passed_through():
    a, b = leaf(2), leaf(2)

    @jit
    def f():
        with nbt.record():
            used, spare = a * 2, b * 3
        used.backward()
        return used, spare

    used, spare = f()
    spare.backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([2, 2], [3, 3])
    with pytest.raises(nbt.GradientError):
        used.backward()


def test_writes_that_a_trace_cannot_stand_for():
    total, w = nbt.zeros(()), leaf(2)

    @nbt.jit
    def bump(a, b):
        a += 1
        total[...] = total + 1
        return b * 1

    memory = np.zeros(2, np.float32)
    assert bump(nbt.asarray(memory), nbt.asarray(memory)).tolist() == [1, 1]
    with pytest.raises(ValueError, match="read-only"):
        bump(nbt.broadcast_to(nbt.zeros(1), (2,)), nbt.zeros(2))
    assert total.item() == 1
    with nbt.record():
        h = w * 2
        bump(h, nbt.zeros(2))
    h.backward()
    assert w.grad.tolist() == [2, 2]


def test_a_gradient_that_is_changed_in_place_stays_the_same_tensor():
    w = leaf(2)
    w.grad = nbt.ones(2)
    held = w.grad
    jit(lambda: w.grad.__imul__(3))()
    assert held.tolist() == [3, 3] and w.grad is held


def test_a_function_gets_another_chance_when_things_have_changed():
    layer = nn.Dropout(0.5)
    f = nbt.jit(lambda x: layer.eval()(x))
    backends = [(f(nbt.ones(2)), f.backend)[1] for _ in range(3)]
    assert backends == ["eager", "llvm", "llvm"]


def test_an_interrupt_inside_an_op_on_numpy_is_not_lost(monkeypatch):
    f, x = jit(lambda x: nbt.topk(x, 1)[0]), nbt.ones(3)
    f(x)
    compute = type(OPS["topk"]).compute
    monkeypatch.setattr(
        type(OPS["topk"]),
        "compute",
        lambda *a, **k: signal.raise_signal(signal.SIGINT) or compute(*a, **k),
    )
    with pytest.raises(KeyboardInterrupt):
        f(x)
    assert f.backend == "llvm"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_work_in_a_forked_process():
    f, x = nbt.jit(nbt.matmul, threads=2), nbt.ones((256, 256))
    f(x, x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(f(x, x).max().item() != 256)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_an_eager_call_can_change_its_list_beside_a_numpy_array():
    @nbt.jit
    def f(x, log, *, options):
        log.append(x.sum().item())
        options["seen"] = True

    log, options = [], {}
    f(np.ones(3), log, options=options)
    assert (log, options, f.backend) == ([3], {"seen": True}, "eager")


def test_the_order_of_a_dict_is_watched():
    steps = {"double": lambda x: x * 2, "shift": lambda x: x + 1}

    @jit
    def f(x):
        for step in steps.values():
            x = step(x)
        return x

    assert f(nbt.ones(())).item() == 3
    steps["double"] = steps.pop("double")
    assert f(nbt.ones(())).item() == 4


@pytest.mark.parametrize("size", [3, 500_000])
def test_an_array_that_has_become_read_only_is_not_written(size):
    array = np.ones(size, np.float32)
    total = nbt.asarray(array)

    @nbt.jit(strict=True)
    def add(x):
        total[...] = total + x

    add(nbt.ones(size))
    array.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        add(nbt.ones(size))
    assert (array == 2).all()
    array.flags.writeable = True
    add(nbt.ones(size))
    assert (array == 3).all() and add.backend == "llvm"


@pytest.mark.parametrize(
    ("formula", "bad", "error"),
    [
        (lambda a: 1 / a, 0.0, ZeroDivisionError),
        (lambda a: 1 / (1 / abs(a - 1)), 1.0, ZeroDivisionError),
        (lambda a: 7 // a, 0.0, ZeroDivisionError),
        (lambda a: 7 % a, 0.0, ZeroDivisionError),
        (lambda a: a**-2, 0.0, ZeroDivisionError),
        (lambda a: 10**a, 400.0, OverflowError),
    ],
)
def test_arithmetic_among_floats_raises_as_python_does(formula, bad, error):
    total = nbt.zeros(2)

    @jit
    def add(a):
        total[...] += formula(a)

    add(2.0)
    with pytest.raises(error):
        add(bad)
    add(3.0)
    assert add.backend == "llvm"
    assert_allclose(total.numpy(), formula(2.0) + formula(3.0), 1e-6)


def test_arithmetic_among_floats_gives_what_python_does():
    def guarded(x, a):
        try:
            return x * (1 / a)
        except ZeroDivisionError:
            return x

    x = nbt.ones(2)
    for function, values in [
        (guarded, (2.0, 0.0, 4.0)),
        (lambda x, a: x * a**0.5, (4.0, -4.0, 9.0)),
        (lambda x, a: x * (1 / a), (2.0, math.inf)),
        (lambda x, a: x * ((a > 1) + (a > 2)), (0.5, 1.5, 2.5)),
        (lambda x, a: x * {2.0: 5}.get(a, 1), (0.5, 2.0)),
        (lambda x, a: x * (a in {2.0, 3.0}), (0.5, 2.0)),
        (lambda x, a: x * round(a, 1), (0.5, 0.15)),
        (lambda x, a: x * (a + 1 - a), np.float32([0, 1e8])),
    ]:
        compiled = jit(function)
        for a in values:
            same(compiled(x, a), function(x, a))
        assert compiled.backend == "llvm"
