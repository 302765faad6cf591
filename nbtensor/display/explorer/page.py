"""The HTML round a graph's picture: its header, findings and legend, and the details of a box."""

import re

from nbtensor.display import html, numbers, palette
from nbtensor.display.card import Card, card_html
from nbtensor.display.explorer import wording
from nbtensor.display.explorer.boxes import KIND_COLOURS
from nbtensor.display.explorer.content import FAILED, FREED, NO_GRADIENT
from nbtensor.display.explorer.heat import CAPTIONS, COLOURS, written
from nbtensor.display.explorer.items import COPY_BYTES, Item
from nbtensor.display.explorer.nesting import DEEPEST_SCOPE
from nbtensor.display.explorer.outline import Outline
from nbtensor.display.explorer.picture import Picture
from nbtensor.display.explorer.snapshot import GraphSnapshot
from nbtensor.display.explorer.steps import ViewMode
from nbtensor.display.explorer.text import heading
from nbtensor.display.explorer.trend import TITLE, Trend
from nbtensor.graph.scopes import Scope
from nbtensor.graph.source import Source

_MOST_NAMES = 6
_CONTEXT = 60  # letters of a long line, on each side of the expression

_MOST_PLACES = 12


def graph_html(picture: Picture, trend: Trend | None, turn: int) -> str:
    """The picture as script-free HTML."""
    outline = picture.outline
    image = picture.drawing.scene().html(f"computation graph of {heading(outline)}")
    body = (
        f"{findings_html(picture.snapshot)}"
        f'<div style="overflow-x:auto;overflow-y:hidden">{image}</div>'
        '<div style="display:flex;flex-wrap:wrap;align-items:center;gap:4px 16px;margin-top:4px">'
        f"{legend_html(picture, ViewMode.OVERVIEW)}</div>"
    )
    if trend:
        facts = f'<div style="flex:1;min-width:200px;max-width:320px">{trend.facts(turn)}</div>'
        body += (
            f'<div style="margin-top:12px;padding-top:10px;border-top:1px solid {palette.DIVIDER}">'
            f"{html.row(trend.scene(turn).html(TITLE), facts, gap=24)}</div>"
        )
    return html.card(header_html(outline), body, wide=True)


def header_html(outline: Outline) -> str:
    if outline.whole:
        return html.header(
            html.title("Graph", ""), html.badge("static"), aside=html.note(outline.count)
        )
    badges = ("scalar" if outline.shape == "()" else outline.shape, outline.dtype)
    return html.header(
        html.title(outline.name or "result", f"= {outline.formula}" if outline.formula else ""),
        *(html.badge(text) for text in badges if text),
        html.device_badge(outline.device),
        *map(html.alarm_badge, outline.alarms),
        aside=html.note(outline.count),
    )


def findings_text(snapshot: GraphSnapshot) -> list[str]:
    found = [f"Failed: {snapshot.error}"] if snapshot.error else []
    if fault := snapshot.fault:
        where = f" ({fault.source})" if fault.source else ""
        found.append(f"{fault.headline}{where}{f': {fault.example}' if fault.example else '.'}")
    return found + _without_gradient(snapshot)


def findings_html(snapshot: GraphSnapshot) -> str:
    """An error, the first NaN, and parameters that learn nothing."""
    blocks = []
    if (culprit := snapshot.culprit) is not None:
        fault = None if snapshot.error else snapshot.fault
        source = fault.source if fault else culprit.site and culprit.site.source
        headline = fault.headline if fault else f"The forward pass failed at {culprit.op}"
        places = [fault.place if fault else "", source.place if source else ""]
        blamed = culprit.inputs[:4] if fault is None or fault.certain else ()
        inputs = ", ".join(map(wording.described, blamed))
        details = [snapshot.error]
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
        for line in _without_gradient(snapshot)
    ]
    return "".join(blocks)


