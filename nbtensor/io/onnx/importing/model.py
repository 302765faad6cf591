"""From an ONNX model to the definition of a static graph."""

import logging
import sys
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray
from onnx import ModelProto

from nbtensor.capture.tracing import Trace
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Tensor
from nbtensor.graph.definition import Definition
from nbtensor.graph.node import Node
from nbtensor.graph.scopes import SCOPE
from nbtensor.graph.walk import ancestry
from nbtensor.io.files import FileError
from nbtensor.io.onnx.importing import support
from nbtensor.io.onnx.importing.control import either_way
from nbtensor.io.onnx.importing.inputs import Inputs
from nbtensor.io.onnx.importing.protos import opsets_of
from nbtensor.io.onnx.importing.sizes import check_shape
from nbtensor.io.onnx.importing.tables import classes_of
from nbtensor.io.onnx.importing.walking import GraphImporter
from nbtensor.io.record.soundness import check_node

_MOST_OPS = 500_000  # of our own, over all attempts
_MOST_ATTEMPTS = 200


class _Inspector(Trace):
    """Checks each node. One of ONNX's may become thousands, so they have a limit of their own."""

    count = 0

    def made(self, node: Node) -> None:
        check_shape(node.shape)
        # Native code trusts what the functions around an op see to, and the rules go round those.
        check_node(node)
        self.count += 1
        if self.count > _MOST_OPS:
            raise FileError(f"The model comes to more than {_MOST_OPS:,} ops, which is the limit.")


def import_model(
    model: ModelProto,
    arrays: Mapping[str, NDArray[Any]] | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    layers: bool = False,
) -> Definition:
    """What `model` computes, in our own ops.

    Args:
        arrays: The values of those initialisers that the model itself does not hold.
        constants: Values for inputs that are to be fixed, not fed. An input that decides a shape,
            such as the axes of a sum, must be.
        shapes: Shapes for inputs, in place of the file's. None leaves an axis free.
        layers: If the file names no modules, make up a scope for each of its nodes.
    """
    support.check(model)
    inputs = Inputs(model.graph, constants or {}, shapes or {})
    with Switch(trace=_Inspector(), recording=False, keep=False, frame=sys._getframe()):
        # Each clash of shapes that tells us about a free size is worth another attempt.
        for _ in range(_MOST_ATTEMPTS):
            try:
                return either_way(lambda: _definition(model, arrays or {}, inputs, layers))
            except FileError as error:
                if not inputs.learn(error.__cause__):
                    raise
    raise FileError(
        f"More than {_MOST_ATTEMPTS} of the model's free sizes turn out not to be free. Give the "
        "shapes of its inputs when loading, with shapes={input: shape}."
    )


def _definition(
    model: ModelProto, arrays: Mapping[str, Any], inputs: Inputs, layers: bool
) -> Definition:
    SCOPE.set(None)
    importer, given = GraphImporter(model, arrays, layers), inputs.tensors()
    results = importer.results(model.graph, given, opsets_of(model).get("", support.OLDEST_OPSET))
    outputs = {}
    for info, result in zip(model.graph.output, results, strict=True):
        if not isinstance(result, Tensor):
            raise FileError(
                f"The output {info.name!r} is not a tensor, and a graph gives only those."
            )
        outputs[info.name] = result._node()
    if not outputs:
        raise FileError("The model has no outputs.")
    names = {x._node(): name for name, x in given.items() if "name" in x._node().attrs}
    placeholders = list(names)
    nodes = ancestry([*outputs.values(), *placeholders])
    for node in nodes:
        node.calls = None  # they all came from one line of the user's, but not from a loop
    variables, guesses = importer.state.settled(nodes)
    taken = {*names.values(), *outputs}
    for variable in variables:
        if (name := variable.node.attrs["name"]) not in taken:
            names[variable.node] = name
            taken.add(name)
    if undecided := importer.ties.undecided:
        logging.getLogger("nbtensor").warning(
            "nbtensor: %s have equal weights, and the file does not show whether they share them. "
            "They train apart, as copies. If they are tied, export with dynamo=True or with "
            "do_constant_folding=False.",
            f"{' and '.join(undecided[0][:2]):.200}",
        )
    classes = classes_of(model.graph)
    return Definition(
        nodes, names, placeholders, variables, outputs, guesses=guesses, classes=classes
    )
