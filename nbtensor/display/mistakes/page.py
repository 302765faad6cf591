"""A mistake as a card and as plain text. Its operands are boxes, with clashing edges in red."""

from collections.abc import Callable, Sequence

from nbtensor.display import html, numbers, palette
from nbtensor.display.mistakes.parts import DrawnOperand, Fix, Mistake, Quote
from nbtensor.graph.sizes import Shape

_MOST_FIXES = 2
_LONGEST_ASIDE = 90  # a longer sentence goes in the body
_CHANGE = palette.translucent(palette.GREY, 0.3)
_SILENCE = "Shown once for this line. `%nbtensor warnings=off` turns these warnings off."

_WIDEST, _TALLEST, _THINNEST, _CELL = 200, 104, 14, 22
_MOST_CELLS = 12  # along an axis, for a grid to be drawn
_STEP = 5  # between the matrices of a stack
_SYMBOLIC = 32  # the length at which to draw a size that is a symbol
_LABEL = f"{html.MONO};font-size:11px;white-space:nowrap"


def mistake_html(mistake: Mistake) -> str:
    shapes = _joined([shape_html(x) for x in mistake.operands], mistake, html.escape)
    is_short = len(mistake.rule) <= _LONGEST_ASIDE
    header = html.header(
        html.title(mistake.kind),
        f'<span style="{html.MONO};font-size:13px">{shapes}</span>',
        aside=sentence(mistake.rule) if is_short else "",
    )
    blocks = []
    if mistake.operands:
        picture = figure(mistake.operands, mistake.signs)
        table = alignment(mistake.operands) if mistake.aligned else ""
        blocks.append(f'<div style="max-width:100%">{picture}{table}</div>')

    words = []
    if mistake.quote is not None:
        words.append(_muted(sentence(_place(mistake)), 0) + _code(mistake.quote))
    if not is_short:
        words.append(f'<div style="margin-top:10px">{sentence(mistake.rule)}</div>')
    for lead, fix in zip(("Try", "Or"), mistake.fixes[:_MOST_FIXES], strict=False):
        words.append(
            f'<div style="margin-top:10px"><b>{lead}</b> {sentence(_advice(fix, mistake))}'
            f"</div>{_code(fix.code, is_fix=True) if fix.code else ''}"
        )
    if mistake.kind == "ShapeWarning":
        words.append(_muted(sentence(_SILENCE), 10))
    blocks.append(f'<div style="flex:1 1 340px;min-width:0">{"".join(words)}</div>')
    return html.card(header, html.row(*blocks, gap=32), wide=True, alarm=True)


def mistake_text(mistake: Mistake, cell: int | None = None) -> str:
    """The number of the running `cell` is left out, as it changes from run to run."""
    shapes = [f"{x.name} {numbers.shape(x.shape)}" for x in mistake.operands]
    lines = [f"{mistake.kind}: {_joined(shapes, mistake, str)}".rstrip(": "), mistake.rule]
    if mistake.quote is not None:
        place = _place(mistake).removeprefix(f"cell {cell}, ")
        lines += [f"At {place}:", *_indented(mistake.quote)]
    for lead, fix in zip(("Try", "Or"), mistake.fixes[:_MOST_FIXES], strict=False):
        lines.append(f"{lead} {_advice(fix, mistake)}")
        lines += _indented(fix.code) if fix.code else []
    return "\n".join(lines)


def _joined(shapes: list[str], mistake: Mistake, escape: Callable[[str], str]) -> str:
    signs = ["", *(f" {escape(sign)} " for sign in mistake.signs)]
    return "".join(sign + shape for sign, shape in zip(signs, shapes, strict=False))


def _place(mistake: Mistake) -> str:
    place = mistake.quote.place if mistake.quote else ""
    return f"{place}, inside {mistake.layer}" if mistake.layer else place


def _advice(fix: Fix, mistake: Mistake) -> str:
    """The words of a fix, with its cell or file if that is not the mistake's."""
    here = mistake.quote.place.rpartition(",")[0] if mistake.quote else ""
    there = fix.code.place.rpartition(",")[0] if fix.code else ""
    return f"{fix.words[:-1]}, in {there}:" if there and there != here else fix.words


def _indented(quote: Quote) -> list[str]:
    text = quote.text + (f"  # {quote.comment}" if quote.comment else "")
    return [f"    {line}" for line in text.split("\n")]


def _muted(markup: str, above: int) -> str:
    return (
        f'<div style="font-size:11px;margin-top:{above}px;opacity:{palette.MUTED}">{markup}</div>'
    )


