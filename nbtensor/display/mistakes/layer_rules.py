"""For each rule about layers and losses: which axes broke it, and what would fix it."""

import ast
import math

from nbtensor.display import numbers
from nbtensor.display.mistakes.case import Case, error, mark_from_right, shape_of
from nbtensor.display.mistakes.parts import DrawnOperand, Fix, Mistake, Quote
from nbtensor.graph.sizes import Shape


def _layer(case: Case, shape: Shape, otherwise: str) -> DrawnOperand:
    """The other operand, which is the layer's if there is one."""
    if case.layer is None:
        return DrawnOperand(otherwise, shape)
    return DrawnOperand(type(case.layer.module).__name__, shape)


def _input(case: Case) -> DrawnOperand:
    """The input as the user passed it, before any axes were added for the op."""
    value = (
        case.layer.input
        if case.layer
        else case.location and case.location.value(case.expression(0))
    )
    return case.operand(0, "input", shape_of(value))


def _rebuild(case: Case, words: str, old: object, new: object, *others: object) -> Fix:
    code = case.rebuilt(old, new, *others)
    if code is None:
        return Fix(f"a weight for {new} {words}.")
    return Fix(f"giving the layer {new} {words}:", code)


def linear(case: Case) -> Mistake:
    outputs, inputs = case.shapes[1]
    x, layer = case.operand(0, "input"), _layer(case, (inputs, outputs), "weight.T")
    layer.marked[0] = "inputs"
    layer.origin = f"`weight.T`, for {outputs} outputs" if case.layer else ""
    fixes = []
    if x.shape:
        x.marked[len(x.shape) - 1] = "features"
    flat = math.prod(x.shape[1:])
    if len(x.shape) == 1 and inputs == 1:
        gives = (x.shape[0], outputs)
        fixes.append(Fix("one row for each sample:", case.suffixed(0, "[:, None]", gives)))
    elif len(x.shape) == 2 and x.shape[0] == inputs:
        gives = (x.shape[1], outputs)
        fixes.append(Fix("putting the features last:", case.suffixed(0, ".T", gives)))
    elif len(x.shape) > 2 and (flat == inputs or len(x.shape) == 4):
        also = "" if flat == inputs else f", and giving the layer {flat} inputs"
        if case.expression(0) is None:
            comment = f"gives {numbers.shape((x.shape[0], flat))}"
            code = Quote("", None, "", "nn.Flatten()", f", nn.Linear({flat}, {outputs})", comment)
        else:
            code = case.suffixed(0, f".reshape(-1, {flat})")
        fixes.append(Fix(f"flattening each sample first{also}:", code))
    if x.shape and case.layer and type(case.layer.module).__name__ != "Linear":
        fixes.append(Fix(f"building the layer for {x.shape[-1]} features."))
    elif x.shape:
        fixes.append(_rebuild(case, "inputs", inputs, x.shape[-1], outputs))
    fixes = fixes or [Fix(f"an input of shape `(batch, {inputs})`.")]
    rule = f"The last axis of `{x.name}` must match the layer's inputs."
    return error(rule, [x, layer], "@", fixes)


def channels(case: Case) -> Mistake:
    x, wanted = _input(case), case.detail
    name = type(case.layer.module).__name__ if case.layer else _function(case)
    sides = ("length",) if "1d" in name else ("depth", "height", "width")[5 - len(case.shapes[0]) :]
    axis = max(len(x.shape) - len(sides) - 1, 0)
    x.marked[axis] = "channels"
    layer = _layer(case, (*["batch"] * axis, wanted, *sides), "the op")
    layer.name, layer.marked[axis] = f"{layer.name} takes", "channels"
    fixes = []
    if axis == 0 and wanted == 1:
        fixes.append(Fix("adding an axis for the one channel:", case.suffixed(0, "[:, None]")))
    if x.shape[-1] == wanted:
        last = len(x.shape) - 1
        order = ", ".join(map(str, (*range(axis), last, *range(axis, last))))
        code = case.suffixed(0, f".transpose({order})")
        fixes.append(Fix("moving the channels from the last axis:", code))
    outputs = [getattr(case.layer.module, "out_channels", None)] if case.layer else []
    fixes.append(_rebuild(case, "input channels", wanted, x.shape[axis], *outputs))
    return error(f"The channels of `{x.name}` must match the layer's.", [x, layer], "≠", fixes)


def _function(case: Case) -> str:
    return ast.unparse(case.node.func) if isinstance(case.node, ast.Call) else ""


