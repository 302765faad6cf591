"""Putting a model on disk, whole or not at all."""

import glob
import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, helper

from nbtensor.io.files import replacing
from nbtensor.io.onnx import wire

OPSET, IR_VERSION = 20, 9
MOST_INSIDE = 2**31 - 2**26  # bytes; past protobuf's limit, the arrays go to a file of their own
_LEAST_OUTSIDE = 1024  # bytes; runtimes want shapes and axes in the model itself
_PAGE = 4096  # arrays start on one, so that a runtime can map them

Arrays = Mapping[str, NDArray[Any]]


def write(path: Path, model: ModelProto, graph: GraphProto, forward: Arrays, rest: Arrays) -> None:
    """Write `model` with `graph`, whose initialisers are `forward`, and the `rest` of them."""
    arrays = [*forward.values(), *rest.values()]
    total = model.ByteSize() + graph.ByteSize() + sum(array.nbytes for array in arrays)
    # A new name each time keeps the old model with its data until the new model is in place.
    stem = f"{path.name[:200]}.weights-"
    data = path.with_name(stem + os.urandom(4).hex())
    outside: wire.Pieces = []
    offset = 0

    def initialiser(name: str, array: NDArray[Any]) -> wire.Pieces:
        nonlocal offset
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, dims=array.shape, data_type=kind)
        packed = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        raw = packed.reshape(-1).view(np.uint8).data
        if total <= MOST_INSIDE or len(raw) < _LEAST_OUTSIDE:
            return [tensor.SerializeToString(), *wire.field(wire.RAW_DATA, [raw])]
        padding = -offset % _PAGE
        outside.extend([bytes(padding), raw])
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": data.name, "offset": offset + padding, "length": len(raw)}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        offset += padding + len(raw)
        return [tensor.SerializeToString()]

    def filled(graph: GraphProto, arrays: Arrays) -> wire.Pieces:
        fields = (wire.field(wire.INITIALIZER, initialiser(*pair)) for pair in arrays.items())
        return [graph.SerializeToString(), *chain.from_iterable(fields)]

    pieces = [model.SerializeToString(), *wire.field(wire.GRAPH, filled(graph, forward))]
    if rest:  # this is ONNX's place for what only training needs, and runtimes pass over it
        training = filled(GraphProto(name="nbtensor.training"), rest)
        pieces += wire.field(wire.TRAINING_INFO, wire.field(wire.ALGORITHM, training))
    # Fields may come in any order. With the opset last, any cut-off file lacks it.
    pieces.append(ModelProto(opset_import=[helper.make_opsetid("", OPSET)]).SerializeToString())
    stale = list(path.parent.glob(glob.escape(stem) + "[0-9a-f]" * 8))
    try:
        with replacing(path) as draft, draft.open("wb") as file:
            if outside:
                with replacing(data) as data_draft, data_draft.open("wb") as data_file:
                    data_file.writelines(outside)
            file.writelines(pieces)
    except Exception:
        data.unlink(missing_ok=True)
        raise
    for old in stale:
        with suppress(OSError):
            old.unlink()
