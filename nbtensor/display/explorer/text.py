"""A graph as text: a listing with a line for each box, or Graphviz's DOT language."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nbtensor.display import palette
from nbtensor.display.explorer.boxes import KIND_COLOURS
from nbtensor.display.explorer.outline import Box, BoxContent, Frame, Outline

Member = tuple[str, Frame | None, dict[str, str]]  # a DOT node's name, frame and attributes


def heading(outline: Outline) -> str:
    if outline.whole:
        return "a static graph"
    return " = ".join(part for part in (outline.name, outline.formula) if part) or "a result"


def graph_text(outline: Outline, findings: Sequence[str] = ()) -> str:
    counter = itertools.count(1)
    names = [box.content.name or f"%{next(counter)}" for box in outline.boxes]
    seen: Counter[str] = Counter()
    for place, name in enumerate(names):  # a tensor that was written to has had several values
        names[place] += "′" * seen[name]
        seen[name] += 1
    rows = [_row(box, name, names) for box, name in zip(outline.boxes, names, strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            text.ljust(min(width, 44)) for text, width in zip(row, widths, strict=True) if width
        )
        for row in rows
    ]
    for link in outline.links:
        if link.orders and link.target.function != "group":
            place = outline.boxes.index(link.target)
            lines[place] = (
                f"{lines[place].rstrip()}  after {names[outline.boxes.index(link.source)]}"
            )
    name_of = dict(zip(outline.boxes, names, strict=True))
    lines += [
        f"transfer from {name_of[link.source]} to {name_of[link.target]}: {link.label}"
        for link in outline.links
        if link.transfer
    ]
    first = "Static graph" if outline.whole else f"Graph of {heading(outline)}"
    first += f" ({outline.count})"
    return "\n".join([first, *(f"  {line}".rstrip() for line in lines), *findings, *outline.notes])


def _row(box: Box, name: str, names: list[str]) -> tuple[str, ...]:
    content = box.content
    if box.is_source or not box.function:
        words = " ".join((content.title, *content.remarks))
        definition = name if content.name else f"{name} = {words}"
        definition += f" = {content.kind}" if content.name and content.kind else ""
    else:
        arguments = (names[each] if isinstance(each, int) else each for each in box.arguments)
        definition = f"{name} = {box.function}({', '.join(arguments)})"
    return (
        definition,
        box.shape,
        f"in {'/'.join(frame.content.heading for frame in box.frame.lineage)}" if box.frame else "",
        f"on {', '.join(place.name for place in content.places)}" if content.places else "",
        f"value {content.value.text}" if content.value else "",
        f"gradient {content.gradient.text}" if content.gradient else "",
    )


def dot_label(*lines: str) -> str:
    import graphviz

    # DOT reads a backslash as an escape, `&` as an entity and `<...>` as markup.
    escaped = (line.replace("\\", "\\\\").replace("&", "&amp;") for line in lines if line)
    return str(graphviz.nohtml("\\n".join(escaped)))


def graph_dot(outline: Outline) -> str:
    """DOT source with all the picture's words, for Graphviz's own tools to draw."""
    import graphviz

    def frame_label(content: BoxContent) -> str:
        return dot_label(content.heading, " · ".join(content.remarks))

    def node(box: Box) -> dict[str, str]:
        content = box.content
        found = {"value": content.value, "gradient": content.gradient}
        lines = [f"{what} {panel.text}" for what, panel in found.items() if panel]
        name = "" if box.is_source else content.name
        where = ", ".join(place.name for place in content.places)
        look = {
            "label": dot_label(
                name, content.heading, *content.remarks, content.device, where, *lines
            )
        }
        if len(content.places) == 1:
            look["color"] = content.places[0].colour
        if content.kind:
            style = {"placeholder": "dashed", "variable": "filled", "update": "bold"}[content.kind]
            look |= {"color": KIND_COLOURS[content.kind], "style": f"rounded,{style}"}
            look["fillcolor"] = palette.translucent(KIND_COLOURS[content.kind], 0.14)
        if content.alarm or any(panel and panel.alarm for panel in found.values()):
            look["color"] = palette.ALARM
        return {**look, "penwidth": "1.5"} if box.is_source else look

    font = {"fontname": "monospace", "fontsize": "11", "color": palette.GREY}
    graph = graphviz.Digraph(
        graph_attr={"rankdir": "LR", "labeljust": "l", "style": "rounded", **font},
        node_attr={"shape": "box", "style": "rounded", **font},
        edge_attr={"arrowsize": "0.7", **font},
    )
    names = {box: f"n{place}" for place, box in enumerate(outline.boxes)}
    members = [(name, box.frame, node(box)) for box, name in names.items()]
    add_members(graph, members, lambda frame: {"label": frame_label(frame.content)})
    for link in outline.links:
        style = "dashed" if link.orders_only else "bold" if link.transfer else None
        graph.edge(
            names[link.source], names[link.target], dot_label(link.label) or None, style=style
        )
        if link.orders and not link.orders_only:
            graph.edge(names[link.source], names[link.target], style="dashed")
    return str(graph.source)


def add_members(
    graph: Any, members: Iterable[Member], describe: Callable[[Frame], dict[str, str]]
) -> dict[str, Frame]:
    """Add nodes to a `graphviz.Digraph`, each in the clusters of its frames; those are returned."""
    clusters: dict[Frame | None, Any] = {None: graph}
    for name, frame, attributes in members:
        for each in frame.lineage if frame else ():
            if each not in clusters:
                clusters[each] = type(graph)(f"cluster{len(clusters)}", graph_attr=describe(each))
        clusters[frame].node(name, **attributes)
    frames = [frame for frame in clusters if frame]
    for frame in sorted(frames, key=lambda frame: -len(frame.lineage)):  # a parent takes a copy
        clusters[frame.parent].subgraph(clusters[frame])
    return {clusters[frame].name: frame for frame in frames}
