"""From an error or a warning to the story of the mistake, by way of the frames that led to it."""

import ast
import itertools
import os
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from types import FrameType

from nbtensor.debug.foreign import has_pytorch
from nbtensor.display.mistakes import array_rules, layer_rules, pytorch_rules
from nbtensor.display.mistakes.case import Case, RunningLayer, operand_expressions, shape_of
from nbtensor.display.mistakes.code import CodeLocation, called, label
from nbtensor.display.mistakes.parts import DrawnOperand, Fix, Mistake
from nbtensor.graph.dtypes import float32
from nbtensor.graph.errors import FailedModule, ShapeError, ShapeMismatch, ShapeWarning
from nbtensor.graph.op import Spec
from nbtensor.graph.scopes import LIBRARY
from nbtensor.nn.containers import Sequential
from nbtensor.ops.arithmetic import add
from nbtensor.ops.matmul import matmul

RULES: dict[str, Callable[[Case], Mistake]] = {
    "axis": array_rules.missing_axis,
    "broadcast": array_rules.broadcasting,
    "concat": array_rules.concatenation,
    "contract": array_rules.contraction,
    "matmul": array_rules.product,
    "reshape": array_rules.reshaping,
    "square": array_rules.square,
    "stack": array_rules.stacking,
    "stacks": array_rules.stacks,
    "write": array_rules.writing,
    "channels": layer_rules.channels,
    "classes": layer_rules.classes,
    "ending": layer_rules.ending,
    "features": layer_rules.features,
    "linear": layer_rules.linear,
    "loss": layer_rules.loss,
    "softmax": layer_rules.softmax,
    "window": layer_rules.window,
}
_OF_LAYERS = ("channels", "ending", "features", "linear", "window")

