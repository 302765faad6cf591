"""The walker finds what code refers to, runs none of it, and stops at other libraries."""

import logging
import os
import sys
import sysconfig
import types
from collections import deque
from functools import cache, partial

import pytest

import nbtensor as nbt
from nbtensor import nn
from nbtensor.capture import references
from nbtensor.capture.references import Walker, reachable

TARGET = ["the one to find"]


def paths(root):
    walker, found = Walker({"root": root}), {}
    for reference in walker:
        found[id(reference.value)] = reference.path
        walker.follow(reference)
    return found


class Slotted:
    __slots__ = ("held", "unset")

    def __init__(self, held):
        self.held = held


class Method:
    def forward(self):
        return (TARGET for _ in range(1))


@pytest.fixture
def installed(monkeypatch):
    """A package in site-packages, whose code uses TARGET."""
    module = types.ModuleType("installed")
    module.__file__ = os.path.join(sysconfig.get_path("purelib"), "installed.py")
    monkeypatch.setitem(sys.modules, "installed", module)
    vars(module).update(T=TARGET, nn=nn)
    source = "def f(): return T\nclass Box: pass\nclass Layer(nn.Module):\n forward = f"
    exec(source, vars(module))
    return module


@pytest.mark.parametrize(
    ("root", "path"),
    [
        (lambda: TARGET, "root.TARGET"),
        ((lambda x: lambda: x)(TARGET), "root.x.cell_contents"),
        (lambda x=TARGET: x, "root.defaults.0.0"),
        (partial(print, end=TARGET), "root.keywords.end"),
        ({"a": (1, deque([TARGET]))}, "root.a.1.0"),
        (Slotted(TARGET), "root.held"),
        (Method(), "root.class.forward.TARGET"),
        (cache(lambda: TARGET), "root.__wrapped__.TARGET"),
    ],
)
def test_paths(root, path):
    assert paths(root)[id(TARGET)] == path


def test_none_of_the_users_code_runs():
    class Lazy(list):
        __slots__ = ("unset",)
        __getattr__ = __iter__ = __len__ = lambda *_: pytest.fail("it ran")
        __class__ = property(__len__)

    assert id(TARGET) in paths([Lazy([TARGET])])


def test_an_installed_package_is_the_users_if_the_model_comes_from_it(installed):
    assert id(TARGET) not in paths([installed.f])
    assert id(TARGET) in paths(installed.f) and id(TARGET) in paths([installed.Layer()])


def test_another_librarys_objects_are_searched_only_a_little(installed):
    def behind(value):
        (box := installed.Box()).held = value
        return paths([box])

    assert id(TARGET) in behind([TARGET]) and id(TARGET) not in behind([[TARGET]])
    assert id(TARGET) in behind(Slotted([[TARGET]]))
    assert len(list(reachable(logging.getLogger("nbtensor")))) == 1


def test_a_long_container_is_data_but_for_its_layers_and_weights(monkeypatch):
    monkeypatch.setattr(references, "MOST_ITEMS", 3)
    rows = [[0], nbt.ones(1), nn.ReLU(), nn.Parameter(nbt.ones(1))]
    found = paths([rows, [[[[TARGET]]]]])
    assert [id(x) in found for x in (*rows, TARGET)] == [False, False, True, True, True]
