"""Matrices as products of simpler ones.

Some factors are not unique, such as the vectors of a repeated eigenvalue. They have no gradient,
and asking for it raises.
"""

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import complex_of, real_of
from nbtensor.graph.errors import GradientError
from nbtensor.graph.op import OUT, Builder, Kind, Op, Spec, Value
from nbtensor.ops.linalg import OnMatrices, offsets, solve
from nbtensor.ops.logic import where
from nbtensor.ops.matmul import flipped
from nbtensor.ops.movement import concat
from nbtensor.ops.reductions import max_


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
