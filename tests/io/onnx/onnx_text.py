"""Small ONNX models, written in ONNX's text form."""

import numpy as np
from onnx import numpy_helper, parser

import nbtensor as nbt
from nbtensor.io.onnx.importing import import_model


def model_of(text, opset=18, **initialisers):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>\n{text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(values), name) for name, values in initialisers.items()
    )
    return model


def function(head, body):
    return f'\n<domain: "own", opset_import: ["": 18, "own": 1]>\n{head} {{ {body} }}'


def graph_of(model, **options):
    return nbt.Graph._from_definition(import_model(model, **options))
