"""Large inputs are read where they lie: rightly, never past their page, and never for good."""

import subprocess
import sys
import weakref

import numpy as np
import pytest
from compiled import MACHINES, on_each_machine
from op_cases import as_tuple

import nbtensor as nbt
from nbtensor import native
from nbtensor.compiler import programs
from nbtensor.compiler.cache import LRU
from nbtensor.compiler.ir import buffer_of
from nbtensor.compiler.passes import memory, threads
from nbtensor.compiler.table_gradients import TableGradient

FORMS = {
    "itself": lambda a, b: (a, b.T),
    "elementwise": lambda a, b: a * b + a[0],
    "turned": lambda a, b: (a.T * 2) @ (b + 1),
    "product": lambda a, b: a @ b.T,
    "reduced": lambda a, b: (a.sum(0), a.max(1), b.sum()),
    "sliced": lambda a, b: a[::-1, 1:] + b[:, :-1],
    "gathered": lambda a, b: a[abs(b[:, 0]).astype(nbt.int64)],
    "on NumPy": lambda a, b: (nbt.sort(a), b + 1),
    "swapped": lambda a, b: (a.__iadd__(b.__imul__(a.T.sum() + a)) @ b.T, a[::-1]),
    "written": lambda a, b: (a.__iadd__(b[::-1]) * 2, b),
}


@pytest.fixture
def always(monkeypatch):
    """Borrow whatever its size."""
    monkeypatch.setattr(memory, "_WORTH_BORROWING", 1)
    monkeypatch.setattr(programs, "_BYTES_A_CHECK", 0)
    monkeypatch.setattr(programs, "_programs", LRU(32))


def borrowed(function):
    (schedule,) = function._latest.executable.program.plan.schedules
    return [buffer_of(feed).borrowed for feed in schedule.feeds]


def assert_like_eager(compiled, function, make):
    ours, theirs = make(), make()
    found, expected = as_tuple(compiled(*ours)), as_tuple(function(*theirs))
    assert compiled.backend == "llvm"
    for a, b in zip((*found, *ours), (*expected, *theirs), strict=True):
        np.testing.assert_array_equal(a.numpy(), b.numpy())


@pytest.mark.parametrize("target", [*MACHINES, "threads"])
@pytest.mark.parametrize("form", FORMS)
def test_each_call_reads_its_own_arguments(always, monkeypatch, form, target):
    monkeypatch.setattr(native, "host_machine", lambda: MACHINES.get(target, MACHINES["host"]))
    monkeypatch.setattr(threads, "_WORTH_CUTTING", 1)
    compiled = nbt.jit(FORMS[form], threads=3 if target == "threads" else 1, strict=True)
    values = np.random.default_rng(0).integers(-3, 4, (3, 2, 19, 37)).astype(np.float32)
    for pair in values:
        assert_like_eager(compiled, FORMS[form], lambda pair=pair: list(map(nbt.tensor, pair)))
    assert any(borrowed(compiled))


def test_strided_arguments_and_one_tensor_twice(always):
    compiled, base = nbt.jit(FORMS["elementwise"], strict=True), nbt.arange(98.0).reshape(7, 14)
    for pair in [
        (base[:, :7], base[:, ::2].T),
        (base[:, 7:].copy(),) * 2,
        (base[:, 7:], base[:, :7]),
    ]:
        assert_like_eager(compiled, FORMS["elementwise"], lambda pair=pair: pair)


def test_only_large_inputs_that_numpy_does_not_need_are_borrowed():
    compiled = nbt.jit(lambda a, b, c: (a + b, nbt.sort(c)), strict=True)
    compiled(nbt.ones((200, 200)), nbt.ones(200), nbt.ones((200, 200)))
    assert borrowed(compiled) == [True, False, False]


def test_results_are_new_and_nothing_lent_is_kept():
    double, array = nbt.jit(lambda x: (x, 2 * x), strict=True), np.ones((600, 600), np.float32)
    first = double(nbt.asarray(array))
    second = double(nbt.zeros((600, 600)))
    assert double._latest._lent == {0: 0}
    first[0][...] = 5
    assert (array == 1).all() and (first[1] == 2).all() and not second[1].any()
    traces = [weakref.ref(array), weakref.ref(second[1]._data)]
    del array, second
    assert [trace() for trace in traces] == [None, None]


def test_a_weight_is_read_as_it_was_before_the_call_wrote_it(always):
    w = nbt.arange(40.0)

    @nbt.jit(strict=True)
    def step():
        w[...] = w[::-1] + w.sum()
        return w * 1

    expected = w.numpy()
    for _ in range(3):
        expected = expected[::-1] + expected.sum()
        np.testing.assert_array_equal(step().numpy(), expected)
    assert borrowed(step) == [True]


def test_a_call_that_fails_changes_nothing(always):
    total, table = nbt.zeros(3), nbt.ones((5, 3))

    @nbt.jit(strict=True)
    def add(table, rows):
        total[...] = total + table[rows].sum(0)

    add(table, nbt.tensor([0, 1]))
    with pytest.raises(IndexError):
        add(table, nbt.tensor([0, 5]))
    assert total.tolist() == [2, 2, 2]


def training_step(rows=11, width=7, clips=False):
    """The step, and all the tensors that it changes."""
    nbt.random.seed(0)
    table, head = nbt.nn.Embedding(rows, width), nbt.nn.Linear(width, 19)
    params = [*table.parameters(), *head.parameters()]
    optimizer = nbt.optim.AdamW(params, lr=0.01)

    def step(x, y):
        with nbt.record():
            loss = nbt.nn.cross_entropy(head(table(x) * table(x[::-1])), y)
        loss.backward()
        if clips:
            nbt.optim.clip_grad_norm_(params, 0.01)
        optimizer.step()
        return loss

    return step, params


