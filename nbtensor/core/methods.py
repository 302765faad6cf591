"""The functions that can also be called as methods: `x.sum(0)` is `nbt.sum(x, 0)`."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbtensor.core.tensor import Tensor


class _From:
    """The function of the same name in this module. On first use, it takes this object's place."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, tensor: Any, kind: type | None = None) -> "Callable[..., Tensor]":
        function = getattr(import_module(f"nbtensor.arrays.{self._module}"), self._name)
        setattr(Methods, self._name, function)
        return function.__get__(tensor, kind)


class Methods:
    __slots__ = ()

    all = _From("reductions")
    any = _From("reductions")
    argmax = _From("reductions")
    argmin = _From("reductions")
    max = _From("reductions")
    mean = _From("reductions")
    min = _From("reductions")
    sum = _From("reductions")

    cumprod = _From("statistics")
    cumsum = _From("statistics")
    logsumexp = _From("statistics")
    prod = _From("statistics")
    std = _From("statistics")
    var = _From("statistics")

    abs = _From("elementwise")
    clip = _From("elementwise")
    conj = _From("elementwise")
    exp = _From("elementwise")
    log = _From("elementwise")
    round = _From("elementwise")
    sqrt = _From("elementwise")
    tanh = _From("elementwise")

    flatten = _From("shaping")
    ravel = _From("shaping")
    squeeze = _From("shaping")
    swapaxes = _From("shaping")
    repeat = _From("rearranging")

    diagonal = _From("matrices")
    trace = _From("matrices")
    dot = _From("products")

    argsort = _From("sorting")
    searchsorted = _From("sorting")
    take = _From("selecting")

    # These give tuples.
    topk: Any = _From("reductions")
    nonzero: Any = _From("selecting")
