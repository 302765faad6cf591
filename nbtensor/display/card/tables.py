"""The short table of statistics beside a grid or a picture."""

from collections.abc import Callable

from nbtensor.display import html, numbers, palette
from nbtensor.display.card.sources import Index
from nbtensor.display.card.statistics import Statistics

Row = tuple[str, str]  # a label in HTML, and a number


def index_text(index: Index) -> str:
    return f"[{', '.join(map(str, index))}]"


def statistics_rows(
    found: Statistics,
    kind: str,
    *,
    is_gradient: bool,
    locate: Callable[[int], Index] | None = None,
) -> list[Row]:
    """What to list for values of NumPy's `kind`. Given `locate`, the extremes get their indices."""
    if kind == "b":
        true = found.finite - found.zeros
        return [("true", numbers.count(true)), ("false", numbers.count(found.zeros))]
    if not found.finite:
        return [("finite values", "0")]

    def label(name: str, position: int | None = None) -> str:
        name = f"{name} |z|" if kind == "c" else name
        if locate is None or position is None:
            return name
        return f"{name} {html.code(index_text(locate(position)))}"

    def extreme(value: float) -> str:
        return numbers.integer(value) if isinstance(value, int) else numbers.exact(value)

    rows = [
        (label("min", found.low_at), extreme(found.low)),
        (label("max", found.high_at), extreme(found.high)),
    ]
    if is_gradient:
        rows.append(("norm", numbers.number(found.norm)))
    else:
        rows.append((label("mean"), numbers.number(found.mean)))
        rows.append((label("std"), numbers.number(found.std)))
    if locate is not None:
        share = f" ({numbers.percent(found.zeros / found.size)})" if found.zeros else ""
        rows.append((f"zeros{html.escape(share)}", numbers.count(found.zeros)))
        if kind in "fc":
            rows += [("NaN", numbers.count(found.nans)), ("inf", numbers.count(found.infinities))]
    elif is_gradient:
        rows.append(("zeros", numbers.count(found.zeros)))
    return rows


def strip(rows: list[Row]) -> str:
    """The rows in one line, to go under a grid that is too low to have a table beside it."""
    pairs = "".join(
        f'<span><span style="opacity:{palette.MUTED}">{label}</span> {html.code(value)}</span>'
        for label, value in rows
    )
    return (
        '<div style="display:flex;flex-wrap:wrap;gap:0 12px;margin-top:8px;font-size:11px">'
        f"{pairs}</div>"
    )


def table(rows: list[Row]) -> str:
    """The rows in two columns."""
    labels = "<br>".join(label for label, _ in rows)
    values = "<br>".join(value for _, value in rows)
    return (
        '<div style="display:flex;gap:12px;font-size:11px;line-height:18px;white-space:nowrap">'
        f'<div style="opacity:{palette.MUTED}">{labels}</div>'
        f'<div style="{html.MONO};text-align:right">{values}</div></div>'
    )
