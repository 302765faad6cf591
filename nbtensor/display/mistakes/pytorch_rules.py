"""The usual mistakes with PyTorch's layers and losses. PyTorch is not imported, and nothing is run.

Its errors carry only text. So the call that failed is read from the traceback, and a card is drawn
only if the operands there do break a rule.
"""

import ast
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

from nbtensor.debug.foreign import pytorch_types
from nbtensor.display.mistakes import array_rules, layer_rules
from nbtensor.display.mistakes.case import Case, RunningLayer, error, operand_expressions
from nbtensor.display.mistakes.code import CodeLocation, called
from nbtensor.display.mistakes.parts import DrawnOperand, Fix, Mistake
from nbtensor.graph.errors import FailedModule, ShapeMismatch
from nbtensor.graph.scopes import Scope

_OF_CLASSES = ("cross_entropy", "nll_loss")
_OF_VALUES = (
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)
_FUNCTIONS = (  # a layer's class, and the function that it calls
    (r"Linear", "linear"),
    (r"Conv([123]d)", r"conv\1"),
    (r"ConvTranspose([123]d)", r"conv_transpose\1"),
    (r"BatchNorm[123]d", "batch_norm"),
    (r"LayerNorm", "layer_norm"),
    (r"Embedding", "embedding"),
    (r"RNN|GRU|LSTM", "recurrence"),
)
_CASTS = {"float32": ".float()", "float64": ".double()", "float16": ".half()", "int64": ".long()"}
_ABOUT_DTYPES = re.compile(r"dtype|\btype\b|can't be cast|not implemented for")
_NEW_SHAPE = re.compile(r"shape '\[([-\d, ]*)\]' is invalid for input of size (\d+)")


class _Call(NamedTuple):
    """The function that failed, with the user's code round it."""

    name: str
    x: Any
    other: Any  # the weight, the target or the right operand
    message: str
    location: CodeLocation | None
    layer: RunningLayer | None

    def case(self, shapes: Sequence[Any] = (), detail: Any = None) -> Case:
        shapes = tuple(map(tuple, shapes or (self.x.shape, self.other.shape)))
        direct = self.layer is None or self.layer.direct
        layer = None if self.name in (*_OF_CLASSES, *_OF_VALUES) else self.layer
        return Case(ShapeMismatch("", self.name, shapes, detail), self.location, layer, direct)

    def setting(self, name: str, default: Any = None) -> Any:
        return vars(self.layer.module).get(name, default) if self.layer else default


def running_modules(frames: Sequence[FrameType]) -> list[FailedModule]:
    """The calls of PyTorch's modules among these frames, outermost first."""
    code = getattr(pytorch_types()[1].__call__, "__code__", None)
    calls = [(f.f_locals["self"], f.f_locals["args"], f) for f in frames if f.f_code is code]
    if not calls:
        return []
    paths = {id(module): path for path, module in calls[0][0].named_modules()}
    top, found = Scope("", None, type(calls[0][0]).__name__), []
    for module, args, frame in calls:
        path = paths.get(id(module))
        scope = Scope(path, top, type(module).__name__, holder=top) if path else top
        found.append(FailedModule(module, args[0] if args else None, scope, frame))
    return found


def explain(
    message: str,
    below: Sequence[FrameType],
    location: CodeLocation | None,
    layer: RunningLayer | None,
) -> Mistake | None:
    """`below` are the frames inside the user's line."""
    if (call := _failed_call(message, below, location, layer)) is None:
        return None
    rule = next((rule for names, rule in _RULES if re.fullmatch(names, call.name)), None)
    if (mistake := rule and rule(call)) is not None:
        mistake.fixes = list(map(_in_their_words, mistake.fixes))
    return mistake


def _failed_call(
    message: str,
    below: Sequence[FrameType],
    location: CodeLocation | None,
    layer: RunningLayer | None,
) -> _Call | None:
    name, operands = "", []
    losses = [f for f in below if f.f_code.co_name in (*_OF_CLASSES, *_OF_VALUES)]
    if losses:
        name, given = losses[0].f_code.co_name, losses[0].f_locals
        operands = [given.get("input"), given.get("target")]
        if layer is not None and layer.input is not operands[0]:  # a model has its own loss
            layer = replace(layer, direct=False)
    elif layer is not None:
        kinds = (kind.__name__ for kind in type(layer.module).__mro__)
        found = ((re.fullmatch(old, kind), new) for kind in kinds for old, new in _FUNCTIONS)
        name = next((match.expand(new) for match, new in found if match), "")
        weights = vars(layer.module).get("_parameters", {})
        operands = [layer.input, weights.get("weight", weights.get("weight_ih_l0"))]
    elif location is not None:
        is_product = isinstance(getattr(location.node, "op", None), ast.MatMult)
        name = "matmul" if is_product else called(location.node)
        operands = [*map(location.value, operand_expressions(location, location.node))][:2]
        operands = operands[:1] * 2 if name in ("view", "reshape") else operands
    if len(operands) == 2 and all(isinstance(x, pytorch_types()[0]) for x in operands):
        return _Call(name, operands[0], operands[1], message, location, layer)
    return None