_INSTALLED = (LIBRARY, *(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")))
# Code that computes operands of its own, so that the op's are not those on the user's line.
_INDIRECT = tuple(
    LIBRARY + name.replace("/", os.sep)
    for name in (
        "training",
        "compiler",
        "jupyter",
        "capture",
        "core/backward",
        "core/gradients",
        "arrays/einsum",
    )
)


def explain_error(error: BaseException, cells: Sequence[str] = ()) -> Mistake | None:
    """None unless `error` is about shapes. `cells` are the files of the notebook's cells."""
    frames: list[FrameType] = []
    location, inner = None, 0
    entry, users = error.__traceback__, None
    while entry is not None:
        frames.append(entry.tb_frame)
        if not entry.tb_frame.f_code.co_filename.startswith(_INSTALLED):
            users, inner = entry, len(frames)
        entry = entry.tb_next
    if users is not None:
        location = _site(users.tb_frame, users.tb_lasti, cells)

    restated = getattr(error, "_restates", None)  # what nbtensor.mx made its own error of
    if isinstance(error, ShapeError | ShapeWarning):
        mismatch = error.mismatch
    elif isinstance(restated, ShapeError):
        mismatch = restated.mismatch
    elif found := _of_pytorch(error, frames, inner, location):
        return found
    else:
        mismatch = _foreign_mismatch(error, location)
        if mismatch is None:
            return None
    if isinstance(error, ShapeWarning):  # warnings were turned into errors
        return explain_warning(error, users and users.tb_frame, cells)

    modules = FailedModule.of(error)
    layer = _layer(modules, frames[inner:], location)
    if mismatch is None:
        mistake = Mistake("", str(error), *_named_arrays(location))
    else:
        direct = not any(f.f_code.co_filename.startswith(_INDIRECT) for f in frames[inner:])
        if layer is not None:
            is_loss = mismatch.rule in ("loss", "classes")
            direct = direct and layer.direct and (is_loss or mismatch.rule in _OF_LAYERS)
        owner = layer if mismatch.rule in _OF_LAYERS else None
        mistake = RULES[mismatch.rule](Case(mismatch, location, owner, direct))
        if restated is not None:
            mistake.fixes = _for_mxnet(mistake.fixes, mismatch.rule)
    mistake.kind, mistake.quote = type(error).__name__, location.quote if location else None
    mistake.layer = _place(modules, frames, layer)
    return mistake


def explain_pytorch_warning(
    warning: Warning, frame: FrameType | None, cells: Sequence[str] = ()
) -> Mistake | None:
    """Of a loss that broadcasts its target. `frame` is a running one, inside that loss."""
    frames = [running for running, _ in traceback.walk_stack(frame)][::-1]
    users = [n for n, f in enumerate(frames) if not f.f_code.co_filename.startswith(_INSTALLED)]
    losses = [n for n, f in enumerate(frames) if f.f_code.co_name.endswith("loss")]
    if not (outside := [n for n in users if losses and n < losses[-1]]):
        return None
    user = frames[outside[-1]]
    return _of_pytorch(warning, frames, outside[-1] + 1, _site(user, user.f_lasti, cells))


def _of_pytorch(
    error: BaseException, frames: list[FrameType], inner: int, location: CodeLocation | None
) -> Mistake | None:
    """The frames from `inner` on lie inside the user's line."""
    if not has_pytorch():
        return None
    modules = pytorch_rules.running_modules(frames)
    layer = _layer(modules, frames[inner:], location)
    if mistake := pytorch_rules.explain(str(error), frames[inner:], location, layer):
        mistake.kind, mistake.quote = type(error).__name__, location.quote if location else None
        mistake.layer = _place(modules, frames, layer)
    return mistake


def _place(calls: list[FailedModule], frames: list[FrameType], layer: RunningLayer | None) -> str:
    """The innermost layer by its prefix in `state_dict`, and the name of its model."""
    if not calls or not (path := calls[-1].scope.layer[0]):
        return f"`{layer.path}`" if layer is not None and layer.path else ""
    model = calls[0].module
    holders = (frame for frame in frames if not frame.f_code.co_filename.startswith(_INSTALLED))
    names = (name for frame in holders for name, x in frame.f_locals.items() if x is model)
    name = next((name for name in names if name[0] != "_" and name != "self"), None)
    return f"layer `{path}` of `{name or type(model).__name__}`"


def _for_mxnet(fixes: list[Fix], rule: str) -> list[Fix]:
    """Without code that is right only for tensors: `nd` has no `@`, and other arguments."""
    kept = []
    for fix in fixes:
        if fix.code is not None and (not fix.code.place or rule in ("concat", "stack")):
            kept.append(Fix(fix.words.removesuffix(":") + "."))
        elif "`@`" not in fix.words:
            kept.append(fix)
    return kept


def explain_warning(
    warning: ShapeWarning, frame: FrameType | None, cells: Sequence[str] = ()
) -> Mistake | None:
    """`frame` is a running one, inside the code that is to blame if that has not yet returned."""
    if warning.mismatch is None or warning.call is None:
        return None
    code, offset = warning.call
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    # A softmax has run by now, and its variables may hold other things.
    is_running = frame is not None and warning.mismatch.rule == "square"
    location = (
        _site(frame, offset, cells)
        if frame and is_running
        else CodeLocation(code, offset, {}, cells)
    )
    direct = is_running or "softmax" in called(location.node) or warning.mismatch.rule == "square"
    mistake = RULES[warning.mismatch.rule](Case(warning.mismatch, location, None, direct))
    mistake.quote = location.quote
    return mistake


def _site(frame: FrameType, offset: int, cells: Sequence[str]) -> CodeLocation:
    return CodeLocation(frame.f_code, offset, {**frame.f_globals, **frame.f_locals}, cells)


def _layer(
    modules: list[FailedModule], below: list[FrameType], location: CodeLocation | None
) -> RunningLayer | None:
    """The innermost module that ran in the frames `below` the user's code."""
    calls = [(call.module, call.input) for call in modules if call.frame in below]
    if not calls:
        return None
    path, before, direct = "", None, True
    if location is not None:
        names = (name for name, held in location.variables.items() if held is calls[0][0])
        path = next((name for name in names if not name.startswith("_")), "")
        if (
            isinstance(location.node, ast.Call)
            and location.value(location.node.func) is calls[0][0]
        ):
            path = label(location.node.func)
    for (outer, given), (module, taken) in itertools.pairwise(calls):
        name = next((name for name, child in outer.named_children() if child is module), "")
        direct = direct and given is taken
        is_chain = isinstance(outer, Sequential) or type(outer).__name__ == "Sequential"
        if is_chain and name.isdigit() and int(name):
            before = outer[int(name) - 1]
        elif given is not taken:
            before = None
    return RunningLayer(calls[-1][0], path, calls[-1][1], before, direct)


def _named_arrays(location: CodeLocation | None) -> tuple[list[DrawnOperand], list[str]]:
    """The arrays on the user's line, for an error that does not say which its operands were."""
    operands = [
        DrawnOperand(label(node) or "array", shape)
        for node in (operand_expressions(location, location.node) if location else ())
        if location and (shape := shape_of(location.value(node))) is not None
    ][:4]
    return operands, ["and"] * (len(operands) - 1)


def _foreign_mismatch(error: BaseException, location: CodeLocation | None) -> ShapeMismatch | None:
    """Our rule's objection to an operator that failed on another library's arrays."""
    is_refusal = isinstance(error, ValueError | RuntimeError | TypeError)
    if (
        location is None
        or not is_refusal
        or not isinstance(location.node, ast.BinOp | ast.AugAssign)
    ):
        return None
    if type(error).__module__ == ShapeError.__module__:  # devices or dtypes were at fault first
        return None
    values = [location.value(node) for node in operand_expressions(location, location.node)]
    if any(type(value).__name__ == "matrix" for value in values):  # its * is a matrix product
        return None
    shapes = [shape for shape in map(shape_of, values) if shape is not None]
    if len(shapes) != 2:
        return None
    try:
        op = matmul if isinstance(location.node.op, ast.MatMult) else add
        op.infer(*(Spec(shape, float32) for shape in shapes))
    except ShapeError as objection:
        mismatch = objection.mismatch
        return mismatch and mismatch._replace(
            call="multiply" * isinstance(location.node.op, ast.Mult)
        )
    return None