def source_html(source: Source, colour: str, context: int = _CONTEXT) -> str:
    """A line of code, with the op's own expression underlined."""
    text, start, end = source.text, source.start, source.end
    if not text:
        return ""
    before, own, after = text[:start], text[start:end], text[end:]
    if len(before) > context:  # a name is left out whole, unless it is all that there is
        before = "… " + re.sub(r"^\w+\b\s*(?=.)|^.", "", before[-context - 1 :], count=1)
    if len(after) > context:
        after = re.sub(r"(?<=.)\s*\b\w+$|.$", "", after[: context + 1], count=1) + " …"
    own = own if len(own) <= 4 * context else f"{own[: 2 * context]} … {own[-2 * context :]}"
    return (
        f'<div class="nbt-source" style="{html.MONO};font-size:11px;margin-top:6px;padding:5px 8px;'
        f'border-radius:5px;overflow-wrap:break-word;background:{palette.ZERO}">{html.escape(before)}'
        f'<span style="border-bottom:2px solid {colour}">{html.escape(own)}</span>'
        f"{html.escape(after)}</div>"
    )


def _without_gradient(snapshot: GraphSnapshot) -> list[str]:
    found = []
    if snapshot.unused:
        found.append(f"No gradient reaches {_listed(list(snapshot.unused))}: unused, or detached.")
    if snapshot.all_zero:
        found.append(f"The gradient is all zero for {_listed(snapshot.all_zero)}.")
    return found


def _listed(names: list[str]) -> str:
    return numbers.listed([wording.tidy(name) for name in names], _MOST_NAMES)


def _banner(colour: str) -> str:
    return (
        f"margin-bottom:8px;padding:7px 10px;border-radius:4px;border-left:3px solid {colour};"
        f"background:{palette.translucent(colour, 0.08)};overflow-wrap:break-word"
    )


def legend_html(picture: Picture, mode: ViewMode, measure: str = "") -> str:
    contents = [box.content for box in picture.outline.boxes]
    keys = [
        _kind_key(kind)
        for kind in KIND_COLOURS
        if any(content.kind == kind for content in contents)
    ]
    if any(link.orders for link in picture.outline.links):
        dashes = f"width:18px;border-top:1.5px dashed {palette.LOSS}"
        keys.append(_entry(f'<span style="{dashes}"></span>', "control dependency"))
    places = list(picture.describer.placement.places.values())
    keys += [_key(place.name, place.colour) for place in places[:_MOST_PLACES]]
    if len(places) > _MOST_PLACES:
        keys.append(html.note(f"and {len(places) - _MOST_PLACES:,} more"))
    if any(link.transfer for link in picture.outline.links):
        keys.append(_line("transfer, with its size", palette.TRANSFER, 3))
    if {content.value for content in contents} - {None, FREED, FAILED}:
        keys.append(_key("value", palette.POSITIVE, palette.NEGATIVE))
    gradients = {content.gradient.text for content in contents if content.gradient}
    waiting = not picture.snapshot.shows_gradients and mode is ViewMode.OVERVIEW
    if gradients - {NO_GRADIENT.text} or (gradients and mode is ViewMode.BACKWARD):
        keys.append(_key("gradient", palette.GRADIENT))
    if mode is not ViewMode.OVERVIEW:
        colour = palette.GRADIENT if mode is ViewMode.BACKWARD else palette.LOSS
        keys += [_line("this step", colour, 3), _line("done", colour, 1)]
        keys += [_line("not reached", palette.GREY, 1), _dash("not known yet")]
    elif NO_GRADIENT.text in gradients:
        keys.append(_dash("no gradient until backward()" if waiting else "no gradient"))
    if measure:
        keys.append(_scale(picture, measure))
    elif any(content.bar is not None for content in contents) and not waiting:
        keys.append(_line("gradient size, log scale", palette.GRADIENT, 4))
    return "".join([*keys, *map(html.note, picture.outline.notes)])


def _scale(picture: Picture, measure: str) -> str:
    ends = picture.heat.range(measure)
    if ends is None:
        needs = "times" if measure == "time" else f"{measure} sizes"
        return html.note(f"No {needs} are known. record(keep=True) keeps them.")
    pale, deep = (palette.translucent(COLOURS[measure], alpha) for alpha in (0.06, 0.55))
    ramp = (
        f"width:48px;height:10px;border-radius:2px;background:linear-gradient(90deg,{pale},{deep})"
    )
    low, high = (written(measure, end) for end in ends)
    return _entry(
        f'<span style="{ramp}"></span>', f"{CAPTIONS[measure]}, {low} to {high}, log scale"
    )


