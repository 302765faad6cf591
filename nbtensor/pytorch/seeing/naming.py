"""A call of PyTorch in the words of our ops, so that the views draw `x.mul(2)` as they do ours."""

import math
from typing import Any, NamedTuple

import torch

from nbtensor.graph.op import OPS, Kind
from nbtensor.pytorch.seeing.arrays import tensors_of

_SPELLINGS = {
    "arccos": "acos",
    "arccosh": "acosh",
    "arcsin": "asin",
    "arctanh": "atanh",
    "astype": "to type type_as float double half bfloat16 long int bool",
    "broadcast_to": "expand expand_as",
    "concat": "cat concatenate",
    "copy": "clone contiguous",
    "detach": "data",
    "divide": "div truediv true_divide",
    "equal": "eq",
    "floor_divide": "floordiv",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "matmul": "mm bmm mv dot",
    "multi_head_attention": "multi_head_attention_forward",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "overwrite": "copy",
    "power": "pow",
    "put_flat": "put",
    "remainder": "mod",
    "reshape": "view view_as reshape_as flatten unflatten ravel squeeze unsqueeze",
    "rnn": "rnn_tanh rnn_relu",
    "subtract": "sub",
    "take_along_axis": "gather take_along_dim",
    "transpose": "permute t T mT swapaxes swapdims movedim moveaxis",
}
_OURS = {theirs: ours for ours, spellings in _SPELLINGS.items() for theirs in spellings.split()}

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul")
_REFLECTED = {f"r{name}" for name in _OPERATORS}
_AUGMENTED = {f"i{name}" for name in (*_OPERATORS, "and", "or", "xor", "lshift", "rshift")}
_WRITERS = {"__setitem__", *(f"__{name}__" for name in _AUGMENTED)}
_INFIX = {_OURS.get(name, name) for name in (*_OPERATORS, "eq", "ne", "lt", "le", "gt", "ge")}

_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag", "data"}  # those that compute something
_BOOKKEEPING = {"grad", "backward", "requires_grad_", "detach_", "share_memory_", "__deepcopy__"}
_VIEWS = {"reshape", "transpose", "index", "broadcast_to"}
_ELEMENTWISE = {"clamp", "clamp_min", "clamp_max", "masked_fill", "reciprocal", "rsqrt", "square"}
_REDUCTIONS = {"sum", "mean", "max", "min", "amax", "amin", "argmax", "argmin", "prod", "logsumexp"}
_ALONG_AXIS = {"softmax", "log_softmax", "concat", "stack", "cumsum"}
_SETTINGS = ("p", "min", "max", "negative_slope", "alpha")


def is_plain_property(function: Any) -> bool:
    """Such as `x.shape`. Most calls are these."""
    is_property = getattr(function, "__name__", "") == "__get__"
    return is_property and getattr(function.__self__, "__name__", "") not in _PROPERTIES


class Invocation(NamedTuple):
    """One call, as a `TorchFunctionMode` is told of it."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def spelling(self) -> str:
        """PyTorch's name for it. Empty if it computes nothing, as with `x.requires_grad_()`."""
        name = getattr(self.function, "__name__", "call")
        if name == "__get__":
            return self.function.__self__.__name__
        return "" if name in _BOOKKEEPING else name

    @property
    def name(self) -> str:
        """Ours, if we have the same op."""
        word = self.spelling.strip("_")
        word = word[1:] if word in _REFLECTED or word in _AUGMENTED else word
        return _OURS.get(word, word)

    def tensors(self) -> list[torch.Tensor]:
        return tensors_of((self.args, self.kwargs))

    def written(self) -> list[torch.Tensor]:
        """The arguments that it overwrites with its result."""
        name = self.spelling
        if name in _WRITERS or (name[-1:] == "_" != name[-2:-1]) or self.kwargs.get("inplace"):
            return tensors_of(self.args[0]) if self.args else self.tensors()[:1]
        return tensors_of(self.kwargs["out"]) if "out" in self.kwargs else []

    def updated(self) -> list[torch.Tensor]:
        """Those, and any that it may change on the side, such as running statistics."""
        if self.spelling in ("batch_norm", "instance_norm"):
            return [x for x in self.tensors()[1:] if not x.requires_grad]
        return self.tensors() if self.kwargs.get("max_norm") is not None else self.written()

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


class Place(int):
    """Stands for a tensor, by its place among those of a call."""


class Wording(NamedTuple):
    name: str
    kind: Kind
    attrs: dict[str, Any]
    operands: list[Any]  # in the order of our op's: each a `Place`, or a plain number

    @property
    def is_view(self) -> bool:
        return self.name in _VIEWS


