"""The one policy for compiling, waiting and falling back."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.compiler.cache import LRU, CompileCache
from nbtensor.graph.errors import CompileError


class Function:
    """Stands for a function that reads `settings`. `attempts` tells which calls compiled it."""

    def __init__(self, mode="auto", fails=False):
        self.cache, self.settings = CompileCache(mode, 2, "No: {}."), {"k": 0}
        self.fails, self.count, self.attempts = fails, 0, []

    def __call__(self, key=(), family=None):
        self.count += 1
        return self.cache.find(key) or self.cache.compile(
            key, self.build, family=family and (lambda: family)
        )

    def build(self, new_guard):
        new_guard({"settings": self.settings})
        self.attempts.append(self.count)
        if self.fails:
            raise CompileError("it prints")
        return "compiled"


def test_the_least_recently_used_goes_first():
    cache = LRU(3, lambda values: sum(values) > 10)
    for key in "abc":
        cache.put(key, 1)
    cache.get("a")
    cache.put("d", 1)
    assert sorted(cache) == ["a", "c", "d"]
    cache.put("e", 9)
    assert sorted(cache) == ["d", "e"]
    cache.put("f", 99)
    assert list(cache) == ["f"] and cache.get("a") is None


def test_a_further_kind_is_compiled_once_it_has_come_up_often():
    f = Function()
    assert [f(1), f(2), f(3), f(1)] == ["compiled", "compiled", None, "compiled"]
    assert "keep changing" in f.cache.new_reason() and f.cache.new_reason() is None
    assert [f(3) for _ in range(21)] == [None] * 19 + ["compiled"] * 2


def test_a_value_that_always_changes_is_compiled_ever_more_rarely():
    f = Function()
    for f.settings["k"] in range(400):
        f()
    assert f.attempts == [1, 2, 23, 64, 145, 306]


def test_a_value_that_changes_now_and_then_never_waits():
    f = Function()
    for call in range(400):
        f.settings["k"] = call // 25
        assert f() == "compiled"


def test_a_failure_is_tried_again_only_after_a_change_and_not_for_ever():
    f = Function(fails=True)
    for call in range(1000):
        f.settings["k"] = call // 100
        assert f() is None and f.cache.reason == "it prints"
    assert f.attempts == [1, 101, 201, 301]


def test_insisting_never_waits_and_raises():
    f = Function(True)
    assert all(map(f, range(40))) and Function(False)() is None
    with pytest.raises(CompileError, match=r"^No: it prints\.$"):
        Function(True, fails=True)()


def test_fit_stays_compiled_for_the_shapes_that_it_has_met(caplog):
    model, rows = nn.Linear(2, 1), np.ones((9, 2), np.float32)
    data = [(rows[:size], rows[:size, :1]) for size in [*range(1, 10), 1]]
    optimizer = optim.SGD(model.parameters(), 0.01)
    run = nbt.fit(model, data, loss=nn.mse_loss, optimizer=optimizer, epochs=1)
    assert run.backend == "llvm" and caplog.text.count("keep changing") == 1


def test_a_third_size_waits_until_its_own_calls_or_compiled_ones_have_paid():
    f = Function()
    assert [f(size, "rows") for size in (1, 1, 2, 3)] == [*["compiled"] * 3, None]
    assert "often enough" in f.cache.reason and f.cache.new_reason() is None
    while not f(3, "rows"):
        pass
    assert f.attempts == [1, 3, 602]
    for _ in range(600):
        f(1, "rows")
    assert [f(4, "rows"), f(5, "rows")] == ["compiled", None]


def test_many_rare_sizes_do_not_push_out_a_compiled_one():
    f = Function()
    for size in range(5000):
        f(size, "rows")
    assert f(0, "rows") == "compiled" and f.attempts == [1]


def test_a_second_size_waits_until_one_of_the_two_comes_up_again():
    for sizes, attempts in [("abb", [1, 3]), ("abab", [1, 4]), ("aab", [1, 3]), ("abcab", [1])]:
        f = Function()
        for size in sizes:
            f(size, "rows")
        assert f.attempts == attempts


def test_a_step_on_large_tensors_waits_less():
    f = nbt.jit(lambda x, n: (x * 2).sum() + n)
    x = nbt.ones(4_000_000)
    for n in (0, 1, *[2] * 19):
        f(x, n)
    assert f.backend == "eager"
    assert f(x, 2).item() == 8_000_002 and f.backend == "llvm"
