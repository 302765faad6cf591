"""Running a file in ONNX Runtime, once the checker has passed it."""

import numpy as np
import onnx
import onnxruntime


def runner(path):
    """A function from the model's inputs, in order, to the list of its outputs."""
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, map(np.asarray, arrays), strict=True)))


def op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def signature(path):
    """The shapes of the inputs and of the outputs, by name."""
    graph = onnx.load(path).graph
    return [
        {
            value.name: tuple(n.dim_param or n.dim_value for n in value.type.tensor_type.shape.dim)
            for value in values
        }
        for values in (graph.input, graph.output)
    ]
