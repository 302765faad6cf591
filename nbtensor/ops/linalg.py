"""Inverses, linear systems, determinants and decompositions. The last two axes hold the matrices.

Some factors are not unique, such as the vectors of a repeated eigenvalue. They have no gradient,
and asking for it raises.
"""

from typing import Any, ClassVar

from numpy.linalg import LinAlgError

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import complex_of, real_of
from nbtensor.graph.errors import GradientError, ShapeError
from nbtensor.graph.op import OUT, Builder, Kind, Mapped, Op, Spec, Value
from nbtensor.graph.shapes import broadcast
from nbtensor.graph.sizes import Size
from nbtensor.ops.batching import aligned
from nbtensor.ops.kernels import raising_linalg
from nbtensor.ops.logic import where
from nbtensor.ops.matmul import flipped
from nbtensor.ops.movement import concat
from nbtensor.ops.reductions import max_, sum_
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

    def batch(self, mapped: Mapped, *inputs: Value, **attrs: Any) -> Value:
        return self(*aligned(mapped, inputs), **attrs)


class Inverse(OnMatrices):
    """The matrix that undoes x."""

    reads = ((OUT,),)
    complex_rule = "analytic"
    fails_if = _SINGULAR

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return -(flipped(out) @ g @ flipped(out))


class Solve(OnMatrices):
    """The matrix `out` for which a @ out = b."""

    reads = ((0, OUT), (0,))
    complex_rule = "analytic"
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

    def batch(self, mapped: Mapped, x: Value, rtol: Value) -> Value:
        x, rtol = aligned(mapped, (x, rtol[..., None, None]))
        return pinv(x, rtol[..., 0, 0])


class Determinant(OnMatrices):
    """The factor by which x scales volumes."""

    reads = ((0,),)
    complex_rule = "analytic"

    def infer(self, x: Spec) -> Spec:
        self.check(x)
        return Spec(x.shape[:-2], x.dtype)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g[..., None, None] * cofactors(x)


class Cofactors(OnMatrices):
    """The gradient of the determinant. Unlike det(x) * inv(x).T, a singular x has it too."""

    reads = ((0,),)
    complex_rule = "analytic"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        volume = xp.linalg.det(x)[..., None, None]
        if (volume != 0).all():
            return volume * flipped(xp.linalg.inv(x))
        u, s, vh = xp.linalg.svd(x)
        others = xp.where(offsets(x, x.shape[-1]) == 0, 1, s[..., None, :]).prod(axis=-1)
        return xp.linalg.det(u @ vh)[..., None, None] * ((u * others[..., None, :]) @ vh).conj()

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


class Unless(Op):
    """x, unless any element of `undefined` is true: that raises, saying `why`."""

    kind = Kind.MOVEMENT
    promoted = slice(1)

    def infer(self, x: Spec, undefined: Spec, *, why: str) -> Spec:
        return Spec(x.shape, x.dtype)

    def compute(self, xp: ArrayModule, x: Array, undefined: Array, *, why: str) -> Array:
        if undefined.any():
            raise GradientError(why)
        return x.copy()

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, undefined: Value, *, why: str) -> Value:
        return g

    def batch(self, mapped: Mapped, x: Value, undefined: Value, *, why: str) -> Value:
        return unless(x, undefined, why=why)

    def onnx(self, builder: Builder, x: Value, undefined: Value, *, why: str) -> Value:
        return x  # ONNX has no way to raise


def _used(g: Value) -> Value:
    """(..., 1, columns): whether any gradient reaches each column."""
    return g != 0 if g.shape[-2] == 0 else max_(g != 0, axes=(g.ndim - 2,), keepdims=True)


def _over_gaps(x: Value, values: Value, used: Value, name: str) -> Value:
    """x[i, j] / (values[j] - values[i]), for an x whose diagonal is 0."""
    gaps = values[..., None, :] - values[..., :, None]
    why = (
        f"{name}: two of the values are equal, so their vectors are not unique and have no "
        "gradient. Use the values alone, or add a little noise to the matrix."
    )
    repeated = (gaps == 0) & (offsets(x, x.shape[-1]) != 0)
    return unless(x, repeated & used, why=why) / where(gaps == 0, 1, gaps)


def _leading(g: Value, count: int, name: str, way_out: str) -> Value:
    """The first `count` columns of `g`. The others are of vectors that only complete a basis."""
    if g.shape[-1] == count:
        return g
    why = (
        f"{name}: the vectors after the first {count} only complete a basis, so they are not "
        f"unique and have no gradient. Pass {way_out}."
    )
    return unless(g[..., :count], g[..., count:] != 0, why=why)


class Cholesky(OnMatrices):
    """The lower triangle L for which L @ L.T is the symmetric matrix x."""

    reads = ((OUT,),)
    fails_if = "is not positive definite. Add a small multiple of eye(n), or use linalg.eigh."

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        inner, offset = flipped(out) @ g, offsets(g, x.shape[-1])
        inner = where(offset < 0, inner, where(offset == 0, inner / 2, 0))
        grad = solve(flipped(out), flipped(solve(flipped(out), inner)))
        return (grad + flipped(grad)) / 2


