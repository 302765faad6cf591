"""The generated kernels: NVRTC compiles every one, and their results are those of eager code."""

import operator
import sys
from dataclasses import replace
from functools import cache

import long_sums
import numpy as np
import pytest
from compiled_cases import INTEGERS, SPECIAL, with_gradients
from cupy_stand_in import genuine
from on_both import assert_close, run_on
from op_cases import all_cases, as_tuple
from random_programs import EXAMPLES, Program
from test_gpu_networks import NETWORKS, X, Y, fit_small, small_model, trained, weights

import nbtensor as nbt
from benchmarks.models import build
from benchmarks.real_models import REAL_MODELS
from benchmarks.workloads import WORKLOADS
from nbtensor import nn, optim
from nbtensor.capture.guards.guard import Guard
from nbtensor.compiler.backends.cuda import products
from nbtensor.compiler.backends.cuda import program as back_end
from nbtensor.compiler.backends.cuda.launches import OPTIONS, Launch, Multiplication
from nbtensor.compiler.ir import Statement
from nbtensor.compiler.loop import CompiledLoop, TracedLoop
from nbtensor.core import generator
from nbtensor.graph.devices import CPU, move
from nbtensor.graph.errors import CompileError
from nbtensor.graph.op import Spec

CASES = all_cases()
GROUPS = 6  # of cases, each compiled as one program: starting a compiler takes most of the time
RNG = np.random.default_rng(0)
CudaProgram = back_end.CudaProgram


