"""The table that `Block.summary` prints."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.gluon.base import Block
from nbtensor.mx.gluon.nn.containers import HybridSequential, Sequential
from nbtensor.mx.gluon.parameter import Parameter
from nbtensor.mx.gluon.values import require

_WIDTH = 80


def _shapes(nest: Any) -> Any:
    if isinstance(nest, list | tuple):
        return [_shapes(item) for item in nest]
    return nest.shape if isinstance(nest, BaseArray) else nest


def _row(layer: str, values: Any, count: object) -> str:
    shapes = _shapes(values)
    text = ", ".join(map(str, shapes)) if isinstance(shapes, list) else str(shapes)
    return f"{layer:>20}  {text:>42} {count:>15}"


def _size(params: Any) -> int:
    return sum(param.list_data()[0].size for param in params)


def summary(root: Block, inputs: Sequence[Any]) -> str:
    rows = [_row("Input", inputs, 0)]
    used: list[Parameter] = []

    def note(block: Block, _: object, out: Any) -> None:
        used.extend(block.params.values())
        rows.append(_row(f"{type(block).__name__}-{len(rows)}", out, _size(block.params.values())))

    with ExitStack() as hooks:
        for _, block in root._walk():
            require(
                not getattr(block, "_active", False),
                f"{block.name} is hybridized, so its layers cannot be watched. Call "
                "hybridize(False) first.",
            )
            if not isinstance(block, Sequential | HybridSequential):
                hooks.enter_context(block.register_forward_hook(note))
        root(*inputs)
    total, unique = _size(used), _size(set(used))
    trainable = _size(param for param in used if param.grad_req != "null")
    return "\n".join(
        [
            "-" * _WIDTH,
            _row("Layer (type)", "Output Shape", "Param #"),
            "=" * _WIDTH,
            *rows,
            "=" * _WIDTH,
            "Parameters in forward computation graph, duplicate included",
            f"   Total params: {total}",
            f"   Trainable params: {trainable}",
            f"   Non-trainable params: {total - trainable}",
            f"Shared params in forward computation graph: {total - unique}",
            f"Unique parameters in model: {unique}",
            "-" * _WIDTH,
        ]
    )
