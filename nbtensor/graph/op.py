"""An op is one entry in the table of everything that nbtensor can compute."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from nbtensor.graph.devices import array_module, device_of, is_gpu_array
from nbtensor.graph.dtypes import DType
from nbtensor.graph.errors import GradientError
from nbtensor.graph.sizes import Shape

# Rules are written once and run on two kinds of value. On bare arrays they just compute, which is
# all that a plain backward pass needs. On tensors they also make nodes, so that a gradient can be
# differentiated again, drawn or compiled.
Value: TypeAlias = Any
# What `Op.onnx` makes ONNX's ops with. It is described in io/onnx/builder.py.
Builder: TypeAlias = Any

# For each input of `Op.batch`, whether it has the rows of `vmap` along an extra first axis.
Mapped: TypeAlias = Sequence[bool]

LARGE = 2**16  # elements: the usual `Op.heavy_from`
OUT = -1  # in `Op.reads`, the op's own result


class Spec(NamedTuple):
    """All that is known about a value without computing it."""

    shape: Shape
    dtype: DType


class Kind(Enum):
    """The pattern in which an op reads its inputs."""

    SOURCE = "source"
    ELEMENTWISE = "elementwise"
    REDUCTION = "reduction"
    MATMUL = "matmul"
    CONVOLUTION = "convolution"
    GATHER = "gather"
    MOVEMENT = "movement"


class Operand:
    """A value that takes over the ops that are called on it. `Tensor` is one."""

    __slots__ = ()

    @staticmethod
    def _apply(op: Op, operands: tuple[Value, ...], attrs: dict[str, Any]) -> Value:
        raise NotImplementedError


OPS: dict[str, Op] = {}
_ON_HOST = frozenset({np.ndarray, int, float, np.float32, np.float64})  # the commonest, for speed


class Op:
    """One operation with all its rules. Operands are positional and settings go by keyword.

    A subclass gives `infer`, then `compute` or `define` or both, `vjp` if it has a gradient, and
    `batch` for `vmap`. Making an instance enters it in `OPS`, unless it is a user's.
    """

    kind: ClassVar[Kind]
    # Which operands are brought to one dtype first, and whether that must be a float.
    promoted: ClassVar[slice] = slice(None)
    # It only compares its inputs, so their dtype may widen to hold a Python int.
    compares: ClassVar[bool] = False
    floating: ClassVar[bool] = False
    # For each input, the positions of the inputs (or OUT) whose values its gradient reads.
    reads: ClassVar[tuple[tuple[int, ...], ...]] = ()
    # The inputs whose gradient always comes in new memory, which need not be copied to be kept.
    fresh_shares: ClassVar[tuple[int, ...]] = ()
    # On complex numbers, an "analytic" op's gradient rule is given the conjugates of the values
    # that it reads. Any other that reads such values is refused, unless it sees to them: "own".
    complex_rule: ClassVar[Literal["analytic", "own"] | None] = None
    # The result shares memory with the first input.
    is_view: ClassVar[bool] = False
    # The kernel refuses whatever `infer` refuses, so eager code may skip `infer` until it fails.
    checks_itself: ClassVar[bool] = False
    # From so many elements in its first input, eager training on the CPU gains by compiling it.
    heavy_from: ClassVar[int] = 0  # never
    # It belongs to the library, and so to the table.
    built_in: ClassVar[bool] = True

    def __init__(self, name: str, *, onnx: str = "") -> None:
        self.name = name
        self.onnx_name = onnx  # ONNX's op for the same thing, if it has one
        self.differentiable = type(self).vjp is not Op.vjp or type(self).vjps is not Op.vjps
        self.saves = bool(self.reads) or type(self).kept is not Op.kept
        self.kept_table = self.reads if type(self).kept is Op.kept else ()  # spares calling `kept`
        self.composite = type(self).define is not Op.define
        self.repeatable = self.built_in  # `compute` and `vjp` may be called again, to the same end
        self.ufunc: Any = None  # NumPy's function, if on the CPU there is no more to it
        if self.built_in:
            OPS[name] = self

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Value, **attrs: Any) -> Value:
        xp = np
        for operand in operands:
            if type(operand) not in _ON_HOST:
                if isinstance(operand, Operand):
                    return operand._apply(self, operands, attrs)
                if is_gpu_array(operand):
                    xp = array_module(device_of(operand))
        return self.compute(xp, *operands, **attrs)

    def infer(self, *args: Any, **attrs: Any) -> Spec | list[Spec]:
        """(*inputs) -> the shape and dtype of the result, or a list for several results."""
        raise NotImplementedError

    def compute(self, *args: Any, **attrs: Any) -> Any:
        """(xp, *arrays) -> the result in fresh memory, unless the op is a view."""
        return self.define(*args[1:], **attrs)

    def define(self, *args: Any, **attrs: Any) -> Value:
        """(*inputs) -> the result, written in simpler ops. The compiler works from this."""
        raise NotImplementedError

    def onnx(self, *args: Any, **attrs: Any) -> Value:
        """(builder, *inputs) -> the result, in ONNX's ops (`builder.Relu(x)`) and simpler ones.

        It runs on symbolic tensors. An op that ONNX cannot express raises NotImplementedError.
        """
        builder, *inputs = args
        if self.onnx_name:
            return builder.call(self.onnx_name, *inputs, **attrs)
        return self.define(*inputs, **attrs)

    def kept(self, wrt: int, count: int) -> tuple[int, ...]:
        """Which values the gradient of input `wrt`, out of `count` inputs, reads."""
        return self.reads[wrt] if self.reads else ()

    def vjp(self, *args: Any, **attrs: Any) -> Value:
        """(wrt, g, out, *inputs) -> the gradient of input number `wrt`, given the result's, `g`.

        Values that `reads` does not list arrive as their shape and dtype alone. The result may
        have the broadcast shape: the backward pass sums it down.
        """
        raise NotImplementedError

    def vjps(self, wrts: list[int], known: list[Value], attrs: dict[str, Any]) -> list[Value]:
        """The gradients of the inputs `wrts`, where `known` is [g, out, *inputs].

        An op whose gradients share work gives this in place of `vjp`.
        """
        if len(known) == 3 and not attrs:  # a function of one input: Python unpacks slowly
            return [self.vjp(0, known[0], known[1], known[2])]
        if len(wrts) == 1:
            return [self.vjp(wrts[0], *known, **attrs)]
        return [self.vjp(wrt, *known, **attrs) for wrt in wrts]

    def check_complex_gradient(self, dtype: DType) -> None:
        """Raise unless the gradient holds for operands of this complex dtype."""
        reads_numbers = self.saves and self.built_in and self.kind is not Kind.GATHER
        if reads_numbers and self.complex_rule is None:
            raise GradientError(
                f"{self} has no gradient for complex numbers, but got a recorded {dtype} tensor. "
                "Work on x.real and x.imag, or pass x.detach() if no gradient is wanted."
            )

    def batch(self, *args: Any, **attrs: Any) -> Value:
        """(mapped, *inputs) -> the results of many calls at once, stacked along a new first axis.

        It runs on tensors, for `vmap`. `mapped` tells which inputs have such an axis too, and at
        least one does. A result that is the same for all rows may come without the axis.

        NotImplemented says that the op's definition serves. An op with no rule is called once for
        each row.
        """
        raise NotImplementedError

    def release(self) -> None:
        """Drop what a user's op holds for its one node, which backward() has now freed."""
