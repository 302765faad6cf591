"""Inverses, linear systems and determinants. The last two axes hold the matrices."""

from typing import Any, ClassVar

from numpy.linalg import LinAlgError

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import real_of
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.op import OUT, Kind, Op, Spec, Value
from nbtensor.graph.shapes import broadcast
from nbtensor.graph.sizes import Size
from nbtensor.ops.logic import where
from nbtensor.ops.matmul import flipped
from nbtensor.ops.portable import raising_linalg
from nbtensor.ops.reductions import sum_
from nbtensor.ops.sources import positions

_SINGULAR = "is singular. Add a small multiple of eye(n), or use linalg.lstsq or linalg.pinv."


def offsets(like: Value, size: Size) -> Value:
    """(size, size): each element's column minus its row, so 0 on the diagonal."""
    return positions(like, shape=(size,)) - positions(like, shape=(size, 1))


class OnMatrices(Op):
    """Unless told otherwise, the kernel is that of `numpy.linalg` with the same name."""

    kind = Kind.MATMUL
    floating = True
    square: ClassVar[bool] = True
    fails_if: ClassVar[str] = "holds NaN or infinity, or is too badly scaled. Check its values."

    def check(self, x: Spec) -> None:
        if len(x.shape) < 2 or (self.square and x.shape[-1] != x.shape[-2]):
            wanted = "(..., n, n)" if self.square else "(..., rows, columns)"
            raise ShapeError(f"{self}: got shape {x.shape}. Pass matrices, of shape {wanted}.")

    def infer(self, x: Spec) -> Spec | list[Spec]:
        self.check(x)
        return Spec(x.shape, x.dtype)

    def compute(self, xp: ArrayModule, *arrays: Array, **attrs: Any) -> Any:
        try:
            with raising_linalg(xp):
                out = self.kernel(xp, *arrays, **attrs)
        except LinAlgError:
            shape = arrays[0].shape
            raise LinAlgError(f"{self}: a matrix in shape {shape} {self.fails_if}") from None
        return tuple(out) if isinstance(out, tuple) else out

    def kernel(self, *args: Any, **attrs: Any) -> Any:
        xp, *arrays = args
        return getattr(xp.linalg, self.name)(*arrays, **attrs)


class Inverse(OnMatrices):
    """The matrix that undoes x."""

    reads = ((OUT,),)
    fails_if = _SINGULAR

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return -(flipped(out) @ g @ flipped(out))


class Solve(OnMatrices):
    """The matrix `out` for which a @ out = b."""

    reads = ((0, OUT), (0,))
    fails_if = _SINGULAR

    def infer(self, a: Spec, b: Spec) -> Spec:  # type: ignore[override]
        self.check(a)
        if b.shape[-2:-1] != a.shape[-1:]:
            raise ShapeError(
                f"solve: the matrix has shape {a.shape} but the right side has shape {b.shape}. "
                f"Give it {a.shape[-1]} rows; for a stack of vectors, pass b[..., None]."
            )
        stack = broadcast("solve, in the leading axes", a.shape[:-2], b.shape[:-2])
        return Spec((*stack, *b.shape[-2:]), a.dtype)

    def kernel(self, xp: ArrayModule, a: Array, b: Array) -> Array:
        shape = self.infer(a, b).shape  # CuPy does not broadcast stacks
        a = xp.broadcast_to(a, (*shape[:-2], *a.shape[-2:]))
        return xp.linalg.solve(a, xp.broadcast_to(b, shape))

    def vjp(self, wrt: int, g: Value, out: Value, a: Value, b: Value) -> Value:
        of_b = solve(flipped(a), g)
        return of_b if wrt == 1 else -(of_b @ flipped(out))


class PseudoInverse(OnMatrices):
    """The inverse as far as there is one. Singular values up to rtol * the largest count as 0."""

    square = False
    promoted = slice(1)
    reads = ((0, OUT), ())

    def infer(self, x: Spec, rtol: Spec) -> Spec:  # type: ignore[override]
        self.check(x)
        stack = broadcast("pinv, with rtol", x.shape[:-2], rtol.shape)
        return Spec((*stack, x.shape[-1], x.shape[-2]), x.dtype)

    def kernel(self, xp: ArrayModule, x: Array, rtol: Array) -> Array:
        u, s, vh = xp.linalg.svd(x.conj(), full_matrices=False)
        kept = s > rtol[..., None] * s[..., :1]
        return (flipped(vh) * (kept / xp.where(kept, s, 1))[..., None, :]) @ flipped(u)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, rtol: Value) -> Value:
        if wrt == 1:
            return 0 * sum_(g, axes=(g.ndim - 2, g.ndim - 1), keepdims=False)
        # The first term is the inverse's. The others see what x cannot reach, and what it loses.
        left, right = flipped(g) @ (out @ flipped(out)), flipped(out) @ (out @ flipped(g))
        inverse = -(flipped(out) @ (g @ flipped(out)))
        return inverse + (left - x @ (out @ left)) + (right - (right @ out) @ x)


class Determinant(OnMatrices):
    """The factor by which x scales volumes."""

    reads = ((0,),)

    def infer(self, x: Spec) -> Spec:
        self.check(x)
        return Spec(x.shape[:-2], x.dtype)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g[..., None, None] * cofactors(x)


class Cofactors(OnMatrices):
    """The gradient of the determinant. Unlike det(x) * inv(x).T, a singular x has it too."""

    reads = ((0,),)

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        volume = xp.linalg.det(x)[..., None, None]
        if (volume != 0).all():
            return volume * flipped(xp.linalg.inv(x))
        u, s, vh = xp.linalg.svd(x)
        others = xp.where(offsets(x, x.shape[-1]) == 0, 1, s[..., None, :]).prod(axis=-1)
        return xp.linalg.det(u @ vh)[..., None, None] * (u * others[..., None, :]) @ vh

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        # A determinant is linear in each row, so swap in the rows of g, one at a time.
        swapped = (offsets(g, x.shape[-1]) == 0)[:, :, None]
        each = cofactors(where(swapped, g[..., None, :, :], x[..., None, :, :]))
        return sum_(where(swapped, 0, each), axes=(x.ndim - 2,), keepdims=False)


class LogDeterminant(OnMatrices):
    """The determinant's sign, and the logarithm of its size."""

    reads = ((0,),)

    def infer(self, x: Spec) -> list[Spec]:
        self.check(x)
        return [Spec(x.shape[:-2], x.dtype), Spec(x.shape[:-2], real_of(x.dtype))]

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g[1][..., None, None] * flipped(inv(x))


inv = Inverse("inv")
solve = Solve("solve")
pinv = PseudoInverse("pinv")
det = Determinant("det", onnx="Det")
cofactors = Cofactors("cofactors")
slogdet = LogDeterminant("slogdet")
