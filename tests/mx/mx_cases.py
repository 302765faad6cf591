"""Runs the cases of the files `cases*.jsonl`, whose answers were recorded from MXNet 1.9.1.

A case's `code` runs in an empty folder, with `mx`, `nd`, `autograd`, `gluon` and `np` defined, and
leaves its answer in `result`. To record the answers of a file, with a Python that has real MXNet:

    python tests/mx/mx_cases.py tests/mx/cases_nd.jsonl
"""

import ast
import contextlib
import json
import math
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent
# (relative, absolute). Python floats get float32's, since most are read out of float32 arrays.
TOLERANCE = {"float16": (2e-3, 2e-3), "float32": (1e-4, 1e-5), "float64": (1e-7, 1e-9)}


def read_cases(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines() if line.strip()]


def number(value):
    """A NumPy scalar as a JSON value: shortest exact digits, non-finite values as strings."""
    if not isinstance(value, np.floating):
        return value.item()
    return float(str(value)) if np.isfinite(value) else str(value)


def encode(value):
    """The canonical JSON form of a result."""
    if hasattr(value, "asnumpy") or isinstance(value, np.ndarray):
        kind = "mx" if hasattr(value, "asnumpy") else "numpy"
        data = value.asnumpy() if kind == "mx" else value
        flat = [number(v) for v in data.flat]
        return {"array": kind, "shape": list(value.shape), "dtype": data.dtype.name, "values": flat}
    if isinstance(value, np.number | np.bool_):
        return {"scalar": number(value), "dtype": value.dtype.name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple):
        return {"tuple": [encode(v) for v in value]}
    if isinstance(value, list):
        return [encode(v) for v in value]
    if isinstance(value, dict):
        return {"dict": {str(k): encode(v) for k, v in value.items()}}
    raise TypeError(f"cannot encode a result of type {type(value).__name__}")


def same(want, got, tolerance=TOLERANCE["float32"]):
    """Compare two encodings: floats within tolerance, everything else exactly."""
    if type(want) is not type(got):
        return False
    if isinstance(want, dict):
        tolerance = TOLERANCE.get(str(want.get("dtype")), tolerance)
        return want.keys() == got.keys() and all(same(want[k], got[k], tolerance) for k in want)
    if isinstance(want, list):
        pairs = zip(want, got, strict=True)
        return len(want) == len(got) and all(same(w, g, tolerance) for w, g in pairs)
    if isinstance(want, float):
        return math.isclose(want, got, rel_tol=tolerance[0], abs_tol=tolerance[1])
    return want == got


def run(case, mx):
    """(encoding, exception or None). Only the last statement may be the one that raises."""
    scope = {"mx": mx, "nd": mx.nd, "autograd": mx.autograd, "gluon": mx.gluon, "np": np}
    scope["__name__"] = "case"
    *setup, last = ast.parse(case["code"]).body
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(mx.npx.reset_np)
        exec(compile(ast.Module(setup, []), case["id"], "exec"), scope)
        try:
            exec(compile(ast.Module([last], []), case["id"], "exec"), scope)
        except Exception as error:
            return {"raises": True, "type": type(error).__name__}, error
        return encode(scope["result"]), None


def check(case, mx):
    """Raise unless the case gives its answer. A subclass of the expected exception will do."""
    want, (got, error) = case["expect"], run(case, mx)
    if error is None:
        assert same(want, got), f"{case['code']}\nwant {want}\ngot  {got}"
    elif not any(want == {"raises": True, "type": kind.__name__} for kind in type(error).__mro__):
        raise error


if __name__ == "__main__":
    import mxnet

    path = Path(sys.argv[1])
    recorded = [case | {"expect": run(case, mxnet)[0]} for case in read_cases(path)]
    lines = [json.dumps(case, separators=(",", ":"), allow_nan=False) for case in recorded]
    path.write_text("\n".join(lines) + "\n", "utf-8")
