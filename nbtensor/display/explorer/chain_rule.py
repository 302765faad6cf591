"""The panel that works one step out: upstream gradient × local derivative = contribution.

Its look is in widgets/explorer/style.css.
"""

from typing import Any, NamedTuple

import numpy as np

from nbtensor.display import html, numbers, palette
from nbtensor.display.explorer import wording
from nbtensor.display.explorer.content import amount_text, number_panel
from nbtensor.display.explorer.items import Item, Quantity
from nbtensor.display.explorer.page import source_html
from nbtensor.display.explorer.picture import Picture
from nbtensor.display.explorer.steps import Cursor, PassStep, ViewMode, add_up
from nbtensor.graph.op import Kind
from nbtensor.ops.reductions import sum_to

_MOST_INPUTS = 4
_MOST_PATHS = 5
_MOST_DIGITS = 9
_FREED = "Some numbers here were freed; record(keep=True) keeps them."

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


def step_html(picture: Picture, cursor: Cursor) -> str:
    step, snapshot = cursor.step, picture.snapshot
    if step is None:
        return _opening(picture, cursor.mode)
    item, backward = snapshot.operations[step.stop - 1], cursor.mode is ViewMode.BACKWARD
    title = wording.title(item)
    if step.unit.is_group:
        span = cursor.span(step.unit)
        title = picture.describer.title(step.unit, span)
        if title.isdigit() and span and span.scope and span.scope.kind:  # in a Sequential
            title = f"{wording.tidy(span.scope.kind)} {title}"
    turns = ", ".join(map(str, cursor.turns(step.unit)))
    source = item.site.source if item.site and not step.unit.is_group else None
    head = (
        f"<header><b>{'Back' if backward else 'Forward'} through <samp>{html.escape(title)}</samp>"
        f"{f' at <samp>t = {turns}</samp>' if turns else ''}</b>"
        f"{html.note(source.place) if source else ''}</header>"
    )
    head += (
        source_html(source, palette.GRADIENT if backward else palette.LOSS, 12) if source else ""
    )
    body = _backward(picture, cursor, step) if backward else _forward(picture, step)
    return head + body + (_remark(_FREED) if "nbt-freed" in body else "")


def _opening(picture: Picture, mode: ViewMode) -> str:
    name = wording.name(picture.snapshot.root) or "the result"
    if mode is ViewMode.FORWARD:
        words = "Only the inputs are known. Each step computes one value from those before it."
    elif not picture.passes.backward:
        words = f"No gradient flows back from {name}. Call attach_grad(), then record."
    else:
        words = (
            f"The pass starts at {name}, whose gradient is known. Each step multiplies the "
            "gradient that has arrived by one local derivative, and hands the product back."
        )
    return (
        f"<header><b>{mode.value.title()} pass</b></header><p>{html.escape(words)}</p>"
        + _remark("Press Step, or use the arrow keys.")
    )


def _inputs(picture: Picture, step: PassStep) -> dict[Item, list[tuple[Item, int]]]:
    """What the step reads from outside itself, each with its readers."""
    found: dict[Item, list[tuple[Item, int]]] = {}
    for reader in picture.snapshot.operations[step.start : step.stop]:
        for position, source in enumerate(reader.inputs):
            if source.place < step.start and not (source.literal and step.unit.is_group):
                found.setdefault(source, []).append((reader, position))
    return dict(sorted(found.items(), key=lambda pair: step.unit.is_group and pair[0].is_weight))


def _forward(picture: Picture, step: PassStep) -> str:
    item, inputs = picture.snapshot.operations[step.stop - 1], list(_inputs(picture, step))
    if item is picture.snapshot.culprit and picture.snapshot.error:
        return f"<p>{html.escape(picture.snapshot.error)}</p>"
    tiles = [_value("input", x, "nbt-input") for x in inputs[:_MOST_INPUTS]]
    tiles += [_sign("→"), _value("result", item, "nbt-result")]
    return f'<div class="nbt-sum">{"".join(tiles)}</div>{_more(len(inputs))}'


def _value(label: str, item: Item, kind: str) -> str:
    caption = "" if item.literal else wording.mention(item)
    words = "several" if item.several else "" if item.value else numbers.shape(item.shape)
    return _tile(label, item.value, caption, kind, words)


def _backward(picture: Picture, cursor: Cursor, step: PassStep) -> str:
    item = picture.snapshot.operations[step.stop - 1]
    inputs = {
        source: flowing
        for source, edges in _inputs(picture, step).items()
        if source.flows and (flowing := [edge for edge in edges if edge[0].flows])
    }
    by = f"∂{wording.name(picture.snapshot.root) or 'y'}/∂{wording.enclosed(item)}"
    words = "several" if item.several else ""
    upstream = _tile("upstream", item.gradient, by, "nbt-upstream", words)
    blocks = []
    for source, edges in list(inputs.items())[:_MOST_INPUTS]:
        if len(edges) == len(source.paths):
            contribution = source.gradient
        else:
            contribution = add_up(source, [reader.share(position) for reader, position in edges])
        if not step.unit.is_group:
            local = local_derivative(item, [position for _, position in edges], contribution)
        elif _has_one_result(picture, step):
            local = jacobian(item, source, contribution)
        else:
            local = Local("", words="Jacobian", sign="·", remark="with its other results' shares")
        blocks.append(_product(upstream, local, contribution, source))
        blocks.append(_example(item, local, contribution))
    joins = [x for x in list(inputs)[:_MOST_INPUTS] if len(x.paths) > len(inputs[x])]
    return "".join(
        [*blocks, _more(len(inputs)), *(_contributions(picture, cursor, x) for x in joins[:2])]
    )


