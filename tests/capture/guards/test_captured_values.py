"""Whichever way a value reaches a compiled function, a change to it is seen."""

import array
import threading
import types
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.capture.guards import identity
from nbtensor.compiler import variants
from nbtensor.graph.errors import CompileError


class Box:
    k = 2.0


class OtherBox:
    k = 5.0


class OneSlot:
    __slots__ = "scale"


class PrivateSlot:
    __slots__ = ("__k",)


def users_module(**variables):
    module = types.ModuleType("settings")
    vars(module).update(variables, __file__=__file__)
    return module


NAMES = {
    **{x.__name__: x for x in (Box, OtherBox, OneSlot, PrivateSlot, users_module)},
    **{x.__name__: x for x in (array, weakref, types, ContextVar)},
    "np": np,
    "optim": optim,
    "nn": nn,
}
CLOSURE = "g = (lambda k: lambda: k)([2]); c = g.__closure__[0]"
OPTIMIZER = "o = optim.SGD([nn.Parameter(np.ones(1))], 2.0)"

# How things start, a factor, and changes to make one after the other.
CASES = [
    ("k = [2]", "k[0]", "k = [2]", "k[0] = 5"),
    ("k = {'a': 2}", "k['a']", "k = {'a': 2}", "k['a'] = 5"),
    ("k = []", "len(k)", "k = []", "k.append(0)"),
    (CLOSURE, "g()[0]", "c.cell_contents = [2]", "c.cell_contents[0] = 5"),
    ("k = 0.0", "k", "k = -0.0", "k = float('nan')", "k = 0.0"),
    ("o = Box()", "o.k", "o.__dict__ = {}", "o.k = 5"),
    ("o = Box()", "o.k", "o.__class__ = OtherBox"),
    ("g = lambda k=2: k", "g()", "g.__defaults__ = (5,)"),
    ("g = lambda *, k=2: k", "g()", "g.__kwdefaults__ = {'k': 5}"),
    ("class C: pass\nC.a = 2", "getattr(C, 'a', 5)", "C.b = C.a; del C.a"),
    ("class M(type): k = 2\nclass C(metaclass=M): pass", "C.k", "M.k = 5"),
    ("o = OneSlot(); o.scale = 2", "o.scale", "o.scale = 5"),
    ("o = PrivateSlot(); o._PrivateSlot__k = 2", "o._PrivateSlot__k", "o._PrivateSlot__k = 5"),
    ("o = Box(); d = {o: 1}", "[*d][0].k", "o.k = 5"),
    ("o = Box(); r = weakref.ref(o)", "r().k", "o.k = 5"),
    ("a = array.array('f', [2])", "a[0]", "a[0] = 5"),
    ("a = np.array([Box()])", "a[0].k", "a[0].k = 5"),
    ("d = {'k': 2}; w = types.MappingProxyType(d)", "w['k']", "d['k'] = 5"),
    ("d = {'k': 2}; w = d.values()", "sum(w)", "d['k'] = 5"),
    ("d = {'k': 2}; w = d.__getitem__; n = d.__len__", "w('k') * n()", "d['k'] = 5", "d[0] = 0"),
    ("v = ContextVar('v', default=2)", "v.get()", "v.set(5)"),
    ("m = users_module()", "getattr(m, 'k', 2)", "m.k = 5"),
    ("m = users_module(k=2); name = 'k'", "getattr(m, name)", "m.k = 5"),
    (OPTIMIZER + "; group = o.param_groups[0]", "group['lr']", "o.lr = 5.0"),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[-1])
def test_a_change_is_seen(case):
    start, factor, *changes = case
    variables = {**NAMES, "__name__": __name__}
    exec(f"{start}\ndef f(x): return x * {factor}", variables)
    f, x = nbt.jit(variables["f"], strict=True), nbt.ones(1)
    for change in ["pass", *changes]:
        exec(change, variables)
        for _ in range(identity._CHECKS_IN_PYTHON + 2):
            assert str(f(x).item()) == str(f.function(x).item())


