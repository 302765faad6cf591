"""The compiler's language: statements that loop over buffers.

A statement such as `out[i, j] = sum over k of a[i, k] * b[j, k]` has loop axes (i, j), inner axes
(k), and one `Access` for each array. An access is affine, so slicing, transposing, broadcasting
and sliding windows cost nothing: they only change the index.

A *control* statement runs other statements, its bodies, several times or not at all. There is
nothing more to it: the carry is a buffer that the body's last statements overwrite, and a row of
a sequence is an access that each turn moves along by a `Shift`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from nbtensor.graph.dtypes import DType, float32, int64
from nbtensor.graph.scopes import Scope
from nbtensor.ops.kernels import LONGEST_CHAIN

Dims = tuple[int, ...]

CHECKS = ("in_range", "labels")  # the elementwise ops that can make a step fail
CACHE = 2**19  # bytes that a core's second-level cache can be counted on to hold
_USUAL_TURNS = 16  # what a loop counts as, if its values decide when it ends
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
    refills: int = 1  # how often in a step it gets new values, as one inside a loop does
    borrowed: bool = False  # its first cache line holds the address at which to read or write it
    overrun: bool = False  # it is borrowed, and a vector that is loaded may reach past its end
    border: Hashable = None  # of a padded array: where the padding is, and what it holds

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


class Shift(NamedTuple):
    """What each turn of a `LOOP` adds to an index. `depth` is how many others lie around it."""

    depth: int
    steps: Dims  # for each axis of the source


class Access(NamedTuple):
    """source[at], for every point of a loop over `shape`."""

    source: Buffer | Scalar | Ramp
    shape: Dims
    at: tuple[Affine, ...] = ()  # an index for each axis of the source
    shifts: tuple[Shift, ...] = ()  # `at` holds in the first turn. Only a buffer's access has any.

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
        return Access(self.source, shape, tuple(index), self.shifts)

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

    def row(self, depth: int, reverse: bool) -> Access:
        """self[t], where t counts the turns of the loop at `depth`, up or down."""
        first = self.sliced([-1 if reverse else 0, *[slice(None)] * (len(self.shape) - 1)])
        steps = tuple(-part.steps[0] if reverse else part.steps[0] for part in self.at)
        return first._replace(shifts=(*self.shifts, Shift(depth, steps))) if any(steps) else first

    def in_turns(self, turns: Sequence[int]) -> Access:
        """With no shifts: where it is when the loops around it are in these turns."""
        at = self.at
        for depth, steps in self.shifts:
            pairs = zip(at, steps, strict=True)
            at = tuple(Affine(old.offset + turns[depth] * step, old.steps) for old, step in pairs)
        return Access(self.source, self.shape, at)

    def varies(self, axis: int) -> bool:
        return any(part.steps[axis] for part in self.at)

    def reach(self, axis: int) -> range:
        """From the least to the greatest value of the index along this axis of the source."""
        offset, steps = self.at[axis]
        moves = [step * (size - 1) for step, size in zip(steps, self.shape, strict=True)]
        below, above = sum(min(m, 0) for m in moves), sum(max(m, 0) for m in moves)
        return range(offset + below, offset + above + 1)

    def stays_inside(self, axis: int) -> bool:
        """Whether the index keeps to this axis of the buffer. One into glued axes may not."""
        reach = self.reach(axis)
        return reach.start >= 0 and reach.stop <= buffer_of(self).dims[axis]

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

    def turn_strides(self) -> tuple[tuple[int, int], ...]:
        """The depth of each loop that moves it, and how many elements of memory a turn does."""
        return tuple(
            (depth, sum(map(operator.mul, steps, buffer_of(self).strides)))
            for depth, steps in self.shifts
        )


class Form(Enum):
    """What a statement does at each point of its loop."""

    MAP = "map"  # target = op(*operands)
    FOLD = "fold"  # target = the product of the operands, combined by op over the inner axes
    GATHER = "gather"  # target = operands[0], with the other operands as its inner counters
    SCATTER = "scatter"  # target, with operands[1:] as its inner counters, = or += operands[0]
    TRANSPOSE = "transpose"  # target = operands[0], which has another vector axis
    HOST = "host"  # NumPy computes the node `detail` from the operands
    LOOP = "loop"  # runs its body `detail` times, which is at least once
    WHILE = "while"  # runs its body for as long as operands[0] is true. The body writes to that.
    BRANCH = "branch"  # runs its first body if operands[0] is true, and otherwise its second


def neutral(op: str, dtype: DType) -> Any:
    """What a fold starts from: the number that changes no sum, maximum or minimum."""
    if op == "add":
        return 0
    if dtype.kind == "f":
        return -math.inf if op == "maximum" else math.inf
    if dtype.kind == "b":
        return op == "minimum"
    return np.iinfo(dtype).min if op == "maximum" else np.iinfo(dtype).max


class Term(NamedTuple):
    """An elementwise op in a fold's formula. It numbers the operands, then the earlier terms."""

    op: str
    arguments: Dims
    detail: Any = None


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
    # Of a control statement. Its operands and targets stand for what these use from outside, and
    # only put it in order. A statement in a body waits only for others in that body.
    bodies: list[list[Statement]] = field(default_factory=list)
    # Only for the CPU. A fold with a formula combines its last term, not the operands' product.
    formula: tuple[Term, ...] = ()
    channels: int | None = None  # the loop axis along which a large convolution runs best

    @property
    def target(self) -> Access:
        return self.targets[0]

    @property
    def is_product(self) -> bool:
        return self.form is Form.FOLD and len(self.operands) == 2 and not self.formula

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