def _has_one_result(picture: Picture, step: PassStep) -> bool:
    inside = picture.snapshot.operations[step.start : step.stop - 1]
    return not any(reader.place >= step.stop for item in inside for reader, _ in item.paths[:1])


def _product(upstream: str, local: Local, contribution: Quantity | None, source: Item) -> str:
    middle = _tile("local", local.numbers, local.caption, "nbt-local", local.words)
    first, second = (middle, upstream) if local.leads else (upstream, middle)
    result = _tile(
        "contribution", contribution, f"to {wording.mention(source)}", "nbt-contribution"
    )
    terms = first + _sign(local.sign) + second + _sign("=") + result
    return f'<div class="nbt-sum">{terms}</div>{_remark(local.remark)}'


def _example(item: Item, local: Local, contribution: Quantity | None) -> str:
    """Norms do not multiply, so for large arrays show one element that does."""
    found = [x.array for x in (item.gradient, local.numbers, contribution) if x]
    arrays = [array for array in found if array is not None and array.shape == item.shape]
    if len(arrays) < 3 or local.sign != "×" or item.size <= _MOST_DIGITS:
        return ""
    index = tuple(int(i) for i in np.unravel_index(np.abs(arrays[2]).argmax(), arrays[2].shape))
    g, slope, product = (numbers.number(array[index].item()) for array in arrays)
    return _remark(f"largest, at {list(index)}: {g} × {slope} = {product}")


def _contributions(picture: Picture, cursor: Cursor, source: Item) -> str:
    """How the shares of the gradient of `source` add up."""
    paths, name = source.paths, wording.mention(source)
    done = sum(reader.place >= cursor.frontier for reader, _ in paths)
    first = max(0, min(done - 1 - _MOST_PATHS // 2, len(paths) - _MOST_PATHS))
    shown = paths[first : first + _MOST_PATHS]
    rows = [_row(f"{first:,} earlier", "", "")] if first else []
    for reader, position in shown:
        number = picture.passes.number_of(ViewMode.BACKWARD, reader.place)
        share = reader.share(position)
        when = "now" if number == cursor.number else f"step {number:,}"
        kind = "nbt-now" if number == cursor.number else "nbt-later" * (number > cursor.number)
        via = f"via <samp>{html.escape(wording.mention(reader))}</samp>, {when}"
        rows.append(_row(via, amount_text(share.amount) if share else "freed", kind))
    if later := len(paths) - first - len(shown):
        rows.append(_row(f"{later:,} later", "", "nbt-later"))
    so_far, total = (
        _brief(x) for x in (picture.describer.sums.so_far(source, done), source.gradient)
    )
    sums = f"<b>{so_far}</b> {html.note('so far,')} {total} {html.note('at the end')}"
    sums = f"<b>{total}</b> {html.note('in all')}" if done == len(paths) else sums
    by = f"∂{wording.name(picture.snapshot.root) or 'y'}/∂{wording.enclosed(source)}"
    caption = f"The gradient of {name} adds up over {len(paths):,} paths"
    return (
        f'<div class="nbt-ledger">{html.note(caption)}'
        f'{"".join(rows)}<div class="nbt-total"><samp>{html.escape(by)}</samp><samp>{sums}</samp>'
        "</div></div>"
    )


def _row(label: str, amount_text: str, kind: str) -> str:
    return f'<div class="{kind}"><span>{label}</span><samp>{html.escape(amount_text)}</samp></div>'


def _brief(quantity: Quantity | None) -> str:
    return amount_text(quantity).removeprefix("+") if quantity else numbers.MISSING


def _tile(
    label: str, quantity: Quantity | None, caption_text: str, kind: str, words: str = ""
) -> str:
    if words or quantity is None:
        content = f"<small>{html.escape(words or 'freed')}</small>"
        kind += "" if words else " nbt-freed"
    else:
        is_gradient = kind in ("nbt-upstream", "nbt-contribution")
        panel = number_panel(quantity, _MOST_DIGITS, is_gradient=is_gradient)
        kind += " nbt-bad" * panel.alarm
        if quantity.size == 1:
            content = panel.text if len(panel.text) < 7 else f"<small>{panel.text}</small>"
        elif 0 < quantity.size <= _MOST_DIGITS:
            cells = "".join(f"<i>{cell.text}</i>" for row in panel.rows for cell in row)
            columns = len(panel.rows[0]) if len(panel.rows) > 1 else 1
            content = f'<small style="grid-template-columns:repeat({columns},auto)">{cells}</small>'
        else:
            content = f"<i>{numbers.shape(quantity.shape)}</i><i>{panel.text}</i>"
            content = f'<small class="nbt-digest">{content}</small>'
    return (
        f'<div class="nbt-term {kind}"><span>{label}</span><output>{content}</output>'
        f"<samp>{html.escape(caption_text)}</samp></div>"
    )


def _sign(text: str) -> str:
    return f'<div class="nbt-sign">{text}</div>'


def _more(inputs: int) -> str:
    return _remark(f"and {inputs - _MOST_INPUTS:,} more inputs" * (inputs > _MOST_INPUTS))


def _remark(text: str) -> str:
    return f'<p class="nbt-remark">{html.escape(text)}</p>' if text else ""


def local_derivative(item: Item, positions: list[int], contribution: Quantity | None) -> Local:
    """Of `item` by the input that is at all of `positions`."""
    source, position = item.inputs[positions[0]], positions[0]
    if "c" in (item.dtype.kind, source.dtype.kind):  # the formulas below lack the conjugates
        return Local("", words="Jacobian", sign="·", remark="conjugated, for complex numbers")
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
