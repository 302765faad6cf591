"""Running `hybrid_forward` on symbols, which note the operators that are called on them.

This is how MXNet itself hybridizes, so whatever it could export can be traced here. The list is of
MXNet's operators, not of our ops, so that a batch norm or a dropout stays one, and can be trained.
"""

from __future__ import annotations

import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from nbtensor.graph.scopes import SCOPE
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.lifting import Traced
from nbtensor.mx.operators.arithmetic import BINARY
from nbtensor.mx.operators.operands import as_tuple
from nbtensor.mx.operators.table import OPERATORS, understood
from nbtensor.mx.symbols import engine
from nbtensor.mx.symbols.files import VARIABLE, Output, Row

_WAY_OUT = "nbt.export_onnx(net, path, example=x) writes any block as an ONNX file."
_OF_PYTHON = {"moveaxis", "histogram", "contrib.isnan", "contrib.isinf", "contrib.isfinite"}
_VARIADIC = {
    "concat", "Concat", "stack", "add_n", "ElementWiseSum", "UpSampling", "Crop", "khatri_rao",
    "_rnn_param_concat", "_npi_concatenate", "_npi_stack",
}  # fmt: skip
_numbers = itertools.count()


class Call:
    """A `Row` that does not know its place yet. A variable has the `parameter` that it reads."""

    def __init__(
        self,
        op: str,
        name: str,
        settings: dict[str, str],
        inputs: Sequence[Symbol] = (),
        parameter: Any = None,
    ) -> None:
        self.op, self.name, self.settings, self.inputs = op, name, settings, inputs
        self.parameter, self.number = parameter, next(_numbers)


def cannot(what: str) -> NotImplementedError:
    return NotImplementedError(f"A symbol file cannot hold {what}. {_WAY_OUT}")


def _arithmetic(name: str, swap: bool = False) -> Callable[[Symbol, Any], Any]:
    return lambda x, other: binary(name, other, x) if swap else binary(name, x, other)


class Symbol(Traced):
    """One result of a call. Like MXNet's, it has no shape and no values."""

    def __init__(self, call: Call, part: int, numpy_like: bool) -> None:
        self.call, self.part, self.numpy_like = call, part, numpy_like

    @property
    def F(self) -> Namespace:
        return Namespace(self.numpy_like)

    def operated(self, name: str, arrays: Sequence[Any], settings: Mapping[str, Any]) -> Any:
        return self.F.operator(name, *arrays, **settings)

    def refuse(self, name: str) -> NoReturn:
        raise cannot(name)

    def variable_for(self, parameter: Any) -> Symbol:
        values = parameter.list_data()[0]
        facts = {"__shape__": str(values.shape), "__storage_type__": "0"}
        return Symbol(Call(VARIABLE, parameter.name, facts, (), parameter), 0, self.numpy_like)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "dtype" and self.call.parameter is not None:
            return self.call.parameter.dtype
        if name in ("shape", "ndim", "size", "dtype", "context", "ctx", "asnumpy", "asscalar"):
            raise cannot(f"code that reads x.{name}, which is not known until the model runs")
        return partial(getattr(self.F.np if self.numpy_like else self.F, name), self)

    def reshape(self, *sizes: Any, **settings: Any) -> Any:
        shape = [sizes[0] if len(sizes) == 1 else sizes] if sizes else []
        return self.__getattr__("reshape")(*shape, **settings)

    def transpose(self, *axes: Any, **settings: Any) -> Any:
        return self.__getattr__("transpose")(*([axes] if len(axes) > 1 else axes), **settings)

    @property
    def T(self) -> Any:
        return self.transpose()

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return self.F.cast(self, dtype)

    def __getitem__(self, key: Any) -> NoReturn:
        raise cannot("x[...]. Write it with F.slice_axis or F.take")

    def __len__(self) -> NoReturn:
        raise cannot("code that counts or tests x, which has no values until the model runs")

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self.F.abs(self)

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("multiply")
    __sub__, __rsub__ = _arithmetic("subtract"), _arithmetic("subtract", True)
    __truediv__, __rtruediv__ = _arithmetic("divide"), _arithmetic("divide", True)
    __mod__, __rmod__ = _arithmetic("modulo"), _arithmetic("modulo", True)
    __pow__, __rpow__ = _arithmetic("power"), _arithmetic("power", True)
    __lt__, __le__ = _arithmetic("lesser"), _arithmetic("lesser_equal")
    __gt__, __ge__ = _arithmetic("greater"), _arithmetic("greater_equal")
    __eq__, __ne__ = _arithmetic("equal"), _arithmetic("not_equal")
    __hash__ = object.__hash__