def values_and_gradients(params):
    return [x.numpy() for param in params for x in (param, param.grad)]


@pytest.mark.parametrize("target", [*MACHINES, "threads"])
def test_a_step_updates_in_place_unless_it_fails(always, monkeypatch, target):
    monkeypatch.setattr(native, "host_machine", lambda: MACHINES.get(target, MACHINES["host"]))
    monkeypatch.setattr(threads, "_WORTH_CUTTING", 1)
    (step, ours), (eager, theirs) = training_step(), training_step()
    compiled = nbt.jit(step, threads=3 if target == "threads" else 1, strict=True)
    x, y = nbt.tensor([3, 1, 3, 10]), nbt.tensor([0, 18, 2, 5])
    for _ in range(3):
        compiled(x, y), eager(x, y)
    (schedule,) = compiled._latest.executable.program.plan.schedules
    assert sum(buffer_of(x).borrowed for x in schedule.feeds if x in schedule.outputs) >= 6
    before = values_and_gradients(ours)
    for found, expected in zip(before, values_and_gradients(theirs), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    compiled(x, y), eager(x, y)  # so that `.grad` is the array that the next call would write to
    with pytest.raises(nbt.LabelError):
        compiled(x + 0, y + 1)
    for found, expected in zip(*map(values_and_gradients, (ours, theirs)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("clips", [False, True])
def test_a_large_table_has_its_gradient_when_it_is_asked_for(clips):
    (step, ours), (eager, theirs) = (training_step(9000, 16, clips) for _ in range(2))
    compiled, y, held = nbt.jit(step, strict=True), nbt.tensor([0, 18, 2, 5]), []
    for x in map(nbt.tensor, ([3, 1, 3, 10], [8999, 5, 6, 3], [1, 2, 4, 4])):
        compiled(x, y), eager(x, y)
        with pytest.raises(IndexError):
            compiled(x + 9000, y)
        assert isinstance(ours[0]._storage.grad, TableGradient)
        held.append((ours[0].grad, theirs[0].grad))
    for found, expected in [*held, (ours[0], theirs[0])]:
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4, atol=1e-6)
    assert type(held[0][0]) is nbt.Tensor


def test_a_recorded_value_outlives_an_update_in_place(always):
    w, x = nbt.arange(40.0), nbt.ones(40)
    x.attach_grad()
    double = nbt.jit(lambda: w.__imul__(2).sum(), strict=True)
    double()
    with nbt.record():
        y = (w * x).sum()
    double()
    y.backward()
    assert (x.grad == 2 * nbt.arange(40.0)).all() and (w == 2 * x.grad).all()


def test_explain_leaves_the_weights_alone(always):
    step, params = training_step()
    compiled = nbt.jit(step, threads=1, strict=True)
    compiled(nbt.tensor([3, 1, 3, 10]), nbt.tensor([0, 18, 2, 5]))
    before = [param.tolist() for param in params]
    assert nbt.explain(compiled).seconds > 0 and [param.tolist() for param in params] == before


def test_a_deep_network_needs_little_more_than_its_activations():
    model = nbt.nn.Sequential(*(nbt.nn.Linear(128, 128) for _ in range(8)))
    data, optimizer = (np.ones((256, 128), np.float32),) * 2, nbt.optim.SGD(model.parameters())
    options = {"batch_size": 256, "steps": 1, "threads": 1, "compile": True, "live": False}
    run = nbt.fit(model, data, loss=nbt.nn.mse_loss, optimizer=optimizer, **options)
    size = programs.program_for(run._profile_input.spec, 1).plan.arena_size
    # In activations, the weights take 4 and the layers' inputs 8. Late updates would keep 6 more.
    assert size / data[0].nbytes < 20


def test_arrays_that_overlap_are_not_written_directly():
    a, b, c = np.zeros(9), np.zeros(9), np.zeros(9)
    found = programs._direct([a, b[:5], c], [a, b[4:], np.zeros(3), np.zeros(3)], {2})
    assert list(found) == [(0, 0, True), (2, None, False), (3, None, True)]


BEFORE_A_CLOSED_PAGE = """
import ctypes, mmap, sys
import numpy as np
import nbtensor as nbt
from nbtensor import native
from nbtensor.native import Machine

native.host_machine = lambda: {machine!r}
end = 512 * mmap.PAGESIZE
memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
page = ctypes.c_void_p(memory.ctypes.data + end)
assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0

f = nbt.jit(lambda x: (x * 2, x.T + 1, x.sum(0), x.sum(1)), strict=True)
for dtype in (np.float32, np.float64):
    for gap in range(0, 320, 8):
        array = memory[: end - gap].view(dtype)[-401 * 417 :].reshape(401, 417)
        array[...] = gap
        x = nbt.asarray(array)
        assert np.shares_memory(x._data, array)
        values = [nbt.unique_values(y).tolist() for y in f(x)]
        assert values == [[2 * gap], [gap + 1], [401 * gap], [417 * gap]]
    assert f._latest._lent == {{0: 0}}
for gap in (0, 8, 320):
    array = memory[: end - gap].view(np.float32)[-401 * 417 :].reshape(401, 417)
    memory[:end], array[...] = 7, 1
    x = nbt.asarray(array)
    nbt.jit(lambda: x.__iadd__(x.sum(0)).sum(), strict=True)()
    assert (array == 402).all() and (memory[end - gap : end] == 7).all()
print(f.backend)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It needs mprotect.")
@on_each_machine
def test_an_array_may_end_where_memory_does(target):
    script = BEFORE_A_CLOSED_PAGE.format(machine=MACHINES[target])
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "llvm\n"), done.stderr
