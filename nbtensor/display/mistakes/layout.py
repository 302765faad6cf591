"""A mistake as a card, and as plain text."""

from collections.abc import Callable

from nbtensor.display import html, numbers, palette
from nbtensor.display.mistakes import figures
from nbtensor.display.mistakes.parts import Fix, Mistake, Quote

_MOST_FIXES = 2
_LONGEST_ASIDE = 90  # a longer sentence goes in the body
_CHANGE = palette.translucent(palette.GREY, 0.3)
_SILENCE = "Shown once for this line. `%nbtensor warnings=off` turns these warnings off."


def mistake_html(mistake: Mistake) -> str:
    shapes = _joined([figures.shape_html(x) for x in mistake.operands], mistake, html.escape)
    is_short = len(mistake.rule) <= _LONGEST_ASIDE
    header = html.header(
        html.title(mistake.kind),
        f'<span style="{html.MONO};font-size:13px">{shapes}</span>',
        aside=figures.sentence(mistake.rule) if is_short else "",
    )
    blocks = []
    if mistake.operands:
        picture = figures.figure(mistake.operands, mistake.signs)
        table = figures.alignment(mistake.operands) if mistake.aligned else ""
        blocks.append(f'<div style="max-width:100%">{picture}{table}</div>')

    words = []
    if mistake.quote is not None:
        words.append(_muted(figures.sentence(_place(mistake)), 0) + _code(mistake.quote))
    if not is_short:
        words.append(f'<div style="margin-top:10px">{figures.sentence(mistake.rule)}</div>')
    for lead, fix in zip(("Try", "Or"), mistake.fixes[:_MOST_FIXES], strict=False):
        words.append(
            f'<div style="margin-top:10px"><b>{lead}</b> {figures.sentence(_advice(fix, mistake))}'
            f"</div>{_code(fix.code, is_fix=True) if fix.code else ''}"
        )
    if mistake.kind == "ShapeWarning":
        words.append(_muted(figures.sentence(_SILENCE), 10))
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
        marked = figures.chip(quote.marked, _CHANGE)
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
