"""What the compiler does to convolutions and norms that are too large for the caches."""

import random
from functools import partial
from itertools import cycle

import numpy as np
import pytest
from compiled import HOST, MACHINES, assert_same, build, on_each_machine, run_compiled, run_eagerly

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.compiler.backends.llvm import folds
from nbtensor.compiler.backends.llvm.module import LlvmModule
from nbtensor.compiler.ir import each_kernel
from nbtensor.compiler.passes import streams, traffic, windows, winograd

on_each_target = pytest.mark.parametrize("target", [*MACHINES, "threads"])


@pytest.fixture
def tiny_cache(monkeypatch):
    """Small arrays are treated as large ones."""
    for module in (windows, folds, streams):
        monkeypatch.setattr(module, "CACHE", 64)
    monkeypatch.setattr(folds, "_LEAST_AHEAD", 1)
    monkeypatch.setattr(traffic, "_LARGE", 64)
    monkeypatch.setattr(windows, "_STOPS_IN_A_PART", 60)


def with_gradients(model):
    def step(x):
        inputs = x * 1
        inputs.attach_grad()
        with nbt.record():
            y = model(inputs)
            loss = (y * nbt.cos(nbt.arange(y.size).reshape(y.shape).astype(y.dtype))).sum()
        loss.backward()
        return y, inputs.grad, *(p.grad for p in model.parameters())

    return step


def kernels(function, arrays, target="host"):
    (schedule,) = build(function, arrays, target)[0].plan.schedules
    return each_kernel(schedule.setup + schedule.body)


