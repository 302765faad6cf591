"""The installed CuPy, which imports without a GPU, judges every call of the stand-in."""

import ast
import inspect
import re
import warnings
from functools import cache, reduce, wraps

import numpy as np

try:
    with warnings.catch_warnings(action="ignore"):
        import cupy
        import cupyx
    MODULES = {"cupy": cupy, "cupyx": cupyx}
except ImportError:
    MODULES = {}


class NotInCupy(BaseException):
    """Not an `Exception`, so that no fallback in the code under test can hide it."""


def find(path):
    first, *rest = path.split(".")
    try:
        return reduce(getattr, rest, MODULES[first])
    except AttributeError:
        raise NotInCupy(f"There is no {path}.") from None


def signature(path):
    """Compiled methods have theirs only as the first line of the docstring, in Cython's words."""
    function = find(path)
    if isinstance(function, cupy.ufunc):
        inputs = ", ".join(f"x{i}" for i in range(function.nin))
        return _parsed(f"{inputs}, /, out=None, *, dtype=None, casting=None")
    try:
        return inspect.signature(function)
    except ValueError:
        text = re.match(r"[\w.]+\((.*)\)", function.__doc__.strip())[1]
        return _parsed(re.sub(r"\b\w+ (\w+)", r"\1", text))


def _parsed(parameters):
    tree = ast.parse(f"lambda {parameters}: None", mode="eval")
    for defaults in (tree.body.args.defaults, tree.body.args.kw_defaults):
        defaults[:] = [d and ast.Constant(None) for d in defaults]
    return inspect.signature(eval(compile(ast.fix_missing_locations(tree), "", "eval")))


@cache
def check_call(path, count, keywords):
    if MODULES:
        try:
            signature(path).bind(*range(count), **dict.fromkeys(keywords))
        except TypeError as error:
            raise NotInCupy(f"{path} with {count} arguments and {keywords}: {error}") from None


@cache
def check_loop(name, given, result):
    """CuPy's ufunc has a kernel for the dtypes `given` that gives `result`, as NumPy's did."""
    for loop in find(f"cupy.{name}").types if MODULES else ():
        takes, gives = loop.split("->")
        if set(takes) <= set(np.typecodes["All"]) and all(map(np.can_cast, given, takes)):
            if np.dtype(gives) == result:
                return
            raise NotInCupy(f"cupy.{name} of {given} gives {np.dtype(gives)}, not {result}.")
    if MODULES:
        raise NotInCupy(f"cupy.{name} has no kernel for {given}.")


def checked(path, function):
    @wraps(function)
    def call(*args, **keywords):
        check_call(path, len(args), tuple(keywords))
        return function(*args, **keywords)

    return call
