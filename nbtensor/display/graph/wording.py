"""Ops in everyday words and signs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nbtensor.display import numbers
from nbtensor.display.graph.structure import is_leaf, is_literal, operands
from nbtensor.graph.node import Node
from nbtensor.graph.op import Kind

_LONGEST_NAME = 40
_LONGEST_FORMULA = 60
_RAISED = str.maketrans("0123456789−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻")

_COMPARISON, _SUM, _PRODUCT, _POWER, _ATOM = range(5)  # how tightly each binds
_SIGNS = {
    "add": ("+", _SUM),
    "subtract": ("−", _SUM),
    "multiply": ("×", _PRODUCT),
    "divide": ("÷", _PRODUCT),
    "floor_divide": ("//", _PRODUCT),
    "remainder": ("%", _PRODUCT),
    "matmul": ("@", _PRODUCT),
    "power": ("^", _POWER),
    "equal": ("=", _COMPARISON),
    "not_equal": ("≠", _COMPARISON),
    "less": ("<", _COMPARISON),
    "less_equal": ("≤", _COMPARISON),
    "greater": (">", _COMPARISON),
    "greater_equal": ("≥", _COMPARISON),
}
_ANY_ORDER = {"add", "multiply", "equal", "not_equal"}
_WORDS = {"negative": "negate", "variable": "attach_grad", "pick": "output", "put": "write"}


def tidy(name: str) -> str:
    """A user's text as one short line that HTML, XML and DOT can all hold."""
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]}…{name[1 - _LONGEST_NAME // 2 :]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def literal(node: Node) -> str:
    """The number of a scalar constant, as the user would have typed it."""
    value = node.attrs["value"]
    value = value.item() if hasattr(value, "item") else value
    return (f"{value:.6g}" if isinstance(value, float) else str(value)).replace("-", numbers.MINUS)


def word(node: Node) -> str:
    return _WORDS.get(node.op.name, node.op.name)


def title(node: Node, names: Mapping[Node, str]) -> str:
    """`× 5`, `x⁴`, `[0, :]`, `relu`: the op with any plain numbers that it was given."""
    inputs = operands(node)
    if node.op.name in _SIGNS and len(inputs) == 2:
        return _infix_title(node.op.name, inputs[0], inputs[1], names)
    if node.op.name == "index":
        return key_text(node.attrs["key"])
    if node.op.name == "put":
        return f"{key_text(node.attrs['key'])} = {_written(inputs[1], {})}".rstrip()
    if any(map(is_literal, inputs)):
        return tidy(f"{word(node)}({', '.join(_written(n, {}) or '·' for n in inputs)})")
    return word(node)


def settings(node: Node) -> list[str]:
    """The settings that the shapes on the links do not give away."""
    found = []
    for name, value in node.attrs.items():
        if name == "axes" and node.op.kind is Kind.REDUCTION:
            if len(value) < node.inputs[0].ndim:
                found.append(f"axis={value[0] if len(value) == 1 else value}")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            found.append(f"{name}={value:g}")
        elif name == "dtype" and node.op.name == "astype":
            found.append(str(value))
    return found


def order_is_unclear(node: Node, names: Mapping[Node, str]) -> bool:
    """Whether the links into `node` must say which operand each one is."""
    inputs = operands(node)
    if len(set(inputs)) < 2 or node.op.name in _ANY_ORDER:
        return False
    if node.op.name == "matmul":
        return inputs[0].shape == inputs[1].shape
    if node.op.name in _SIGNS:
        return not any(map(is_literal, inputs)) and not all(n in names for n in inputs)
    return node.op.name == "where" and sum(not is_literal(n) for n in inputs) == 3


def key_text(key: Sequence[Any]) -> str:
    def part(item: Any) -> str:
        if not isinstance(item, slice):
            return str(item)
        ends = ":".join("" if end is None else str(end) for end in (item.start, item.stop))
        return ends if item.step in (None, 1) else f"{ends}:{item.step}"

    return tidy(f"[{', '.join(map(part, key))}]")


def _written(node: Node, names: Mapping[Node, str]) -> str:
    return literal(node) if is_literal(node) else names.get(node, "")


def _infix_title(op: str, left: Node, right: Node, names: Mapping[Node, str]) -> str:
    sign = _SIGNS[op][0]
    if op == "matmul":
        return op
    if op == "power" and is_literal(right):
        return names.get(left, "(·)") + _exponent(literal(right))
    if is_literal(right):
        return f"{sign} {literal(right)}"
    if is_literal(left):
        return f"{sign} {literal(left)}" if op in _ANY_ORDER else f"{literal(left)} {sign} ·"
    if left is right:
        return f"{names.get(left, '·')} {sign} {names.get(left, '·')}"
    if op not in _ANY_ORDER and left in names and right in names:
        return f"{names[left]} {sign} {names[right]}"
    return sign


def _exponent(text: str) -> str:
    return text.translate(_RAISED) if text.lstrip(numbers.MINUS).isdigit() else f"^{text}"


class _Term(NamedTuple):
    text: str
    binds: int = _ATOM

    def within(self, binds: int) -> str:
        return self.text if self.binds >= binds else f"({self.text})"


def formula(nodes: Sequence[Node], names: Mapping[Node, str]) -> str:
    """The last of `nodes` as a formula in the leaves; nothing if that is not short and exact."""
    terms: dict[Node, _Term] = {}
    for node in nodes:
        if is_leaf(node):
            term = _Term(names[node]) if node in names else None
        else:
            known = [_number(n) if is_literal(n) else terms.get(n) for n in operands(node)]
            parts = [part for part in known if part]
            term = _combine(node, parts) if len(parts) == len(known) else None
        if term is None or len(term.text) > _LONGEST_FORMULA:
            return ""
        terms[node] = term
    return "" if is_leaf(nodes[-1]) else terms[nodes[-1]].text


def _number(node: Node) -> _Term:
    text = literal(node)
    return _Term(text, _SUM if text.startswith(numbers.MINUS) else _ATOM)


def _combine(node: Node, parts: list[_Term]) -> _Term | None:
    op = node.op.name
    if op == "negative":
        return _Term(numbers.MINUS + parts[0].within(_PRODUCT), _SUM)
    if op == "index":
        return _Term(parts[0].within(_ATOM) + key_text(node.attrs["key"]))
    if op not in _SIGNS:
        if node.op.kind not in (Kind.ELEMENTWISE, Kind.REDUCTION):
            return None
        return _Term(f"{op}({', '.join([part.text for part in parts] + settings(node))})")
    (sign, binds), (left, right) = _SIGNS[op], parts
    if op == "power":
        raised = _exponent(right.text if is_literal(node.inputs[1]) else right.within(_ATOM))
        return _Term(left.within(_ATOM) + raised, _POWER)
    first, second = left.within(max(binds, _SUM)), right.within(binds + 1)
    # 5x⁴ needs no sign, but 5e would read as the start of 5e3.
    if op == "multiply" and is_literal(node.inputs[0]) and second[0].isalpha() and second[0] != "e":
        return _Term(first + second, _PRODUCT)
    return _Term(f"{first} {sign} {second}", binds)