def window(case: Case) -> Mistake:
    size, span = case.shapes
    x = case.operand(0, "input")
    x.origin, kernel = "one channel", DrawnOperand("window", span)
    lack = 0
    for axis, (n, needed, padding) in enumerate(zip(size, span, case.detail, strict=True)):
        if isinstance(n, int) and n + sum(padding) < needed:
            x.marked[axis] = kernel.marked[axis] = ("deep", "high", "wide")[axis - len(size)]
            lack = max(lack, -(-(needed - n) // 2))
    fixes = [Fix("a smaller kernel, or fewer layers that shrink the input before this one.")]
    if lack and "conv" in case.call:
        fixes.insert(0, Fix(f"`padding={lack}` or more."))
    return error("The window must fit inside the padded input.", [x, kernel], "<", fixes)


def features(case: Case) -> Mistake:
    x, layer = case.operand(0, "input"), _layer(case, case.shapes[1], "weight")
    layer.marked = dict.fromkeys(range(len(layer.shape)), "features")
    fixes = [Fix("an input of shape `(batch, channels, …)`.")]
    if len(x.shape) > 1 and len(layer.shape) == 1:
        x.marked[1] = "channels"
        fixes = [_rebuild(case, "features", layer.shape[0], x.shape[1])]
    return error(f"Axis 1 of `{x.name}` must match the layer's features.", [x, layer], "and", fixes)


def ending(case: Case) -> Mistake:
    x, layer = case.operand(0, "input"), _layer(case, case.shapes[1], "weight")
    mark_from_right([x, layer], free=None)
    fixes = [Fix("a weight and a bias that are both shaped like the last axes of the input.")]
    if x.marked and len(layer.shape) == 1:
        fixes = [_rebuild(case, "features", layer.shape[0], x.shape[-1])]
    mistake = error(f"The shape of `{x.name}` must end with the layer's.", [x, layer], "and", fixes)
    mistake.aligned = True
    return mistake


def _mark_from_left(a: DrawnOperand, b: DrawnOperand) -> None:
    for x, other in ((a, b), (b, a)):
        x.upright = True
        for axis, size in enumerate(x.shape):
            if other.shape[axis : axis + 1] != (size,):
                x.marked[axis] = ""


def _same_samples(a: DrawnOperand, b: DrawnOperand) -> list[Fix]:
    if not (a.shape and b.shape) or a.shape[0] == b.shape[0]:
        return []
    a.marked[0] = b.marked[0] = "samples"
    return [Fix(f"taking `{a.name}` and `{b.name}` from the same samples.")]


def loss(case: Case) -> Mistake:
    guess, target = operands = [case.operand(0, "prediction"), case.operand(1, "target")]
    _mark_from_left(guess, target)
    fixes = []
    if guess.shape == (*target.shape, 1):
        suffix = "[:, None]" if len(target.shape) == 1 else "[..., None]"
        fixes.append(Fix(f"making `{target.name}` a column:", case.suffixed(1, suffix)))
    elif target.shape == (*guess.shape, 1):
        suffix = "[:, 0]" if len(guess.shape) == 1 else "[..., 0]"
        fixes.append(Fix(f"dropping the last axis of `{target.name}`:", case.suffixed(1, suffix)))
    elif len(guess.shape) == 2 and guess.shape == target.shape[::-1]:
        fixes.append(Fix(f"transposing `{target.name}`:", case.suffixed(1, ".T")))
    elif guess.shape[:-1] == target.shape:
        fixes.append(Fix(f"`nn.cross_entropy`, if `{target.name}` holds class numbers."))
        fixes.append(Fix("giving the model one output, and making the target a column."))
    elif guess.shape and guess.shape[:-1] == target.shape[:-1] and len(target.shape) > 1:
        fixes.append(Fix(f"giving the model {numbers.count(target.shape[-1], 'output')}."))
    fixes = fixes or _same_samples(guess, target)
    fixes = fixes or [Fix(f"a target of shape `{numbers.shape(guess.shape)}`.")]
    return error(f"`{case.call}` needs equal shapes: it does not broadcast.", operands, "≠", fixes)


def classes(case: Case) -> Mistake:
    scores, target = operands = [case.operand(0, "scores"), case.operand(1, "target")]
    _mark_from_left(scores, target)
    last, fixes = len(scores.shape) - 1, []
    if len(target.shape) <= last:
        scores.marked.pop(last, None)  # class numbers have no such axis
    if scores.shape and target.shape == (*scores.shape[:-1], 1):
        del scores.marked[last]
        code = case.suffixed(1, "[:, 0]" if last == 1 else "[..., 0]")
        fixes.append(Fix(f"dropping the last axis of `{target.name}`:", code))
    elif last == 1 and target.shape == scores.shape[1:]:
        fixes.append(Fix("putting the classes last:", case.suffixed(0, ".T")))
    elif last > 1 and target.shape == (scores.shape[0], *scores.shape[2:]):
        order = ", ".join(map(str, (0, *range(2, last + 1), 1)))
        fixes.append(Fix("putting the classes last:", case.suffixed(0, f".transpose({order})")))
    elif last > 0 and scores.shape[:-1] == target.shape[:-1]:
        scores.marked[last] = target.marked[last] = "classes"
        fixes.append(Fix(f"giving the model {target.shape[-1]} outputs, one for each class."))
    elif last > 1 and target.shape == scores.shape[:1]:
        fixes.append(
            Fix("one row of scores for each sample: flatten or pool before the last layer.")
        )
    fixes = fixes or _same_samples(scores, target)
    fixes = fixes or [Fix("scores of shape `(batch, classes)` and a target of shape `(batch,)`.")]
    rule = "Each row of scores needs one class number, or one one-hot row."
    return error(rule, operands, "and", fixes)


def softmax(case: Case) -> Mistake:
    """A softmax across the samples fed a classification loss."""
    axis, loss_name = case.detail
    x = case.operand(0, "scores")
    x.marked[axis] = "samples" if axis == 0 else ""
    x.origin = f"`{case.call}` runs along the red axis"
    code = case.with_axis(-1, f"was {axis}") if case.call in _function(case) else None
    layer = "LogSoftmax" if case.call == "log_softmax" else "Softmax"
    code = code or case.constructed(layer, axis, -1)
    fixes = [Fix("the last axis, which has the classes:", code)]
    if loss_name == "cross_entropy":
        fixes.append(Fix("no softmax at all: `cross_entropy` takes raw scores."))
    rule = f"This softmax mixes the samples, and then feeds `{loss_name}`."
    return Mistake("ShapeWarning", rule, [x], [], fixes)
