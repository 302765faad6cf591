"""The parts of MXNet that are left out. They import; using one says what to use instead.

Old programs import much that they never call, and test for it with `isinstance`. So every name in
such a module is a class, which refuses only when it is called.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple, NoReturn


class _Gap(NamedTuple):
    what: str
    instead: str
    submodules: str = ""


_SYMBOLS = _Gap(
    "the Symbol interface",
    "Write the model as a gluon.HybridBlock, or define a static graph with nbtensor.Graph and run "
    "it with nbtensor.Session. gluon.SymbolBlock.imports opens a -symbol.json file.",
)
_MODULES = _Gap(
    "the Module interface",
    "Write the model with gluon.nn and train it with gluon.Trainer or nbtensor.fit. "
    "gluon.SymbolBlock.imports opens a checkpoint.",
)
_NATIVE = _Gap("native extensions", "Write the operator with nd, and compile it with nbtensor.jit.")
_ONNX = _Gap("MXNet's ONNX converter", "Use nbtensor.export_onnx and nbtensor.from_onnx.")
_CONTRIB = _Gap("contrib", "Write the operator with nd, or as an autograd.Function.")
_GAPS = {
    "attribute": _SYMBOLS,
    "callback": _MODULES,
    "contrib": _CONTRIB._replace(
        submodules="amp autograd io onnx quantization svrg_optimization sym symbol tensorboard text"
    ),
    "contrib.amp": _Gap("automatic mixed precision", "Cast the model with net.cast('float16')."),
    "contrib.onnx": _ONNX._replace(submodules="mx2onnx onnx2mx"),
    "contrib.text": _Gap(
        "contrib.text",
        "Keep the vocabulary in a dict, and give pretrained vectors to nn.Embedding with "
        "weight.set_data.",
        "embedding utils vocab",
    ),
    "executor": _SYMBOLS,
    "gluon.contrib": _Gap(
        "gluon.contrib",
        "Write the layer as a gluon.Block, and train with gluon.Trainer or nbtensor.fit.",
        "cnn data estimator nn rnn",
    ),
    "gluon.contrib.estimator": _Gap(
        "the Estimator", "Train with gluon.Trainer or nbtensor.fit.", "estimator event_handler"
    ),
    "gluon.model_zoo": _Gap(
        "the model zoo",
        "Open the model's files with gluon.SymbolBlock.imports, or an ONNX copy with "
        "nbtensor.from_onnx, or build it with gluon.nn and call load_parameters.",
        "model_store vision",
    ),
    "kvstore": _Gap(
        "KVStore",
        "gluon.Trainer adds up the gradients of several contexts by itself; for several machines "
        "use nbtensor.fit(cluster=...).",
    ),
    "library": _NATIVE,
    "model": _MODULES,
    "module": _MODULES._replace(submodules="base_module bucketing_module module"),
    "monitor": _Gap("Monitor", "Use Block.register_forward_hook, or nbtensor.show_graph."),
    "name": _SYMBOLS,
    "ndarray.sparse": _Gap(
        "sparse arrays", "Use dense ones: nd.array(matrix.toarray()) converts a SciPy matrix."
    ),
    "notebook": _Gap("MXNet's live charts", "Use nbtensor.live.", "callback"),
    "onnx": _ONNX,
    "operator": _Gap("CustomOp", "Subclass autograd.Function."),
    "recordio": _Gap(
        "RecordIO files",
        "Read pictures with gluon.data.vision.ImageFolderDataset and a DataLoader.",
    ),
    "rnn": _Gap("symbolic recurrent cells", "Use gluon.rnn."),
    "rtc": _NATIVE,
    "symbol": _SYMBOLS._replace(submodules="contrib image linalg numpy random sparse symbol"),
    "visualization": _Gap("drawing symbols", "Use nbtensor.show_graph, or Block.summary."),
}
_SHORT = {
    "kv": "kvstore",
    "mod": "module",
    "mon": "monitor",
    "sym": "symbol",
    "viz": "visualization",
}


class _Missing(type):
    """The type of a name that is left out."""

    _path: str
    _gap: _Gap

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"mx.{cls._path}: nbtensor.mx does not support {cls._gap.what}. {cls._gap.instead}"
        )

    def __getattr__(cls, name: str) -> Any:
        return _member(cls, cls._path, cls._gap, name)

    def __repr__(cls) -> str:
        return f"<mx.{cls._path}, not supported. {cls._gap.instead}>"


def _member(owner: Any, path: str, gap: _Gap, name: str) -> Any:
    if name.startswith("_"):  # Python and IPython probe for such names
        raise AttributeError(f"mx.{path} has no attribute {name!r}")
    if path == "contrib" and name in ("nd", "ndarray"):  # the one part of it that is here
        return import_module("nbtensor.mx.nd.contrib")
    member = _Missing(name, (), {"_path": f"{path}.{name}", "_gap": gap})
    setattr(owner, name, member)
    return member


def left_out(path: str, gap: _Gap | None = None) -> ModuleType:
    """The module that stands for `mx.<path>`. It and its submodules can be imported from now on."""
    name = f"nbtensor.mx.{path}"
    if name in sys.modules:
        return sys.modules[name]
    own = _GAPS[path] if gap is None else _GAPS.get(path, gap)
    module = sys.modules[name] = ModuleType(name, f"Not supported: {own.what}. {own.instead}")
    vars(module).update(
        __path__=[],
        __spec__=ModuleSpec(name, None, is_package=True),
        __getattr__=lambda member: _member(module, path, own, member),
    )
    for child in own.submodules.split():
        setattr(module, child, left_out(f"{path}.{child}", own._replace(submodules="")))
    return module


def names_left_out(path: str, names: str, what: str, instead: str) -> Callable[[str], Any]:
    """A `__getattr__` for the module `mx.<path>`, which lacks only these names."""

    def find(name: str) -> Any:
        if name not in names.split():
            raise AttributeError(f"module 'nbtensor.mx.{path}' has no attribute {name!r}")
        return _member(sys.modules[f"nbtensor.mx.{path}"], path, _Gap(what, instead), name)

    return find


def top_level(name: str) -> Any:
    """What `mx.<name>` is, for a name that is not implemented."""
    path = _SHORT.get(name, name)
    if name == "AttrScope":
        return left_out("attribute").AttrScope
    if path not in _GAPS:
        raise AttributeError(f"module 'nbtensor.mx' has no attribute {name!r}")
    return left_out(path)
