"""For each rule about arrays: which axes broke it, and what would fix it.

A fix that names a shape has been put through the op's own rule.
"""

import ast
import math

from nbtensor.display import numbers
from nbtensor.display.mistakes.case import (
    Case,
    error,
    mark_from_right,
    reorientations,
    reoriented,
    resize,
    result,
)
from nbtensor.display.mistakes.code import called
from nbtensor.display.mistakes.parts import DrawnOperand, Fix, Mistake, Quote
from nbtensor.graph.shapes import broadcast
from nbtensor.graph.sizes import Shape
from nbtensor.ops import arithmetic, movement
from nbtensor.ops.matmul import matmul

_MOST_OPERANDS = 4


def _operands(case: Case, *roles: str) -> list[DrawnOperand]:
    roles = roles if len(roles) == len(case.shapes) else ()
    return [case.operand(i, roles[i] if roles else f"array {i}") for i in range(len(case.shapes))]


def broadcasting(case: Case) -> Mistake:
    operands = _operands(case, "left", "right")
    mark_from_right(operands)
    fixes = list(reoriented(case, arithmetic.add, operands)) if len(operands) == 2 else []
    clashing = [place for place, x in enumerate(operands) if x.marked]
    # The operand with fewer axes, such as a bias, is the likelier to be wrong.
    place = min(reversed(clashing), key=lambda place: len(operands[place].shape))
    x = operands[place]
    if len(x.marked) == 1:
        (axis,) = x.marked
        back = axis - len(x.shape)
        sizes = [y.shape[back] for y in operands if len(y.shape) + back in y.marked]
        fixes.append(resize(case, place, x, axis, next(n for n in sizes if n != x.shape[axis])))
    if [len(x.shape) for x in operands] == [2, 2] and case.call == "multiply":
        gives = result(matmul, case.shapes)
        if gives is not None and isinstance(case.node, ast.BinOp) and case.location:
            script = case.location.script
            start = script.text.index("*", script.span(case.node.left)[1])
            code = script.quote(start, start + 1, "@", f"gives {numbers.shape(gives)}")
            fixes.insert(0, Fix("`@`, if you meant a matrix product:", code))
    fixes = fixes or [Fix("reshaping one operand, so that each marked pair is equal or has a 1.")]
    mistake = error("Counted from the right, sizes must be equal or 1.", operands, case.sign, fixes)
    mistake.aligned = True
    return mistake


def product(case: Case) -> Mistake:
    a, b = operands = _operands(case, "left", "right")
    rows = max(len(b.shape) - 2, 0)
    b.upright = True
    a.marked[len(a.shape) - 1], b.marked[rows] = "columns", "rows"
    fixes = list(reoriented(case, matmul, operands))
    if len(a.shape) == 1 and b.shape[rows] == 1 and len(b.shape) > 1:
        gives = result(matmul, [(*a.shape, 1), b.shape])
        fixes.append(Fix(f"making `{a.name}` a column:", case.suffixed(0, "[:, None]", gives)))
    if len(a.shape) > 2 and math.prod(a.shape[1:]) == b.shape[rows]:
        gives = result(matmul, [(a.shape[0], b.shape[rows]), b.shape])
        code = case.suffixed(0, f".reshape(-1, {b.shape[rows]})", gives)
        fixes.append(Fix(f"flattening each sample of `{a.name}`:", code))
    swapped = result(matmul, [b.shape, a.shape])
    if swapped is not None and isinstance(case.node, ast.BinOp):
        new = ast.unparse(ast.BinOp(case.node.right, ast.MatMult(), case.node.left))
        other = case.replaced(case.node, new, f"gives {numbers.shape(swapped)}")
        fixes.append(Fix("the other order:", other))
    fixes.append(resize(case, 1, b, rows, a.shape[-1], "rows"))
    return error(
        f"The columns of `{a.name}` must match the rows of `{b.name}`.", operands, "@", fixes
    )


def stacks(case: Case) -> Mistake:
    operands = _operands(case, "left", "right")
    mark_from_right(operands, skip=2)
    fix = Fix("giving both stacks as many matrices, or one of them a single matrix for all.")
    mistake = error("The axes before the last two must be equal or 1.", operands, "@", [fix])
    mistake.aligned = True
    return mistake


