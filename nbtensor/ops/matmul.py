"""Matrix products."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import DType
from nbtensor.graph.errors import ShapeError, ShapeMismatch
from nbtensor.graph.op import Builder, Kind, Mapped, Op, Spec, Value
from nbtensor.graph.precision import BFLOAT16, factors
from nbtensor.graph.shapes import broadcast
from nbtensor.graph.sizes import same_size
from nbtensor.ops.batching import aligned
from nbtensor.ops.kernels import LONGEST_VECTOR_PRODUCT, product
from nbtensor.ops.movement import reshape, transpose


def flipped(x: Value) -> Value:
    """Each matrix in `x` transposed."""
    return transpose(x, axes=(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def as_rows(x: Value) -> Value:
    """(..., width) -> (rows, width)"""
    return x if x.ndim == 2 else reshape(x, shape=(math.prod(x.shape[:-1]), x.shape[-1]))


def _as_one_product(stack: Value, matrix: Value) -> Value:
    return reshape(matmul(as_rows(stack), matrix), shape=(*stack.shape[:-1], matrix.shape[1]))


@lru_cache(maxsize=4)
def _ones(count: int, dtype: DType) -> Array:
    return np.ones(count, dtype)


class Matmul(Op):
    """a @ b. A vector counts as a row on the left and a column on the right; stacks broadcast."""

    kind = Kind.MATMUL
    checks_itself = True
    reads = ((1,), (0,))
    complex_rule = "analytic"

    def infer(self, a: Spec, b: Spec) -> Spec:
        if not a.shape or not b.shape:
            raise ShapeError(f"matmul: {a.shape} @ {b.shape} has a scalar. To scale, use *.")
        rows = b.shape[-2] if len(b.shape) > 1 else b.shape[0]
        if a.shape[-1] != rows:
            raise ShapeError(
                f"matmul: {a.shape} @ {b.shape}: the left has {a.shape[-1]} columns but the right "
                f"has {rows} rows. They must be equal; check whether one needs transposing (.T).",
                mismatch=ShapeMismatch("matmul", "matmul", (a.shape, b.shape)),
            )
        stack = broadcast(
            "matmul, in the leading axes",
            a.shape[:-2],
            b.shape[:-2],
            cores=(a.shape[-2:], b.shape[-2:]),
        )
        columns = b.shape[-1:] if len(b.shape) > 1 else ()
        return Spec((*stack, *a.shape[-2:-1], *columns), a.dtype)

    def compute(self, xp: ArrayModule, a: Array, b: Array) -> Array:
        return product(xp, *factors(a, b))

    def vjp(self, wrt: int, g: Value, out: Value, a: Value, b: Value) -> Value:
        if b.ndim == 1:
            g = g[..., None]
        if a.ndim == 1:
            g = g[..., None, :]
        if wrt == 0:
            grad = matmul(g, b[None] if b.ndim == 1 else flipped(b))
            return grad[..., 0, :] if a.ndim == 1 else grad
        grad = matmul(a[:, None] if a.ndim == 1 else flipped(a), g)
        return grad[..., 0] if b.ndim == 1 else grad

    def batch(self, mapped: Mapped, a: Value, b: Value) -> Value:
        a_is_vector, b_is_vector = a.ndim - mapped[0] == 1, b.ndim - mapped[1] == 1
        a, b = a[..., None, :] if a_is_vector else a, b[..., None] if b_is_vector else b
        if same_size(a.shape[-1], 1):  # outer products, as in the gradient of a weight for one row
            a, b = aligned(mapped, (a, b))
            out = a * b
        elif b.ndim == 2:  # one large product is quicker than a stack of small ones
            out = _as_one_product(a, b)
        elif a.ndim == 2 and same_size(b.shape[-1], 1):
            out = flipped(_as_one_product(flipped(b), flipped(a)))
        else:
            out = matmul(*aligned(mapped, (a, b)))
        out = out[..., 0, :] if a_is_vector else out
        return out[..., 0] if b_is_vector else out


class Linear(Op):
    """x @ weight.T + bias: (..., inputs) -> (..., outputs). The bias may be left out."""

    kind = Kind.MATMUL
    checks_itself = True
    reads = ((1,), (0,), ())
    fresh_shares = (1,)
    complex_rule = "analytic"

    def infer(self, x: Spec, weight: Spec, bias: Spec | None = None) -> Spec:
        if len(weight.shape) != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            raise ShapeError(
                f"linear: got a weight of shape {weight.shape} and a bias of shape "
                f"{None if bias is None else bias.shape}. Pass (outputs, inputs) and (outputs,)."
            )
        outputs, inputs = weight.shape
        if x.shape[-1:] != (inputs,):
            if len(x.shape) == 1 and inputs == 1:
                way_out = "If each value is one sample, pass x.reshape(-1, 1)."
            elif len(x.shape) > 2 and math.prod(x.shape[1:]) == inputs:
                way_out = "Put nn.Flatten() before the layer."
            else:
                way_out = "Put the features on the last axis, and give the layer as many inputs."
            raise ShapeError(
                f"Linear({inputs}, {outputs}) takes shape (..., {inputs}), but its input has shape "
                f"{x.shape}. {way_out}",
                mismatch=ShapeMismatch("linear", "linear", (x.shape, weight.shape)),
            )
        return Spec((*x.shape[:-1], outputs), x.dtype)

    def compute(self, xp: ArrayModule, x: Array, weight: Array, bias: Array = None) -> Array:
        if not x.ndim == weight.ndim == 2 or (bias is not None and bias.shape != weight.shape[:1]):
            self.infer(x, weight, bias)
            rows = self.define(as_rows(x), weight, bias)  # one product is quicker than a stack
            return rows.reshape(*x.shape[:-1], weight.shape[0])
        if x.shape[1] > LONGEST_VECTOR_PRODUCT or BFLOAT16.get():
            return self.define(x, weight, bias)
        out = x.dot(weight.T)  # which starts sooner than @, and is quicker on a single column
        if bias is not None:
            out += bias[None] if len(out) == 1 else bias  # equal shapes skip broadcasting
        return out

    def define(self, x: Value, weight: Value, bias: Value = None) -> Value:
        out = matmul(x, weight.T)  # with the axes of `x`, so that the next op can share its kernel
        return out if bias is None else out + bias

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, weight: Value, *bias: Value) -> Value:
        if wrt == 0:
            return matmul(g, weight)
        return matmul(as_rows(g).T, as_rows(x)) if wrt == 1 else g

    def vjps(self, wrts: list[int], known: list[Value], attrs: dict[str, Any]) -> list[Value]:
        g, _, x, weight = known[:4]
        is_usual = type(g) is np.ndarray and g.ndim == 2 and not BFLOAT16.get()
        if not is_usual or max(g.shape) > LONGEST_VECTOR_PRODUCT:
            return super().vjps(wrts, known, attrs)
        # The same rule, as NumPy runs it fastest: it even adds up rows best as a product.
        gradients = [g.dot(weight)] if 0 in wrts else []
        if 1 in wrts:
            gradients.append(g.T.dot(x))
        if 2 in wrts:
            gradients.append(g[0] if len(g) == 1 else _ones(len(g), g.dtype).dot(g))
        return gradients

    def batch(self, mapped: Mapped, *inputs: Value) -> Value:
        return NotImplemented if any(mapped[1:]) else linear(*inputs)

    def onnx(self, builder: Builder, x: Value, weight: Value, *bias: Value) -> Value:
        if x.ndim == 2 and x.dtype.kind == "f":
            return builder.Gemm(x, weight, *bias, transB=1)
        return self.define(x, weight, *bias)


matmul = Matmul("matmul", onnx="MatMul")
linear = Linear("linear")
