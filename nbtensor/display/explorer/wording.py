"""Ops in everyday words and signs."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbtensor.display import numbers
from nbtensor.display.explorer.items import Item
from nbtensor.graph.op import Kind

_UNSAID = ("part", "eps", "carries", "scanned", "length")  # of the settings
PLUMBING = {"add", "copy", "index", "output", "reshape", "transpose"}  # these say little of a group
PLUMBING |= {"carry", "row", "last", "stack", "choose"}  # the borders of a body

_LONGEST_NAME = 40
_LONGEST_MENTION = 14
_RAISED = str.maketrans("0123456789−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻")
# 5x⁴ needs no sign. 3swish(t) and 3rate would read as one word, and 5e as the start of 5e3.
_LONE_LETTER = re.compile(r"[^\W\d_e](?![0-9_.(])")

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
_RESULTS = {"add": "sum", "subtract": "difference", "multiply": "product", "divide": "quotient"}
_WORDS = {"negative": "negate", "variable": "attach_grad", "pick": "output", "put": "write"}


def tidy(text: str) -> str:
    """A user's text as one short line that HTML, XML and DOT can all hold."""
    if len(text) > _LONGEST_NAME:
        text = f"{text[: _LONGEST_NAME // 2]}…{text[1 - _LONGEST_NAME // 2 :]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def name(item: Item) -> str:
    """What the user calls `item`, if anything."""
    return tidy(item.name.text) if item.name else ""


def word(item: Item) -> str:
    return tidy(_WORDS.get(item.op, item.op))


def title(item: Item) -> str:
    """`× 5`, `x⁴`, `[0, :]`, `relu`: the op with any plain numbers that it was given."""
    inputs = item.inputs
    if item.op in _SIGNS and len(inputs) == 2:
        return _infix_title(item.op, inputs[0], inputs[1])
    if item.op == "index" and item.rule:
        source = name(inputs[0])
        return ("" if "." in source else source) + key_text(item.attrs["key"])
    if item.declared == "update":
        return f"update {name(inputs[0])}"
    if item.op == "pick" and item.rule:
        return f"output {item.attrs['part']}"
    if item.op == "put" and item.rule:
        return f"{key_text(item.attrs['key'])} = {inputs[1].literal}".rstrip()
    if any(n.literal for n in inputs):
        return tidy(f"{word(item)}({', '.join(n.literal or '·' for n in inputs)})")
    return word(item)


def settings(item: Item) -> list[str]:
    """The settings that the shapes on the links do not give away."""
    found = []
    for setting, value in item.attrs.items():
        if setting == "axes" and item.kind is Kind.REDUCTION:
            if len(value) < len(item.inputs[0].shape):
                found.append(f"axis={value[0] if len(value) == 1 else value}")
        elif type(value) in (int, float) and setting not in _UNSAID:
            found.append(f"{setting}={value:g}")
        elif setting == "dtype" and item.op == "astype":
            found.append(str(value))
    return found


def order_is_unclear(item: Item) -> bool:
    """Whether the links into `item` must say which operand each one is."""
    inputs = item.inputs
    if len(set(inputs)) < 2 or item.op in _ANY_ORDER:
        return False
    if item.op == "matmul":
        return inputs[0].shape == inputs[1].shape
    if item.op in _SIGNS:
        return not any(n.literal for n in inputs) and not all(n.name for n in inputs)
    return item.op == "where" and sum(not n.literal for n in inputs) == 3


def key_text(key: Sequence[Any]) -> str:
    def part(entry: Any) -> str:
        if not isinstance(entry, slice):
            return str(entry)
        ends = ":".join("" if end is None else str(end) for end in (entry.start, entry.stop))
        return ends if entry.step in (None, 1) else f"{ends}:{entry.step}"

    parts = list(map(part, key))
    while len(parts) > 1 and parts[-1] == ":":
        parts.pop()
    return tidy(f"[{', '.join(parts)}]")


def _infix_title(op: str, left: Item, right: Item) -> str:
    sign = _SIGNS[op][0]
    if op == "matmul":
        return op
    if op == "power" and right.literal:
        return (name(left) or "(·)") + exponent(right.literal)
    if right.literal:
        return f"{sign} {right.literal}"
    if left.literal:
        return f"{sign} {left.literal}" if op in _ANY_ORDER else f"{left.literal} {sign} ·"
    if left is right:
        return f"{name(left) or '·'} {sign} {name(left) or '·'}"
    if op not in _ANY_ORDER and left.name and right.name:
        return f"{name(left)} {sign} {name(right)}"
    return sign


