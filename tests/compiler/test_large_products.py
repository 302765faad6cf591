"""Products that are cut into blocks, and dot products whose lanes are combined in stages."""

import subprocess
import sys

import compiled
import numpy as np
import pytest
from compiled import MACHINES, assert_same, build, run_compiled

import nbtensor as nbt
from nbtensor.compiler.backends.llvm import blocks, folds
from nbtensor.compiler.backends.llvm.module import LlvmModule
from nbtensor.compiler.passes import blocking

NO_BLOCKS = "_FEWEST_ROWS", 1000
NARROW = [name for name, machine in MACHINES.items() if machine.lanes < 16]


def blocked(function, arrays, target):
    (schedule,) = build(function, arrays, target)[0].plan.schedules
    return [kernel.blocks for kernel in schedule.setup + schedule.body if kernel.blocks]


def whole_numbers(rng, shape, dtype=np.float32):
    """Their sums are exact, in any order."""
    return rng.integers(-3, 4, shape).astype(dtype)


@pytest.fixture
def tiny_blocks(monkeypatch):
    settings = {"_LARGE": 0, "_LARGE_FOR_WIDE": 0, "_LONGEST_STRETCH": 7, "_FEWEST_ROWS": 2}
    for name, value in settings.items():
        monkeypatch.setattr(blocking, name, value)
    monkeypatch.setattr(blocks, "_PANEL", 0)
    monkeypatch.setattr(compiled.native, "host_machine", lambda: MACHINES[NARROW[0]])


def updated(a, b, c):
    c -= 2 * (a @ b)
    return c.sum(axis=-1)


FORMS = {
    "alone": lambda a, b, c: a @ b,
    "fused": lambda a, b, c: nbt.maximum(a @ b + c, 0),
    "used twice": lambda a, b, c: ((y := a @ b).mT + 1, y * c),
    "turned": lambda a, b, c: (a.mT @ c, c @ b.mT),
    "merged": lambda a, b, c: (a @ b).reshape(-1) + c.reshape(-1),
    "sliced": lambda a, b, c: a[..., 2:, 1:] @ b[:-1, 1:],
    "in place": updated,
}


@pytest.mark.parametrize("target", [*MACHINES, "threads"])
@pytest.mark.parametrize("form", FORMS)
def test_blocks_of_any_size_give_the_exact_product(tiny_blocks, form, target):
    rng, count = np.random.default_rng(list(FORMS).index(form)), 0
    for stack, dtype in [((), np.float32), ((2,), np.float32), ((), np.float64)]:
        m, k, n = rng.integers((17, 3, 17), (45, 30, 45))
        if target not in (*NARROW, "threads"):  # a product that is cut up is two vectors wide
            m, n = m + 16, n + 16
        shapes = (*stack, m, k), (k, n), (*stack, m, n)
        arrays = [whole_numbers(rng, shape, dtype) for shape in shapes]
        count = count or len(blocked(FORMS[form], arrays, target))
        found = run_compiled(FORMS[form], arrays, target)
        for result, expected in zip(found, compiled.run_eagerly(FORMS[form], arrays), strict=True):
            np.testing.assert_array_equal(result, expected)
    assert count


@pytest.mark.parametrize("target", MACHINES)
def test_blocks_take_nan_and_infinity_only_where_they_belong(tiny_blocks, target):
    rng = np.random.default_rng(3)
    for _ in range(2):
        m, k, n = rng.integers((33, 8, 270), (50, 30, 400))  # several blocks of columns
        a, b, c = (whole_numbers(rng, shape) for shape in [(2, m, k), (k, n), (2, m, n)])
        for array in (a, b, c):
            array.flat[rng.integers(0, array.size, 3)] = np.nan, np.inf, -np.inf

        def products(a, b, c):
            return nbt.maximum(a @ b + c, 0), c[0].T @ a[1]

        assert blocked(products, [a, b, c], target)
        assert_same(products, [a, b, c], target, tolerance=0)


