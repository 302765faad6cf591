"""The compiler's language: statements that loop over buffers.

A statement such as `out[i, j] = sum over k of a[i, k] * b[j, k]` has loop axes (i, j), inner axes
(k), and one `Access` for each array. An access is affine, so slicing, transposing, broadcasting
and sliding windows cost nothing: they only change the index.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from nbtensor.graph.dtypes import DType, float32, int64
from nbtensor.graph.scopes import Scope
from nbtensor.ops.kernels import LONGEST_CHAIN

Dims = tuple[int, ...]

CHECKS = ("in_range", "labels")  # the elementwise ops that can make a step fail
_LONGEST_MATRIX_CHAIN = 1024  # training's usual layers keep their totals in registers


class Affine(NamedTuple):
    """offset + steps[0] * i + steps[1] * j + ..., for the loop counters i, j, ..."""

    offset: int
    steps: Dims


def affine(rank: int, steps: dict[int, int], offset: int = 0) -> Affine:
    return Affine(offset, tuple(steps.get(axis, 0) for axis in range(rank)))


def row_major(dims: Sequence[int]) -> Dims:
    return tuple(math.prod(dims[axis + 1 :]) for axis in range(len(dims)))


def weighted_sum(parts: Sequence[Affine], weights: Sequence[int], rank: int) -> Affine:
    offset, steps = 0, [0] * rank
    for part, weight in zip(parts, weights, strict=True):
        if weight:
            offset += weight * part.offset
            for axis, step in enumerate(part.steps):
                steps[axis] += weight * step
    return Affine(offset, tuple(steps))


@dataclass(eq=False)
class Buffer:
    """An array in the arena. It has no axes of size 1."""

    dims: Dims
    dtype: DType
    dense: bool = False  # plain row-major order, because something else reads or writes it
    lasting: bool = False  # outlives a step
    steady: bool = False  # the same at every step of a call
    rewritten: bool = False  # written to again after it has been read
    borrowed: bool = False  # its first cache line holds the address at which to read it

    # Runs of axes that must lie in memory like a single one, because something reads them so: the
    # index of the last runs on past its size, and the others' stay at 0.
    glued: list[Dims] = field(default_factory=list)

    axis: int | None = None  # the one along which neighbours are next to each other in memory
    strides: Dims = ()  # in elements
    size: int = 0  # in bytes
    offset: int = -1  # in bytes

    def runs(self) -> list[Dims]:
        """All axes, in the runs that are glued together or alone."""
        taken = {axis for run in self.glued for axis in run}
        return sorted(self.glued + [(a,) for a in range(len(self.dims)) if a not in taken])

    def length(self, run: Dims) -> int:
        return math.prod(self.dims[axis] for axis in run)

    def last_axis(self) -> int | None:
        return self.runs()[-1][-1] if self.dims else None

    def can_lie_along(self, axis: int) -> bool:
        return not any(axis in run[:-1] for run in self.glued)


class Scalar(NamedTuple):
    """A constant, kept as its bytes so that NaN equals itself."""

    dtype: DType
    bits: bytes

    @classmethod
    def of(cls, value: Any, dtype: DType) -> Scalar:
        return cls(dtype, np.asarray(value, dtype).tobytes())

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]


class Ramp(NamedTuple):
    """The endless array 0, 1, 2, ...: each element is its own index."""

    dtype: DType = int64


class Access(NamedTuple):
    """source[at], for every point of a loop over `shape`."""

    source: Buffer | Scalar | Ramp
    shape: Dims
    at: tuple[Affine, ...] = ()  # an index for each axis of the source

    @classmethod
    def whole(cls, buffer: Buffer, shape: Dims | None = None) -> Access:
        """All of `buffer`. `shape` may add axes of size 1."""
        shape = buffer.dims if shape is None else shape
        axes = (axis for axis, size in enumerate(shape) if size != 1)
        return cls(buffer, shape, tuple(affine(len(shape), {axis: 1}) for axis in axes))

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def nbytes(self) -> int:
        """About how much memory it touches."""
        if not isinstance(self.source, Buffer):
            return 0
        count = math.prod(size for axis, size in enumerate(self.shape) if self.varies(axis))
        return min(count, math.prod(self.source.dims)) * self.dtype.itemsize

    def through(self, shape: Dims, axes: Sequence[Affine]) -> Access:
        """The same source in a loop over `shape`, from whose counters `axes` gives the old ones."""
        index = []
        for old in self.at:
            new = weighted_sum(axes, old.steps, len(shape))
            steps = tuple(0 if size == 1 else step for step, size in zip(new.steps, shape))  # noqa: B905
            index.append(Affine(old.offset + new.offset, steps))
        return Access(self.source, shape, tuple(index))

    def placed(self, shape: Dims, places: Sequence[int | None]) -> Access:
        """In a loop over `shape`, in which each old axis has a place. None fixes it at 0."""
        rank = len(shape)
        return self.through(shape, [affine(rank, {} if p is None else {p: 1}) for p in places])

    def stretched(self, shape: Dims) -> Access:
        """Broadcast to `shape`."""
        if shape == self.shape:
            return self
        return self.placed(shape, range(len(shape) - len(self.shape), len(shape)))

    def along(self, axes: Sequence[int]) -> Access:
        """In a loop over these of its axes, in this order."""
        places = [axes.index(a) if a in axes else None for a in range(len(self.shape))]
        return self.placed(tuple(self.shape[axis] for axis in axes), places)

    def sliced(self, key: Sequence[Any]) -> Access:
        """self[key], for a key of ints, slices and None that covers every axis."""
        rank = sum(part is None or isinstance(part, slice) for part in key)
        shape: list[int] = []
        counters: list[Affine] = []
        for part in key:
            if part is None:
                shape.append(1)
            elif isinstance(part, slice):
                chosen = range(self.shape[len(counters)])[part]
                counters.append(affine(rank, {len(shape): chosen.step}, chosen.start))
                shape.append(len(chosen))
            else:
                counters.append(affine(rank, {}, range(self.shape[len(counters)])[part]))
        return self.through(tuple(shape), counters)

    def varies(self, axis: int) -> bool:
        return any(part.steps[axis] for part in self.at)

    def follows(self, axis: int) -> int | None:
        """The one axis of the source that moves in step with loop axis `axis`, if there is one."""
        moving = [(a, part.steps[axis]) for a, part in enumerate(self.at) if part.steps[axis]]
        if len(moving) != 1 or moving[0][1] != 1:
            return None
        free = not isinstance(self.source, Buffer) or self.source.can_lie_along(moving[0][0])
        return moving[0][0] if free else None

    def spans(self, axis: int) -> int | None:
        """The axis of the source that this loop axis, and no other, runs along from end to end."""
        moving = [a for a, part in enumerate(self.at) if part.steps[axis]]
        if len(moving) == 1 and isinstance(self.source, Buffer):
            exact = self.at[moving[0]] == affine(len(self.shape), {axis: 1})
            return moving[0] if exact and self.source.dims[moving[0]] == self.shape[axis] else None
        return None

    def flat(self) -> Affine:
        """The position in the source's memory, in elements."""
        strides = self.source.strides if isinstance(self.source, Buffer) else (1,) * len(self.at)
        return weighted_sum(self.at, strides, len(self.shape))


