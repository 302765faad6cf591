"""The `onnx` package's own node tests, and how they are run on an imported model."""

import warnings
from functools import cache

import numpy as np
from graph_runner import compute_checked
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from nbtensor import FileError
from nbtensor.graph.subgraph import Subgraph
from nbtensor.io.onnx.importing import import_model
from nbtensor.io.onnx.importing.folding import NeedsInput
from nbtensor.io.onnx.importing.protos import with_inner
from nbtensor.io.onnx.importing.support import supported_ops

_OURS = """BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT16 FLOAT DOUBLE COMPLEX64
COMPLEX128"""
OUR_TYPES = {TensorProto.DataType.Value(name) for name in _OURS.split()}


@cache
def cases():
    """All but the `_expanded` twins, which put the body of a function in place of its op."""
    state = np.random.get_state()
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        np.random.seed(0)
        found = collect_testcases(None)
    np.random.set_state(state)
    return [case for case in found if "_expanded" not in case.name]


def standing(case):
    """Whether the case is "run", or else is of an "other op" or an "other dtype"."""
    graph = case.model.graph
    if any(node.domain or node.op_type not in supported_ops() for node in with_inner(graph.node)):
        return "other op"
    types = {info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)}
    return "run" if types <= OUR_TYPES else "other dtype"


def replay(definition, feed):
    """The outputs of a definition, each node computed by NumPy."""
    given = {node: feed[definition.names[node]] for node in definition.placeholders}
    sizes = {}
    for node, array in given.items():
        sizes |= {str(a): b for a, b in zip(node.shape, array.shape, strict=True)}
    given |= {variable.node: variable.initial for variable in definition.variables}
    graph = Subgraph(given, definition.outputs.values()).bind(sizes)
    with np.errstate(all="ignore"):
        return graph.evaluate(list(given.values()), compute_checked)


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def check(case):
    """Run a case. Returns the inputs that had to be given when loading, as they decide a shape."""
    for inputs, outputs in case.data_sets:
        feed = {
            info.name: _array(x) for info, x in zip(case.model.graph.input, inputs, strict=True)
        }
        constants = {}
        while True:  # as a user would: do what the error says
            try:
                definition = import_model(case.model, constants=constants)
                break
            except FileError as error:
                if not isinstance(error.__cause__, NeedsInput):
                    raise
                constants[error.__cause__.name] = feed[error.__cause__.name]
        for found, wanted in zip(replay(definition, feed), map(_array, outputs), strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            if wanted.dtype.kind in "fc":
                np.testing.assert_allclose(found, wanted, rtol=case.rtol, atol=case.atol)
            else:
                np.testing.assert_array_equal(found, wanted)
    return list(constants)