@pytest.mark.parametrize("target", MACHINES)
@pytest.mark.parametrize("stretch", [13, 384, None])
def test_a_long_formula_takes_the_totals_from_another_function(
    monkeypatch, tiny_blocks, stretch, target
):
    monkeypatch.setattr(blocking, *(("_LONGEST_STRETCH", stretch) if stretch else NO_BLOCKS))
    rng = np.random.default_rng(stretch or 0)
    m, k, n = rng.integers((30, folds._DEEP, 70), (50, 40, 100))
    a, b, c = (whole_numbers(rng, shape) for shape in [(m, k), (k, n), (m, n)])
    a[3, 5], b[7, -1] = np.nan, np.inf

    def formula(a, b, c):
        y = a @ b
        for number in range(folds._LONG_FORMULA):
            y = y + (c if number % 2 else number + 1)
        return y

    plan = build(formula, [a, b, c], target)[0].plan
    assert "call void @part" in LlvmModule(plan, MACHINES[target]).text
    assert_same(formula, [a, b, c], target, tolerance=0)


@pytest.mark.parametrize("target", MACHINES)
def test_only_large_products_are_cut_up(target):
    rng = np.random.default_rng(0)
    a, b = whole_numbers(rng, (401, 530)), whole_numbers(rng, (530, 375))
    assert [cut.stretch for cut in blocked(nbt.matmul, [a, b], target)] == [265]
    assert not blocked(nbt.matmul, [a[:60], b[:, :60]], target)
    turned = run_compiled(lambda a, b: a.T @ b, [a.T.copy(), b], target)[0]  # its bands are copied
    np.testing.assert_array_equal(turned, a @ b)
    np.testing.assert_array_equal(run_compiled(nbt.matmul, [a, b], target)[0], a @ b)


@pytest.mark.parametrize("target", [*MACHINES, "threads"])
@pytest.mark.parametrize("count", [40, 300])
def test_the_gradient_of_a_large_table_is_looked_up_row_by_row(count, target):
    rng = np.random.default_rng(count)
    table, weights = whole_numbers(rng, (7001, 19)), whole_numbers(rng, (count, 19))
    weights[3, 4], weights[7, 0] = np.nan, np.inf
    ids = rng.integers(-20, 20, count)  # with repeats, and from both ends

    def step(table, ids, weights):
        table -= nbt.grad(lambda table: (table[ids] * weights).sum())(table)
        return weights

    assert_same(step, [table, ids, weights], target, tolerance=0)
    assert build(step, [table, ids, weights], target)[0].arena_size < 1.5 * 7001 * 32 * 4


def test_a_product_keeps_nothing_of_the_call_before(tiny_blocks):
    product, ones = nbt.jit(nbt.matmul, strict=True), nbt.ones((21, 21))
    for _ in range(3):
        assert nbt.isnan(product(ones * np.nan, ones)).all()
        assert (product(ones * 2, ones) == 42).all()


@pytest.mark.parametrize("target", MACHINES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_dot_products_come_out_in_order(dtype, target):
    rng = np.random.default_rng(1)
    arrays = [whole_numbers(rng, (rows, 61), dtype) for rows in (1, 2, 3, 5, 8, 20)]

    def dots(*arrays):
        return [y for x in arrays for y in (x.sum(axis=1), x.max(axis=1), x @ arrays[3].T)]

    assert_same(lambda *arrays: tuple(dots(*arrays)), arrays, target, tolerance=0)


ON_A_SMALL_STACK = """
import threading
import nbtensor as nbt

product, a, b = nbt.jit(nbt.matmul, threads=1), nbt.ones((2048, 512)), nbt.ones((512, 2048))
product(a, b)
threading.stack_size(2**17)
threading.Thread(target=lambda: print(product(a, b).min().item(), product.backend)).start()
"""


def test_a_large_product_runs_in_a_thread_with_a_small_stack():
    done = subprocess.run([sys.executable, "-c", ON_A_SMALL_STACK], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "512.0 llvm\n"), done.stderr
