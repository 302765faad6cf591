"""What is public, which of it a notebook's code names, and whether that code really runs.

`test_course.py` demands that each feature is named by a notebook's code. While nbval runs the first
notebook that names it, a `Witness` in the kernel demands that it is executed.
"""

import ast
import inspect
import json
import linecache
import re
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

from IPython import get_ipython
from IPython.core.inputtransformer2 import TransformerManager

COURSE = Path(__file__).parents[1] / "notebooks"
MODULES = ["nbtensor"]
MODULES += [f"nbtensor.{name}" for name in ("nn", "optim", "random", "linalg", "data", "mx")]
MODULES += ["nbtensor.fft", "nbtensor.distributions"]
_MAGIC_PREFIXES = {"run_line_magic": "%", "run_cell_magic": "%%"}


def notebooks():
    return sorted(COURSE.glob("*.ipynb"))


def cells(path, kind):
    content = json.loads(path.read_text(encoding="utf-8"))
    return ["".join(cell["source"]) for cell in content["cells"] if cell["cell_type"] == kind]


def imports_pytorch(code):
    return bool(re.search(r"(?m)^\s*(import|from) torch\b", code))


@cache
def public_names():
    return {f"{module}.{name}" for module in MODULES for name in import_module(module).__all__}


def mentions(sources):
    """The public names and the magics that these cells evaluate, each with its lines of code."""
    imported, found = {}, {}
    for source in sources:
        code = TransformerManager().transform_cell(source)
        lines, nodes = code.splitlines(), list(ast.walk(ast.parse(code)))
        for node in nodes:
            imported.update(_bindings(node))
        for node in nodes:
            name = _dotted(node, imported)
            if name in public_names() or (name := _magic(node)):
                found.setdefault(name, []).append(lines[node.lineno - 1].strip())
    return found


def _bindings(node):
    if isinstance(node, ast.Import):
        for alias in node.names:
            top = alias.name.partition(".")[0]
            yield (alias.asname, alias.name) if alias.asname else (top, top)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            yield alias.asname or alias.name, f"{node.module}.{alias.name}"


def _dotted(node, imported):
    parts = []
    while isinstance(node, ast.Attribute):
        parts.insert(0, node.attr)
        node = node.value
    if not (isinstance(node, ast.Name) and node.id in imported):
        return None
    name = ".".join([imported[node.id], *parts])
    return name.replace("mxnet.", "nbtensor.mx.", 1) if name.startswith("mxnet.") else name


def _magic(node):
    """IPython turns `%tensors` into `get_ipython().run_line_magic("tensors", "")`."""
    if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _MAGIC_PREFIXES:
        return _MAGIC_PREFIXES[node.func.attr] + node.args[0].value
    return None


@cache
def _named_by(path):
    return set(mentions(cells(path, "code")))


def named_before(path):
    """What the notebooks that come before `path` in its folder name."""
    earlier = [other for other in path.parent.glob("*.ipynb") if other.name < path.name]
    return set().union(*map(_named_by, earlier))


class Witness:
    """Traces a kernel for as long as a feature that it was told to expect has not been executed.

    A function must be called, and a class must have a method run on one of its instances. For
    anything else (a module, a constant, a magic, an exception) a line that names it must run.
    """

    def __init__(self, namespace):
        self._namespace = namespace
        self._seen = set()
        self._lines, self._functions, self._classes = {}, {}, {}

    def expect(self, mentioned):
        for name, lines in mentioned.items():
            if name in self._seen:
                continue
            module, _, attribute = name.rpartition(".")
            thing = getattr(import_module(module), attribute) if module else None
            if inspect.isfunction(thing):
                self._functions[name] = inspect.unwrap(thing)
            elif inspect.isclass(thing) and not issubclass(thing, BaseException):
                self._classes[name] = thing
            else:
                self._lines[name] = lines
        self._codes = {function.__code__ for function in self._functions.values()}
        if self.missing():
            sys.settrace(self._on_call)

    def missing(self):
        return sorted([*self._lines, *self._functions, *self._classes])

    def _on_call(self, frame, event, argument):
        code = frame.f_code
        if code in self._codes:
            self._cross_off(self._functions, lambda function: _runs(frame, function))
        if self._classes and code.co_argcount and code.co_varnames[0] == "self":
            kinds = type(frame.f_locals.get("self")).__mro__
            self._cross_off(self._classes, kinds.__contains__)
        return self._on_line if self._lines and frame.f_globals is self._namespace else None

    def _on_line(self, frame, event, argument):
        if event == "line":
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
            self._cross_off(self._lines, lambda lines: line in lines)
        return self._on_line

    def _cross_off(self, expected, happened):
        for name in [name for name, thing in expected.items() if happened(thing)]:
            del expected[name]
            self._seen.add(name)
            if not self.missing():
                sys.settrace(None)  # tracing is slow


@cache
def witness():
    """The one in this kernel."""
    return Witness(get_ipython().user_ns)


def _runs(frame, function):
    """`sin` and `cos` come from one factory and share their code. What they close over differs."""
    closure = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return frame.f_code is function.__code__ and all(
        frame.f_locals.get(name) is cell.cell_contents for name, cell in closure
    )