def _code(quote: Quote, *, is_fix: bool = False) -> str:
    marked = (
        f'<span style="border-bottom:2px solid {palette.ALARM}">{html.escape(quote.marked)}</span>'
    )
    if is_fix:
        marked = chip(quote.marked, _CHANGE)
    muted = f"opacity:{palette.MUTED}"
    comment = f'  <span style="{muted};white-space:nowrap"># {html.escape(quote.comment)}</span>'
    number = "" if quote.line is None else f'<span style="{muted}">{quote.line}</span>'
    return (
        f'<div style="display:flex;gap:14px;margin-top:4px;padding:4px 8px;border-radius:5px;'
        f'background:{palette.ZERO};{html.MONO};line-height:18px">{number}'
        '<span style="white-space:pre-wrap;overflow-wrap:break-word;min-width:0">'
        f"{html.escape(quote.before)}{marked}{html.escape(quote.after)}"
        f"{comment if quote.comment else ''}</span></div>"
    )


def chip(text: object, fill: str = palette.ALARM_FILL) -> str:
    """The number or the code to look at."""
    return f'<b style="padding:1px 4px;border-radius:4px;background:{fill}">{html.escape(text)}</b>'


def shape_html(x: DrawnOperand) -> str:
    sizes = [chip(n) if axis in x.marked else html.escape(n) for axis, n in enumerate(x.shape)]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"


def sentence(text: str) -> str:
    """Words in which `backticks` mark code."""
    parts = text.split("`")
    return "".join(html.code(part) if i % 2 else html.escape(part) for i, part in enumerate(parts))


def figure(operands: Sequence[DrawnOperand], signs: Sequence[str]) -> str:
    """The operands in a row, with the signs between them."""
    fronts = [_front(x) for x in operands]
    sizes = _scaled(fronts)
    tallest = max(height + _depth(x) for x, (_, height) in zip(operands, sizes, strict=True))
    blocks = []
    for place, (x, front, size) in enumerate(zip(operands, fronts, sizes, strict=True)):
        if place:
            blocks.append(
                f'<div style="{html.MONO};font-size:14px;margin-top:20px;line-height:{tallest}px">'
                f"{html.escape(signs[place - 1])}</div>"
            )
        blocks.append(_operand(x, front, size, tallest))
    return html.row(*blocks, gap=14)


def alignment(operands: Sequence[DrawnOperand]) -> str:
    """The shapes one above another, flush right, as broadcasting pairs them."""
    rank = max(len(x.shape) for x in operands)
    muted = f"opacity:{palette.MUTED};font-size:10px"
    cells = [f'<span style="{muted}">axis</span>']
    cells += [f'<span style="{muted};text-align:center">−{rank - i}</span>' for i in range(rank)]
    for x in operands:
        cells.append(f'<span style="padding-right:8px">{html.escape(x.name)}</span>')
        cells += ["<span></span>"] * (rank - len(x.shape))
        for axis, size in enumerate(x.shape):
            look = f"{palette.ALARM_FILL};font-weight:bold" if axis in x.marked else palette.BADGE
            cells.append(
                f'<span style="text-align:center;padding:1px 10px;border-radius:3px;'
                f'background:{look}">{html.escape(size)}</span>'
            )
    return (
        f'<div style="display:inline-grid;grid-template-columns:{" ".join(["auto"] * (rank + 1))};'
        f'gap:2px;margin-top:12px;{_LABEL}">{"".join(cells)}</div>'
    )


def _axes(x: DrawnOperand) -> tuple[int | None, int | None]:
    """The axes that run down and across the front of the box."""
    rank = len(x.shape)
    if rank == 1:
        return (0, None) if x.upright else (None, 0)
    return (rank - 2, rank - 1) if rank else (None, None)


def _front(x: DrawnOperand) -> tuple[int, int]:
    shape: Shape = x.drawn or x.shape
    rows, columns = (1 if axis is None else shape[axis] for axis in _axes(x))
    return (
        rows if isinstance(rows, int) else _SYMBOLIC,
        columns if isinstance(columns, int) else _SYMBOLIC,
    )