_MIRRORED = {"greater": "lesser", "lesser": "greater"}
_MIRRORED |= {f"{a}_equal": f"{b}_equal" for a, b in _MIRRORED.items()}


def binary(name: str, lhs: Any, rhs: Any) -> Any:
    """The function `name` of `BINARY`. One operand may be a number."""
    x, other = (lhs, rhs) if isinstance(lhs, Symbol) else (rhs, lhs)
    if not isinstance(other, Symbol | int | float | np.number):
        raise _no_symbol(name, other)
    if x is not lhs:
        name = _MIRRORED.get(name, name)
    table = engine.NUMPY_ARITHMETIC if x.numpy_like else engine.ARITHMETIC
    if (op := next((key for key, own in table.items() if own == name), None)) is None:
        raise cannot(f"{name} of mx.np arrays")
    start = "_npi_" if x.numpy_like else "_"
    if isinstance(other, Symbol):  # as `nd` does, though MXNet's symbols would not broadcast
        return x.F.emit(f"{start if x.numpy_like else 'broadcast_'}{op}", [lhs, rhs], {})
    is_reversed = x is not lhs and name in ("subtract", "divide", "modulo", "power")
    settings = {"scalar": float(other), "is_int": isinstance(other, int | np.integer)}
    return x.F.emit(f"{start}{'r' * is_reversed}{op}_scalar", [x], settings)


def _no_symbol(name: str, value: Any) -> NotImplementedError:
    return cannot(
        f"a {type(value).__name__} as an operand of {name}. Make it a gluon.Constant, which "
        "hybrid_forward is given by name"
    )


class Namespace:
    """`F`, for symbols."""

    def __init__(self, numpy_like: bool, prefix: str = "") -> None:
        self._numpy_like, self._prefix = numpy_like, prefix

    def __getattr__(self, name: str) -> Any:
        if name in ("contrib", "linalg", "random", "np", "npx"):
            return Namespace(self._numpy_like, f"{name}.")
        whole = self._prefix + name
        if self._prefix == "npx.":
            from nbtensor.mx.npx import FROM_ND

            whole = FROM_ND.get(name, whole)
        if whole in _SPECIAL:
            return partial(_SPECIAL[whole], self)
        if whole in OPERATORS and whole not in _OF_PYTHON:
            return partial(self.operator, whole)
        if whole in BINARY:
            return partial(binary, whole)
        start = {"np.": ("_npi_", "_np_"), "npx.": ("_npx_",)}.get(self._prefix, ())
        if op := next((each + name for each in start if engine.function_of(each + name)), None):
            return partial(self.operator, op)
        raise cannot(f"F.{self._prefix}{name}")

    def operator(self, op: str, /, *args: Any, name: str | None = None, **kwargs: Any) -> Any:
        """A call of an operator of `nd`, or of one that only the engine has."""
        function: Any = OPERATORS.get(op) or engine.function_of(op)
        given = inspect.signature(function).bind(*args, **understood(kwargs))
        inputs, settings = list[Any](), dict[str, Any]()
        for key, value in given.arguments.items():
            is_variadic = given.signature.parameters[key].kind is inspect.Parameter.VAR_POSITIONAL
            if is_variadic or isinstance(value, Symbol | BaseArray):
                inputs += value if is_variadic else [value]
            elif value is not None or key == "end":
                settings[key] = value
        if strangers := [x for x in inputs if not isinstance(x, Symbol)]:
            raise _no_symbol(op, strangers[0])
        if "bias" in given.arguments and given.arguments.get("no_bias", op == "Deconvolution"):
            inputs = inputs[:2]
        settings = _from_weight(op, inputs) | settings
        return self.emit(f"_{op.replace('.', '_')}" if "." in op else op, inputs, settings, name)

    def emit(
        self,
        op: str,
        inputs: Sequence[Symbol],
        settings: Mapping[str, Any],
        name: str | None = None,
    ) -> Any:
        """The result, or the list of results, of one more call."""
        texts = {key: _text(key, value) for key, value in settings.items()}
        texts |= {"num_args": str(len(inputs))} if op in _VARIADIC else {}
        call = Call(op, name or _name(op), texts, inputs)
        count = engine.result_count(op, understood(texts))
        results = [Symbol(call, part, self._numpy_like) for part in range(count)]
        return results if count > 1 else results[0]


def _from_weight(op: str, inputs: Sequence[Symbol]) -> dict[str, Any]:
    """Settings that MXNet insists on, and that our operators read off the weight."""
    if len(inputs) < 2 or (weight := inputs[1].call.parameter) is None:
        return {}
    first, *rest = weight.shape or (1,)
    return {
        "FullyConnected": {"num_hidden": first},
        "Convolution": {"num_filter": first, "kernel": tuple(rest[1:])},
        "Embedding": {"input_dim": first, "output_dim": rest[0] if rest else 0},
    }.get(op, {})


