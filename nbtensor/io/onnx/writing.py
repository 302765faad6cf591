"""Putting a model on disk, whole or not at all."""

import glob
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from nbtensor.io.files import replacing

OPSET, IR_VERSION = 20, 9
MOST_INSIDE = 2**31 - 2**26  # bytes; past protobuf's limit, the arrays go to a file of their own
_LEAST_OUTSIDE = 1024  # bytes; runtimes want shapes and axes in the model itself
_PAGE = 4096  # arrays start on one, so that a runtime can map them

Arrays = Mapping[str, NDArray[Any]]


def write(path: Path, model: ModelProto, stores: list[tuple[GraphProto, Arrays]]) -> None:
    """Write `model`, having given each of these graphs in it its arrays as initialisers."""
    total = model.ByteSize() + sum(a.nbytes for _, arrays in stores for a in arrays.values())
    # A new name each time keeps the old model with its data until the new model is in place.
    stem = f"{path.name[:200]}.weights-"
    data = path.with_name(stem + os.urandom(4).hex())
    outside: list[tuple[TensorProto, NDArray[Any]]] = []
    for graph, arrays in stores:
        for name, array in arrays.items():
            if total <= MOST_INSIDE or array.nbytes < _LEAST_OUTSIDE:
                graph.initializer.append(numpy_helper.from_array(array, name))
            else:
                kind = helper.np_dtype_to_tensor_dtype(array.dtype)
                tensor = graph.initializer.add(name=name, dims=array.shape, data_type=kind)
                outside.append((tensor, array))
    stale = list(path.parent.glob(glob.escape(stem) + "[0-9a-f]" * 8))
    try:
        with replacing(path) as draft, draft.open("wb") as file:
            if outside:
                _write_data(data, outside)
            file.write(model.SerializeToString())
            # Fields may come in any order. With the opset last, any cut-off file lacks it.
            last = ModelProto(opset_import=[helper.make_opsetid("", OPSET)])
            file.write(last.SerializeToString())
    except Exception:
        data.unlink(missing_ok=True)
        raise
    for old in stale:
        with suppress(OSError):
            old.unlink()


def _write_data(path: Path, tensors: list[tuple[TensorProto, NDArray[Any]]]) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        for tensor, array in tensors:
            file.write(bytes(-file.tell() % _PAGE))
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": path.name, "offset": file.tell(), "length": array.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