def exponent(text: str) -> str:
    return text.translate(_RAISED) if text.lstrip(numbers.MINUS).isdigit() else f"^{text}"


class _Formula(NamedTuple):
    text: str
    binds: int = _ATOM

    def within(self, binds: int) -> str:
        return self.text if self.binds >= binds else f"({self.text})"


def term(item: Item, longest: int, *, expand: bool = False) -> str:
    """`item` as a formula in what has names; nothing if that is not short and exact.

    With `expand` only the names of leaves count.
    """
    found = _term(item, longest, expand)
    return found.text if found else ""


def mention(item: Item) -> str:
    """A few letters by which to refer to `item`."""
    if item.literal:
        return item.literal
    # A variable that a loop assigns to holds only the last turn's value.
    own = name(item) or (name(next(reversed(item.part.items.values()))) if item.inputs else "")
    short = own.rpartition(".")[2] if len(own) > _LONGEST_MENTION else own
    return short or term(item, _LONGEST_MENTION) or _RESULTS.get(item.op) or word(item)


def enclosed(item: Item) -> str:
    """A mention that can follow a sign such as ∂."""
    text = mention(item)
    return text if text.replace(".", "_").isidentifier() else f"({text})"


def base(item: Item) -> str:
    """A mention that can be raised to a power: `x`, `sin(x)`, `(2x)`."""
    text, found = mention(item), _term(item, _LONGEST_MENTION, False)
    is_loose = found is not None and found.text == text and found.binds < _ATOM
    return f"({text})" if is_loose or " " in text else text


def described(item: Item) -> str:
    """`x = 2`, or `h (32, 16) from −1 to 1`."""
    if item.literal:
        return item.literal
    words = f"{mention(item)} {numbers.shape(item.shape)}"
    if item.value is None or not item.size or item.dtype.kind == "c":
        return words
    if item.size == 1 and item.value.array is not None:
        return f"{mention(item)} = {numbers.number(item.value.array.item())}"
    found = item.value.statistics
    if not found.finite:
        return words
    return f"{words} from {numbers.number(found.low)} to {numbers.number(found.high)}"


def _term(item: Item, room: int, expand: bool) -> _Formula | None:
    if item.literal:
        return _Formula(item.literal, _SUM if item.literal.startswith(numbers.MINUS) else _ATOM)
    if item.declared == "update":
        return None
    if not item.inputs or (item.name and not expand):
        return _Formula(name(item)) if item.name else None
    parts, left = [], room - 1  # each level takes a letter at least, which bounds the depth
    for source in item.inputs:
        part = _term(source, left, expand) if left > 0 else None
        if part is None:
            return None
        parts.append(part)
        left -= len(part.text)
    found = _combine(item, parts)
    return found if found and len(found.text) <= room else None


def _combine(item: Item, parts: list[_Formula]) -> _Formula | None:
    op = item.op
    if item.rule is None:  # a user's function, or a call that failed
        return _Formula(f"{word(item)}({', '.join(part.text for part in parts)})")
    if op == "negative":
        floors = " // " in parts[0].text or " % " in parts[0].text  # −a // b is not −(a // b)
        return _Formula(numbers.MINUS + parts[0].within(_POWER if floors else _PRODUCT), _SUM)
    if op == "index":
        return _Formula(parts[0].within(_ATOM) + key_text(item.attrs["key"]))
    if op not in _SIGNS:
        if item.kind not in (Kind.ELEMENTWISE, Kind.REDUCTION):
            return None
        return _Formula(f"{op}({', '.join([part.text for part in parts] + settings(item))})")
    (sign, binds), (left, right) = _SIGNS[op], parts
    if op == "power":
        raised = exponent(right.text if item.inputs[1].literal else right.within(_ATOM))
        return _Formula(left.within(_ATOM) + raised, _POWER)
    first, second = left.within(max(binds, _SUM)), right.within(binds + 1)
    is_plain = item.inputs[0].literal and "e" not in first
    if op == "multiply" and is_plain and _LONE_LETTER.match(second) and not second[1:2].isalpha():
        return _Formula(first + second, _PRODUCT)
    return _Formula(f"{first} {sign} {second}", binds)
