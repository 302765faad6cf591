"""What all ops that work element by element have in common."""

from typing import Any, ClassVar, Literal

import numpy as np

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import DType
from nbtensor.graph.errors import DTypeError
from nbtensor.graph.op import Kind, Mapped, Op, Spec, Value
from nbtensor.graph.shapes import broadcast
from nbtensor.ops.batching import aligned


class Elementwise(Op):
    """The operands broadcast. Unless told otherwise, the kernel is NumPy's of the same name."""

    kind = Kind.ELEMENTWISE
    checks_itself = True
    complex_rule: ClassVar[Literal["analytic", "own"]] = "analytic"
    takes: ClassVar[str] = "buif"  # NumPy's letters for the kinds of dtype
    gives: ClassVar[DType | None] = None  # None: the operands' dtype

    def __init__(self, name: str, *, onnx: str = "") -> None:
        super().__init__(name, onnx=onnx)
        if self.checks_itself and not self.composite and type(self).compute is Elementwise.compute:
            self.ufunc = getattr(np, name)

    def infer(self, *inputs: Any, **attrs: Any) -> Spec:
        dtype = inputs[-1].dtype
        if dtype.kind not in self.takes:
            raise DTypeError(
                f"{self} is not defined for {dtype}. Convert first, as with x.astype(nbt.int64)."
            )
        shape = broadcast(self.name, *(x.shape for x in inputs))
        return Spec(shape, dtype if self.gives is None else self.gives)

    def compute(self, xp: ArrayModule, *arrays: Array, **attrs: Any) -> Array:
        if self.composite:
            return self.define(*arrays, **attrs)
        return getattr(xp, self.name)(*arrays)

    def batch(self, mapped: Mapped, *inputs: Value, **attrs: Any) -> Value:
        return self(*aligned(mapped, inputs), **attrs)


class FloatFunction(Elementwise):
    """A function of real numbers: integers and booleans become float32 first."""

    floating = True
    takes = "f"


class Analytic(FloatFunction):
    """A function of real or complex numbers."""

    takes = "fc"
