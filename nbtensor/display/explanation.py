"""The kernels of a compiled step, each with a bar for its share of the time."""

from typing import TYPE_CHECKING

from nbtensor.display import guard, html, numbers, palette

if TYPE_CHECKING:
    from nbtensor.compiler.explanation import Explanation, Fused

_ROWS = 14
_BAR = 110  # pixels, for the slowest kernel
_CELL = "padding:3px 12px 3px 0;vertical-align:top;text-align:left"


def explanation_bundle(explanation: "Explanation") -> dict[str, str]:
    return guard.bundle("an explanation", repr(explanation), lambda: _card(explanation))


def _card(explanation: "Explanation") -> str:
    heading = [
        html.title("Compiled step" if explanation.kernels else "Step"),
        html.badge(explanation.backend),
    ]
    if not explanation.kernels:
        return html.card(html.header(*heading), html.escape(explanation.summary))
    heading.append(html.badge(numbers.count(explanation.threads, "thread")))
    kernels = sorted(explanation.kernels, key=lambda kernel: -kernel.seconds)
    shown = kernels[:_ROWS] + [kernel for kernel in kernels[_ROWS:] if not kernel.native][:_ROWS]
    rows = [_row(kernel, explanation.seconds, kernels[0].seconds) for kernel in shown]
    titles = ("time", "", "ops in one loop", "result", "sums over", "vectors along", "of peak")
    table = _line(*map(html.note, titles)) + "".join(rows)
    notes = explanation.summary
    if rest := [kernel for kernel in kernels if kernel not in shown]:
        share = sum(kernel.seconds for kernel in rest) / explanation.seconds
        count = numbers.count(sum(kernel.count for kernel in rest), "quicker kernel")
        notes += f" Left out: {count}, {numbers.percent(share)} of the time."
    duration = html.code(numbers.seconds(explanation.seconds))
    return html.card(
        html.header(*heading, aside=f"<b>{duration}</b> a step"),
        f'<table style="border-collapse:collapse;margin:0 0 8px;font-size:12px">{table}</table>'
        + html.note(notes),
    )


def _row(kernel: "Fused", total: float, slowest: float) -> str:
    colour = palette.translucent(palette.POSITIVE if kernel.native else palette.GREY, 0.6)
    width = max(1, round(_BAR * kernel.seconds / (slowest or 1)))
    look = f"height:10px;margin-top:3px;width:{width}px;border-radius:2px;background:{colour}"
    bar = f'<div style="{look}"></div>'
    what = html.code(kernel.label)
    if not kernel.native:
        what += " " + html.badge("NumPy", palette.GREY)
    where = [kernel.scope, f"{kernel.count} times" if kernel.count > 1 else ""]
    if any(where):
        what += " " + html.note(", ".join(filter(None, where)))
    return _line(
        html.code(numbers.percent(kernel.seconds / total)),
        bar,
        f'<div style="max-width:340px;white-space:normal">{what}</div>',
        html.code(numbers.shape(kernel.shape)),
        html.code(" × ".join(map(str, kernel.folded))),
        html.code("" if kernel.vectors is None else str(kernel.vectors)),
        html.code("" if kernel.peak_share is None else f"{kernel.peak_share:.0%}"),
    )


def _line(*cells: str) -> str:
    row = "".join(f'<td style="{_CELL};white-space:nowrap">{cell}</td>' for cell in cells)
    return (
        f'<tr style="background:transparent;border-bottom:1px solid {palette.DIVIDER}">{row}</tr>'
    )
