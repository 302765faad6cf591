"""Finding the unknown sizes of a user's parameters, from the operators that they are given to."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from nbtensor.core.generator import preserved
from nbtensor.core.modes import Switch
from nbtensor.mx import nd
from nbtensor.mx.arrays import BaseArray, blank
from nbtensor.mx.context import Context
from nbtensor.mx.gluon.parameter import Parameter

Shape = tuple[int, ...]


def _dense(x: Shape, rank: int, num_hidden: int = 0, flatten: bool = True, **_: Any) -> Shape:
    return (num_hidden, math.prod(x[1:]) if flatten else x[-1])[:rank]


def _convolution(
    x: Shape, rank: int, kernel: Any = (), num_filter: int = 0, num_group: int = 1, **_: Any
) -> Shape:
    return (num_filter, x[1] // num_group, *kernel)[:rank]


def _deconvolution(
    x: Shape, rank: int, kernel: Any = (), num_filter: int = 0, num_group: int = 1, **_: Any
) -> Shape:
    return (num_filter,) if rank == 1 else (x[1], num_filter // num_group, *kernel)


def _alike(x: Shape, rank: int, **_: Any) -> Shape:
    return x[-rank:]


# (the data's shape, the parameter's number of axes, the operator's settings) -> its shape, with 0
# for a size that this does not tell. Any other operator is taken to want equal shapes.
_RULES: dict[str, Callable[..., Shape]] = {
    "fullyconnected": _dense,
    "convolution": _convolution,
    "deconvolution": _deconvolution,
    "batchnorm": lambda x, rank, axis=1, **_: (x[axis],),
    "layernorm": lambda x, rank, axis=-1, **_: (x[axis],),
    "instancenorm": lambda x, rank, **_: (x[1],),
    "leakyrelu": lambda x, rank, **_: (x[1],),
    "embedding": lambda x, rank, input_dim=0, output_dim=0, **_: (input_dim, output_dim),
    "dot": lambda x, rank, transpose_b=False, **_: (x[-1], 0)[:rank][:: -1 if transpose_b else 1],
}


class Unshaped:
    """What `hybrid_forward` gets for a parameter whose shape is not known."""

    def __init__(self, param: Parameter) -> None:
        self.param = param

    def settled(self, name: str, data: BaseArray, settings: dict[str, Any]) -> BaseArray:
        param = self.param
        if not param._has_shape():
            rule: Callable[..., Shape] = _RULES.get(name.replace("_", "").lower(), _alike)
            known = param._shape or ()
            rank = len(known) or (1 if param.name.endswith("bias") else max(data.ndim, 2))
            found = rule(data.shape, rank, **settings)
            pairs = zip(known or found, found, strict=True)
            param.shape = tuple(own if own > 0 else size for own, size in pairs)
        return _blank(param, data._ctx)


class _InferringNamespace:
    """Stands for `F`, and gives each unshaped parameter its shape on the way into an operator."""

    def __init__(self, namespace: Any) -> None:
        self._namespace = namespace

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._namespace, name)
        if isinstance(member, ModuleType):
            return _InferringNamespace(member)
        if isinstance(member, type) or not callable(member):
            return member

        def inferring(*args: Any, **kwargs: Any) -> Any:
            data = next((x for x in (*args, *kwargs.values()) if isinstance(x, BaseArray)), None)

            def settled(x: Any) -> Any:
                return (
                    x.settled(name, data, kwargs) if type(x) is Unshaped and data is not None else x
                )

            return member(*map(settled, args), **{key: settled(x) for key, x in kwargs.items()})

        return inferring


def _blank(param: Parameter, ctx: Context) -> BaseArray:
    return blank(param.shape, param.dtype, ctx)


def infer_shapes(block: Any, ctx: Context, args: Sequence[Any]) -> None:
    """Run `block.hybrid_forward` once, unrecorded, only to see where its parameters go."""
    params: dict[str, Parameter] = block._reg_params
    given = {n: _blank(p, ctx) if p._has_shape() else Unshaped(p) for n, p in params.items()}
    cause = None
    try:
        with Switch(recording=False, training=False, keep=False), preserved():
            block.hybrid_forward(_InferringNamespace(nd), *args, **given)
    except Exception as error:  # once the shapes are known, the real call shows any mistake
        cause = error
    if unknown := [param for param in params.values() if not param._has_shape()]:
        raise ValueError(
            f"Deferred initialization failed: the shape of {unknown[0].name!r}, "
            f"{unknown[0].shape}, cannot be inferred. Give it every size, or define "
            f"{type(block).__name__}.infer_shape(self, x) to set its .shape."
        ) from cause