def _linear(call: _Call) -> Mistake | None:
    if call.other.ndim != 2 or call.x.shape[-1:] == call.other.shape[1:]:
        return _mixed_with_weights(call)
    outputs = call.setting("hidden_size", call.other.shape[0])
    return layer_rules.linear(call.case([call.x.shape, (outputs, call.other.shape[1])]))


def _convolution(call: _Call) -> Mistake | None:
    x, weight = call.x, call.other
    sides = weight.ndim - 2
    wanted = call.setting("in_channels", weight.shape[0 if "transpose" in call.name else 1])
    if x.ndim - sides not in (1, 2):
        return _wrong_rank(call, wanted, sides)
    if x.shape[-sides - 1] != wanted and "channels" in call.message:
        batched = (*[1] * (weight.ndim - x.ndim), *x.shape)
        return layer_rules.channels(call.case([batched, weight.shape], wanted))
    padding, dilation = call.setting("padding"), call.setting("dilation")
    if "Kernel size" in call.message and isinstance(padding, tuple):
        span = [d * (size - 1) + 1 for d, size in zip(dilation, weight.shape[2:], strict=True)]
        return layer_rules.window(call.case([x.shape[-sides:], span], [(p, p) for p in padding]))
    return _mixed_with_weights(call)


def _wrong_rank(call: _Call, channels: int, sides: int) -> Mistake:
    case = call.case()
    names = ("length",) if sides == 1 else ("depth", "height", "width")[-sides:]
    x, takes = (
        case.operand(0, "input"),
        DrawnOperand("the layer takes", ("batch", channels, *names)),
    )
    x.marked = dict.fromkeys(range(len(x.shape)), "")
    fix = Fix(f"an input of shape `(batch, {channels}, {', '.join(names)})`.")
    side = math.isqrt(x.shape[-1] // channels) if len(x.shape) == sides == 2 else 0
    if side and channels * side * side == x.shape[-1]:
        code = case.suffixed(0, f".reshape(-1, {channels}, {side}, {side})")
        fix = Fix("making each row an image again:", code)
    return error(f"`{x.name}` needs {sides + 2} axes.", [x, takes], "≠", [fix])


def _norm(call: _Call) -> Mistake | None:
    if call.layer is None:  # the function has its weight in another place
        return None
    x, weight = call.x.shape, call.other.shape
    if call.name == "batch_norm" and x[1:2] != weight:
        return layer_rules.features(call.case())
    if call.name == "layer_norm" and x[-len(weight) :] != weight:
        return layer_rules.ending(call.case())
    return _mixed_with_weights(call)


def _embedding(call: _Call) -> Mistake | None:
    case, rows = call.case(), call.other.shape[0]
    x, table = case.operand(0, "input"), DrawnOperand("weight", tuple(call.other.shape))
    if _dtype(call.x) not in ("int32", "int64"):
        x.origin = f"`{_dtype(call.x)}`"
        rule = f"An embedding takes row numbers as `int64`, but `{x.name}` is {x.origin}."
        return error(rule, [x, table], "and", [Fix("whole numbers:", case.suffixed(0, ".long()"))])
    if (ends := _beyond(call, call.x, rows)) is None:
        return None
    x.origin, table.marked[0] = f"from {ends[0]} to {ends[1]}", "rows"
    fixes = [Fix(f"numbering the tokens from 0 to {rows - 1}.")]
    if ends[0] >= 0:
        code = case.rebuilt(rows, ends[1] + 1, call.other.shape[1])
        fixes.insert(0, Fix(f"giving the layer {ends[1] + 1} rows{':' if code else '.'}", code))
    return error(f"The rows are numbered from 0 to {rows - 1}.", [x, table], "and", fixes)


def _product(call: _Call) -> Mistake | None:
    a, b = call.x.shape, call.other.shape
    if a and b and a[-1] != b[max(len(b) - 2, 0)]:
        return array_rules.product(call.case())
    return _mixed(call, ("left", "right"), int(_dtype(call.x) == "float32"))


def _reshape(call: _Call) -> Mistake | None:
    found = _NEW_SHAPE.search(call.message)
    if found is None or int(found[2]) != call.x.numel():
        return None
    sizes = [int(size) for size in re.findall(r"-?\d+", found[1])]
    return array_rules.reshaping(call.case([call.x.shape, sizes]))


def _of_values(call: _Call) -> Mistake | None:
    if call.x.shape == call.other.shape:
        if "between 0 and 1" in call.message:
            return _outside_unit(call)
        return _mixed(call, ("prediction", "target"), 1)
    mistake = layer_rules.loss(call.case())
    mistake.rule = f"`{call.name}` needs equal shapes."
    if "incorrect results" in call.message:
        mistake.rule = f"`{call.name}` broadcasts these, and so pairs the wrong values."
    return mistake


def _outside_unit(call: _Call) -> Mistake:
    case, is_target = call.case(), "target" in call.message
    operands = [case.operand(0, "prediction"), case.operand(1, "target")]
    wrong, values = (operands[1], call.other) if is_target else (operands[0], call.x.detach())
    wrong.origin = f"from {float(values.min()):.3g} to {float(values.max()):.3g}"
    fix = "targets of 0 and 1." if is_target else "`nn.BCEWithLogitsLoss`, which takes raw scores."
    return error(f"`{wrong.name}` must lie between 0 and 1.", operands, "and", [Fix(fix)])


def _of_classes(call: _Call) -> Mistake | None:
    scores, target, case = call.x, call.other, call.case()
    x, y = operands = [case.operand(0, "scores"), case.operand(1, "target")]
    axis = min(scores.ndim - 1, 1)
    if axis < 0:
        return None
    classes = x.shape[axis]
    if y.shape == x.shape and not target.is_floating_point():
        y.origin, y.marked[axis] = f"`{_dtype(target)}`", "classes"
        fixes = [Fix("the number of each class:", case.suffixed(1, f".argmax({axis})"))]
        return error("Whole numbers are read as classes, not as one-hot.", operands, "and", fixes)
    if y.shape == x.shape:
        return _mixed(call, ("scores", "target"), 1)
    if y.shape != (*x.shape[:axis], *x.shape[axis + 1 :]):
        if scores.ndim < 3:
            return layer_rules.classes(case)
        x.marked[1] = "classes"
        fix = Fix("scores of shape `(batch, classes, …)` and a target of shape `(batch, …)`.")
        if y.shape == x.shape[:-1]:
            fix = Fix("putting the classes second:", case.suffixed(0, ".movedim(-1, 1)"))
        elif y.shape == (x.shape[0], 1, *x.shape[2:]):
            fix = Fix(f"dropping axis 1 of `{y.name}`:", case.suffixed(1, "[:, 0]"))
        return error("PyTorch takes axis 1 of the scores for the classes.", operands, "and", [fix])
    if _dtype(target) not in ("int64", "uint8"):
        y.origin = f"`{_dtype(target)}`"
        rule = f"Class numbers must be `int64`, but `{y.name}` is {y.origin}."
        return error(rule, operands, "and", [Fix("whole numbers:", case.suffixed(1, ".long()"))])
    if (ends := _beyond(call, target[target != -100], classes)) is None:
        return None
    x.marked[axis], y.origin = "classes", f"from {ends[0]} to {ends[1]}"
    fixes = [Fix(f"giving the model {ends[1] + 1} outputs, one for each class.")]
    if ends[0] < 0:
        fixes = [Fix(f"numbering the classes from 0, or `ignore_index={ends[0]}` for padding.")]
    elif ends == (1, classes):
        fixes.insert(0, Fix("counting from 0:", case.suffixed(1, " - 1")))
    return error(f"The classes are numbered from 0 to {classes - 1}.", operands, "and", fixes)


def _beyond(call: _Call, numbers: Any, count: int) -> tuple[int, int] | None:
    """The least and the greatest, if the error is that one is outside `range(count)`."""
    if "out of" not in call.message or not numbers.numel():
        return None
    low, high = int(numbers.min()), int(numbers.max())
    return (low, high) if low < 0 or high >= count else None


def _mixed_with_weights(call: _Call) -> Mistake | None:
    return _mixed(call, ("input", "weight"), 0)


def _mixed(call: _Call, roles: tuple[str, str], wrong: int) -> Mistake | None:
    """The operand at `wrong` is to take the dtype of the other."""
    dtypes = _dtype(call.x), _dtype(call.other)
    if dtypes[0] == dtypes[1] or not _ABOUT_DTYPES.search(call.message):
        return None
    case = call.case()
    operands = [case.operand(place, role) for place, role in enumerate(roles)]
    for x, dtype in zip(operands, dtypes, strict=True):
        x.origin = f"`{dtype}`"
    x, other, wanted = operands[wrong], operands[1 - wrong], dtypes[1 - wrong]
    code = case.suffixed(wrong, _CASTS.get(wanted, f".to(torch.{wanted})"))
    why = " (NumPy's floats are `float64`)" * (dtypes[wrong] == "float64")
    rule = f"`{x.name}` is {x.origin}, but `{other.name}` is {other.origin}."
    return error(rule, operands, "and", [Fix(f"converting `{x.name}`{why}:", code)])


def _dtype(x: Any) -> str:
    return str(x.dtype).removeprefix("torch.")


def _in_their_words(fix: Fix) -> Fix:
    code = fix.code and replace(fix.code, marked=fix.code.marked.replace("transpose(", "permute("))
    return Fix(fix.words.replace("nn.cross_entropy", "F.cross_entropy"), code)


_RULES: tuple[tuple[str, Callable[[_Call], Mistake | None]], ...] = (
    ("linear|recurrence", _linear),
    ("conv(_transpose)?[123]d", _convolution),
    ("batch_norm|layer_norm", _norm),
    ("embedding", _embedding),
    ("matmul|mm|bmm", _product),
    ("view|reshape", _reshape),
    ("|".join(_OF_VALUES), _of_values),
    ("|".join(_OF_CLASSES), _of_classes),
)
