"""Writing statements, and keeping track of which must wait for which."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

from nbtensor.compiler.ir import (
    Access,
    Affine,
    Buffer,
    Dims,
    Form,
    Ramp,
    Scalar,
    Statement,
    affine,
    buffer_of,
    row_major,
)
from nbtensor.compiler.passes import bfloat16
from nbtensor.graph.dtypes import DType, float32
from nbtensor.graph.scopes import Scope

_CONTROL_OPS = {Form.LOOP: "scan", Form.WHILE: "while_loop", Form.BRANCH: "cond"}


def fresh(shape: Dims, dtype: DType, **traits: bool) -> Access:
    """All of a new buffer."""
    dims = tuple(size for size in shape if size != 1)
    return Access.whole(Buffer(dims, dtype, **traits), shape)  # type: ignore[arg-type]


def filled(shape: Dims, dtype: DType, value: Any) -> Access:
    return Access(Scalar.of(value, dtype), shape)


def ramp(shape: Dims, dtype: DType) -> Access:
    """0, 1, 2, ... in row-major order."""
    steps = (0 if size == 1 else step for size, step in zip(shape, row_major(shape), strict=True))
    return Access(Ramp(dtype), shape, (Affine(0, tuple(steps)),))


class Writer:
    """Each method takes arrays as accesses, and returns its result as one."""

    def __init__(self, outer: "Writer | None" = None, depth: int = 0, lanes: int = 0) -> None:
        """With `outer`, it writes a body for that one. `depth` counts the `LOOP`s around it."""
        self.lanes: int = outer.lanes if outer else lanes  # of a CPU's vectors; 0 for a GPU
        self.bfloat16: bool = outer.bfloat16 if outer else False  # is what products multiply in
        self.carried: set[object] = set()  # the buffers that a loop's body overwrites at its end
        self._outer = outer
        self._shared: dict[Hashable, Access] = {}
        self.setup: list[Statement] = outer.setup if outer else []  # run once for many steps
        self.body: list[Statement] = []
        self.depth = depth
        self.origin: Scope | None = None  # of the statements that come next
        self._prepared: dict[Buffer, Statement] = outer._prepared if outer else {}  # in `setup`
        self._writer: dict[Buffer, Statement] = {}
        self._readers: dict[Buffer, list[tuple[Statement, Access]]] = defaultdict(list)
        self._age: dict[Buffer, int] = {}
        self._canvases: dict[Hashable, Access] = {}

    def add(self, statement: Statement) -> None:
        """Enter a statement after those that write what it reads or use what it overwrites."""
        for operand in statement.operands:
            if isinstance(buffer := operand.source, Buffer) and not buffer.steady:
                if writer := self._writer.get(buffer):
                    _wait(statement, writer, _meets(statement, operand, writer.target))
                self._readers[buffer].append((statement, operand))
        for target in statement.targets:
            buffer = buffer_of(target)
            if writer := self._writer.get(buffer):
                _wait(statement, writer, False)
            for reader, operand in self._readers.pop(buffer, ()):
                _wait(statement, reader, _meets(reader, operand, target))
                buffer.rewritten = not buffer.lasting
            self._writer[buffer], self._age[buffer] = statement, len(self.body)
        statement.origin = self.origin
        self.body.append(statement)

    def _compute(self, statement: Statement) -> None:
        """Enter a statement that fills a new buffer. If nothing in it changes, it runs once."""
        sources = [a.source for a in statement.operands if isinstance(a.source, Buffer)]
        shifts = any(operand.shifts for operand in statement.operands)
        if statement.can_fail or shifts or not all(source.steady for source in sources):
            return self.add(statement)
        for operand in statement.operands:
            if isinstance(buffer := operand.source, Buffer) and buffer in self._prepared:
                writer = self._prepared[buffer]
                _wait(statement, writer, _meets(statement, operand, writer.target))
        buffer = buffer_of(statement.target)
        buffer.steady, self._prepared[buffer] = True, statement
        self.setup.append(statement)

    def control(
        self,
        form: Form,
        bodies: Sequence["Writer"],
        results: Sequence[Access],
        flag: Sequence[Access] = (),
        turns: int | None = None,
    ) -> None:
        """Enter the statement that runs these bodies, which leave their values in `results`."""
        inside = [statement for writer in bodies for statement in writer.body]
        written = {buffer for writer in bodies for buffer in writer._writer}
        outside = {
            x.source: Access.whole(x.source)
            for statement in inside
            for x in statement.operands
            if isinstance(x.source, Buffer) and x.source not in written
        }
        statement = Statement(
            form, _CONTROL_OPS[form], (), [*flag, *outside.values()], list(results)
        )
        statement.detail, statement.bodies = turns, [writer.body for writer in bodies]
        statement.can_fail = form is Form.WHILE or any(s.can_fail for s in inside)  # by Ctrl-C
        self.add(statement)

    def _order(self, axes: list[int], operands: Sequence[Access]) -> list[int]:
        """`axes` in the order of the newest operand that has them all, so that the two can fuse."""
        best, age = axes, -1
        for operand in operands:
            if isinstance(buffer := operand.source, Buffer) and self._age.get(buffer, -1) > age:
                places = {operand.spans(axis): axis for axis in axes}
                if len(places) == len(axes) and set(places) == set(range(len(buffer.dims))):
                    best, age = [places[a] for a in range(len(axes))], self._age[buffer]
        return best

    def _result(self, shape: Dims, axes: list[int], dtype: DType) -> tuple[Access, Access]:
        """A buffer over these axes of `shape`: as its writer sees it, and as its readers do."""
        target = fresh(tuple(shape[axis] for axis in axes), dtype)
        return target, target.placed(shape, axes)

    def map(
        self,
        op: str,
        shape: Dims,
        dtype: DType,
        operands: Sequence[Access],
        detail: Any = None,
        can_fail: bool = False,
    ) -> Access:
        """An elementwise op. It is computed once along any axis on which no operand varies."""
        operands = [operand.stretched(shape) for operand in operands]
        # Looping over merged axes one by one, as their writer did, lets the two share a kernel.
        newest = max(operands, key=lambda x: self._age.get(x.source, -1))  # type: ignore[arg-type]
        is_full = len(_varying([newest], len(shape))) == len(_varying(operands, len(shape)))
        follows = newest.source in self._age and (is_full or not self.lanes)
        if follows and (fine := unmerged(newest)) != shape:
            parts = [self.reshape(operand, fine) for operand in operands]
            return self.reshape(self.map(op, fine, dtype, parts, detail, can_fail), shape)
        axes = self._order(_varying(operands, len(shape)), operands)
        target, result = self._result(shape, axes, dtype)
        looped = [operand.along(axes) for operand in operands]
        self._compute(
            Statement(Form.MAP, op, target.shape, looped, [target], (), detail, can_fail=can_fail)
        )
        return result

    def shared_map(self, op: str, dtype: DType, operands: Sequence[Access]) -> Access:
        """`map`, but only once for the same values, and outside any loop that leaves them alone."""
        writers = [self._writer.get(x.source) for x in operands]  # type: ignore[arg-type]
        changes = any(writers) or any(x.shifts or x.source in self.carried for x in operands)
        if self._outer and not changes:
            self._outer.origin = self.origin
            return self._outer.shared_map(op, dtype, operands)
        if (key := (op, *operands, *writers)) not in self._shared:
            self._shared[key] = self.map(op, operands[0].shape, dtype, operands)
        return self._shared[key]

    def copy(self, value: Access) -> Access:
        return self.map("copy", value.shape, value.dtype, [value])

    def fold(
        self, op: str, operands: Sequence[Access], rank: int, channels: int | None = None
    ) -> Access:
        """The product of the operands, combined by `op` over all axes after the first `rank`."""
        is_product = len(operands) == 2 and 0 not in operands[0].shape
        if self.bfloat16 and is_product and operands[0].dtype == float32:
            return bfloat16.product(self, operands, rank, channels)
        return self.plain_fold(op, operands, rank, channels)

    def plain_fold(
        self,
        op: str,
        operands: Sequence[Access],
        rank: int,
        channels: int | None = None,
        dtype: DType | None = None,
    ) -> Access:
        """Of the operands as they are. `dtype` is that of the result, if it is not theirs."""
        full, dtype = operands[0].shape, operands[0].dtype if dtype is None else dtype
        shape = full[:rank]
        if 0 in full:
            return filled(shape, dtype, 0)
        inner = [axis for axis in range(rank, len(full)) if full[axis] != 1]
        if not inner:
            factors = [operand.along(range(rank)) for operand in operands]
            return self.map("multiply", shape, dtype, factors) if factors[1:] else factors[0]
        axes = _varying(operands, rank)
        target, result = self._result(shape, axes, dtype)
        looped = [operand.along(axes + inner) for operand in operands]
        sizes = tuple(full[axis] for axis in inner)
        statement = Statement(Form.FOLD, op, target.shape, looped, [target], sizes)
        statement.channels = axes.index(channels) if channels in axes else None
        self._compute(statement)
        return result

    def paste(self, place: Access, value: Access, commits: bool = False) -> None:
        """place[...] = value"""
        if 0 in place.shape:
            return
        value = value.stretched(place.shape)
        if value.source is place.source:  # the two may overlap
            value = self.copy(value)
        axes = self._order(_varying([place], len(place.shape)), [value])
        target = place.along(axes)
        self.add(
            Statement(
                Form.MAP, "copy", target.shape, [value.along(axes)], [target], commits=commits
            )
        )

    def paste_all(self, place: Access, parts: Sequence[Access], axis: int) -> None:
        """place[...] = concat(parts, axis)"""
        key, start, pastes = [slice(None)] * len(place.shape), 0, []
        for part in parts:
            key[axis] = slice(start, start := start + part.shape[axis])
            self.paste(place.sliced(key), part)
            pastes += self.body[-1:] if 0 not in part.shape else []
        # The parts do not overlap, so like ones may share a loop. In a body, each kernel counts.
        for earlier, later in pairwise(pastes if self.lanes and self._outer else ()):
            later.after[earlier] = earlier.dims == later.dims

    def own(self, value: Access, **traits: bool) -> Access:
        """`value` in a buffer of its own, in which every element has a place."""
        place = fresh(value.shape, value.dtype, **traits)
        self.paste(place, value)
        return place

    def reshape(self, value: Access, shape: Dims) -> Access:
        result = reshaped(value, shape) or reshaped(self.own(value), shape)
        assert result is not None
        return result

    def padded(self, value: Access, shape: Dims, key: Sequence[slice], fill: Any) -> Access:
        """`value` at `key` in an array of `shape`, the rest of which is filled once and for all."""
        if value.shape == shape:
            return value
        canvas = fresh(shape, value.dtype, lasting=True)
        whole = Access.whole(buffer_of(canvas))
        filler = filled(whole.shape, value.dtype, fill)
        inside = canvas.sliced(key)
        border = buffer_of(canvas).border = (inside.shape, inside.at, filler)
        # A convolution and its weight's gradient pad the same values.
        same = (value, self._writer.get(value.source), shape, border)  # type: ignore[arg-type]
        if self.lanes and self._canvases.setdefault(same, canvas) is not canvas:
            return self._canvases[same]
        self.setup.append(Statement(Form.MAP, "copy", whole.shape, [filler], [whole]))
        self.paste(inside, value)
        return canvas

    def gather(self, table: Access, indices: Sequence[Access], shape: Dims) -> Access:
        """table[indices], where the indices address the leading axes."""
        table = table if isinstance(table.source, Buffer) else self.own(table)
        table, indices = _by_index(table, indices, shape)
        axes = _varying([table, *indices], len(shape))
        target, result = self._result(shape, axes, table.dtype)
        operands = [table.along([*axes, *range(len(shape), len(table.shape))])]
        operands += [index.along(axes) for index in indices]
        inner = table.shape[len(shape) :]
        self._compute(Statement(Form.GATHER, "gather", target.shape, operands, [target], inner))
        return result

    def scatter(self, op: str, place: Access, indices: Sequence[Access], value: Access) -> None:
        """place[indices] = value, or += value if `op` is "add", in row-major order."""
        shape = value.shape
        place, indices = _by_index(place, indices, shape)
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        target = place.along([*axes, *range(len(shape), len(place.shape))])
        operands = [operand.along(axes) for operand in (value, *indices)]
        inner = place.shape[len(shape) :]
        self.add(Statement(Form.SCATTER, op, operands[0].shape, operands, [target], inner))


def _wait(statement: Statement, earlier: Statement, same_loop: bool) -> None:
    """Put `statement` after `earlier`. They share a loop only if each such call allows it."""
    if earlier is not statement:
        statement.after[earlier] = same_loop and statement.after.get(earlier, True)


def _meets(reader: Statement, operand: Access, target: Access) -> bool:
    """Whether, at each point of its loop, `reader` takes just the element that is written there."""
    reads_others = reader.form is Form.HOST or len(operand.shape) > len(reader.dims)
    return operand == target and not reads_others


def _varying(operands: Sequence[Access], rank: int) -> list[int]:
    return [axis for axis in range(rank) if any(operand.varies(axis) for operand in operands)]


def _by_index(table: Access, indices: Sequence[Access], shape: Dims) -> tuple[Access, list[Access]]:
    """All in a loop over `shape`, the shape of table[indices]. The indexed axes become inner."""
    count, rank = len(indices), len(shape)
    picked = rank - (len(table.shape) - count)
    places = [*range(rank, rank + count), *range(picked, rank)]
    looped = [index.stretched(shape[:picked]).placed(shape, range(picked)) for index in indices]
    return table.placed((*shape, *table.shape[:count]), places), looped


# Reshaping without a copy. Splitting an axis only changes the index. Axes can be merged if the
# buffer behind them has not been laid out yet: it is told to keep them glued together.


def reshaped(value: Access, shape: Dims) -> Access | None:
    """`value` under another shape; None if that takes a copy."""
    groups = _groups(value.shape, shape)
    runs = [_run(value, old) for old, _ in groups if not _in_a_row(value, old)]
    if isinstance(buffer := value.source, Buffer) and all(_can_glue(buffer, run) for run in runs):
        for run in runs:
            if not any(_within(run, glued) for glued in buffer.glued):
                buffer.glued = [glued for glued in buffer.glued if not _within(glued, run)] + [run]
    elif runs:
        return None
    last = {old[-1]: place for place, (old, _) in enumerate(groups)}
    sizes = tuple(math.prod(value.shape[axis] for axis in old) for old, _ in groups)
    merged = value.placed(sizes, [last.get(axis) for axis in range(len(value.shape))])
    counters = [
        affine(len(shape), dict(zip(new, row_major([shape[axis] for axis in new]), strict=True)))
        for _, new in groups
    ]
    return _carried(merged.through(shape, counters))


def unmerged(value: Access) -> Dims:
    """The shape of `value`, with each axis that is a whole glued run taken apart."""
    shape: list[int] = []
    for axis, size in enumerate(value.shape):
        sizes = [size]
        if isinstance(buffer := value.source, Buffer):
            for run in buffer.glued:
                whole = value.at[run[-1]] == affine(len(value.shape), {axis: 1})
                if whole and buffer.length(run) == size:
                    sizes = [buffer.dims[a] for a in run]
        shape += sizes
    return tuple(shape)


def _groups(old: Dims, new: Dims) -> list[tuple[list[int], list[int]]]:
    """The axes of two shapes, paired off in the shortest runs that hold equally many elements."""
    waiting = [[axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new)]
    groups: list[tuple[list[int], list[int]]] = []
    counts = [1, 1]
    while any(waiting):
        if counts[0] == counts[1]:
            groups.append(([], []))
        side = counts[0] > counts[1]
        groups[-1][side].append(axis := waiting[side].pop(0))
        counts[side] *= (old, new)[side][axis]
    return groups


def _in_a_row(value: Access, axes: list[int]) -> bool:
    return all(
        part.steps[axis] == part.steps[following] * value.shape[following]
        for part in value.at
        for axis, following in pairwise(axes)
    )


def _run(value: Access, axes: list[int]) -> Dims:
    """The axes of the source that these span; empty if they do not."""
    spanned = [value.spans(axis) for axis in axes]
    return () if None in spanned else tuple(axis for axis in spanned if axis is not None)


def _within(part: Dims, run: Dims) -> bool:
    return any(run[start : start + len(part)] == part for start in range(len(run)))


def _can_glue(buffer: Buffer, run: Dims) -> bool:
    if not run or (buffer.dense and not _within(run, tuple(range(len(buffer.dims))))):
        return False
    clashing = (glued for glued in buffer.glued if set(glued) & set(run))
    return all(_within(glued, run) or _within(run, glued) for glued in clashing)


def _carried(value: Access) -> Access:
    """Steps that are whole multiples of a glued axis move on to the axis before it.

    So taking merged axes apart again gives back the very access that they were merged from.
    """
    if not isinstance(buffer := value.source, Buffer):
        return value
    at = list(value.at)
    for run in buffer.glued:
        for inner, outer in pairwise(reversed(run)):
            size = buffer.dims[inner]
            carry = [0 if step % size else step // size for step in at[inner].steps]
            stay = (step - size * c for step, c in zip(at[inner].steps, carry, strict=True))
            moved = (step + c for step, c in zip(at[outer].steps, carry, strict=True))
            at[inner] = Affine(at[inner].offset, tuple(stay))
            at[outer] = Affine(at[outer].offset, tuple(moved))
    return value._replace(at=tuple(at))
