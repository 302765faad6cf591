"""Sharing a step out: the same bits on any number of threads, and little left to one of them."""

from types import SimpleNamespace

import numpy as np
import pytest
from compiled import HOST, MACHINES, InTurns, really_on

import nbtensor as nbt
from nbtensor import nn
from nbtensor.capture.guards.guard import Guard
from nbtensor.compiler.backends.llvm import crowding
from nbtensor.compiler.backends.llvm.elementwise import has_op
from nbtensor.compiler.backends.llvm.program import NativeProgram
from nbtensor.compiler.ir import Form
from nbtensor.compiler.loop import TracedLoop
from nbtensor.compiler.passes import partial_sums, threads, winograd
from nbtensor.compiler.passes.cuts import Costs, Cut, count_pieces, ownership
from nbtensor.compiler.passes.statements import fresh, reshaped
from nbtensor.compiler.plan import make_plan
from nbtensor.graph.op import Spec


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def traced(step, x):
    """As `fit` does it. A graph of constants would all be set-up."""
    return TracedLoop(step, [[Spec(x.shape, x.dtype)]], Guard({"step": step})), x


def with_gradients(model, x):
    def step(batch):
        with nbt.record():
            y = model(batch)
            y = y[0] if isinstance(y, tuple) else y
            loss = (y * y).mean()
        loss.backward()
        return y, loss, *(p.grad for p in model.parameters())

    return traced(step, x)


def two_batches(x):
    return np.array([range(len(x)), range(len(x))[::-1]])


def run(case, count, machine=HOST):
    """The outputs of two steps."""
    loop, x = case
    runner = NativeProgram(loop.spec, machine, count).runner()
    runner.load(loop.state())
    with really_on(min(count, 8)):  # so 16 pieces go two to a thread
        return runner.run(0, [x], two_batches(x))


CASES = {
    "dense": lambda: (
        nn.Sequential(nn.Linear(70, 37), nn.Tanh(), nn.Linear(37, 3)),
        normal(53, 70),
    ),
    "norm": lambda: (nn.Sequential(nn.Conv2d(2, 5, 3), nn.BatchNorm2d(5)), normal(7, 2, 9, 11)),
    "recurrent": lambda: (nn.GRU(3, 20), normal(4, 11, 3)),
    "embedding": lambda: (nn.Embedding(9, 40), np.arange(150).reshape(5, 30) % 7),
}


@pytest.fixture
def everything_is_large(monkeypatch):
    monkeypatch.setattr(threads, "_WORTH_CUTTING", 1)
    monkeypatch.setattr(partial_sums, "_LONG", 1)
    monkeypatch.setattr(winograd, "_FEWEST_PRODUCTS", 1)


@pytest.mark.parametrize("name", CASES)
def test_any_number_of_threads_gives_the_same_bits(name, everything_is_large):
    nbt.random.seed(0)
    case = with_gradients(*CASES[name]())
    expected = run(case, 1)
    assert len(expected[0]) == 2
    for count in (2, 3, 8, 16):
        for found, wanted in zip(run(case, count), expected, strict=True):
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("name", CASES)
def test_the_threads_may_run_in_any_order_between_barriers(name, everything_is_large):
    nbt.random.seed(0)
    loop, x = case = with_gradients(*CASES[name]())
    in_turns, expected = InTurns(loop.spec, 5), run(case, 1)
    for backwards in (False, True):
        results = in_turns.run(loop.state(), [x], two_batches(x), backwards)
        for found, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("row", [(), (8,)])
@pytest.mark.parametrize("indices", [0, np.arange(20)], ids=["zeros", "positions"])
def test_rows_with_a_broadcast_index_are_added_one_by_one(indices, row, everything_is_large):
    table, x = nbt.zeros((20, *row)), normal(32, 20, *row)
    indices, expected = nbt.tensor(indices), np.zeros(table.shape)
    np.add.at(expected, np.broadcast_to(indices.numpy(), (32, 20)), x)

    def step(batch):
        return (nbt.grad(lambda w: (w[nbt.broadcast_to(indices, (32, 20))] * batch).sum())(table),)

    case = traced(step, x)
    np.testing.assert_allclose(run(case, 1)[0][0], expected, 1e-4, 1e-4)
    (adding,) = (each for each in shared_out(case, 16) if each.kernel.head.form is Form.SCATTER)
    assert {cut.axis for cut in adding.cuts} <= {2}


@pytest.mark.parametrize("dilation", [1, 2])
def test_one_image_is_cut_between_winograds_tiles(dilation, everything_is_large):
    layer, x = nn.Conv2d(32, 16, 3, dilation=dilation), normal(1, 32, 73, 67)
    case = traced(lambda batch: (layer(batch),), x)
    (product,) = (each for each in shared_out(case, 16) if each.kernel.winograd)
    assert {cut.axis for cut in product.cuts} & {*product.kernel.winograd.places}
    np.testing.assert_array_equal(run(case, 16)[0], run(case, 1)[0])