@cache
def compile_with_nvrtc(source):
    from cupy_backends.cuda.libs import nvrtc

    with pytest.MonkeyPatch.context() as patch:  # the real CuPy knows where the library is
        patch.setitem(sys.modules, "cupy", genuine.MODULES["cupy"])
        program = nvrtc.createProgram(source, "step.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*OPTIONS, "--gpu-architecture=sm_80"])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """Every program that a test here makes. Each goes through NVRTC, which needs no GPU."""
    made = []

    def make(*arguments):
        made.append(CudaProgram(*arguments))
        if genuine.MODULES:
            compile_with_nvrtc(made[-1].text)
        return made[-1]

    monkeypatch.setattr(back_end, "CudaProgram", make)
    return made


@pytest.mark.skipif(not genuine.MODULES, reason="NVRTC comes with CuPy, which is not installed.")
def test_nvrtc_is_there_and_finds_faults():
    with pytest.raises(pytest.fail.Exception, match="undefined"):
        compile_with_nvrtc('extern "C" __global__ void k(float* x) { x[0] = nothing(); }')


def traced(device, function, arrays):
    tensors = [nbt.tensor(array, device=device) for array in arrays]

    def step():
        return as_tuple(function(*tensors))

    return TracedLoop(step, [[]], Guard({"step": step}), device=device), tensors


def run_compiled(device, function, arrays):
    """The results and then the arguments, after one call. None if the step failed."""
    nbt.random.seed(0)
    found, tensors = traced(device, function, arrays)
    runner = back_end.CudaProgram(found.spec, device).runner()
    runner.load(found.state())
    outputs = runner.run(0, [], np.zeros((1, 0), int))
    after = {storage: runner.read(slot) for slot, storage in enumerate(found.storages)}
    left = [
        x.numpy() if after.get(x._storage) is None else move(after[x._storage], CPU)
        for x in tensors
    ]
    return [output[0] for output in outputs] + left if len(outputs[0]) else None


def assert_as_eager(device, function, *arrays, tolerance=1e-4):
    assert_close(run_compiled(device, function, arrays), run_on(CPU, function, arrays), tolerance)


def side_by_side(calls):
    """One function, and its arguments, from several pairs of function and arguments."""

    def all_of_them(*tensors):
        rest = iter(tensors)
        return [y for f, arrays in calls for y in as_tuple(f(*[next(rest) for _ in arrays]))]

    return all_of_them, *(array for _, arrays in calls for array in arrays)


def tasks(program, kind):
    launches = program.schedules[0]
    return [task for task in launches.setup + launches.body if isinstance(task, kind)]


@pytest.mark.parametrize("group", range(GROUPS))
def test_every_op_and_its_gradient(cuda, group):
    cases = [case for case in CASES[group::GROUPS] if case.op not in ("cond", "while_loop")]
    drawn = [(case, case.draw(np.float32)) for case in cases]
    calls = [(with_gradients(case, arrays), arrays) for case, arrays in drawn]
    assert_as_eager(cuda, *side_by_side(calls), tolerance=1e-3)


def test_a_branch_on_a_value_is_refused_by_name(cuda):
    with pytest.raises(CompileError, match="on a value makes the host wait"):
        run_compiled(cuda, lambda x: nbt.cond(x.sum() > 0, nbt.exp, nbt.sin, x), [X])


def test_two_scans_take_their_turns_side_by_side(cuda, programs):
    def both(xs, ys):
        def step(h, x):
            return nbt.tanh(h[::-1] + x), h

        xs += 1
        ys += 1
        return [nbt.scan(step, each[0], each)[1] for each in (xs, ys)]

    assert_as_eager(cuda, both, *RNG.normal(size=(2, 20, 4)))
    assert 20 < len(tasks(programs[0], Launch)) < 2 * 20 + 10


def test_an_op_that_is_left_to_cupy_may_fail_the_step(cuda):
    def invert(x):
        x[...] = nbt.linalg.inv(nbt.sort(x)) * 2
        return x

    assert_as_eager(cuda, invert, np.array([[2, 1], [0, 5]], "f"))
    assert run_compiled(cuda, invert, [np.ones((2, 2), "f")]) is None


def test_convolutions_and_stacked_products(cuda, products_of_any_size):
    def with_both(f):
        return lambda x, w: (f(x, w), *nbt.grad(lambda x, w: (f(x, w) ** 2).mean(), (0, 1))(x, w))

    cases = [
        (lambda x, w: nn.conv2d(x, w, padding=1), (3, 4, 7, 6), (5, 4, 3, 3)),
        (lambda x, w: nn.conv2d(x, w, stride=2, dilation=2, groups=2), (2, 4, 9, 8), (6, 2, 2, 3)),
        (lambda x, w: nn.conv2d(x, w), (3, 4, 5, 5), (6, 4, 1, 1)),
        (lambda x, w: nn.conv_transpose2d(x, w, stride=2), (2, 4, 3, 4), (4, 3, 3, 2)),
        (lambda x, w: x.swapaxes(1, 2) @ w[:, ::-1].swapaxes(1, 2).mT, (2, 5, 3, 4), (2, 6, 3, 4)),
        (lambda x, w: x.T @ w[::2], (300, 3), (600, 4)),
    ]
    calls = [(with_both(f), [RNG.normal(size=s) for s in shapes]) for f, *shapes in cases]
    assert_as_eager(cuda, *side_by_side(calls), tolerance=1e-9)


class ProgramOn(Program):
    def __init__(self, seed):
        super().__init__(seed, 4 + seed % 10, "float64" if seed % 3 == 0 else "float32")

    def like(self, *shape):
        return super().like(*shape).to(self.pool[0].device)

    def step(self, *tensors):
        loss = lambda *xs: sum(nbt.tanh(y).mean() for y in self(*xs))  # noqa: E731
        results = [y * 1 for y in self(*tensors)]
        for x, gradient in zip(tensors, nbt.grad(loss, range(4))(*tensors), strict=True):
            x -= gradient
        return results


@pytest.mark.parametrize("first", range(0, EXAMPLES // 2, 5))
def test_random_graphs_with_gradients_and_updates(cuda, first):
    graphs = map(ProgramOn, range(first, first + 5))
    assert_as_eager(cuda, *side_by_side([(graph.step, graph.arrays) for graph in graphs]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nan_and_the_infinities(cuda, dtype):
    x = np.array([n for n in SPECIAL if not 0 < abs(n) < 1e-30] + [0.1], dtype)
    names = "exp expm1 log log1p sqrt tanh erf abs sign isnan isinf isfinite floor negative"
    pairs = "add subtract multiply divide pow floor_divide remainder maximum minimum less equal"

    def everything(a, b):
        found = [getattr(nbt, name)(b) for name in names.split()] + [nn.sigmoid(b), nn.relu(b)]
        found += [getattr(nbt, name)(a, b) for name in pairs.split()]
        return [*found, (a * b).max(0), (a + b).min(1), b + np.inf, nbt.maximum(b, np.nan)]

    assert_as_eager(cuda, everything, x[:, None], x, tolerance=1e-5)


def test_integers_wrap_and_divide_as_in_numpy(cuda):
    names = "add sub mul floordiv mod lt and_ xor"

    def everything(a, b):
        casts = [a.astype(other) for other in ("bool", "int16", "uint64", "float32")]
        folds = [a.max(), b.min(), b.sum(), a @ b[None], abs(b), nbt.sign(b), -b, ~b, b // 0]
        return [getattr(operator, name)(a, b) for name in names.split()] + casts + folds

    calls = []
    for dtype in INTEGERS:
        info = np.iinfo(dtype)
        x = np.array([info.min, info.max, 0, 1, 2, 7, info.max - 6], dtype)
        calls.append((everything, [np.r_[x, -x][:, None], np.r_[x, -x]]))
    assert_as_eager(cuda, *side_by_side(calls), tolerance=0)


def test_folds_that_a_block_of_threads_shares(cuda, programs):
    x = RNG.normal(size=(3, 70, 65)).astype("f")
    spoilt = x.copy()
    spoilt[1, 69, 64] = np.nan

    def folds(x, spoilt):
        found = [x.mean(), x.sum((0, 1)) * 2, x.max((1, 2)), (x > 3).any(), (x > 0).sum(1)]
        return [*found, spoilt.min((1, 2)), spoilt.argmax(1), x[0] @ x[1, 0], nn.softmax(x[0])]

    assert_as_eager(cuda, folds, x, spoilt)
    assert "__syncthreads" in programs[0].text


def test_repeated_indices_and_dtypes_that_are_only_moved(cuda):
    def scatter(x, rows):
        out = nbt.zeros((3, 4), x.dtype, device=x.device)
        out[rows] = x
        return out, nbt.segment_sum(x, rows, 3), nbt.concat([x.T, nbt.ones_like(x.T)])[::-1]

    x, rows = RNG.integers(-3, 4, (600, 4)), RNG.integers(0, 3, 600)
    dtypes = ("bool", "int8", "int64", "float16", "float32", "complex64", "complex128")
    assert_as_eager(cuda, *side_by_side([(scatter, [x.astype(d), rows]) for d in dtypes]))


def test_state_changes_all_at_once_and_may_be_empty(cuda):
    def rotate(a, b, c, none):
        first = a.copy()
        a[...], b[...] = b, c.T
        c[1:] = first[:-1] + c[:-1]
        a[...] = a.T * 1
        return first @ b, none @ a, none.T @ none, none.sum(0)

    assert_as_eager(cuda, rotate, *RNG.normal(size=(3, 19, 19)), np.ones((0, 19)))


def test_random_numbers_are_the_cpus_bit_for_bit(cuda):
    def draw(x):
        dtypes, place = ("float16", "float32", "float64"), {"device": x.device}
        units = [nbt.random.uniform(shape=(37, 9), dtype=dtype, **place).T for dtype in dtypes]
        return *units, nn.dropout(x, 0.5, training=True), nbt.random.randint(0, 99, (5,), **place)

    x = np.ones((3, 50), "f")
    np.testing.assert_equal(run_compiled(cuda, draw, [x]), run_on(CPU, draw, [x]))


def test_matrix_products_go_to_cublas_and_the_rest_is_fused(cuda, programs, monkeypatch):
    def layers(x, w, bias):
        h = nbt.tanh(nn.linear(x, w, bias)) * 2 + 1
        return h @ h.mT, h.reshape(-1, 10).T @ x.reshape(-1, 9)

    monkeypatch.setattr(products, "SMALLEST", 0)
    assert_as_eager(cuda, layers, *(RNG.normal(size=s) for s in ((3, 8, 9), (10, 9), (10,))))
    shapes = {task.product.left.shape for task in tasks(programs[0], Multiplication)}
    assert shapes == {(1, 24, 9), (3, 8, 10), (1, 10, 24)}
    (fused,) = (k for k in programs[0].text.split("__device__") if "tanh(" in k)
    assert "* v" in fused and fused.count("] = ") == 1  # only h itself reaches memory


def test_a_long_sum_and_a_long_scatter_use_many_blocks(cuda, programs):
    def both(x, at):
        out = nbt.zeros(7, x.dtype, device=x.device)
        out[at] = x
        return x.sum(), out

    assert_as_eager(cuda, both, RNG.normal(size=50_021), RNG.integers(0, 7, 50_021))
    assert "turn" not in programs[0].text.replace("return", "")
    only_sum = CudaProgram(traced(cuda, nbt.sum, [np.ones(50_021)])[0].spec, cuda)
    assert [task.blocks for task in tasks(only_sum, Launch)][:2] == [12, 1]


@pytest.mark.parametrize("label", [-1, 3, 0.5, np.nan, 1e30])
def test_a_wrong_label_fails_the_step(cuda, label):
    arrays = [np.ones((19, 3), "f"), np.array([0.0] * 18 + [label])]
    assert run_compiled(cuda, nn.cross_entropy, arrays) is None


def counting_loop(device):
    counts, steps = nbt.zeros(4, device=device), nbt.zeros(())

    def step(index):
        steps[...] = steps + 1
        counts[index] = counts[index] + nbt.cumsum(nbt.random.uniform(1, 1, (1,), device=device))
        return counts.sum()

    feeds = [[Spec((1,), np.dtype("int64"))]]
    loop = CompiledLoop(lambda: TracedLoop(step, feeds, Guard({"step": step}), device=device))
    return loop, counts, steps


@pytest.mark.parametrize("index", [4, -5, 2**40, -(2**63)])
def test_a_failed_step_and_all_after_it_change_nothing(cuda, index):
    loop, counts, steps = counting_loop(cuda)
    data = [np.array([0, -1, index, 1, 2])]
    with loop.running():
        assert loop.run(0, data, np.arange(5)[:, None])[0].tolist() == [1, 2]
    assert (counts.tolist(), steps.item(), generator.get_state()[1]) == ([1, 0, 0, 1], 2, 2)
    with loop.running():
        assert loop.run(0, data, np.array([[4]]))[0].tolist() == [3]
    assert counts.tolist() == [1, 0, 1, 1]


def test_a_step_that_is_broken_off_leaves_no_half_changed_state(cuda):
    def interrupt():
        raise KeyboardInterrupt

    loop, counts, steps = counting_loop(cuda)
    _, body = loop._runner._calls[0]
    body[-1] = interrupt
    with pytest.raises(KeyboardInterrupt), loop.running():
        loop.run(0, [np.arange(4)], np.zeros((1, 1), int))
    assert (counts.tolist(), steps.item(), generator.get_state()[1]) == ([0] * 4, 0, 0)


@pytest.mark.parametrize("gpu", ["stand-in"], indirect=True)
def test_the_host_waits_no_more_for_many_steps_than_for_one(cuda, stand_in):
    loop, *_ = counting_loop(cuda)
    waits = []
    with loop.running():
        for steps in (1, 50):
            before = stand_in.waits
            (sums,) = loop.run(0, [np.arange(4)], np.zeros((steps, 1), int))
            waits.append(stand_in.waits - before)
    assert waits[0] == waits[1] > 0 and sums[-1] == 51


@pytest.mark.parametrize("name", NETWORKS)
def test_a_compiled_fit_equals_an_eager_one(cuda, name):
    backend, found = trained(name, cuda, True)
    assert backend == "cuda"
    assert_close(found, trained(name, CPU, False)[1], 1e-3)


@pytest.mark.skipif(not genuine.MODULES, reason="NVRTC comes with CuPy, which is not installed.")
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_benchmarks_models_compile_whole(stand_in, name):
    workload, gpu = replace(WORKLOADS[name], steps=1), nbt.gpu()
    model, loss, optimizer = build(workload)
    model.to(gpu)

    def step(x, y):
        with nbt.record():
            value = loss(model(x), y)
        value.backward()
        optimizer.step()
        return value

    optimizer._fixed_settings()
    feeds = [Spec(part[0].shape, part[0].dtype) for part in workload.batches()]
    program = back_end.CudaProgram(
        TracedLoop(step, [feeds], Guard({"step": step}), device=gpu).spec, gpu
    )
    assert tasks(program, Launch) and not tasks(program, Statement)


def test_a_short_last_batch_and_dropout(cuda):
    run = fit_small(compiled := small_model(cuda), epochs=3, compile=True)
    expected = fit_small(eager := small_model(CPU), epochs=3, compile=False)
    np.testing.assert_allclose(run.history["loss"], expected.history["loss"], 1e-4)
    assert_close(weights(compiled), weights(eager), 1e-4)
    assert nbt.explain(run).backend == "cuda"


def test_fit_names_the_id_at_which_a_compiled_step_failed(cuda):
    def fit(device, compile):
        nbt.random.seed(0)
        model = nn.Sequential(nn.Embedding(22, 2)).to(device)
        ids = np.r_[:20, 99, 21]
        options = {"batch_size": 2, "shuffle": False, "compile": compile, "live": False}
        optimizer = optim.SGD(model.parameters(), 0.1)
        with pytest.raises(IndexError, match="99"):
            nbt.fit(
                model, (ids, Y), loss=nn.cross_entropy, optimizer=optimizer, epochs=1, **options
            )
        return optimizer.steps, weights(model)

    (steps, found), (expected_steps, expected) = fit(cuda, True), fit(CPU, False)
    assert steps == expected_steps == 10
    assert_close(found, expected, 1e-5)


def test_jit_takes_a_training_step_as_eager_code_does(cuda):
    def train(device, wrap):
        model = small_model(device)
        optimizer = optim.Adam(model.parameters(), 0.05)

        @wrap
        def step(x, y, scale):
            with nbt.record():
                loss = nn.cross_entropy(model(x * scale), y)
            loss.backward()
            optimizer.step()
            return loss

        x, y = (nbt.tensor(array, device=device) for array in (X, Y))
        found = [step(x, y, scale) for scale in (1.0, 0.5, 2.0)]
        with pytest.raises(IndexError, match="label 2"):
            step(x, y + 1, 1.0)
        found += [param.grad for param in model.parameters()]
        assert {x.device for x in found} == {device} and optimizer.steps == 3
        return step, [x.numpy() for x in found] + weights(model)

    step, found = train(cuda, lambda f: nbt.jit(f, strict=True))
    assert_close(found, train(CPU, lambda f: f)[1], 1e-4)
    assert step._latest.executable.program.backend == "cuda"


def test_a_jitted_function_is_differentiated_and_writes_to_its_argument(cuda):
    def use(x):
        f = nbt.jit(lambda x: (nbt.tanh(x) * 3).sum(), strict=True)
        double = nbt.jit(lambda x: x.__imul__(2).sum(), strict=True)
        return nbt.grad(lambda x: nbt.grad(f)(x).sum())(x), backward(f, x.copy()), double(x.T)

    def backward(f, x):
        x.attach_grad()
        with nbt.record():
            y = f(x) * 2
        y.backward()
        return x.grad

    assert_close(run_on(cuda, use, [X]), run_on(CPU, use, [X]), 1e-5)


@pytest.mark.parametrize("gpu", ["stand-in"], indirect=True)
def test_a_step_is_one_launch_of_a_graph(cuda, stand_in):
    total = nbt.zeros(3, device=cuda)

    def step(x):
        total[...] = nn.softmax(total + x[0])
        return total.sum()

    feeds = [[Spec((1, 3), np.dtype("f"))]]
    loop = CompiledLoop(lambda: TracedLoop(step, feeds, Guard({"step": step}), device=cuda))
    with loop.running():
        before = stand_in.launches
        loop.run(0, [np.ones((5, 3), "f")], np.arange(5)[:, None])
        assert stand_in.launches - before == 5


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["hardware"], indirect=True)
@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_models_train_as_on_the_cpu(gpu, name):
    def losses(device, compile):
        nbt.random.seed(0)
        model = real.model(nbt).to(device)
        options = {"batch_size": real.batch, "epochs": 1, "compile": compile, "live": False}
        optimizer = optim.SGD(model.parameters(), 0.05)
        run = nbt.fit(model, data, loss=real.loss(nbt), optimizer=optimizer, **options)
        return [np.array(run.history["loss"]), *weights(model)]

    real = REAL_MODELS[name]
    data = real.data(3 * real.batch)
    expected = losses(CPU, False)
    assert_close(losses(gpu, False), expected, 2e-3)
    assert_close(losses(gpu, True), expected, 2e-3)


@pytest.mark.parametrize("terms", [3, 100])  # one thread sums them, or a team does
def test_a_lookup_shares_its_kernel_with_a_reduction(cuda, terms):
    x, table = RNG.normal(size=(7, 4, terms)), RNG.normal(size=(7, 4))
    square = RNG.integers(-5, 5, (terms, terms))  # cuBLAS leaves integers to our own kernels

    def mixed(x, table, square, ids):
        return x[ids].sum(2) + table[ids], square[ids] @ square + square[ids % 2]

    assert_as_eager(cuda, mixed, x, table, square, np.array([2, 0, 1, 2, 2]))


@pytest.mark.parametrize("name", ["everything", "wide columns", "large table", "products"])
def test_long_sums_are_accurate(cuda, name):
    case = long_sums.CASES[name]
    long_sums.assert_accurate(run_on(cuda, *case), *case)
    long_sums.assert_accurate(run_compiled(cuda, *case), *case)


def test_a_thread_that_adds_many_terms_is_accurate(cuda):
    case = (lambda x: nbt.broadcast_to(x, (1_000_000, 2)).sum(0), [long_sums.tenths(2)])
    long_sums.assert_accurate(run_compiled(cuda, *case), *case)