def _text(key: str, value: Any) -> str:
    if key == "dtype" and not isinstance(value, str):
        return np.dtype(value).name
    if isinstance(value, list | tuple | np.ndarray):
        return str(tuple(x.item() if isinstance(x, np.generic) else x for x in value))
    return str(value)


def _name(op: str) -> str:
    """As Gluon names them: "dense0_fwd" in one of its layers, and after the operator elsewhere."""
    block = scope.module if (scope := SCOPE.get()) else None
    is_layer = type(block).__module__.startswith("nbtensor.")
    return getattr(block, "prefix", "") + ("fwd" if is_layer else op.lstrip("_").lower())


def _filled(F: Namespace, shape: Any, val: float, ctx: Any = None, dtype: Any = None) -> Any:
    settings = {"shape": as_tuple(shape), "dtype": np.dtype(dtype or "float32")}
    return F.emit("_full", [], settings | {"value": val}) if val else F.emit("_zeros", [], settings)


def _arange(
    F: Namespace,
    start: float,
    stop: Any = None,
    step: float = 1,
    repeat: int = 1,
    dtype: Any = None,
) -> Any:
    settings = {"start": start, "stop": stop, "step": step, "repeat": repeat}
    return F.emit("_arange", [], settings | {"dtype": np.dtype(dtype or "float32")})


def _split(
    F: Namespace, ary: Symbol, indices_or_sections: Any, axis: int = 0, squeeze_axis: bool = False
) -> Any:
    is_count = isinstance(cuts := indices_or_sections, int)
    settings = {"indices": () if is_count else (0, *cuts), "sections": cuts if is_count else 0}
    return F.emit("_split_v2", [ary], settings | {"axis": axis, "squeeze_axis": squeeze_axis})


def _random(name: str, keys: tuple[str, str], F: Namespace, /, *args: Any, **settings: Any) -> Any:
    settings |= dict(zip((*("data",) * name.endswith("like"), *keys, "shape"), args, strict=False))
    like = [settings.pop("data")] if "data" in settings else []
    if any(isinstance(value, Symbol) for value in settings.values()):
        raise cannot(f"F.random.{name} with arrays as its settings")
    return F.emit(f"_random_{name}", like, settings)


# The functions of `F` that MXNet writes in Python, on top of an operator.
_SPECIAL: dict[str, Callable[..., Any]] = {
    "full": _filled,
    "zeros": lambda F, shape, *rest, **more: _filled(F, shape, 0, *rest, **more),
    "ones": lambda F, shape, *rest, **more: _filled(F, shape, 1, *rest, **more),
    "arange": _arange,
    "split_v2": _split,
    "np.concatenate": lambda F, seq, axis=0: F.emit("_npi_concatenate", seq, {"axis": axis}),
    "np.stack": lambda F, arrays, axis=0: F.emit("_npi_stack", arrays, {"axis": axis}),
    "np.swapaxes": lambda F, a, axis1, axis2: F.operator("_npi_swapaxes", a, axis1, axis2),
    "np.abs": lambda F, x: F.emit("_npi_absolute", [x], {}),
    **{
        f"random.{name}{like}": partial(_random, name + like, keys)
        for name, keys in (("normal", ("loc", "scale")), ("uniform", ("low", "high")))
        for like in ("", "_like")
    },
}


def listed(outputs: Sequence[Symbol]) -> tuple[list[Row], list[Output], list[Any]]:
    """The rows that `outputs` need, the outputs among them, and each row's parameter or None."""
    calls, waiting = set[Call](), [x.call for x in outputs]
    while waiting:
        if (call := waiting.pop()) not in calls:
            calls.add(call)
            waiting += [x.call for x in call.inputs]
    rows: list[Row] = []
    places: dict[Any, int] = {}
    parameters, names = [], Counter[str]()
    for call in sorted(calls, key=lambda call: call.number):
        if (source := call.parameter or call) not in places:  # a parameter may be read again
            places[source], name = len(rows), call.name
            if (count := names[name]) and call.op == VARIABLE:
                raise ValueError(
                    f"Two parameters or inputs are called {name!r}. Give a block another prefix."
                )
            names[name] += 1
            inputs = tuple((places[x.call], x.part) for x in call.inputs)
            rows.append(Row(call.op, f"{name}_{count}" if count else name, call.settings, inputs))
            parameters.append(call.parameter)
        places[call] = places[source]
    return rows, [(places[x.call], x.part) for x in outputs], parameters