def describe(call: Invocation, tensors: list[torch.Tensor], result: torch.Tensor) -> Wording:
    """`tensors` are the call's, and `result` is its first."""
    name, attrs = _name_and_attrs(call, tensors)
    kind = OPS[name].kind if name in OPS else Kind.GATHER
    kind = Kind.ELEMENTWISE if name in _ELEMENTWISE else kind
    if kind is Kind.ELEMENTWISE and name != "batch_norm":
        fits = all(_stretches(x.shape, result.shape) for x in tensors)
        kind = kind if fits else Kind.GATHER  # PyTorch's losses also take the mean
    operands: list[Any] = list(map(Place, range(len(tensors))))
    given = [x for x in call.args if isinstance(x, torch.Tensor) or type(x) in (int, float)]
    has_numbers = kind is Kind.ELEMENTWISE or name == "put"
    if has_numbers and sum(isinstance(x, torch.Tensor) for x in given) == len(tensors):
        places = iter(operands)
        given = [call.args[0], call.args[2]] if name == "put" else given
        operands = [next(places) if isinstance(x, torch.Tensor) else x for x in given]
    if name not in _INFIX and all(isinstance(x, Place) for x in operands):
        settings = (*call.args, *call.kwargs.values())  # by which find_nan knows a mask
        operands += [x for x in settings if type(x) is float and math.isinf(x)]
    is_turned = name == "embedding" and not tensors[0].is_floating_point()
    if is_turned or call.spelling.strip("_") in _REFLECTED:
        operands.reverse()
    if name in _INFIX and (len(operands) != 2 or call.kwargs):
        name = f"torch.{call.spelling.strip('_')}"  # `a + b` would hide a setting such as alpha
    return Wording(name, kind, attrs, operands)


def _name_and_attrs(call: Invocation, tensors: list[torch.Tensor]) -> tuple[str, dict[str, Any]]:
    name, rank = call.name, tensors[0].ndim if tensors else 0
    attrs = {key: call.kwargs[key] for key in _SETTINGS if type(call.kwargs.get(key)) is float}
    axis = call.argument(1, "dim", call.kwargs.get("axis"))
    if name in ("getitem", "setitem"):
        key = _basic_key(call.args[1], rank)
        if name == "getitem" and key is not None:
            return "index", {"key": key}
        if name == "getitem":  # our gather takes row numbers for the leading axes
            parts = call.args[1] if isinstance(call.args[1], tuple) else call.args[1:]
            are_rows = all(torch.is_tensor(x) and x.dtype != torch.bool for x in parts)
            return "gather" if are_rows else "getitem", {}
        is_plain = isinstance(call.args[2], torch.Tensor) or type(call.args[2]) in (int, float)
        return ("put", {"key": key}) if key is not None and is_plain else ("scatter", {})
    if name == "transpose":
        # Every axis gets another length, which tells where it went.
        marked = torch.empty(tuple(range(2, rank + 2)), device="meta")
        moved = call.function(marked, *call.args[1:], **call.kwargs)
        return name, {"axes": tuple(size - 2 for size in moved.shape)}
    if name in ("max", "min") and len(tensors) == 2:
        return f"{name}imum", {}
    if name in _REDUCTIONS and rank:
        axes = range(rank) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
        return name, {"axes": tuple(each % rank for each in axes)}
    if name in _ALONG_AXIS:
        return name, {"axis": axis}
    if name == "gelu" and call.kwargs.get("approximate") == "tanh":
        return "gelu_tanh", {}
    if name in ("rnn", "gru", "lstm"):  # a packed sequence comes with its batch sizes, as integers
        return name, {"steps_first": rank == 3 and call.args[-1] is False}
    if name == "multi_head_attention":
        return name, {"steps_first": rank == 3}
    return name, attrs


def _basic_key(key: Any, rank: int) -> tuple[Any, ...] | None:
    """With an entry for every axis. None if it has more than whole numbers and slices."""
    parts = list(key) if isinstance(key, tuple) else [key]
    for part in parts:
        ends = (part.start, part.stop, part.step) if isinstance(part, slice) else (part,)
        if not all(end is None or end is ... or type(end) is int for end in ends):
            return None
    rest = [slice(None)] * (rank - sum(part is not None and part is not ... for part in parts))
    at = parts.index(...) if ... in parts else len(parts)
    return (*parts[:at], *rest, *parts[at + 1 :])


def _stretches(shape: torch.Size, to: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(own in (1, size) for own, size in pairs)
