"""Two mistakes that raise no error, but train the wrong thing. Each is reported once a line.

The checks read only shapes and nodes, so they work the same on traced code.

Library code broadcasts on purpose, and is not reported. A module that only passes the user's
operands on says so with `FORWARDS_OPERANDS = True`, and then its caller is judged instead.
"""

import os
import sys
import sysconfig
import warnings
from collections.abc import Sequence
from types import FrameType
from typing import Any

from nbtensor.core.base import TensorBase
from nbtensor.graph.errors import ShapeMismatch, ShapeWarning
from nbtensor.graph.node import Node
from nbtensor.graph.op import Kind, Op
from nbtensor.graph.scopes import LIBRARY
from nbtensor.graph.sizes import Shape, same_size
from nbtensor.graph.source import user_calls

_CLASS_LOSSES = frozenset({"cross_entropy", "nll_loss", "binary_cross_entropy"})
WATCHED = _CLASS_LOSSES | {
    "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power", "maximum",
    "minimum", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "where",
}  # fmt: skip

_MOST_STEPS = 8  # between a softmax and its loss

_reported: set[tuple[str, int]] = set()
enabled = True


def switch(on: bool) -> None:
    """Turn the warnings on or off. Either way, the lines that were reported are forgotten."""
    global enabled
    enabled = on
    _reported.clear()


def check(op: Op, operands: Sequence[Any]) -> None:
    """Warn if this use of a `WATCHED` op looks like a mistake."""
    if op.name in _CLASS_LOSSES:
        _check_scores(op, operands[0])
        return
    if len(operands) == 2 and type(operands[1]) in (int, float):  # the commonest, for speed
        return
    column = vector = None
    for x in operands:
        shape: Shape = getattr(x, "shape", ())
        if len(shape) == 1:
            vector = x
        elif len(shape) == 2:
            if not same_size(shape[1], 1):  # the result was to be a matrix anyway
                return
            column = x
        elif shape:
            return
    if column is None or vector is None:
        return
    rows = vector.shape[0]
    if enabled and same_size(column.shape[0], rows) and (type(rows) is not int or rows > 1):
        _report_square(op, operands, column, vector)


def _report_square(op: Op, operands: Sequence[Any], column: Any, vector: Any) -> None:
    if isinstance(column, TensorBase) and column._storage is getattr(vector, "_storage", None):
        return  # x[:, None] - x asks for all pairs
    frame: Any = sys._getframe(2)  # the caller of `check`
    while frame is not None and frame.f_globals.get("FORWARDS_OPERANDS"):
        frame = frame.f_back
    if frame is None or frame.f_code.co_filename.startswith(LIBRARY):
        return
    (n,) = vector.shape
    shapes = tuple(getattr(x, "shape", ()) for x in operands)
    _warn(
        f"{op}: shapes {' and '.join(str(shape) for shape in shapes if shape)} broadcast to "
        f"{(n, n)}, which pairs every sample with every other. To pair each with its own, make the "
        "vector a column, with y[:, None]. If you do mean all pairs, make it a row, with y[None].",
        ShapeMismatch("square", op.name, shapes),
        frame,
    )


def _check_scores(op: Op, scores: Any) -> None:
    if not isinstance(scores, TensorBase) or scores._step is not None or not enabled:
        return
    node = scores._storage.node
    if node is None or (softmax := _softmax_behind(node)) is None:
        return
    axis, last = softmax.attrs["axis"], len(softmax.shape) - 1
    if axis == last or (axis > 0 and op.name == "binary_cross_entropy"):
        return  # that loss has no axis of classes, so only the batch axis is surely wrong
    layer = f" in {'.'.join(softmax.scope.path)}" if softmax.scope else ""
    _warn(
        f"{softmax.op}{layer} runs along axis {axis} of shape {softmax.shape}"
        f"{', the batch axis,' if axis == 0 else ''} and feeds {op}, so each sample's scores "
        "depend on the other samples. The classes are on the last axis: use axis -1.",
        ShapeMismatch("softmax", softmax.op.name, (softmax.shape,), (axis, op.name)),
        _users_frame(),
        softmax,
    )


def _softmax_behind(node: Node) -> Node | None:
    """The softmax that gave `node`, perhaps by way of steps such as log(p + 1e-9)."""
    for _ in range(_MOST_STEPS):
        if node.op.name in ("softmax", "log_softmax"):
            return node
        if node.op.kind is not Kind.ELEMENTWISE:
            return None
        arrays = [source for source in node.inputs if source.shape]
        if len(arrays) != 1:
            return None
        (node,) = arrays
    return None


def _users_frame() -> FrameType:
    frame = sys._getframe()
    skipped = (LIBRARY, os.path.join(sysconfig.get_path("stdlib"), "contextlib.py"))
    while frame.f_code.co_filename.startswith(skipped) and frame.f_back is not None:
        frame = frame.f_back
    return frame


def _warn(
    message: str, mismatch: ShapeMismatch, frame: FrameType, cause: Node | None = None
) -> None:
    """Blame the user's line that made `cause`, or else the one that `frame` is running."""
    warning = ShapeWarning(message)
    warning.mismatch, warning.call = mismatch, (frame.f_code, frame.f_lasti)
    file, line = frame.f_code.co_filename, frame.f_lineno
    if cause is not None and (path := cause.calls) and (calls := user_calls(path)):
        file, line, warning.call = calls[0].file, calls[0].line, calls[0]
    # Python's own record of what it has shown is wiped by each cell, and by each new filter.
    if (file, line) not in _reported:
        module = frame.f_globals.get("__name__") or "<unknown>"
        warnings.warn_explicit(warning, ShapeWarning, file, line, module)
        _reported.add((file, line))  # not reached if warnings are errors, which must recur