def test_each_thread_has_its_own_local_values():
    local = threading.local()
    f = nbt.jit(lambda x: x * local.k, strict=True)

    def call(k):
        local.k = k
        return f(nbt.ones(())).item()

    with ThreadPoolExecutor(1) as pool:
        assert [call(2), call(2), pool.submit(call, 5).result(), call(2)] == [2, 2, 5, 2]


@pytest.mark.parametrize(
    "function", [lambda x: x * globals()["Box"].k, lambda x: eval("x * Box.k")]
)
def test_variables_that_are_looked_up_by_name_are_refused(function):
    with pytest.raises(CompileError, match="hides the variables"):
        nbt.jit(function, strict=True)(nbt.ones(1))


def test_a_change_by_another_thread_during_a_check_is_not_taken_in():
    items, check = [2], identity.IdentityCheck()
    check.at_contents(items)
    assert check.remember(lambda: items.append(5) is None)
    assert not check.unchanged()


class ByHand(optim.SGD):
    def step(self):
        for param in self.params:
            param -= self.rate() * param.grad

    def rate(self):
        return self.lr


class ByRule(optim.Optimizer):
    def update(self, param, grad, state):
        return param - self.rate() * grad, state

    def rate(self):
        return self.lr


def stepping(kind):
    w = nn.Parameter(nbt.zeros(()))
    optimizer = kind([w], 1.0)

    @nbt.jit(strict=True)
    def step():
        with nbt.record():
            loss = -w
        loss.backward()
        optimizer.step()

    return w, optimizer, step


@pytest.mark.parametrize(("kind", "expected"), [(ByHand, 3), (ByRule, 1)])
def test_a_users_optimiser_follows_its_rate(kind, expected, monkeypatch):
    traces, init = [], variants.Variant.__init__
    monkeypatch.setattr(variants.Variant, "__init__", lambda *a: traces.append(1) or init(*a))
    w, optimizer, step = stepping(kind)
    for optimizer.lr in (1.0, 10.0, 100.0):
        step()
    assert (w.item(), len(traces)) == (111, expected)


def test_a_rule_that_is_also_called_from_outside_follows_the_rate():
    optimizer = ByRule([nn.Parameter(nbt.zeros(()))], 2.0)
    f = nbt.jit(lambda x: x * optimizer.rate(), strict=True)
    assert f(nbt.ones(())).item() == 2
    optimizer.lr = 5.0
    assert f(nbt.ones(())).item() == 5


def test_a_group_that_is_replaced_by_an_equal_one():
    w, optimizer, step = stepping(optim.SGD)
    optimizer.param_groups[0]["lr"] = 1.0
    step()
    old = optimizer.param_groups[0]
    optimizer.param_groups[0] = type(old)(optimizer, **old)
    optimizer.param_groups[0]["lr"] = 10.0
    step()
    assert w.item() == 11


@dataclass(frozen=True)
class Config:
    k: object
    scale: int = field(default=1, compare=False)


class Named:
    def __init__(self, k):
        self.k, self.scale = k, 1

    def __eq__(self, other):
        return isinstance(other, Named)

    def __hash__(self):
        return 0


def test_arguments_that_are_equal_but_not_alike():
    f = nbt.jit(lambda x, c: x * c.scale * (c.k[0] if type(c.k) is list else c.k), strict=True)
    x = nbt.ones(1, nbt.int32)
    configs = [Config(1), Config(1.0), Config(1, 5), Config([2]), Config([3]), Config(np.ones(1))]
    for config in (*configs, Named(2), Named(5)):
        assert repr(f(x, config)) == repr(f.function(x, config))


def test_a_frozen_dataclass_may_be_made_anew_for_each_call():
    f = nbt.jit(lambda x, config: x * config.k)
    assert {(f(1.0, Config(2)), f.backend) for _ in range(40)} == {(2, "llvm")}


def test_a_result_keeps_its_class():
    f = nbt.jit(lambda x: [OrderedDict(y=x + 1)])
    assert type(f(nbt.ones(1))[0]) is OrderedDict
