"""Heavy ops in eager training on the CPU, which run as small compiled programs."""

import gc
import random
import subprocess
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from compiled import MACHINES

import nbtensor as nbt
from nbtensor import native, nn, optim
from nbtensor.compiler import eager, plan
from nbtensor.compiler.backends.llvm import eager as llvm
from nbtensor.compiler.passes import row_major, threads, windows
from nbtensor.core import on_cpu
from nbtensor.debug.history import History, quietly
from nbtensor.graph.op import LARGE, OPS
from nbtensor.graph.precision import in_bfloat16


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """Switches the kernels on, and gives the function that counts those made so far."""
    monkeypatch.setattr(on_cpu, "_has_compiler", native.is_available)
    monkeypatch.delenv(on_cpu.SWITCH, raising=False)
    monkeypatch.setattr(eager, "_programs", made := type(eager._programs)(2048))
    monkeypatch.setattr(llvm, "cores", lambda: 1)
    monkeypatch.setattr(plan, "threads_worth_using", lambda *_: 1)
    return lambda: sum(isinstance(made.get(key), llvm.NativeFormula) for key in made)


@pytest.fixture
def any_size(monkeypatch):
    """Small arrays are treated as large ones."""
    for op in OPS.values():
        if op.heavy_from:
            monkeypatch.setattr(type(op), "heavy_from", 1)
    monkeypatch.setattr(windows, "CACHE", 64)
    for name, value in (("_PART", 2000), ("_PART_OVER_WEIGHT", 0), ("_FEWEST_PIXELS", 1)):
        monkeypatch.setattr(row_major, name, value)


@pytest.fixture(params=[*MACHINES, "threads"])
def target(request, monkeypatch):
    if request.param == "threads":
        monkeypatch.setattr(threads, "_WORTH_CUTTING", 1)
        monkeypatch.setattr(plan, "threads_worth_using", lambda *_: 3)
        monkeypatch.setattr(llvm, "cores", lambda: 3)
    else:
        monkeypatch.setattr(native, "host_machine", lambda: MACHINES[request.param])
    # What an earlier program has left in the arena must not matter.
    llvm._arena(2**22)[0][...] = 255
    yield request.param
    llvm._forget_thread()


@contextmanager
def on_numpy():
    with mock.patch.dict("os.environ", {on_cpu.SWITCH: "0"}):
        yield


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def with_gradients(function, array):
    """The result, and the gradients of the input and of any parameters."""
    x = nbt.tensor(array)
    x.attach_grad()
    with np.errstate(all="ignore"), nbt.record():
        y = function(x)
    with np.errstate(all="ignore"):
        y.backward(normal(*y.shape, seed=1))
    params = function.parameters() if isinstance(function, nn.Module) else []
    return [each.numpy() for each in (y, x.grad, *(param.grad for param in params))]


def assert_as_on_numpy(function, array):
    nbt.random.seed(0)
    results = with_gradients(function, array)
    nbt.random.seed(0)
    with on_numpy():
        wanted = with_gradients(function, array)
    largest = max(np.abs(x[np.isfinite(x)]).max(initial=1) for x in wanted[1:])
    for result, expected in zip(results, wanted, strict=True):
        np.testing.assert_allclose(result, expected, 1e-4, 2e-5 * largest)


def random_images(choice):
    """A convolution of any kind, what usually follows one, and images for them."""
    inputs, width = choice.choice([3, 13, 16]), choice.choice([12, 16, 28])
    kernel, (stride, dilation) = choice.choice([2, 3]), choice.choice([(1, 1), (2, 1), (1, 2)])
    kind, padding = choice.choice([nn.Conv2d, nn.Conv2d, nn.ConvTranspose2d]), choice.randrange(2)
    model = nn.Sequential(
        kind(inputs, width, kernel, stride, padding, dilation=dilation),
        choice.choice([nn.BatchNorm2d(width), nn.GroupNorm(4, width)]),
        choice.choice([nn.SiLU(), nn.ELU(), nn.Mish()]),
        choice.choice([nn.Conv2d(width, 5, 1), nn.Conv2d(width, width, 3, 1, 1, groups=width)]),
        choice.choice([nn.MaxPool2d(2), nn.AvgPool2d(3, 2, 1)]),
    )
    return model, normal(choice.choice([2, 6, 7]), inputs, *choice.sample(range(9, 20), 2))


def test_layers_of_images_match_numpy(any_size, target, programs):
    assert_as_on_numpy(*random_images(random.Random(target)))
    assert programs() >= 10