class Slide(NamedTuple):
    """How a window moves along one axis of an image."""

    stops: int
    length: int  # of the window
    stride: int
    gap: int  # the dilation. In an input's gradient it is negative.
    side: int = 0  # the inputs of a tile of Winograd's method, once that has been chosen

    @property
    def taps(self) -> int:
        """With a stride, every stride-th tap makes up a shorter window that has none: a *phase*."""
        return -(-self.length // self.stride)


class Winograd(NamedTuple):
    """The loop axes of a convolution or of one of its gradients. Any others are groups."""

    slides: tuple[Slide, ...]
    places: Dims  # for each slide, where the window is
    taps: Dims  # and the place inside it
    inputs: int  # the channels of the first operand, which the window slides over
    outputs: int  # the channels along which the kernel's vectors run
    images: Dims
    of_weight: bool  # it is a weight's gradient, which folds the places away and keeps the taps
    share: float  # of the plain way's time


@dataclass(eq=False)
class Kernel:
    """Statements that share one loop. Only the first may be a fold."""

    statements: list[Statement]
    stored: set[Buffer] = field(default_factory=set)  # what else it computes stays in registers
    axis: int | None = None  # the loop axis along which its vectors run
    dot: int | None = None  # the inner axis along which the fold's vectors run instead
    blocks: Blocking | None = None
    winograd: Winograd | None = None
    sequences: list[Access] = field(default_factory=list)  # rows, whose next ones it fetches ahead
    bodies: list[list[Kernel]] = field(default_factory=list)  # of its one control statement

    @property
    def head(self) -> Statement:
        return self.statements[0]

    @property
    def dims(self) -> Dims:
        return self.head.dims

    def loads(self) -> list[tuple[Statement, int]]:
        """The operands that come from memory, by statement and position.

        A control statement loads its flag, if it has one. The kernels in its bodies do the rest.
        """
        if self.bodies:
            return [] if self.head.form is Form.LOOP else [(self.head, 0)]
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


def each_statement(statements: Sequence[Statement]) -> Iterator[Statement]:
    """These, and all inside them."""
    for statement in statements:
        yield statement
        for body in statement.bodies:
            yield from each_statement(body)


def each_kernel(kernels: Sequence[Kernel]) -> list[Kernel]:
    """These, and all inside them, in the order in which they are written."""
    return [kernel for kernel, _ in with_counts(kernels)]


def with_counts(kernels: Sequence[Kernel], count: int = 1) -> Iterator[tuple[Kernel, int]]:
    """As `each_kernel`, with about how often each runs."""
    for kernel in kernels:
        yield kernel, count
        turns = {Form.LOOP: kernel.head.detail, Form.WHILE: _USUAL_TURNS}.get(kernel.head.form, 1)
        for body in kernel.bodies:
            yield from with_counts(body, count * turns)


def written_out(kernels: Sequence[Kernel], turns: Dims = ()) -> Iterator[Kernel]:
    """The kernels as they run, with no `LOOP` and no shifts, for a back end that launches each."""
    for kernel in kernels:
        if kernel.head.form is Form.LOOP:
            for turn in range(kernel.head.detail):
                yield from written_out(kernel.bodies[0], (*turns, turn))
            continue
        statements = [
            replace(
                s,
                operands=[x.in_turns(turns) for x in s.operands],
                targets=[x.in_turns(turns) for x in s.targets],
            )
            for s in kernel.statements
        ]
        bodies = [list(written_out(body, turns)) for body in kernel.bodies]
        yield replace(kernel, statements=statements, bodies=bodies)


def buffer_of(access: Access) -> Buffer:
    assert isinstance(access.source, Buffer)
    return access.source
