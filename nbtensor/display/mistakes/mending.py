"""What the rules share: marking the axes that clash, and trying out ways to mend them."""

import ast
from collections.abc import Iterator, Sequence

from nbtensor.display.mistakes.case import Case
from nbtensor.display.mistakes.parts import Fix, Mistake, Operand
from nbtensor.graph.dtypes import float32
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.op import Op, Spec
from nbtensor.graph.sizes import Shape
from nbtensor.ops import arithmetic


def result(op: Op, shapes: Sequence[Shape], **attrs: object) -> Shape | None:
    """The shape that `op` would give, or None if it would refuse."""
    try:
        spec = op.infer(*(Spec(shape, float32) for shape in shapes), **attrs)
    except ShapeError:
        return None
    return spec.shape if isinstance(spec, Spec) else None


def error(rule: str, operands: list[Operand], sign: str, fixes: Sequence[Fix]) -> Mistake:
    return Mistake("ShapeError", rule, operands, [sign] * (len(operands) - 1), list(fixes))


def mark_from_right(operands: Sequence[Operand], *, skip: int = 0, free: object = 1) -> None:
    """Mark the axes that differ, paired from the right. A size of `free` goes with any."""
    for back in range(skip + 1, max(len(x.shape) for x in operands) + 1):
        present = [x for x in operands if len(x.shape) >= back and x.shape[-back] != free]
        if len({x.shape[-back] for x in present}) > 1:
            for x in present:
                x.marked[len(x.shape) - back] = ""


def reorientations(shape: Shape, other: Shape) -> Iterator[tuple[str, str, Shape]]:
    """Ways to line an array up with `other`: the words, the suffix and the new shape."""
    if len(shape) == 2:
        yield "transposing {}:", ".T", shape[::-1]
    if len(shape) > 2:
        yield "swapping the last two axes of {}:", ".mT", (*shape[:-2], shape[-1], shape[-2])
    for start in range(len(other) - len(shape)):
        if shape and other[start : start + len(shape)] == shape:
            ones = len(other) - start - len(shape)
            index = ", ".join([":"] * len(shape) + ["None"] * ones)
            words = (
                f"lining {{}} up with axis {start}, by adding {'axes' if ones > 1 else 'an axis'}"
            )
            if len(other) == 2:
                words = "making {} a column, with one value for each row"
            yield words + ":", f"[{index}]", (*shape, *[1] * ones)


def reoriented(case: Case, op: Op, operands: list[Operand], **attrs: object) -> Iterator[Fix]:
    """Each change to one of two operands that `op` accepts. The right one is tried first."""
    for place in (1,) if isinstance(case.node, ast.AugAssign) else (1, 0):
        x, other = operands[place], operands[1 - place]
        for words, suffix, shape in reorientations(x.shape, other.shape):
            shapes = [other.shape, shape] if place else [shape, other.shape]
            gives = result(op, shapes, **attrs)
            grows = op is arithmetic.add and gives not in shapes  # that would hide the mistake
            if gives is not None and not grows and (op is arithmetic.add or suffix[0] == "."):
                side = ("the left ", "the right ")[place] if x.name == other.name else ""
                yield Fix(words.format(f"{side}`{x.name}`"), case.suffixed(place, suffix, gives))


def resize(case: Case, place: int, x: Operand, axis: int, size: object, noun: str = "") -> Fix:
    words = f"giving `{x.name}` " + (f"{size} {noun}" if noun else f"size {size} on axis {axis}")
    code = case.resized(place, axis, size)
    return Fix(words + (":" if code else "."), code)
