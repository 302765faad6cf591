"""A clash of shapes matched with the user's code, and the helpers that the rules share."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nbtensor.core.tensor import Tensor
from nbtensor.display import numbers
from nbtensor.display.card import subject_of
from nbtensor.display.mistakes.code import CodeLocation, called, label
from nbtensor.display.mistakes.parts import DrawnOperand, Fix, Mistake, Quote
from nbtensor.graph.dtypes import float32
from nbtensor.graph.errors import ShapeError, ShapeMismatch
from nbtensor.graph.op import Op, Spec
from nbtensor.graph.sizes import Shape
from nbtensor.nn.module import Module
from nbtensor.ops import arithmetic

_SIGNS = {
    ast.Add: "+", ast.Sub: "−", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%",
    ast.Pow: "**", ast.MatMult: "@", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
}  # fmt: skip


@dataclass
class RunningLayer:
    """The built-in layer that was running."""

    module: Module
    path: str  # how the user would reach it, such as `model[2]`
    input: object
    before: Module | None  # in a Sequential, the layer that made the input
    direct: bool  # the input is what the user's line passed


class Case:
    def __init__(
        self,
        mismatch: ShapeMismatch,
        location: CodeLocation | None,
        layer: RunningLayer | None,
        direct: bool,
    ) -> None:
        """`direct` says that the operands are those that the user's line passed."""
        self.call, self.shapes, self.detail = mismatch.call, mismatch.shapes, mismatch.detail
        self.location, self.layer = location, layer
        self.node = location.node if location and direct else None
        self._written = self._match() if self.node else []

    @property
    def sign(self) -> str:
        """The operator as the user wrote it, or else a word."""
        operator = getattr(self.node, "op", None) or getattr(self.node, "ops", [None])[0]
        return _SIGNS.get(type(operator), "and")

    def expression(self, place: int) -> ast.expr | None:
        return self._written[place] if place < len(self._written) else None

    def operand(self, place: int, role: str, shape: Shape | None = None) -> DrawnOperand:
        """An operand under the user's name for it, or else under `role`."""
        node = self.expression(place)
        name = (label(node) if node else "") or role
        return DrawnOperand(
            name, self.shapes[place] if shape is None else shape, self._origin(place)
        )

    def suffixed(self, place: int, suffix: str, gives: Shape | None = None) -> Quote:
        """The user's line with `suffix` on an operand; a bare example if that is not on it."""
        node, comment = self.expression(place), ""
        if gives is not None:
            comment = f"gives {numbers.shape(gives)}"
        is_target = node is not None and isinstance(getattr(node, "ctx", None), ast.Store)
        if self.location is None or node is None or is_target:
            return Quote("", None, "xy"[place > 0], suffix, "", comment)
        if suffix == ".T" and isinstance(node, ast.Attribute) and node.attr == "T":
            script = self.location.script
            return script.replaced(node, script.written(node).removesuffix(".T"), comment)
        return self.location.script.suffixed(node, suffix, comment)

    def replaced(self, node: Any, new: str, comment: str = "") -> Quote | None:
        return self.location.script.replaced(node, new, comment) if self.location and node else None

    def resized(self, place: int, axis: int, size: object) -> Quote | None:
        """The line that made an operand, with another size, if it spells the shape out."""
        found = self.location.definition(self.expression(place)) if self.location else None
        if found is None and self.location and isinstance(self.expression(place), ast.Call):
            found = self.location.script, self._written[place]  # type: ignore[assignment]
        if found is None:
            return None
        shape = self.shapes[place]
        for node in ast.walk(found[1]):
            if isinstance(node, ast.Call) and called(node) not in ("tensor", "array", "asarray"):
                arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
                lists = [x.elts for x in arguments if isinstance(x, ast.Tuple | ast.List)]
                for sizes in (*lists, node.args):
                    if tuple(map(self._number, sizes)) == shape:
                        return found[0].replaced(sizes[axis], str(size), f"was {shape[axis]}")
        return None

    def rebuilt(self, old: object, new: object, *others: object) -> Quote | None:
        """The line that built the running layer, if there is one, with another first setting."""
        if self.layer is None:
            return None
        return self.constructed(type(self.layer.module).__name__, old, new, *others)

    def constructed(self, kind: str, old: object, new: object, *others: object) -> Quote:
        """The line that has `kind(old, *others)`, with `new` in place of `old`."""
        for script in self.location.scripts() if self.location else ():
            calls: list[Any] = [
                node
                for node in (ast.walk(script.tree) if kind in script.text else ())
                if called(node) == kind and self._fits(node, (old, *others))
            ]
            if len(calls) == 1:
                return script.replaced(_settings(calls[0])[0], str(new), f"was {old}")
            if calls:  # any of them could be the one
                break
        rest = "".join(f", {other}" for other in others) + (", …" if "Conv" in kind else "")
        return Quote("", None, f"nn.{kind}(", str(new), f"{rest})", f"was {old}")

    def setting(self, *names: str, position: int) -> ast.expr | None:
        """An argument of the user's call, by one of its names or else by its position."""
        if not isinstance(self.node, ast.Call):
            return None
        named = [keyword.value for keyword in self.node.keywords if keyword.arg in names]
        return next(iter(named or self.node.args[position:]), None)

    def with_axis(self, axis: int, comment: str = "") -> Quote | None:
        """The user's call of a function of one array or list, along another axis."""
        if self.location is None or not isinstance(self.node, ast.Call) or self.layer:
            return None
        is_method = self.expression(0) is getattr(self.node.func, "value", ...)
        if given := self.setting("axis", "dim", position=0 if is_method else 1):
            return self.replaced(given, str(axis), comment)
        if not self.node.args:
            return None
        end = self.location.script.span(self.node)[1] - 1
        comma = "" if self.location.script.text[:end].rstrip().endswith(",") else ", "
        return self.location.script.quote(end, end, f"{comma}axis={axis}", comment)

    def _fits(self, call: Any, settings: Sequence[object]) -> bool:
        given = [self._number(node) for node in _settings(call)]
        return given[: len(settings)] == list(settings)

    def _number(self, node: ast.expr) -> int | None:
        """The value of `3`, `-1`, `width` or `16 * 5 * 5`."""
        match node:
            case ast.Constant(value=int(value)):
                return value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(value))):
                return -value
            case ast.BinOp(op=ast.Mult(), left=left, right=right):
                a, b = self._number(left), self._number(right)
                return None if a is None or b is None else a * b
        held = self.location.value(node) if self.location else None
        return held if type(held) is int else None

    def _match(self) -> list[ast.expr | None]:
        """The expression of each operand. One whose value has another shape is not it."""
        assert self.location is not None
        written = operand_expressions(self.location, self.node)
        if self.layer is not None and isinstance(self.node, ast.Call):
            given = shape_of(self.layer.input)
            return [x for x in written[:1] if shape_of(self.location.value(x)) in (None, given)]
        known = [shape_of(self.location.value(node)) for node in written]
        pairs = list(zip(known, self.shapes, strict=False))
        shapes = list(self.shapes)
        if len(shapes) == 2 and known == shapes[::-1] and known != shapes:
            return [*written[::-1]]  # Python turned a < b into b > a
        if self.call in ("conv2d", "conv_transpose2d", "max_pool2d", "avg_pool2d"):
            return [*written[:1]]  # the op sees other shapes than its caller passed
        if any(mine not in (None, theirs) for mine, theirs in pairs):
            return []
        return [*written[: len(self.shapes)]]

    def _origin(self, place: int) -> str:
        node = self.expression(place)
        value = self.location.value(node) if self.location else None
        if self.layer is not None and place == 0:
            value = self.layer.input
            if self.layer.before is not None:
                return f"from `{type(self.layer.before).__name__}`"
        found = self.location.definition(node) if self.location else None
        if isinstance(value, Tensor) and value._storage.node is not None:
            made = value._node()
            if made.inputs and made.op.name != "variable":
                name = called(found[1]) if found and made.op.is_view else ""
                return f"from `{name or made.op}` of `{numbers.shape(made.inputs[0].shape)}`"
        if found is None or self.location is None:
            return ""
        script, line = found[0], found[1].lineno
        return (
            f"from line {line}" if script is self.location.script else f"from {script.place(line)}"
        )


