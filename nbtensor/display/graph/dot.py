"""A graph in Graphviz's DOT language."""

from collections.abc import Callable, Iterable
from typing import Any

from nbtensor.display import palette
from nbtensor.display.graph.boxes import LOOKS
from nbtensor.display.graph.outline import Box, Face, Frame, Outline

Member = tuple[str, Frame | None, dict[str, str]]  # a DOT node's name, frame and attributes


def graph_dot(outline: Outline) -> str:
    """DOT source with all the picture's words, for Graphviz's own tools to draw."""
    import graphviz

    def label(*lines: str) -> str:
        # DOT reads a backslash as an escape, `&` as an entity and `<...>` as markup.
        escaped = (line.replace("\\", "\\\\").replace("&", "&amp;") for line in lines if line)
        return str(graphviz.nohtml("\\n".join(escaped)))

    def frame_label(face: Face) -> str:
        return label(face.heading, " · ".join(face.remarks))

    def node(box: Box) -> dict[str, str]:
        face = box.face
        found = {"value": face.value, "gradient": face.gradient}
        lines = [f"{what} {panel.text}" for what, panel in found.items() if panel]
        name = "" if box.is_source else face.name
        where = ", ".join(place.name for place in face.places)
        look = {"label": label(name, face.heading, *face.remarks, face.device, where, *lines)}
        if len(face.places) == 1:
            look["color"] = face.places[0].colour
        if face.look:
            style = {"placeholder": "dashed", "variable": "filled", "update": "bold"}[face.look]
            look |= {"color": LOOKS[face.look], "style": f"rounded,{style}"}
            look["fillcolor"] = palette.translucent(LOOKS[face.look], 0.14)
        if face.alarm or any(panel and panel.alarm for panel in found.values()):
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
    add_members(graph, members, lambda frame: {"label": frame_label(frame.face)})
    for link in outline.links:
        style = "dashed" if link.orders_only else "bold" if link.transfer else None
        graph.edge(names[link.source], names[link.target], label(link.label) or None, style=style)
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