class QR(OnMatrices):
    """Orthonormal columns Q and an upper triangle R for which Q @ R is x."""

    square = False
    reads = ((0, OUT),)

    def infer(self, x: Spec, *, mode: str) -> list[Spec]:  # type: ignore[override]
        self.check(x)
        *stack, rows, columns = x.shape
        inner = rows if mode == "complete" else min(rows, columns)
        return [Spec((*stack, rows, inner), x.dtype), Spec((*stack, inner, columns), x.dtype)]

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, mode: str) -> Value:
        k = min(x.shape[-2:])
        q, r = out[0][..., :k], out[1][..., :k, :k]
        of_q, of_r = _leading(g[0], k, "qr", "mode='reduced'"), g[1][..., :k, :]
        # The first k columns of a wide x decide Q. For the rest, R = Q.T @ x.
        of_q = of_q + x[..., k:] @ flipped(of_r[..., k:])
        inner = r @ flipped(of_r[..., :k]) - flipped(of_q) @ q
        inner = where(offsets(q, k) <= 0, inner, flipped(inner))
        grad = flipped(solve(r, flipped(of_q + q @ inner)))
        return concat(grad, q @ of_r[..., k:], axis=x.ndim - 1)


class Eigh(OnMatrices):
    """The rising eigenvalues of the symmetric matrix x, and its eigenvectors as columns."""

    reads = ((OUT,),)

    def infer(self, x: Spec) -> list[Spec]:
        self.check(x)
        return [Spec(x.shape[:-1], real_of(x.dtype)), Spec(x.shape, x.dtype)]

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        values, vectors = out
        turn = flipped(vectors) @ g[1]
        turn = _over_gaps((turn - flipped(turn)) / 2, values, _used(g[1]), "eigh")
        return (vectors * g[0][..., None, :] + vectors @ turn) @ flipped(vectors)


class Eigvalsh(OnMatrices):
    """The rising eigenvalues of the symmetric matrix x."""

    reads = ((0,),)

    def infer(self, x: Spec) -> Spec:
        self.check(x)
        return Spec(x.shape[:-1], real_of(x.dtype))

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        _, vectors = eigh(x)
        return (vectors * g[..., None, :]) @ flipped(vectors)


class Eig(OnMatrices):
    """The eigenvalues and eigenvectors of any square matrix. They are complex."""

    def infer(self, x: Spec) -> list[Spec]:
        self.check(x)
        return [Spec(x.shape[:-1], complex_of(x.dtype)), Spec(x.shape, complex_of(x.dtype))]

    def kernel(self, xp: ArrayModule, x: Array) -> tuple[Array, ...]:
        return tuple(part.astype(complex_of(x.dtype)) for part in xp.linalg.eig(x))


class SVD(OnMatrices):
    """Orthonormal U, falling S and orthonormal Vh for which (U * S) @ Vh is x."""

    square = False
    reads = ((OUT,),)

    def infer(self, x: Spec, *, full_matrices: bool) -> list[Spec]:  # type: ignore[override]
        self.check(x)
        values = svdvals.infer(x)
        *stack, rows, columns = x.shape
        left, right = (rows, columns) if full_matrices else values.shape[-1:] * 2
        return [
            Spec((*stack, rows, left), x.dtype),
            values,
            Spec((*stack, right, columns), x.dtype),
        ]

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, full_matrices: bool) -> Value:
        k = min(x.shape[-2:])
        u, s, v = out[0][..., :k], out[1][..., None, :], flipped(out[2])[..., :k]
        of_u, of_v = (_leading(h, k, "svd", "full_matrices=False") for h in (g[0], flipped(g[2])))
        # U and V turn within the space that they span...
        turn_u, turn_v = flipped(u) @ of_u, flipped(v) @ of_v
        turn = (turn_u - flipped(turn_u)) * s + flipped(s) * (turn_v - flipped(turn_v))
        total = s + flipped(s)
        turn = _over_gaps(turn, out[1], _used(of_u) | _used(of_v), "svd")
        grad = (u * g[1][..., None, :] + u @ (turn / where(total == 0, 1, total))) @ flipped(v)
        # ...and the longer of the two can also lean out of it.
        if x.shape[-2] > k:
            return grad + self._lean(of_u, u, s) @ flipped(v)
        return grad + u @ flipped(self._lean(of_v, v, s)) if x.shape[-1] > k else grad

    def _lean(self, g: Value, vectors: Value, s: Value) -> Value:
        why = (
            "svd: a singular value is 0, so its vectors are not unique and have no gradient. Use "
            "the values alone, or add a little noise to the matrix."
        )
        outside = unless(g - vectors @ (flipped(vectors) @ g), (s == 0) & _used(g), why=why)
        return outside / where(s == 0, 1, s)


class SingularValues(OnMatrices):
    """The singular values, largest first."""

    square = False
    reads = ((0,),)

    def infer(self, x: Spec) -> Spec:
        self.check(x)
        return Spec((*x.shape[:-2], min(x.shape[-2:])), real_of(x.dtype))

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.linalg.svd(x, compute_uv=False)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        u, s, vh = svd(x, full_matrices=False)
        return (u * where(s == 0, 0, g)[..., None, :]) @ vh  # like |x|, flat at 0


unless = Unless("unless")
cholesky = Cholesky("cholesky")
qr = QR("qr")
eigh = Eigh("eigh")
eigvalsh = Eigvalsh("eigvalsh")
eig = Eig("eig")
svd = SVD("svd")
svdvals = SingularValues("svdvals")
