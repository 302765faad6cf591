"""One reading of the inspected arrays: the picture, the text and the opening state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtensor.display import html, numbers
from nbtensor.display.card import Card, Subject, card_html, summarise, tables
from nbtensor.display.card.images import Images
from nbtensor.display.card.overview import alarm_text, histogram_html
from nbtensor.display.card.page import alarms, card_header, panel, sides
from nbtensor.display.card.sources import ArraySource, Index
from nbtensor.display.card.summary import Overview, Summary
from nbtensor.display.inspector.difference import Difference
from nbtensor.display.inspector.labelled import labelled_html
from nbtensor.display.inspector.tiles import SIDE


@dataclass(frozen=True)
class Inspection:
    html: str
    text: str
    metadata: dict[str, Any]  # strict JSON; empty if there is nothing to move about in


def panes_of(subjects: Sequence[Subject]) -> list[ArraySource]:
    """What is drawn: one array, or two and their difference."""
    sources = [subject.source for subject in subjects if subject.source is not None]
    return [*sources, Difference(*sources)] if len(sources) == 2 else sources


def inspect_arrays(
    subjects: Sequence[Subject], labels: Sequence[Sequence[str] | None] = ()
) -> Inspection:
    """Read one array, or two of one shape. `labels` has, for each axis, the names along it."""
    with np.errstate(all="ignore"):
        found = _single(subjects[0]) if len(subjects) == 1 else _pair(*subjects)
        source = subjects[0].source
        if not (found.metadata and labels and source):
            return found
        fits = len(labels) == source.ndim  # it may have been reshaped in place since
        table = labelled_html(source, labels) if fits and len(subjects) == 1 else ""
    picture = html.card(found.metadata["header"], table) if table else found.html
    return Inspection(picture, found.text, found.metadata | {"labels": labels})


def _single(subject: Subject) -> Inspection:
    card = subject.card()
    summary, text = card.values, f"Inspector of {_line(card)}"
    if summary is None or not card.shape or subject.source is None:
        return Inspection(card_html(card), text, {})
    found, source = summary.statistics, subject.source
    places = {}
    if found.finite:
        places = {"min": summary.index(found.low_at), "max": summary.index(found.high_at)}
    metadata = _first_axes(source.shape, summary) | {
        "header": card_header(card),
        "facts": _facts(summary, source.kind),
        "panes": [_pane("", source.kind, summary)],
        "places": places,
        "bad": found.bad > 0,
    }
    return Inspection(card_html(card), text, metadata)


def _pair(a: Subject, b: Subject) -> Inspection:
    cards = [subject.card(images=False) for subject in (a, b)]
    panes = panes_of([a, b])
    first, second = (card.values for card in cards)
    difference = summarise(panes[2], images=False)
    verdict, detail = _verdict(difference, first, second)
    text = "\n".join([f"Comparison: {verdict}. {detail}".strip(), *map(_line, cards)])
    header = _pair_header(cards, verdict, difference)
    if first is None or second is None or difference is None:
        return Inspection(html.card(header, html.note("empty")), text, {})
    summaries = first, second, difference
    titles = a.name, b.name, f"{a.name} {numbers.MINUS} {b.name}"
    panels = [(t, panel(s, None, paired=True)) for t, s in zip(titles, summaries, strict=True)]
    remark = f'<div style="margin-bottom:8px">{html.escape(detail)}</div>' if detail else ""
    picture = html.card(header, remark + sides(*panels))
    if not a.shape:
        return Inspection(picture, text, {})
    found = difference.statistics
    metadata = _first_axes(panes[0].shape, difference) | {
        "header": header,
        "remark": detail,
        "panes": [
            _pane(titles[0], panes[0].kind, first, second),
            _pane(titles[1], panes[1].kind, first, second),
            _pane(titles[2], panes[2].kind, difference),
        ],
        "places": {"largest difference": _farthest(difference)} if found.largest else {},
        "bad": any(summary.statistics.bad for summary in summaries),
    }
    return Inspection(picture, text, metadata)


def _verdict(difference: Summary | None, *pair: Summary | None) -> tuple[str, str]:
    """How many values differ, and a sentence about how much."""
    if difference is None:
        return "equal", ""
    found = difference.statistics
    compared = found.size - found.masked
    read = " sampled" if difference.sampled else ""
    if not (differing := compared - found.zeros):
        return f"all {numbers.count(compared)}{read} equal", ""
    verdict = f"{numbers.count(differing)} of {numbers.count(compared)}{read} differ"
    sentences = []
    if found.largest:
        where = tables.index_text(_farthest(difference))
        scale = max(summary.statistics.largest for summary in pair if summary)
        share = numbers.number(found.largest / scale)
        sentences.append(
            f"The largest difference is {numbers.number(found.largest)}, at {where}: "
            f"{share} times the largest value."
        )
    if found.first_bad_at is not None:
        where = tables.index_text(difference.index(found.first_bad_at))
        sentences.append(f"The difference holds {alarm_text(found)}, the first at {where}.")
    return verdict, " ".join(sentences)


def _pair_header(cards: list[Card], verdict: str, difference: Summary | None) -> str:
    a, b = cards
    parts = [html.title(f"{a.name} against {b.name}", numbers.shape(a.shape))]
    parts += map(html.badge, dict.fromkeys((a.dtype, b.dtype)))
    parts += map(html.device_badge, dict.fromkeys((a.device, b.device)))
    parts.append(html.badge(verdict))
    for card in cards:
        if card.values and (alarm := alarm_text(card.values.statistics)):
            parts.append(html.alarm_badge(f"{alarm} in {card.name}"))
    sampled = difference and difference.sampled
    return html.header(*parts, aside=html.note("all figures from a sample") if sampled else "")


def _line(card: Card) -> str:
    words = [f"{card.name} {numbers.shape(card.shape)} {card.dtype} {card.device}"]
    if card.values and (found := card.values.statistics).finite:
        words.append(f"from {numbers.number(found.low)} to {numbers.number(found.high)}")
    if card.values and card.values.sampled:
        words[-1] += " in a sample"
    return ", ".join([*words, *alarms(card)])


def _first_axes(shape: Index, summary: Summary) -> dict[str, Any]:
    """The axes to start on: an image's height and width, or else the last two that are not 1."""
    metadata: dict[str, Any] = {"shape": shape, "side": SIDE, "names": [""] * len(shape)}
    if isinstance(summary, Overview) and isinstance(images := summary.picture, Images):
        axes = images.axes
        has_colour = "channel" in axes and shape[axes.index("channel")] >= 3
        channel = axes.index("channel") if has_colour else None
        return metadata | {
            "names": axes,
            "axes": [axes.index("height"), axes.index("width")],
            "image": {"channel": channel, "scale": [float(end) for end in images.scale]},
        }
    long = [axis for axis, size in enumerate(shape) if size > 1] or [len(shape) - 1]
    return metadata | {"axes": [None, *long][-2:], "image": None}


def _pane(title: str, kind: str, *summaries: Summary) -> dict[str, Any]:
    """`depth` is where the colours are deepest; `range` is the height of a line."""
    finite = [summary for summary in summaries if summary.statistics.finite]
    usual = [summary.histogram or summary.statistics for summary in finite]
    ends = [float(end) for s in finite for end in (s.statistics.low, s.statistics.high)] or [0.0]
    depth = max((abs(float(end)) for bars in usual for end in (bars.low, bars.high)), default=0)
    return {"title": title, "kind": kind, "depth": depth or 1.0, "range": [min(ends), max(ends)]}


def _facts(summary: Summary, kind: str) -> str:
    rows = tables.statistics_rows(summary.statistics, kind, is_gradient=False, locate=summary.index)
    bars = summary.histogram
    return (histogram_html(bars, summary.statistics) if bars else "") + tables.table(rows)


def _farthest(summary: Summary) -> Index:
    found = summary.statistics
    return summary.index(found.low_at if -found.low > found.high else found.high_at)