def test_nan_and_infinity_reach_only_what_they_do_on_numpy(any_size, target, programs):
    model = nn.Sequential(nn.Conv1d(13, 14, 3, padding=1), nn.ReLU(), nn.ConvTranspose1d(14, 3, 1))
    signals = normal(4, 13, 21)
    signals[0, 2, 0], signals[3, 12, 20], signals[2, 5, 9] = np.nan, np.inf, -np.inf
    assert_as_on_numpy(model.requires_grad_(False).forward, signals)
    assert programs() == 6


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_layers_of_sequences_match_numpy(any_size, programs, kind):
    layer, labels = kind(5, 9, batch_first=True), np.arange(21) % 9

    def function(x):
        h = nn.dropout(nn.gelu(nn.layer_norm(layer(x)[0], 9)), 0.25)
        return nn.cross_entropy(h.reshape(21, 9), labels) * nn.softmax(h.mT, 1)

    assert_as_on_numpy(function, normal(3, 7, 5))
    assert programs() == 12


def test_a_gradient_that_is_still_needed_is_not_overwritten(any_size):
    def function(x):
        shared = nn.relu(x) + nn.silu(x * 2)  # both get the very same gradient
        kept = nn.silu(nn.silu(shared))
        kept.retain_grad()
        seen.append(kept)
        return nn.silu(nn.silu(kept))

    seen = []
    assert_as_on_numpy(function, normal(5, 33))
    np.testing.assert_allclose(*(x.grad.numpy() for x in seen), 1e-4, 1e-6)


def test_results_are_row_major_and_inputs_may_lie_anyhow():
    images, conv = normal(8, 20, 20, 16), nn.Conv2d(16, 16, 3)
    images.flags.writeable = False
    with nbt.record():
        y = conv(nbt.asarray(images).transpose(0, 3, 1, 2)[::-1])
    assert y._node().compiled
    np.testing.assert_allclose(y.numpy(), conv(images.transpose(0, 3, 1, 2)[::-1]), 1e-4, 1e-5)
    y.reshape(8, -1)[3] = 7
    assert (y[3] == 7).all()


def test_a_convolution_owes_nothing_to_what_lies_outside_its_window():
    conv, images = nn.Conv2d(32, 32, 3, padding=1), normal(8, 32, 24, 24)
    y, gradient = with_gradients(lambda x: conv(x)[:, :, 10, 10], images)
    assert np.count_nonzero(gradient) == 8 * 32 * 9
    images[:, :, 12:] = 100
    np.testing.assert_array_equal(with_gradients(lambda x: conv(x)[:, :, 10, 10], images)[0], y)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.RMSprop])
def test_large_parameters_follow_a_changing_rate(programs, kind):
    def trained():
        params = [nn.Parameter(normal(*shape)) for shape in ((LARGE + 3,), (5,), (257, 256))]
        optimizer = kind(params, 0.0)
        for step in range(4):
            with nbt.record():
                loss = sum((param * param * param).sum() for param in params)
            loss.backward(retain_graph=True)
            before = params[0].grad.numpy()
            optimizer.lr = np.float64(0.01) * step  # as from a schedule written with np.cos
            optimizer.step()
        loss.backward()  # the graph has the weights from before the step
        np.testing.assert_array_equal(params[0].grad, before)
        return [x.numpy() for x in (*params, *optimizer._named_tensors().values())]

    results = trained()
    with on_numpy():
        for result, expected in zip(results, trained(), strict=True):
            np.testing.assert_allclose(result, expected, 1e-4, 1e-5)
    assert programs() == 1


def test_a_warm_step_leaves_no_garbage_and_does_not_copy_a_tables_gradient():
    table = nn.Embedding(LARGE, 4)
    optimizer = optim.Adam(table.parameters())
    for _ in range(2):
        gc.collect()
        with nbt.record():
            loss = table(nbt.tensor([3, 5])).sum()
        tracemalloc.start()
        loss.backward()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        optimizer.step()
    assert gc.collect() == 0
    assert peak < 1.5 * table.weight.nbytes


# When a program is used


def is_compiled(length=LARGE, dtype=np.float32, **options):
    x = nbt.ones(length, dtype)
    x.attach_grad()
    with nbt.record(**options):
        y = nn.silu(x)
    y.backward()
    return y._node().compiled


def test_what_is_left_to_numpy(programs, monkeypatch):
    nn.silu(nbt.ones(LARGE))
    assert not any([is_compiled(LARGE - 1), is_compiled(dtype=np.float64), is_compiled(keep=True)])
    for context in (on_numpy(), np.errstate(over="raise"), in_bfloat16(True)):
        with context:
            assert not is_compiled()
    labels = nbt.zeros(256, np.int64)
    nbt.probe(nn.SiLU(), nbt.ones((256, 256)), loss=lambda y: nn.cross_entropy(y, labels))
    with nbt.record():
        nn.conv1d(nbt.ones((4, 1024, 8)), nbt.ones((513, 1024, 2)))
    assert not programs()
    assert is_compiled()