class Form(Enum):
    """What a statement does at each point of its loop."""

    MAP = "map"  # target = op(*operands)
    FOLD = "fold"  # target = the product of the operands, combined by op over the inner axes
    GATHER = "gather"  # target = operands[0], with the other operands as its inner counters
    SCATTER = "scatter"  # target, with operands[1:] as its inner counters, = or += operands[0]
    TRANSPOSE = "transpose"  # target = operands[0], which has another vector axis
    HOST = "host"  # NumPy computes the node `detail` from the operands


def neutral(op: str, dtype: DType) -> Any:
    """What a fold starts from: the number that changes no sum, maximum or minimum."""
    if op == "add":
        return 0
    if dtype.kind == "f":
        return -math.inf if op == "maximum" else math.inf
    if dtype.kind == "b":
        return op == "minimum"
    return np.iinfo(dtype).min if op == "maximum" else np.iinfo(dtype).max


@dataclass(eq=False)
class Statement:
    form: Form
    op: str
    dims: Dims
    operands: list[Access]
    targets: list[Access]  # one, unless NumPy computes several
    inner: Dims = ()
    detail: Any = None  # the op's attributes, or the node for NumPy
    # What must run first, and for each whether the two may still share one loop.
    after: dict[Statement, bool] = field(default_factory=dict)
    can_fail: bool = False
    commits: bool = False  # writes to state
    origin: Scope | None = None  # named after the op that the user called, inside its own scope

    @property
    def target(self) -> Access:
        return self.targets[0]

    def is_long_sum(self, totals: int) -> bool:
        """Whether a fold that shares each result's terms among so many totals needs float64."""
        if self.op != "add" or self.target.dtype != float32:
            return False
        # Each of two matrices stays the same along some axis of the result.
        axes = range(len(self.dims))
        matrices = not any(all(map(x.varies, axes)) for x in self.operands)
        terms = math.prod(self.inner)
        return terms > LONGEST_CHAIN * totals and not (matrices and terms <= _LONGEST_MATRIX_CHAIN)


class Blocking(NamedTuple):
    """How a large matrix product is cut up."""

    rows: int  # the loop axis that runs down a tile
    shared: int  # the operand that is the same for all rows
    stretch: int  # of the folded axis


@dataclass(eq=False)
class Kernel:
    """Statements that share one loop. Only the first may be a fold."""

    statements: list[Statement]
    stored: set[Buffer] = field(default_factory=set)  # what else it computes stays in registers
    axis: int | None = None  # the loop axis along which its vectors run
    dot: int | None = None  # the inner axis along which the fold's vectors run instead
    blocks: Blocking | None = None

    @property
    def head(self) -> Statement:
        return self.statements[0]

    @property
    def dims(self) -> Dims:
        return self.head.dims

    def loads(self) -> list[tuple[Statement, int]]:
        """The operands that come from memory, by statement and position."""
        made: set[Access] = set()
        found = []
        for statement in self.statements:
            for position, operand in enumerate(statement.operands):
                if isinstance(operand.source, Buffer) and operand not in made:
                    found.append((statement, position))
            made.update(statement.targets)
        return found

    def reads(self) -> list[Buffer]:
        return [buffer_of(statement.operands[position]) for statement, position in self.loads()]

    def stores(self) -> list[Access]:
        return [t for s in self.statements for t in s.targets if t.source in self.stored]


def buffer_of(access: Access) -> Buffer:
    assert isinstance(access.source, Buffer)
    return access.source