def operand_expressions(location: CodeLocation, node: ast.AST | None) -> list[ast.expr]:
    """What an operation works on, in the order in which an op takes it."""
    match node:
        case ast.BinOp(left=left, right=right) | ast.Compare(left=left, comparators=[right]):
            return [left, right]
        case ast.AugAssign(target=target, value=value):
            return [target, value]
        case ast.Subscript(ctx=ast.Store()):
            for statement in ast.walk(location.script.tree):
                if isinstance(statement, ast.Assign) and node in statement.targets:
                    return [node, statement.value]
        case ast.Attribute(value=owner):
            return [owner]
        case ast.Call(func=function, args=arguments):
            if any(isinstance(argument, ast.Starred) for argument in arguments):
                return []
            if called(node) in ("concat", "concatenate", "stack", "hstack", "vstack"):
                parts = getattr(next(iter(arguments), None), "elts", [])
                return [] if any(isinstance(part, ast.Starred) for part in parts) else parts
            if isinstance(function, ast.Attribute) and "softmax" not in function.attr:
                held = location.value(function.value)
                if held is None or shape_of(held) is not None:
                    return [function.value, *arguments]
            return arguments
    return []


def shape_of(value: object) -> Shape | None:
    """The shape of an array of any library; None for anything else."""
    subject = subject_of(value)
    return None if subject is None else tuple(subject.shape)


def _settings(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def result(op: Op, shapes: Sequence[Shape], **attrs: object) -> Shape | None:
    """The shape that `op` would give, or None if it would refuse."""
    try:
        spec = op.infer(*(Spec(shape, float32) for shape in shapes), **attrs)
    except ShapeError:
        return None
    return spec.shape if isinstance(spec, Spec) else None


def error(rule: str, operands: list[DrawnOperand], sign: str, fixes: Sequence[Fix]) -> Mistake:
    return Mistake("ShapeError", rule, operands, [sign] * (len(operands) - 1), list(fixes))


def mark_from_right(operands: Sequence[DrawnOperand], *, skip: int = 0, free: object = 1) -> None:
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


def reoriented(case: Case, op: Op, operands: list[DrawnOperand], **attrs: object) -> Iterator[Fix]:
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


def resize(case: Case, place: int, x: DrawnOperand, axis: int, size: object, noun: str = "") -> Fix:
    words = f"giving `{x.name}` " + (f"{size} {noun}" if noun else f"size {size} on axis {axis}")
    code = case.resized(place, axis, size)
    return Fix(words + (":" if code else "."), code)
