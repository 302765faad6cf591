"""Reading and writing `-symbol.json`. It is plain JSON, and every setting in it is text."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nbtensor.io.files import AGAIN, other_format, replacing
from nbtensor.mx.nd.files import BadFile, refused

VARIABLE = "null"  # the operator of an input or a parameter
Output = tuple[int, int]  # a row, and which of its results

_MOST_BYTES = 64 << 20  # ResNet-152 takes 0.3 MB
_LONGEST_SETTING = 10_000


class Row(NamedTuple):
    """One call of an operator. It reads only rows before it."""

    op: str
    name: str
    settings: dict[str, str]
    inputs: tuple[Output, ...] = ()


def write(path: Path, rows: Sequence[Row], heads: Sequence[Output], numpy_like: bool) -> None:
    nodes = [
        {"op": op, "name": name, "attrs": settings, "inputs": [[*x, 0] for x in inputs]}
        for op, name, settings, inputs in rows
    ]
    content = {
        "nodes": nodes,
        "arg_nodes": [place for place, row in enumerate(rows) if row.op == VARIABLE],
        "heads": [[*head, 0] for head in heads],
        "attrs": {"mxnet_version": ["int", 10901]}
        | ({"is_np_shape": ["int", 1]} if numpy_like else {}),
    }
    try:
        with replacing(path) as draft:
            draft.write_text(json.dumps(content, indent=2), "utf-8")
    except OSError as fault:
        raise refused(fault, f"write {path}") from None


def read(path: Path) -> tuple[list[Row], list[Output]]:
    """The rows and the outputs of a file from any version of MXNet."""
    content = _parsed(path)
    if not isinstance(content, dict) or not {"nodes", "heads"} <= content.keys():
        raise BadFile(f"{path} is JSON, but not a model of MXNet's: it lacks 'nodes' or 'heads'.")
    rows: list[Row] = []
    where = "its list of nodes"
    try:
        for node in _of(list, content["nodes"]):
            where = f"node {len(rows)}"
            rows.append(_row(_of(dict, node), len(rows)))
        where = "its list of outputs"
        if not (heads := _outputs(content["heads"], len(rows))):
            raise ValueError("it is empty")
    except ValueError as fault:
        raise BadFile(f"{path} is damaged in {where}: {fault}. {AGAIN}.") from None
    return _with_statistics(rows, heads)


def _parsed(path: Path) -> Any:
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise BadFile(f"{path} is a folder or a device. Give the name of a -symbol.json file.")
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as fault:
        raise refused(fault, f"read {path}") from None
    if not data[:100].lstrip().startswith(b"{"):
        what = other_format(data[:32]) or (
            f"a file that begins with {data[:16]!r}" if data else "empty"
        )
        if data.startswith(b"\x12\x01\0"):
            what = "a .params file. Pass it as the third argument, param_file"
        raise BadFile(f"{path} is not a -symbol.json file: it is {what}.")
    if len(data) > _MOST_BYTES:
        raise BadFile(
            f"{path} has over {_MOST_BYTES >> 20} MiB, far more than a -symbol.json file."
        )
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as fault:
        why = "it is nested too deeply" if isinstance(fault, RecursionError) else fault
        raise BadFile(f"{path} is cut off or damaged: {why}. {AGAIN}.") from None


def _of(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise ValueError(f"it has {value!r:.60} in place of a {kind.__name__}")
    return value


def _row(node: dict[str, Any], place: int) -> Row:
    settings: dict[str, str] = {}
    for key in ("attr", "param", "attrs"):  # they changed their names over the years
        settings |= _of(dict, node.get(key, {}))
    for name, text in settings.items():
        if len(_of(str, text)) > _LONGEST_SETTING:
            raise ValueError(f"the setting {name[:60]!r} has {len(text):,} characters")
    op, name = (_of(str, node.get(key))[:200] for key in ("op", "name"))
    return Row(
        op,
        node["name"] if op == VARIABLE else name,
        settings,
        tuple(_outputs(node.get("inputs", []), place)),
    )


def _outputs(entries: Any, count: int) -> list[Output]:
    found = []
    for entry in _of(list, entries):
        row, part = (_of(int, number) for number in (*_of(list, entry), None, None)[:2])
        if not 0 <= row < count or part < 0:
            raise ValueError(f"it reads result {part} of node {row}, which does not come before it")
        found.append((row, part))
    return found


def _with_statistics(old: list[Row], heads: list[Output]) -> tuple[list[Row], list[Output]]:
    """Before MXNet 0.9, a file left out the moving statistics among a batch norm's inputs."""
    rows: list[Row] = []
    places: list[int] = []
    for row in old:
        inputs = [(places[source], part) for source, part in row.inputs]
        if row.op in ("BatchNorm", "BatchNorm_v1") and len(inputs) == 3:
            for ending in ("moving_mean", "moving_var"):
                inputs.append((len(rows), 0))
                rows.append(Row(VARIABLE, f"{row.name}_{ending}", {}))
        places.append(len(rows))
        rows.append(row._replace(inputs=tuple(inputs)))
    return rows, [(places[source], part) for source, part in heads]