@pytest.mark.parametrize("target", MACHINES)
def test_folds_in_two_stages_equal_eager(target, everything_is_large):
    def folds(x):
        y = x[:, 3:]
        return x.sum(0), x.max(0), x.T @ y, y.sum(), x.T.copy().min(1), (x > 0).sum(0)

    x = normal(1009, 5)  # a prime, so the last part is shorter
    x[1008, 0], x[3, 1], x[500, 2] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        expected = folds(x)
    for found, wanted in zip(run(traced(folds, x), 3, MACHINES[target]), expected, strict=True):
        np.testing.assert_allclose(found[0], wanted, 1e-5, 1e-4)


def test_a_wrong_index_in_any_piece_fails_the_step(everything_is_large):
    table, total = nbt.ones((9, 4)), nbt.zeros(4)

    @nbt.jit(threads=3, strict=True)
    def add_rows(rows):
        total[...] += table[rows].sum(0)

    with really_on(3):
        add_rows(nbt.zeros(96, "int64"))
    for place in (0, 40, 95):
        with really_on(3), pytest.raises(IndexError):
            add_rows(nbt.tensor(9 * (np.arange(96) == place)))
    assert total.tolist() == [96] * 4


def test_a_row_that_runs_on_into_the_next_has_no_known_owner():
    x = fresh((4, 60), np.dtype("f"))
    longer = reshaped(reshaped(x, (240,)), (2, 120)).sliced(np.s_[:, :62])
    assert ownership(x, (Cut(1, 2, 32, 28),)) not in (None, ownership(longer, (Cut(1, 2, 32, 30),)))


def test_a_call_of_numpy_does_not_hide_another_threads_failure(everything_is_large):
    table = nbt.ones((9, 4))
    loop, x = traced(lambda rows: (nbt.sort(rows), table[rows]), 9 * (np.arange(96) == 95))
    rows = np.arange(96)[None]
    assert len(InTurns(loop.spec, 3).run(loop.state(), [x], rows, backwards=True)[0]) == 0


def shared_out(case, count):
    plan = make_plan(case[0].spec, HOST, has_op, count)
    return threads.parallelize(plan.schedules[0].body, HOST, count)


@pytest.mark.parametrize("batch", [1, 12, 37])
def test_sixteen_threads_share_nearly_all_of_a_convolution_and_a_norm(batch):
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
    side = int(256 / batch**0.5)
    kernels = shared_out(with_gradients(model, np.zeros((batch, 16, side, side), "f")), 16)
    costs = [(Costs(each.kernel, HOST), each.cuts) for each in kernels]
    assert sum(c.whole for c, _ in costs) > 10 * sum(c.of(cuts, {}) for c, cuts in costs)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_recurrent_loop_is_cut_by_its_batch_and_never_waits(kind):
    kernels = shared_out(with_gradients(kind(64, 64), normal(50, 32, 64)), 2)
    bodies = [each.bodies[0] for each in kernels if each.kernel.head.form is Form.LOOP]
    assert len(bodies) == 2
    assert all(count_pieces(each.cuts) == 2 and not each.waits for body in bodies for each in body)


def test_fewer_threads_run_while_the_cores_are_busy(monkeypatch):
    so_far = {"time": 0.0, "waited": 0.0, "idle": 0.0}
    monkeypatch.setattr(crowding, "time", SimpleNamespace(perf_counter=lambda: so_far["time"]))
    monkeypatch.setattr(crowding, "seconds_waited", lambda n: so_far["waited"] * (n == -1))
    monkeypatch.setattr(crowding, "seconds_idle", lambda: so_far["idle"])
    monkeypatch.setattr(crowding.Crowding, "free_cores", np.inf)
    watch = crowding.Crowding(range(-7, 0))

    def after_a_second(calls=1, **seconds):
        for name, value in {"time": 1, **seconds}.items():
            so_far[name] += value
        for _ in range(calls - 1):
            watch.note(watch.threads_for(8), 0)
        watch.note(watch.threads_for(8), 1)
        return watch.threads_for(8)

    assert after_a_second(waited=0.1) == 8
    assert after_a_second(calls=1000, waited=0.6) == 8  # that is only waking up
    assert after_a_second(waited=0.6) == 4
    assert after_a_second(waited=3) == 1
    assert after_a_second(idle=0.2) == 1
    assert after_a_second(idle=1) == 2
    assert after_a_second(idle=6) == 8


def test_the_count_of_running_threads_may_change_between_calls(everything_is_large):
    f, x = nbt.jit(lambda x: nbt.tanh(x @ x).sum(0), threads=4, strict=True), normal(70, 70)
    results = []
    for count in (4, 1, 3, 4):
        with really_on(count):
            f(nbt.zeros(x.shape))  # so that a piece that was left out would show
            results.append(f(nbt.tensor(x)).tolist())
    assert results == results[:1] * 4
    np.testing.assert_allclose(results[0], np.tanh(x @ x).sum(0), 1e-4, 1e-4)