class Block(nn.Module):
    def __init__(self, choice, inputs):
        width, kernel = choice.choice([12, 16, 28]), choice.choice([1, 2, 3, 5])
        stride, dilation = choice.choice([(1, 1), (2, 1), (1, 2)])
        first = choice.choice([nn.Conv2d, nn.Conv2d, nn.ConvTranspose2d])
        self.first = first(inputs, width, kernel, stride, kernel // 2, dilation=dilation)
        self.norm = choice.choice([nn.BatchNorm2d(width), nn.GroupNorm(4, width)])
        self.activation = choice.choice([nn.ReLU(), nn.ReLU6(), nn.SiLU()])
        self.second = nn.Conv2d(width, width, 3, padding=1, groups=choice.choice([1, width]))
        self.pool = choice.choice([nn.Identity(), nn.MaxPool2d(2), nn.AvgPool2d(3, 2, 1)])

    def forward(self, x):
        x = self.activation(self.norm(self.first(x)))
        return self.pool(self.second(x) + x)


@on_each_target
@pytest.mark.parametrize("seed", range(2))
def test_blocks_of_any_geometry_match_eager_code(tiny_cache, seed, target):
    choice = random.Random(f"{seed} {target}")
    nbt.random.seed(seed)
    shape = choice.choice([1, 2, 7]), choice.choice([3, 14]), *choice.sample(range(7, 14), 2)
    images = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    assert_same(with_gradients(Block(choice, shape[1])), [images], target, 2e-4)


@on_each_target
def test_nan_and_infinity_reach_only_what_they_do_eagerly(tiny_cache, target):
    nbt.random.seed(0)
    layers = nn.Conv1d(13, 14, 5, padding=2), nn.ReLU(), nn.Conv1d(14, 13, 3, 2, padding=1)
    signals = np.random.default_rng(0).normal(size=(5, 13, 67)).astype(np.float32)
    signals[1, 12, 66], signals[3, 0, 20] = np.nan, np.inf
    assert_same(with_gradients(nn.Sequential(*layers)), [signals], target, 1e-4)


@on_each_machine
def test_groups_that_fill_half_a_vector_run_along_their_channels(tiny_cache, target):
    nbt.random.seed(0)
    width = 3 * max(MACHINES[target].lanes // 2, 4)
    step = with_gradients(nn.Conv2d(width, width, 3, 2, 1, groups=3))
    images = np.random.default_rng(0).normal(size=(3, width, 9, 8)).astype(np.float32)
    images[0, 5, 4, 4], images[2, -1, 8, 7] = np.nan, np.inf
    products = [k for k in kernels(step, [images], target) if k.head.is_product]
    assert all(kernel.head.channels is not None for kernel in products)
    assert_same(step, [images], target, 1e-4)


@pytest.fixture
def always_winograd(monkeypatch, tiny_cache):
    monkeypatch.setattr(winograd, "_FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(winograd, "_WORTH_IT", np.inf)
    monkeypatch.setattr(windows, "_STOPS_IN_TILES", 1500)


# Kernel, stride and dilation
WINDOWS = [
    ((3, 3), 1, 1),
    ((5, 2), 1, 1),
    ((3, 4), 1, (3, 2)),
    ((5, 4), 2, 1),
    ((3, 5), (1, 3), 1),
    ((3,), 1, 4),
    ((7,), 1, 1),
    ((9,), 2, 1),
]


@on_each_target
@pytest.mark.parametrize("turn", range(2))
def test_winograd_on_any_shape_and_with_nan_and_infinity(always_winograd, turn, target):
    choice = random.Random(f"{turn} {target}")
    nbt.random.seed(0)
    kernel, stride, dilation = WINDOWS[
        (turn + 2 * [*MACHINES, "threads"].index(target)) % len(WINDOWS)
    ]
    groups, (inputs, outputs) = choice.choice([1, 1, 2]), choice.sample([13, 16, 27, 40, 75], 2)
    layer = (nn.Conv1d, nn.Conv2d)[len(kernel) - 1](
        groups * inputs, groups * outputs, kernel, stride, choice.randint(0, 1), dilation, groups
    )
    size = choice.sample(range(22, 28), 2) if kernel[1:] else [choice.randint(60, 90)]
    shape = choice.choice([1, 3]), groups * inputs, *size
    images = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    images[-1, 0].flat[choice.sample(range(50), 3)] = choice.choice([0, [np.nan, np.inf, -np.inf]])
    step = with_gradients(nn.Sequential(layer, nn.LeakyReLU(0.9999)))
    assert {k.winograd.of_weight for k in kernels(step, [images], target) if k.winograd} == {0, 1}
    assert_same(step, [images], target, 1e-4)


def three_passes(stride, dilation):
    """(input, weight, the result's gradient) -> the result, and the other two gradients."""

    def passes(x, weight, given):
        convolve = partial((nn.conv1d, nn.conv2d)[x.ndim - 3], stride=stride, dilation=dilation)
        y, backward = nbt.vjp(convolve, x, weight)
        return y, *backward(given)

    return passes


def operands(shape, outputs, kernel, stride, dilation):
    rng, convolve = np.random.default_rng(0), (nn.conv1d, nn.conv2d)[len(kernel) - 1]
    x, weight = rng.normal(size=shape), rng.normal(size=(outputs, shape[1], *kernel))
    given = rng.normal(size=convolve(x, weight, stride=stride, dilation=dilation).shape)
    return [array.astype(np.float32) for array in (x, weight, given)]


@on_each_machine
@pytest.mark.parametrize(
    ("size", "kernel", "stride", "sides"),
    [
        ((9, 8), (4, 4), 2, [4, 4]),
        ((5, 9), (3, 3), 1, [4, 6]),
        ((4, 14), (3, 3), 1, [4, 8]),
        ((10,), (5,), 1, [6]),
    ],
)
def test_each_tile_with_nan_and_infinity_in_every_operand(
    monkeypatch, always_winograd, size, kernel, stride, sides, target
):
    monkeypatch.setattr(winograd, "_SIDES", dict.fromkeys(sides, 0))
    arrays = operands((5, 19, *size), 21, kernel, stride, 1)
    (x, weight, given), rng = arrays, np.random.default_rng(1)
    for array in (x[0], given[1]):
        array.flat[rng.integers(0, array.size, 3)] = np.nan, np.inf, -np.inf
    weight[-1, -1].flat[1] = np.nan

    def passes(*arrays):
        y, by_input, by_weight = three_passes(stride, 1)(*arrays)
        return y, by_input[:, :-1], by_weight  # the weight's NaN also reaches that channel's edges

    first = next(kernel for kernel in kernels(passes, arrays, target) if kernel.winograd)
    assert {slide.side for slide in first.winograd.slides} == set(sides)
    assert_same(passes, arrays, target)


@pytest.mark.parametrize(
    ("window", "target"), list(zip([*WINDOWS, ((4, 4), 2, 1)], cycle(MACHINES))), ids=str
)
def test_winograd_stays_within_its_stated_error(always_winograd, window, target):
    kernel, stride, dilation = window
    arrays = operands((2, 64, *((24, 24) if kernel[1:] else [300])), 32, *window)
    passes = three_passes(stride, dilation)
    exact = run_eagerly(passes, [array.astype(np.float64) for array in arrays])
    for found, expected in zip(run_compiled(passes, arrays, target), exact, strict=True):
        assert np.abs(found - expected).max() <= 5e-6 * np.abs(expected).max()


@on_each_machine
@pytest.mark.parametrize("size", [(90,), (14, 30)])
def test_a_huge_filler_does_not_drown_the_results_before_it(always_winograd, size, target):
    x, weight, _ = operands((8, 20, *size), 19, (3,) * len(size), 1, 1)
    for number, row in enumerate(x):
        row[..., 17 + number :] = -1e9
    convolve = (nn.conv1d, nn.conv2d)[len(size) - 1]
    assert any(kernel.winograd for kernel in kernels(convolve, [x, weight], target))
    found, expected = (
        run_compiled(convolve, [x, weight], target),
        run_eagerly(convolve, [x, weight]),
    )
    for number in range(len(x)):
        before = np.s_[number, ..., : 15 + number]
        np.testing.assert_allclose(found[0][before], expected[0][before], atol=1e-3)


def test_a_step_keeps_two_arrays_for_each_layer():
    depth, images = 6, np.ones((16, 16, 32, 32), np.float32)
    layers = [
        (nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(depth)
    ]
    model = nn.Sequential(*(layer for three in layers for layer in three))
    optimizer = optim.SGD(model.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        with nbt.record():
            loss = model(x).mean()
        loss.backward()
        optimizer.step()
        return loss

    plan = build(step, [images])[0].plan
    assert plan.arena_size < (2.3 * depth + 5) * images.nbytes
    convolutions = [k for k in plan.schedules[0].body if k.head.channels is not None]
    assert len(convolutions) == 3 * depth - 1
    assert all(kernel.axis == kernel.head.channels for kernel in convolutions)


def test_identical_blocks_are_compiled_once():
    def functions(depth):
        layers = [(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16)) for _ in range(depth)]
        step = with_gradients(nn.Sequential(*(layer for pair in layers for layer in pair)))
        plan = build(step, [np.ones((8, 16, 32, 32), np.float32)])[0].plan
        return LlvmModule(plan, HOST).text.count("define internal void @kernel")

    assert functions(3) == functions(6)
