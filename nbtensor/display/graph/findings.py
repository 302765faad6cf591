"""What is wrong in a graph, and the line of code that it points to."""

from nbtensor.display import html, numbers, palette
from nbtensor.display.graph import wording
from nbtensor.display.graph.survey import Survey
from nbtensor.graph.source import Source

_MOST_NAMES = 6
_CONTEXT = 60  # letters of a long line, on each side of the expression


def findings_text(survey: Survey) -> list[str]:
    found = [f"Failed: {survey.error}"] if survey.error else []
    if fault := survey.fault:
        where = f" ({fault.source})" if fault.source else ""
        found.append(f"{fault.headline}{where}{f': {fault.example}' if fault.example else '.'}")
    return found + _without_gradient(survey)


def findings_html(survey: Survey) -> str:
    """An error, the first NaN, and parameters that learn nothing."""
    blocks = []
    if (culprit := survey.culprit) is not None:
        fault = None if survey.error else survey.fault
        source = fault.source if fault else culprit.site and culprit.site.source
        headline = fault.headline if fault else f"The forward pass failed at {culprit.op}"
        places = [fault.place if fault else "", source.place if source else ""]
        blamed = culprit.inputs[:4] if fault is None or fault.certain else ()
        inputs = ", ".join(map(wording.described, blamed))
        details = [survey.error]
        if fault:
            details = [": ".join(filter(None, (fault.extent, fault.example)))]
        details += [f"Inputs: {inputs}" if inputs else "", fault.advice if fault else ""]
        blocks.append(
            f'<div class="nbt-fault" style="{_banner(palette.ALARM)}">'
            '<div style="display:flex;flex-wrap:wrap;gap:0 12px">'
            f"<b>{html.escape(headline)}</b>{html.note(' · '.join(filter(None, places)))}</div>"
            + (source_html(source, palette.ALARM) if source else "")
            + "".join(f'<div style="margin-top:4px">{html.escape(d)}</div>' for d in details if d)
            + "</div>"
        )
    blocks += [
        f'<div style="{_banner(palette.GRADIENT)}">{html.escape(line)}</div>'
        for line in _without_gradient(survey)
    ]
    return "".join(blocks)


def source_html(source: Source, colour: str, context: int = _CONTEXT) -> str:
    """A line of code, with the op's own expression underlined."""
    text, start, end = source.text, source.start, source.end
    if not text:
        return ""
    before, own, after = text[:start], text[start:end], text[end:]
    before = before if len(before) <= context else f"… {before[-context:]}"
    after = after if len(after) <= context else f"{after[:context]} …"
    own = own if len(own) <= 4 * context else f"{own[: 2 * context]} … {own[-2 * context :]}"
    return (
        f'<div class="nbt-source" style="{html.MONO};font-size:11px;margin-top:6px;padding:5px 8px;'
        f'border-radius:5px;overflow-wrap:break-word;background:{palette.ZERO}">{html.escape(before)}'
        f'<span style="border-bottom:2px solid {colour}">{html.escape(own)}</span>'
        f"{html.escape(after)}</div>"
    )


def _without_gradient(survey: Survey) -> list[str]:
    found = []
    if survey.unused:
        found.append(f"No gradient reaches {_listed(list(survey.unused))}: unused, or detached.")
    if survey.all_zero:
        found.append(f"The gradient is all zero for {_listed(survey.all_zero)}.")
    return found


def _listed(names: list[str]) -> str:
    return numbers.listed([wording.tidy(name) for name in names], _MOST_NAMES)


def _banner(colour: str) -> str:
    return (
        f"margin-bottom:8px;padding:7px 10px;border-radius:4px;border-left:3px solid {colour};"
        f"background:{palette.translucent(colour, 0.08)};overflow-wrap:break-word"
    )