def contraction(case: Case) -> Mistake:
    a, b = operands = _operands(case, "left", "right")
    for i, j in zip(*case.detail, strict=False):
        if a.shape[i] != b.shape[j]:
            a.marked[i] = b.marked[j] = ""
    fixes = list(reoriented(case, matmul, operands)) if case.call == "dot" else []
    fixes.append(Fix("summing over axes of equal size, as many on each side."))
    return error("Axes that are summed against each other must be equal.", operands, "·", fixes)


def _parts(case: Case, free: int | None) -> tuple[list[DrawnOperand], int]:
    """The parts worth drawing, marked where they differ from the first, and the first such."""
    first = case.shapes[0]

    def differences(shape: Shape) -> list[int]:
        if len(shape) != len(first):
            return list(range(len(shape)))
        return [i for i, size in enumerate(shape) if i != free and size != first[i]]

    odd = next(i for i, s in enumerate(case.shapes) if differences(s) or len(s) != len(first))
    places = range(len(case.shapes)) if len(case.shapes) <= _MOST_OPERANDS else (0, odd)
    operands = [case.operand(place, f"part {place}") for place in places]
    for x in operands[1:]:
        x.marked = dict.fromkeys(differences(x.shape), "")
        if len(x.shape) == len(first):
            operands[0].marked |= x.marked
    return operands, odd


def concatenation(case: Case) -> Mistake:
    axis, shapes = case.detail, case.shapes
    operands, odd = _parts(case, axis)
    rule = f"To join along axis {axis}, all other axes must match."
    fixes = []
    if len(ranks := {len(shape) for shape in shapes}) > 1:
        rule = "All parts must have the same number of axes."
        fewest, rank = min(ranks), max(ranks)
        place = next(i for i, shape in enumerate(shapes) if len(shape) == fewest)
        for new in sorted(range(rank), key=lambda new: new != axis):
            grown = [*shapes]
            grown[place] = (*shapes[place][:new], 1, *shapes[place][new:])
            if (gives := result(movement.concat, grown, axis=axis)) is not None:
                code = case.suffixed(place, f"[{':, ' * new}None]", gives)
                name = case.operand(place, f"part {place}").name
                fixes.append(Fix(f"giving `{name}` the axis that it lacks:", code))
                break
        fixes = fixes or [Fix(f"reshaping every part to {rank} axes.")]
        return error(rule, operands, "and", fixes)
    for other in range(len(shapes[0])):
        if (gives := result(movement.concat, shapes, axis=other)) is not None:
            found = case.with_axis(other, f"gives {numbers.shape(gives)}")
            found = found if called(case.node).startswith("concat") else None
            fixes.append(Fix(f"joining along axis {other}{':' if found else '.'}", found))
    if len(shapes) == 2:
        fixes += reoriented(case, movement.concat, operands, axis=axis)
    wrong = next(i for i, n in enumerate(shapes[odd]) if i != axis and n != shapes[0][i])
    fixes.append(resize(case, odd, case.operand(odd, f"part {odd}"), wrong, shapes[0][wrong]))
    return error(rule, operands, "and", fixes)


def stacking(case: Case) -> Mistake:
    operands, _ = _parts(case, None)
    fixes = [Fix("padding or cutting the parts to one shape.")]
    for axis in range(len(case.shapes[0])):
        if (gives := result(movement.concat, case.shapes, axis=axis)) is not None:
            code = None
            if case.location and called(case.node) == "stack" and case.node and case.node.args:
                script = case.location.script
                start = script.span(case.node.func)[1] - len("stack")
                new = f"concat({script.written(case.node.args[0])}, axis={axis})"
                end = script.span(case.node)[1]
                code = script.quote(start, end, new, f"gives {numbers.shape(gives)}")
            fixes.insert(0, Fix(f"`concat` along axis {axis}{':' if code else '.'}", code))
    return error("To stack them, all parts must have one shape.", operands, "and", fixes)


