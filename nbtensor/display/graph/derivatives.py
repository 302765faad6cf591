"""The local derivative of one op by one input: the middle term of the chain rule."""

from typing import Any, NamedTuple

import numpy as np

from nbtensor.display import numbers
from nbtensor.display.graph import wording
from nbtensor.display.graph.items import Item
from nbtensor.display.graph.quantities import Quantity
from nbtensor.graph.op import Kind
from nbtensor.ops.reductions import sum_to

_FORMULAS = {
    "add": ("1", "1"),
    "subtract": ("1", "−1"),
    "multiply": ("{b}", "{a}"),
    "divide": ("1 ÷ {b}", "−{a} ÷ {base}²"),
    "negative": ("−1",),
    "exp": ("exp({A})",),
    "log": ("1 ÷ {a}",),
    "sqrt": ("1 ÷ 2√{a}",),
    "sin": ("cos({A})",),
    "cos": ("−sin({A})",),
    "tanh": ("1 − tanh²",),
    "sigmoid": ("σ(1 − σ)",),
    "relu": ("{a} > 0",),
    "abs": ("sign({A})",),
    "sum": ("1",),
    "mean": ("1 ÷ n",),
}


class Local(NamedTuple):
    """`sign` joins it to the upstream gradient, in front of which it stands if it `leads`."""

    caption: str
    numbers: Quantity | None = None
    words: str = ""  # in place of numbers
    sign: str = "×"
    leads: bool = False
    remark: str = ""


def local_derivative(item: Item, positions: list[int], contribution: Quantity | None) -> Local:
    """Of `item` by the input that is at all of `positions`."""
    source, position = item.inputs[positions[0]], positions[0]
    if len(positions) == 1 and (found := _of_product(item, position)):
        return found
    caption = " + ".join(_formula(item, at) for at in positions) if len(positions) < 3 else ""
    with np.errstate(all="ignore"):
        slopes = _slopes(item, positions)
        if slopes is not None and _explains(item, slopes, source, contribution):
            spread = slopes.size > source.size
            remark = f"summed to {numbers.shape(source.shape)}" if spread else ""
            return Local(caption, Quantity(slopes), remark=remark)
    if item.op in ("sum", "mean") and item.size:
        slope = 1 if item.op == "sum" else item.size / max(1, source.size)
        return Local(caption, Quantity(np.array(float(slope))), remark="spread over the input")
    if item.kind is Kind.MOVEMENT and item.rule and item.op != "put":
        return Local("", Quantity(np.array(1.0)), remark="each element goes back to its place")
    return jacobian(item, source, contribution)


def jacobian(result: Item, source: Item, contribution: Quantity | None) -> Local:
    """What is left to say if no rule is known, as for a folded group."""
    upstream = result.gradient.array if result.gradient and result.size == 1 else None
    if upstream is not None and contribution and contribution.array is not None and upstream.item():
        with np.errstate(all="ignore"):
            return Local("", Quantity(np.asarray(contribution.array / upstream.item())))
    size = f"{result.size:,} × {source.size:,}" if result.size and source.size else ""
    return Local(size, words="Jacobian", sign="·")


def _of_product(item: Item, position: int) -> Local | None:
    if item.op not in ("matmul", "linear") or item.size == 1:
        return None
    if position == 2:
        return Local("1", Quantity(np.array(1.0)), remark="summed over the rows")
    other = item.inputs[1 - position]
    name, value, shape = wording.mention(other), other.value, other.shape
    sign, remark = "@", ""
    if len(shape) == len(item.shape) == 1:
        sign, remark = "⊗", "an outer product"
    elif item.op == "matmul" and len(shape) > 1:
        name, shape = f"{name}ᵀ", (*shape[:-2], shape[-1], shape[-2])
        if value and value.array is not None:
            value = Quantity(value.array.swapaxes(-1, -2))
    elif position == 1:
        remark = "with the upstream gradient transposed"
    leads = item.op == "matmul" and position == 1
    return Local(name, value, "" if value else numbers.shape(shape), sign, leads, remark)


def _formula(item: Item, position: int) -> str:
    bare = [wording.mention(source) for source in (*item.inputs[:2], item.inputs[0])]
    a, b = (f"({text})" if " " in text else text for text in bare[:2])
    if item.op == "power" and item.inputs[1].literal and item.inputs[1].value:
        lower = float(np.asarray(item.inputs[1].value.array)) - 1
        raised = wording.exponent(f"{lower:.6g}".replace("-", numbers.MINUS))
        a = a if lower == 1 else wording.base(item.inputs[0])
        return b + ("" if lower == 0 else (a if a.isalpha() else f"·{a}") + raised * (lower != 1))
    formulas = _FORMULAS.get(item.op, ()) if item.rule else ()
    if not formulas:
        return ""
    return formulas[position].format(a=a, b=b, A=bare[0], base=wording.base(item.inputs[position]))


def _slopes(item: Item, positions: list[int]) -> Any:
    """The op's own rule, applied to a gradient of ones."""
    if item.rule is None or item.several or not (item.kind is Kind.ELEMENTWISE or item.size == 1):
        return None
    known = [
        x.value.array if x.value and x.value.array is not None else x for x in (item, *item.inputs)
    ]
    try:
        shares = item.rule.vjps(positions, [np.ones(item.shape, item.dtype), *known], item.attrs)
        return np.asarray(sum(shares[1:], shares[0]), dtype=item.dtype)
    except Exception:  # a value was freed, or the rule reads an input that the picture leaves out
        return None


def _explains(item: Item, slopes: Any, source: Item, contribution: Quantity | None) -> bool:
    """Whether upstream × slopes really is the contribution. Not every op multiplies like that."""
    upstream = item.gradient.array if item.gradient else None
    if upstream is None or contribution is None or contribution.array is None:
        return slopes.shape == item.shape
    if item.size != 1 and slopes.shape != item.shape:
        return False
    product = np.asarray(slopes * (upstream.item() if item.size == 1 else upstream))
    product = product if product.shape == source.shape else sum_to(product, source.shape)
    if not (np.isfinite(product).all() and np.isfinite(contribution.array).all()):
        return True
    slack = 1e-3 * np.abs(contribution.array).max(initial=0) + np.finfo(item.dtype).tiny
    return bool(np.allclose(product, contribution.array, rtol=1e-2, atol=slack))
