"""What a guard cannot watch runs eagerly, and what the function never uses does not count."""

import importlib
import os
import sys
import sysconfig
import textwrap
import types

import pytest

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.capture import graphs

IMPORTS = """
import collections, contextlib, copy, dataclasses, datetime, enum, functools, itertools, json
import logging, math, operator, os, pathlib, random, re, sqlite3, sys, time, types, typing, warnings
import numpy as np, pandas as pd, nbtensor as nbt
from nbtensor import nn
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Runs the source of a program in which `f(x)` is x times `factor`, and gives its globals."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCALE", "2")
    monkeypatch.setattr(nn.ReLU, "forward", nn.ReLU.forward)
    monkeypatch.setattr(nn, "relu", nn.relu)

    def run(start, factor):
        variables = {"__name__": "program"}
        exec(f"{IMPORTS}\n{textwrap.dedent(start)}\ndef f(x): return x * ({factor})", variables)
        return variables

    return run


FRAME = "df = pd.DataFrame({'w': [2.0], 'name': ['a']})"
TEXT = "p = pathlib.Path('k.txt'); p.write_text('2')", "p.write_text('5')"
SCALE = "", "os.environ['SCALE'] = '5'"
# How things start, a change, a factor that goes from 2 to 5 with it, and the reason.
UNWATCHED = [
    (FRAME, "df.loc[0, 'w'] = 5.0", "df['w'].to_numpy()", "df, of class DataFrame"),
    (FRAME, "df['w'] = [5.0]", "float(df.loc[0, 'w'])", "df, of class DataFrame"),
    ("s = pd.Series([2.0])", "s[0] = 5.0", "nbt.tensor(s)", "s, of class Series"),
    ("m = memoryview(bytearray([2]))", "m[0] = 5", "m[0]", "m, of class memoryview"),
    (*SCALE, "float(os.environ['SCALE'])", "environment variable"),
    (*SCALE, "float(os.getenv('SCALE'))", "environment variable"),
    (*TEXT, "float(p.read_text())", "opens a file"),
    (*TEXT, "json.load(open('k.txt'))", "opens a file"),
    (*TEXT, "np.loadtxt('k.txt')", "opens a file"),
    (*TEXT, "np.fromfile('k.txt', sep=' ')", "opens a file"),
    ("np.save('k', 2.0)", "np.save('k', 5.0)", "np.load('k.npy')", "opens a file"),
    (
        "save = lambda k: nbt.save({'k': nbt.tensor(k)}, 'k.safetensors'); save(2.0)",
        "save(5.0)",
        "nbt.load('k.safetensors')['k']",
        "looks at a file",
    ),
    ("", "os.mkdir('k')", "5 if os.path.exists('k') else 2", "looks at a file"),
    (
        "c = sqlite3.connect(':memory:'); c.execute('pragma user_version = 2')",
        "c.execute('pragma user_version = 5')",
        "c.execute('pragma user_version').fetchone()[0]",
        "c, of class Connection",
    ),
]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(("start", "change", "factor", "reason"), UNWATCHED)
def test_what_cannot_be_watched_runs_eagerly(program, caplog, start, change, factor, reason):
    variables = program(start, factor)
    f, x = nbt.jit(variables["f"]), nbt.ones(1)
    assert [f(x).item(), f(x).item(), f.backend] == [2, 2, "eager"]
    exec(change, variables)
    assert f(x).item() == 5
    (line,) = caplog.messages
    assert reason in line


@pytest.mark.parametrize(
    ("factor", "reason"),
    [
        ("datetime.datetime.now().year", "reads the clock"),
        ("datetime.date.today().year", "reads the clock"),
        ("time.localtime().tm_year", "reads the clock"),
        ("np.random.default_rng().random() < 2", "urandom"),
        ("np.random.seed(0) or 1", "NumPy's random state"),
        ("getattr(np.random, 'rand'.lower())() < 2", "NumPy's random state"),
        ("sys.stdout.write('')", "prints"),
        ("warnings.warn('careful') or 1", "warn"),
    ],
)
def test_clocks_and_effects_are_refused(program, factor, reason):
    with pytest.raises(nbt.CompileError, match=reason):
        nbt.jit(program("", factor)["f"], strict=True)(nbt.ones(1))


DISPATCH = "K = 2\n@functools.singledispatch\ndef g(x): return K"
RELU = "layer, two = nn.ReLU(), nbt.tensor(2.0)"
WATCHED = [
    (DISPATCH, "K = 5", "g(1)"),
    (DISPATCH, "g.register(int, lambda x: 5)", "g(1)"),
    (RELU, "nn.ReLU.forward = lambda self, x: 5", "layer(two)"),
    (RELU, "layer.forward = lambda x: 5", "layer(two)"),
    (RELU + "; K = 2; nn.ReLU.forward = lambda self, x: K", "K = 5", "layer(two)"),
    (RELU, "nn.relu = lambda x: 5", "nn.relu(two)"),
    ("m = types.ModuleType('m'); m.k = 2", "m.k = 5", "m.k"),
    ("m = types.ModuleType('m'); exec('k = 2; g = lambda: k', vars(m))", "m.k = 5", "m.g()"),
    ("c = types.SimpleNamespace(a=types.SimpleNamespace(k=2))", "c.a.k = 5", "c.a.k"),
    ("K = 2; g = functools.cache(lambda: K)", "K = 5; g.cache_clear()", "g()"),
    ("c = collections.ChainMap({}, d := {'k': 2})", "d['k'] = 5", "c['k']"),
    ("c = collections.UserDict(k=[2])", "c['k'][0] = 5", "c['k'][0]"),
    ("a = np.full(3, 2.0)", "a[1] = 5", "a[1]"),
    ("a = np.full(4, 2.0)[::2]", "a[1] = 5", "a[1]"),
    (
        "class C:\n k = [2]\n def __getattr__(self, _): return self.k[0]\nc = C()",
        "C.k[0] = 5",
        "c.j",
    ),
    ("c = types.SimpleNamespace(k=[2])", "c.k[0] = 5", "float('{0.k[0]}'.format(c))"),
    ("c = types.SimpleNamespace(k=[2])", "c.k[0] = 5", "operator.attrgetter('k')(c)[0]"),
]


@pytest.mark.parametrize(("start", "change", "factor"), WATCHED)
def test_what_can_be_watched_stays_compiled(program, start, change, factor):
    variables = program(start, factor)
    f, x = nbt.jit(variables["f"], strict=True), nbt.ones(1)
    assert [f(x).item(), f(x).item()] == [2, 2]
    exec(change, variables)
    assert f(x).item() == 5


@pytest.mark.parametrize(
    ("start", "factor"),
    [
        ("log, debug = logging.getLogger(), False", "log.warning('x') if debug else 2"),
        ("verbose = False", "print(time.time()) if verbose else 2"),
        (FRAME + "; c = types.SimpleNamespace(table=df, rows=iter([]), k=2)", "c.k"),
        ("c = types.SimpleNamespace(table=np.zeros(2**27, 'u1'), k=2)", "c.k"),
        ("", "np.sqrt(4) + 0 * nbt.random.normal(shape=1)"),
        ("", "math.prod(itertools.repeat(2, 1)) * functools.reduce(operator.mul, [1, 1])"),
        ("", "np.random.default_rng(0).integers(2, 3)"),
        ("", "np.triu(np.ones((2, 2))).sum(0).max() * np.linalg.norm([1.0])"),
        ("class Mode(enum.Enum): A = 2; B = 3", "Mode.A.value if Mode(2) is Mode.A else 0"),
        ("@dataclasses.dataclass\nclass C: k: int = 1\nc = C()", "dataclasses.replace(c, k=2).k"),
        ("@dataclasses.dataclass\nclass C: k: int = 2\nc = C()", "copy.deepcopy(c).k"),
        ("P = collections.namedtuple('P', 'k')", "typing.cast(int, P(2).k)"),
        ("c = types.SimpleNamespace(out=pathlib.Path('a'), k='k2')", "int(re.sub('k', '', c.k))"),
        (
            "@contextlib.contextmanager\ndef two(): yield 2\ndef g():\n with two() as k: return k",
            "g()",
        ),
        ("import argparse; args = argparse.Namespace(k=2)", "args.k"),
        ("def g():\n import math\n from nbtensor import nn\n return math.sqrt(4)", "g()"),
        ("class C:\n @functools.cached_property\n def k(self): return 2\nc = C(); c.k", "c.k"),
    ],
)
def test_ordinary_python_is_compiled(program, start, factor):
    f = nbt.jit(program(start, factor)["f"], strict=True)
    assert (f(nbt.ones(1)).item(), f.backend) == (2, "llvm")


def test_a_table_as_an_argument(program):
    variables = program(FRAME, "1")
    f, df = nbt.jit(lambda x, table: x * float(table.loc[0, "w"])), variables["df"]
    assert f(nbt.ones(1), df).item() == 2
    df.loc[0, "w"] = 5.0
    assert (f(nbt.ones(1), df).item(), f.backend) == (5, "eager")


@pytest.mark.pytorch
def test_a_pytorch_tensor():
    weights = pytest.importorskip("torch").ones(1)
    f = nbt.jit(lambda x: x * nbt.tensor(weights.numpy()))
    assert f(nbt.ones(1)).item() == 1
    weights *= 5
    assert (f(nbt.ones(1)).item(), f.backend) == (5, "eager")


def test_the_globals_of_an_installed_model_are_watched(monkeypatch):
    module = types.ModuleType("installed")
    module.__file__ = os.path.join(sysconfig.get_path("purelib"), "installed.py")
    monkeypatch.setitem(sys.modules, "installed", module)
    exec(compile("T = 1\ndef head(x): return x / T", module.__file__, "exec"), vars(module))
    f = nbt.jit(importlib.import_module("installed").head, strict=True)
    assert f(nbt.ones(1)).item() == 1
    module.T = 2
    assert f(nbt.ones(1)).item() == 0.5


@pytest.mark.parametrize(("start", "change", "factor"), [UNWATCHED[0][:3], WATCHED[0], WATCHED[2]])
def test_fit_follows_a_change_between_two_epochs(program, start, change, factor):
    def train(compile):
        variables, model = program(start, factor), nn.Linear(1, 1, bias=False)
        model.weight[...] = 1

        class Data:
            epochs = 0

            def __iter__(self):
                self.epochs += 1
                exec(change if self.epochs == 3 else "", variables)
                yield nbt.ones((1, 1)), nbt.zeros((1, 1))

        f, forward = variables["f"], nn.ReLU.forward
        settings = {"optimizer": optim.SGD(model.parameters(), 0.01), "compile": compile}
        nbt.fit(model, Data(), loss=lambda y, _: f(y).sum(), epochs=5, live=False, **settings)
        nn.ReLU.forward = forward
        return model.weight.item()

    assert train("auto") == pytest.approx(train(False))


def test_a_debugger_still_gets_its_events():
    lines, before = [], sys.gettrace()

    def double(x):
        return 2 * x

    def debugger(frame, event, argument):
        if frame.f_code is double.__code__:
            lines.append(event)
            return debugger

    sys.settrace(debugger)
    try:
        result = nbt.jit(double, strict=True)(nbt.ones(1))
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    assert result.item() == 2 and lines[:3] == ["call", "line", "return"]


def test_a_trace_that_is_too_large_is_given_up_early(monkeypatch, caplog):
    monkeypatch.setattr(graphs, "_MOST_OPS", 20)
    traced, add = [], nbt.add

    def count_up(x, step):
        for _ in range(100):
            x = add(x, step)
        return x

    made = graphs._LimitedTrace.made
    monkeypatch.setattr(graphs._LimitedTrace, "made", lambda *a: traced.append(1) or made(*a))
    f = nbt.jit(count_up)
    assert [f(nbt.zeros(1), 1.0).item() for _ in range(2)] == [100, 100]
    assert len(traced) == 21 and f.backend == "eager" and "over 20 operations" in caplog.text
    insistent = nbt.jit(count_up, strict=True)
    assert (insistent(nbt.zeros(1), 1.0).item(), insistent.backend) == (100, "llvm")