def reshaping(case: Case) -> Mistake:
    old, new = case.shapes
    total, known = math.prod(old), math.prod(size for size in new if size != -1)
    x = case.operand(0, "array")
    x.origin = f"{_count(total)} elements"
    wanted = DrawnOperand("new shape", new, f"{_count(known)} elements")
    wanted.marked = {axis: "" for axis, size in enumerate(new) if size != -1}
    rule = "A reshape keeps the number of elements."
    if -1 in new:
        wanted.origin = f"a multiple of {_count(known)} elements"
        left = total if known == 0 else total // known
        wanted.drawn = tuple(left if size == -1 else size for size in new)
    if new.count(-1) > 1:
        rule, wanted.origin = "Only one size can be left open as `-1`.", ""
        wanted.marked = {axis: "" for axis, size in enumerate(new) if size == -1}

    options: list[tuple[str, Shape]] = []
    if len(new) == 2 and len(old) > 2 and new[0] in (-1, old[0]):
        options.append(("one row for each sample:", (new[0], math.prod(old[1:]))))
    for axis in range(len(new)) if -1 not in new else ():
        options.append((f"leaving axis {axis} open:", (*new[:axis], -1, *new[axis + 1 :])))
    fixes = []
    for words, shape in options:
        rest = math.prod(size for size in shape if size != -1)
        if rest != 0 and total % rest == 0:
            gives = tuple(total // rest if size == -1 else size for size in shape)
            fixes.append(Fix(words, _reshaped(case, shape, f"gives {numbers.shape(gives)}")))
    fixes = fixes or [Fix(f"sizes that multiply to {_count(total)}.")]
    return error(rule, [x, wanted], "→", fixes)


def _reshaped(case: Case, shape: Shape, comment: str) -> Quote:
    sizes = ", ".join(map(str, shape))
    arguments = getattr(case.node, "args", []) if called(case.node) in ("reshape", "view") else []
    given = [node for node in arguments if node is not case.expression(0)]
    if case.location and case.expression(0) and given:
        script = case.location.script
        is_method = len(given) == len(arguments)
        start, end = script.span(given[0])[0], script.span(given[-1])[1]
        return script.quote(start, end, sizes if is_method else numbers.shape(shape), comment)
    return Quote("", None, "x.reshape(", sizes, ")", comment)


def _count(size: object) -> str:
    return numbers.count(size) if isinstance(size, int) else str(size)


def writing(case: Case) -> Mistake:
    place, value = operands = _operands(case, "place", "value")
    for back in range(1, len(value.shape) + 1):
        has_axis = back <= len(place.shape)
        if value.shape[-back] not in (1, place.shape[-back] if has_axis else 1):
            value.marked[len(value.shape) - back] = ""
            if has_axis:
                place.marked[len(place.shape) - back] = ""
    changes = list(reorientations(value.shape, place.shape))
    if math.prod(value.shape) == math.prod(place.shape) and not changes:
        changes.append(
            ("reshaping {}:", f".reshape({', '.join(map(str, place.shape))})", place.shape)
        )
    if value.shape[-1:] == (1,) and len(value.shape) == 2:
        changes = [("making {} a vector:", "[:, 0]", value.shape[:1]), *changes[1:]]
    fixes = [
        Fix(words.format(f"`{value.name}`"), case.suffixed(1, suffix))
        for words, suffix, shape in changes
        if result(arithmetic.add, [place.shape, shape]) == place.shape
    ]
    fixes = fixes or [Fix(f"a value of shape `{numbers.shape(place.shape)}`.")]
    mistake = error("The value must broadcast to the place that it fills.", operands, "=", fixes)
    mistake.aligned = True
    return mistake


def missing_axis(case: Case) -> Mistake:
    x = case.operand(0, "array")
    rank = len(x.shape)
    fixes = [Fix("leaving the axis out: a scalar has none.")]
    if rank:
        given = case.setting(
            "axis", "dim", position=max(len(getattr(case.node, "args", ())) - 1, 0)
        )
        is_it = given is not None and ast.unparse(given) == str(case.detail)
        code = case.replaced(given, "-1") if is_it else None
        words = f"an axis from {-rank} to {rank - 1}, such as the last{':' if code else '.'}"
        fixes = [Fix(words, code)]
    has = f"{rank} ax{'i' if rank == 1 else 'e'}s"
    return error(f"`{x.name}` has {has}, so there is no axis {case.detail}.", [x], "", fixes)


def square(case: Case) -> Mistake:
    """A column met a vector, and made a matrix."""
    operands = _operands(case, "left", "right")
    place = next(i for i, x in enumerate(operands) if len(x.shape) == 1)
    vector = operands[place]
    (n,) = vector.shape
    for x in operands:
        x.marked = {0: ""} if x.shape else {}
    fixes = [
        Fix("pairing each sample with its own:", case.suffixed(place, "[:, None]", (n, 1))),
        Fix("saying that you mean all pairs:", case.suffixed(place, "[None]", (n, n))),
    ]
    out = DrawnOperand("result", broadcast(case.call, *case.shapes), marked={1: ""})
    signs = [case.sign] * (len(operands) - 1) + ["→"]
    rule = "This pairs every sample with every other."
    return Mistake("ShapeWarning", rule, [*operands, out], signs, fixes)