def _scaled(fronts: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The width and height of each. Equal sizes get equal lengths, whichever way they run."""
    high, wide = (max(1, *sizes) for sizes in zip(*fronts, strict=True))
    power = 1 if max(high, wide) <= _MOST_CELLS else 0.7  # keeps small sizes apart beside huge ones
    widest = _WIDEST if len(fronts) < 3 else _TALLEST
    unit = min(_CELL, _TALLEST / high**power, widest / wide**power)
    least = 4 if power == 1 else _THINNEST
    return [
        (max(least, round(unit * columns**power)), max(least, round(unit * rows**power)))
        for rows, columns in fronts
    ]


def _depth(x: DrawnOperand) -> int:
    return 2 * _STEP if len(x.shape) > 2 else 0


def _operand(x: DrawnOperand, front: tuple[int, int], size: tuple[int, int], tallest: int) -> str:
    down, across = _axes(x)
    width, height = size
    depth = _depth(x)
    has_grid = max(front) <= _MOST_CELLS and min(size) >= 8 * min(front) and x.drawn is None
    inside = not has_grid and 7.3 * len(x.name) + 8 <= width and height >= 18
    box = html.svg_image(
        _box(x, size, front if has_grid else (1, 1)),
        width + depth + 4,
        height + depth + 4,
        f"{x.name}, of shape {x.shape}",
        "max-width:none",
    )
    if inside:
        box = (
            f'<div style="position:absolute;margin-top:{depth + 2}px;width:{width + 4}px;'
            f'line-height:{height}px;text-align:center;{html.MONO}">{html.escape(x.name)}</div>{box}'
        )
    leading = html.muted(" × ").join(_size(x, axis, " ") for axis in range(len(x.shape) - 2))
    caption = [] if inside else [f'<div style="{html.MONO}">{html.escape(x.name)}</div>']
    if leading:
        caption.append(f'<div style="{_LABEL}">{html.muted("a stack of")} {leading}</div>')
    if x.origin:
        caption.append(
            f'<div style="font-size:11px;opacity:{palette.MUTED}">{sentence(x.origin)}</div>'
        )
    top = _size(x, across, " ") if x.shape else html.muted("scalar")
    spare = tallest - height - depth
    return (
        '<div style="display:flex;align-items:flex-start;gap:5px">'
        f'<div style="{_LABEL};text-align:right;display:flex;align-items:center;'
        f'margin-top:{20 + depth}px;height:{tallest - depth}px">'
        f"<div>{_size(x, down, '<br>')}</div></div>"
        f'<div style="display:flex;flex-direction:column;align-items:{_anchor(down)}">'
        f'<div style="{_LABEL};display:flex;justify-content:center;width:{width + 4}px;'
        f'height:18px;margin-top:{spare // 2}px"><span>{top}</span></div>'
        f'<div style="position:relative;margin-bottom:{spare - spare // 2 + 4}px">{box}</div>'
        f"{''.join(caption)}</div></div>"
    )


def _anchor(down: int | None) -> str:
    """A box with a label on its left stays beside that label, however long its caption is."""
    return "center" if down is None else "flex-start"


def _size(x: DrawnOperand, axis: int | None, gap: str) -> str:
    if axis is None:
        return ""
    if axis not in x.marked:
        return html.muted(x.shape[axis])
    word = x.marked[axis].removesuffix("s" if x.shape[axis] == 1 else "")
    return chip(x.shape[axis]) + (gap + word if word else "")


def _box(x: DrawnOperand, size: tuple[int, int], cells: tuple[int, int]) -> str:
    (width, height), (rows, columns), depth = size, cells, _depth(x)
    down, across = _axes(x)
    grey, red = f'stroke="{palette.GREY}"', f'stroke="{palette.ALARM}"'
    parts = [
        f'<rect width="{width}" height="{height}" fill="{palette.GREY}" fill-opacity=".13" {grey} '
        'stroke-opacity=".55"/>'
    ]
    grid = [f"M0 {height * i / rows:.1f}h{width}" for i in range(1, rows)]
    grid += [f"M{width * i / columns:.1f} 0v{height}" for i in range(1, columns)]
    if grid:
        parts.append(f'<path d="{"".join(grid)}" {grey} stroke-opacity=".3"/>')
    stack_clashes = any(axis < len(x.shape) - 2 for axis in x.marked)
    for shift in range(_STEP, depth + 1, _STEP):
        behind = f"M{shift} {_STEP - shift}v-{_STEP}h{width}v{height}h-{_STEP}"
        look = f'{red} stroke-width="1.5"' if stack_clashes else f'{grey} stroke-opacity=".55"'
        parts.append(f'<path d="{behind}" {look}/>')
    edges = f"M0 0v{height}" * (down in x.marked) + f"M0 0h{width}" * (across in x.marked)
    if edges:
        parts.append(f'<path d="{edges}" {red} stroke-width="3"/>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" fill="none" viewBox="-2.5 {-depth - 2.5} '
        f'{width + depth + 4} {height + depth + 4}">{"".join(parts)}</svg>'
    )
