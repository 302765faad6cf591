"""A predictor as one safetensors file: weights as tensors, and all else as JSON beside them."""

import json
import zlib
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.creation import asarray
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Tensor
from nbtensor.graph.definition import Definition
from nbtensor.graph.devices import Device, as_device
from nbtensor.graph.errors import CompileError, GraphError, ShapeError
from nbtensor.io.files import AGAIN, FileError, PathLike, as_path, check_version
from nbtensor.io.record import graphs as record
from nbtensor.io.saving import read_nest, write_nest
from nbtensor.nn.module import Module
from nbtensor.static.graph import Graph
from nbtensor.static.session import Session
from nbtensor.training.evaluation.class_predictions import LinkFunction
from nbtensor.training.predicting import Predictor

VERSION = "1"
_VERSION_KEY, _KEY = "nbtensor.predictor_version", "nbtensor.predictor"
_CRC_KEY = "nbtensor.crc32"

_P = TypeVar("_P", bound=Predictor)


def save(predictor: Predictor, path: PathLike, with_graph: bool) -> None:
    target, model = as_path(path, "Predictor.save"), predictor.model
    if not (with_graph or isinstance(model, Module)):
        raise TypeError("Predictor.save: graph=False is for a module, but the model is a function.")
    state = model.state_dict() if isinstance(model, Module) else {}
    weights = {name: tensor.numpy() for name, tensor in state.items()}
    constants: dict[str, NDArray[Any]] = {}
    graph = None
    if with_graph:
        traced = _traced(predictor)
        names = {id(v.initial): traced.names[v.node] for v in traced.variables}

        def store(array: NDArray[Any]) -> str:
            name = names.get(id(array), "")
            if name in weights and _same(weights[name], array):
                return f"model/{name}"
            constants[name := str(len(constants))] = array
            return f"constants/{name}"

        graph = record.written(traced, store, placed=False)
    text = json.dumps(
        {
            "classes": predictor.classes,
            "encoding": predictor.encoding and predictor.encoding.to_json(),
            "columns": [[_plain(name) for name in names] for names in predictor._columns],
            # Shapes alone: no row of the training data goes into the file.
            "inputs": [[rows.shape[1:], rows.dtype.name] for rows in predictor._example],
            "dtype": predictor._dtype.name,
            "link": predictor._link(),
            "graph": graph,
            "own_loss": predictor._has_own_loss,
        }
    )
    tensors = {key: x for key, x in (("model", weights), ("constants", constants)) if x}
    write_nest(target, tensors, {_VERSION_KEY: VERSION, _KEY: text, _CRC_KEY: _crc(text)})


def load(kind: type[_P], path: PathLike, model: Any, device: Device | None) -> _P:
    from nbtensor.data.tables.encoding import Encoding

    source, place = as_path(path, "Predictor.load"), as_device(device)
    if model is not None and not isinstance(model, Module):
        raise TypeError(f"Predictor.load: model is {model!r:.60}. Pass a module, or leave it out.")
    tensors, metadata = read_nest(source)
    if _KEY not in metadata:
        raise FileError(f"{source} holds tensors, but no predictor. Open it with nbt.load.")
    check_version(source, metadata.get(_VERSION_KEY, VERSION), VERSION)
    if metadata.get(_CRC_KEY) != _crc(metadata[_KEY]):
        raise FileError(f"{source} is damaged: its settings do not match their checksum. {AGAIN}.")

    def fetch(name: str) -> NDArray[Any]:
        group, key = name.split("/", 1)
        return tensors[group][key]

    with record.reading(source):
        saved = json.loads(metadata[_KEY])
        if model is None and saved["graph"] is None:
            raise FileError("it was saved with graph=False, so pass a model to load it into.")
        predictor = kind(
            _SavedModel(record.parsed(saved["graph"], fetch, lambda _: place))
            if model is None
            else model,
            saved["classes"],
            saved["encoding"] and Encoding.from_json(saved["encoding"]),
            saved["columns"],
            [np.broadcast_to(np.zeros((), dtype), (2, *row)) for row, dtype in saved["inputs"]],
            np.dtype(saved["dtype"]),
            place,
            saved["link"] and LinkFunction(*saved["link"]),
            model is not None and bool(saved.get("own_loss")),
        )
    if model is not None:
        model.load_state_dict({name: asarray(x) for name, x in tensors.get("model", {}).items()})
        for first in list(model.parameters())[:1]:
            predictor._dtype, predictor._device = first.dtype, first.device
    return predictor


def _traced(predictor: Predictor) -> Definition:
    if isinstance(predictor.model, _SavedModel):
        return predictor.model.graph._definition()
    try:
        with Switch(training=False, evaluating=True):
            example = predictor._tensors(predictor._example)
            model = _Predicting(predictor) if predictor._has_own_loss else predictor.model
            return Graph.from_model(model, example)._definition()
    except (CompileError, GraphError, ShapeError) as error:
        error.add_note(
            "To save this predictor without its graph, pass graph=False, and give the model to "
            "Predictor.load."
        )
        raise


class _Predicting(Module):
    """What `predict` computes with a model that returns its own loss."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.model, self._answer = predictor.model, predictor._call

    def forward(self, *inputs: Tensor) -> Any:
        return self._answer(*inputs)


class _SavedModel:
    """The graph as a model. It runs on NumPy, as the model did, and so gives the same digits."""

    def __init__(self, definition: Definition) -> None:
        self.graph = graph = Graph._from_definition(definition)
        self._session, names = Session(graph, seed=0, compile=False), list(graph.outputs)
        self._fetches: Any = graph.outputs
        if names == ["output"]:
            self._fetches = graph.outputs["output"]
        elif names == [f"output{place}" for place in range(len(names))]:
            self._fetches = tuple(graph.outputs.values())

    def __call__(self, *inputs: Tensor) -> Any:
        feeds = dict(zip(self.graph.placeholders, inputs, strict=True))
        return self._session.run(self._fetches, feeds)


def _same(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return a.dtype == b.dtype and np.array_equal(a, b, equal_nan=True)


def _plain(name: Any) -> Any:
    if not isinstance(name := name.item() if isinstance(name, np.generic) else name, str | int):
        raise TypeError(f"Predictor.save: the column name {name!r} is not text. Rename it.")
    return name


def _crc(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