def test_small_arrays_load_no_compiler_and_large_ones_do_without():
    program = """if True:
        import sys, nbtensor as nbt
        def step(rows):
            model = nbt.nn.Sequential(nbt.nn.Conv1d(4, 4, 3), nbt.nn.ReLU())
            with nbt.record():
                loss = model(nbt.ones((rows, 4, 66))).sum()
            loss.backward()
            nbt.optim.Adam(model.parameters()).step()
        step(8)
        assert not {"llvmlite", "nbtensor.compiler.eager"} & set(sys.modules)
        sys.modules["llvmlite"] = None
        step(256)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_sizes_that_keep_changing_wait_and_a_seed_repeats_that(programs, monkeypatch):
    monkeypatch.setattr(on_cpu, "_STEPS_AT_ONCE", 2)
    monkeypatch.setattr(on_cpu, "_PATIENCE", 3)
    for _ in range(2):
        nbt.random.seed(0)
        found = [is_compiled(LARGE + more) for more in (0, 0, 0, 1, 2, 3, 4, 0, 3, 3, 3)]
        assert found == [True] * 4 + [False] * 3 + [True, False, True, True]
        assert programs() == 6


def test_settings_that_keep_changing_within_one_step_wait_too(any_size, programs, monkeypatch):
    monkeypatch.setattr(on_cpu, "_SIZES_IN_A_STEP", 2)
    x = nn.Parameter(normal(3))
    for _ in range(3):
        with nbt.record():
            y = sum(nn.leaky_relu(x, slope) for slope in range(20))
        y.backward()
    assert programs() == 4  # two slopes, each with its gradient


def fitted(epochs, **options):
    nbt.random.seed(0)
    model = nn.Sequential(nn.Conv1d(3, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(28, 2))
    options = {"loss": nn.mse_loss, "batch_size": 4, "compile": False, "live": False} | options
    data, optimizer = (normal(10, 3, 9), normal(10, 2)), optim.Adam(model.parameters())
    nbt.fit(model, data, optimizer=optimizer, epochs=epochs, **options)
    return b"".join(param.numpy().tobytes() for param in model.parameters())


def test_a_run_repeats_bit_for_bit_whatever_has_been_compiled(any_size, tmp_path):
    whole = fitted(4)
    assert fitted(4) == whole
    fitted(2, checkpoint=tmp_path / "run.safetensors")
    eager._programs.clear()
    assert fitted(4, checkpoint=tmp_path / "run.safetensors") == whole
    with on_numpy():
        assert fitted(4) != whole


# Mistakes, and safety


def test_mistakes_are_explained_as_on_numpy(any_size):
    with nbt.record():
        with pytest.raises(nbt.ShapeError, match="takes 3 channels, but the input has 2"):
            nn.conv2d(nbt.ones((1, 2, 5, 5)), nbt.ones((4, 3, 3, 3)))
        nn.cross_entropy(nbt.ones((2, 3)), nbt.tensor([0, 2]))
        with pytest.raises(nbt.DataError) as compiled:
            nn.cross_entropy(nbt.ones((2, 3)), nbt.tensor([0, 3]))
    with pytest.raises(nbt.DataError) as plain:
        nn.cross_entropy(nbt.ones((2, 3)), nbt.tensor([0, 3]))
    assert str(compiled.value) == str(plain.value)


def test_a_nan_that_a_program_makes_in_the_backward_pass_can_be_found(any_size):
    x = nn.Parameter(normal(5, 7))
    with nbt.record():
        y = nn.softmax(x)
    y.backward(np.full((5, 7), np.inf))
    assert np.isnan(y._node().gradients[x._node().number]).all()


@pytest.mark.parametrize("ran_backward", [False, True])
def test_a_graph_is_looked_at_as_it_was_computed_with_no_more_compiling(
    any_size, programs, ran_backward
):
    model, images = nn.Sequential(nn.Conv2d(9, 4, 3), nn.SiLU()), normal(2, 9, 6, 6)
    with nbt.record(), np.errstate(all="ignore"):
        h = model(images)  # an array, which has to be shown to be unchanged
        loss = nbt.log(h.sum((2, 3)) - 1e3).sum() + nbt.log(h).sum()
    if ran_backward:
        loss.backward()
    made = programs()
    fault = nbt.find_nan(loss)
    with quietly():
        history = History([loss._node()], {})
        history.recompute()
    assert fault.op == "log"
    np.testing.assert_array_equal(history.values[h._node()], h)
    assert programs() == made


def test_threads_do_not_disturb_each_other(any_size):
    weight = nbt.tensor(normal(16, 16, 3, 3))
    images = [normal(6, 16, 12, 12, seed=seed) for seed in range(4)] * 5

    def work(array):
        return with_gradients(lambda x: nn.conv2d(x, weight, padding=1), array)

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(work, images)), list(map(work, images)))


def test_a_program_keeps_no_model_alive_and_no_huge_arena(any_size, programs, monkeypatch):
    monkeypatch.setattr(llvm, "_LARGEST_KEPT", 100)
    llvm._forget_thread()
    model = nn.Conv2d(2, 2, 3, padding=1)
    with_gradients(model, normal(1, 2, 5, 5))
    weak, model = weakref.ref(model), None
    gc.collect()
    assert programs() == 2
    assert weak() is None
    assert not hasattr(llvm._thread, "arena")