def _key(text: str, *colours: str) -> str:
    swatches = "".join(
        '<span style="width:10px;height:10px;border-radius:2px;'
        f'background:{palette.translucent(colour, 0.4)}"></span>'
        for colour in colours
    )
    return _entry(swatches, text)


def _kind_key(kind: str) -> str:
    colour = KIND_COLOURS[kind]
    border = {"placeholder": "1px dashed", "variable": "1px solid", "update": "2px solid"}[kind]
    fill = palette.translucent(colour, 0 if kind == "update" else 0.14)
    box = f"width:14px;height:9px;border-radius:3px;border:{border} {colour};background:{fill}"
    return _entry(f'<span style="{box}"></span>', kind)


def _line(text: str, colour: str, weight: int) -> str:
    look = f"width:16px;height:{weight}px;border-radius:2px;background:{colour}"
    return _entry(f'<span style="{look}"></span>', text)


def _dash(text: str) -> str:
    return _entry(html.badge(numbers.MISSING), text)


def _entry(mark: str, text: str) -> str:
    return (
        f'<span style="display:flex;align-items:center;gap:2px">{mark}'
        f'<span style="margin-left:4px">{html.note(text)}</span></span>'
    )


def details_html(snapshot: GraphSnapshot, item: Item) -> str:
    source = item.site.source if item.site else None
    facts = [
        _scope_path(snapshot, item.scope) if item.inputs else "",
        f"t = {', '.join(map(str, item.turns))}" if item.turns else "",
        f"on {wording.tidy(item.worker)}" if item.worker else "",
        source.place if source else "",
        f"took {written('time', item.seconds)}" if item.seconds else "",
    ]
    what = wording.word(item) if item.inputs else "parameter" if item.is_weight else "input"
    if item.path:
        what, facts[0] = item.declared.removeprefix("layer ") or what, wording.tidy(item.path)
    head = (
        f"<header><b>{html.escape(what)}</b>{html.note(' · '.join(filter(None, facts)))}</header>"
    )
    head += source_html(source, palette.GREY) if source else ""
    return f'{head}<div class="nbt-cards">{_cards(snapshot, item)}</div>'


def _scope_path(snapshot: GraphSnapshot, scope: Scope | None) -> str:
    names: list[str] = []
    while scope is not None and len(names) < DEEPEST_SCOPE:
        names.insert(0, wording.tidy(snapshot.models.get(scope, scope.name)))
        scope = scope.parent
    return "/".join(names)


def _cards(snapshot: GraphSnapshot, item: Item) -> str:
    if item is snapshot.culprit and snapshot.error:
        return html.escape(snapshot.error)
    if item.several:
        return html.note("It has several outputs. Click one of them for its values.")
    name = wording.name(item) or wording.mention(item)
    values = item.value.summary(images=not item.is_weight) if item.value else None
    gradient = item.gradient.summary(images=False) if item.gradient else None
    notes = []
    if snapshot.has_values and item.size:
        known = {"value": (item.value, values), "gradient": (item.gradient, gradient)}
        for what, (quantity, summary) in list(known.items())[: 1 + item.flows]:
            if quantity is None:
                fate = "was freed" if item.inputs else "in this computation was not kept"
                notes.append(f"Its {what} {fate}; record(keep=True) keeps it.")
            elif summary is None:
                size, budget = numbers.number(quantity.norm), numbers.byte_size(COPY_BYTES)
                notes.append(f"Its {what} has norm {size}. A view keeps {budget} of numbers.")
    if gradient and not snapshot.ran_backward:
        notes.append("The gradient is what backward() would give. No .grad has changed.")
    about = item.shape, str(item.dtype), str(item.device)
    nbytes = item.size * item.dtype.itemsize
    if values or not snapshot.has_values:
        known_bytes = nbytes if values else None
        card = card_html(Card(name, *about, known_bytes, values, bool(gradient), gradient))
    elif gradient:
        card = card_html(Card(f"gradient of {name}", *about, nbytes, gradient))
    else:
        card = html.title(name, numbers.shape(item.shape)) + html.badge(str(item.dtype))
    return card + "".join(f"<div>{html.note(note)}</div>" for note in notes)
