"""Keeping large arrays out of memory, where that takes longer than the arithmetic on them.

A norm and an activation make several arrays as large as their input, and the backward pass reads
most of them again. Three changes leave only the input to be stored:

- A cheap function of one large array is computed again wherever it is needed.
- A sum computes its own terms, as in `sum(g * (x - mean))`.
- An array that a convolution pads is kept only in its padded form.
"""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import accumulate

from nbtensor.compiler.ir import CACHE, Access, Buffer, Form, Statement, Term, buffer_of
from nbtensor.compiler.passes.statements import Writer, fresh
from nbtensor.compiler.passes.vectors import cycles_of

_LARGE = CACHE // 2  # bytes
_MOST_CYCLES = 6  # for a vector that is computed again: about what it takes to store and load one
_MOST_CYCLES_IF_KEPT = 28  # as it would also take up room, and leave the caches


def reduce_traffic(statements: list[Statement]) -> list[Statement]:
    """Statements that compute the same numbers. The bodies of loops stay as they are."""
    if not any(x.nbytes >= _LARGE for s in statements for x in s.operands):
        return statements
    statements = _Recomputing(statements).run()
    statements = _padded_only(statements)
    writer, checks = Writer(), dict.fromkeys((s for s in statements if s.can_fail), False)
    for statement in statements:
        statement.after, writer.origin = {}, statement.origin
        writer.add(statement)
        if statement.commits:
            statement.after.update(checks)
        for earlier in filter(_frees_memory, statement.after):
            statement.after[earlier] = False
    return statements


def _frees_memory(statement: Statement) -> bool:
    """Whether a fold should run at once. Fused with an update, it would run at the step's end."""
    if statement.form is not Form.FOLD or statement.dims == ():
        return False
    sizes = (x.nbytes for x in statement.operands if not _is_state(x))
    return max(sizes, default=0) >= max(_LARGE, 8 * statement.target.nbytes)


def _is_state(x: Access) -> bool:
    return isinstance(x.source, Buffer) and x.source.lasting and x.source.border is None


def _readers(statements: list[Statement]) -> dict[Buffer, list[tuple[Statement, Access]]]:
    readers = defaultdict(list)
    for statement in statements:
        for x in dict.fromkeys(statement.operands):
            if isinstance(x.source, Buffer):
                readers[x.source].append((statement, x))
    return readers


def _writes(statements: list[Statement]) -> Counter[object]:
    """How often each buffer is written to. State changes after everything else has read it."""
    return Counter(x.source for s in statements if not s.commits for x in s.targets)


def _fills_temporary(statement: Statement, writes: Counter[object]) -> bool:
    """Whether it alone writes a large buffer, which only statements read."""
    if statement.form not in (Form.MAP, Form.FOLD) or statement.can_fail:
        return False
    target, buffer = statement.target, buffer_of(statement.target)
    private = not (buffer.lasting or buffer.dense) and writes[buffer] == 1
    return private and target.nbytes >= _LARGE and target == Access.whole(buffer)


def _count(x: Access) -> int:
    return x.nbytes // x.dtype.itemsize


def _in_bounds(x: Access) -> bool:
    return all(map(x.stays_inside, range(len(x.at))))


class _Recomputing:
    def __init__(self, statements: list[Statement]) -> None:
        self._statements = statements
        self._inlined: dict[object, Statement] = {}  # by buffer: each reader computes it for itself
        readers, writes = _readers(statements), _writes(statements)
        sources: dict[object, set[Buffer]] = {}  # the large arrays that an inlined one comes from
        work: dict[object, set[Statement]] = {}  # and the statements that it takes
        # A product's kernel takes in what follows it for nothing, until that has several readers.
        products = {s.target for s in statements if s.is_product}
        kept = _kept(statements, readers)
        for statement in statements:
            if statement.form is not Form.MAP or not _fills_temporary(statement, writes):
                continue
            if any(x in products and len(readers[buffer_of(x)]) == 1 for x in statement.operands):
                products.add(statement.target)
                continue
            buffer, operands = buffer_of(statement.target), dict.fromkeys(statement.operands)
            arrays = [x for x in operands if isinstance(x.source, Buffer)]
            if any(buffer_of(x).rewritten for x in arrays):
                continue
            if not all(_can_inline(*use) for use in readers[buffer]):
                continue
            large = [buffer_of(x) for x in arrays if 4 * _count(x) > _count(statement.target)]
            needs = set[Buffer]().union(*(sources.get(each, {each}) for each in large))
            chain = {statement}.union(*(work.get(x.source, ()) for x in arrays))
            cost = sum(map(cycles_of, chain))
            cheap = len(needs) <= 1 and cost <= (
                _MOST_CYCLES_IF_KEPT if statement in kept else _MOST_CYCLES
            )
            once = len(readers[buffer]) == 1 and cost <= 8 * _MOST_CYCLES
            if cheap or once:
                self._inlined[buffer], sources[buffer], work[buffer] = statement, needs, chain

    def run(self) -> list[Statement]:
        done: list[Statement] = []
        for statement in self._statements:
            if statement.targets and statement.target.source in self._inlined:
                continue
            if any(x.source in self._inlined for x in statement.operands):
                if statement.form is Form.FOLD:
                    self._give_formula(statement)
                else:
                    known: dict[Access, Access] = {}
                    statement.operands = [self._again(x, known, done) for x in statement.operands]
            done.append(statement)
        return done

    def _operands(self, x: Access) -> list[Access]:
        """What the elements that `x` reads are computed from, in the same loop."""
        return [each.through(x.shape, x.at) for each in self._inlined[x.source].operands]

    def _again(self, x: Access, known: dict[Access, Access], done: list[Statement]) -> Access:
        """`x` from statements of its own, which will share a kernel with its reader."""
        if x.source in self._inlined and x not in known:
            operands = [self._again(each, known, done) for each in self._operands(x)]
            target = known[x] = fresh(x.shape, x.dtype)
            original = self._inlined[x.source]
            done.append(replace(original, dims=x.shape, operands=operands, targets=[target]))
        return known.get(x, x)

    def _give_formula(self, fold: Statement) -> None:
        terms: dict[Access, list[Access]] = {}
        loaded: dict[Access, None] = {}

        def visit(x: Access) -> None:
            if x.source not in self._inlined:
                loaded[x] = None
            elif x not in terms:
                for each in (operands := self._operands(x)):
                    visit(each)
                terms[x] = operands

        visit(fold.operands[0])
        number = {x: place for place, x in enumerate([*loaded, *terms])}
        fold.operands = list(loaded)
        fold.formula = tuple(
            Term(made.op, tuple(number[each] for each in operands), made.detail)
            for x, operands in terms.items()
            for made in [self._inlined[x.source]]
        )


def _kept(
    statements: list[Statement], readers: dict[Buffer, list[tuple[Statement, Access]]]
) -> set[Statement]:
    """Those whose results wait until after a product, as for the backward pass, or go into such."""
    products = dict(zip(statements, accumulate(s.is_product for s in statements), strict=True))
    kept: set[Statement] = set()
    for statement in (s for s in reversed(statements) if s.form is Form.MAP):
        uses = readers[buffer_of(statement.target)]
        waits = any(s in kept or products[s] > products[statement] for s, _ in uses)
        if waits and all(_can_inline(*use) for use in uses):
            kept.add(statement)
    return kept


def _can_inline(reader: Statement, x: Access) -> bool:
    """Whether `reader` could compute the elements of `x`, and would compute none of them twice."""
    plain = reader.form is Form.MAP or (reader.form is Form.FOLD and len(reader.operands) == 1)
    buffer = buffer_of(x)
    once = math.prod(x.shape) <= math.prod(buffer.dims)
    # What changes state may not read other state, which could have changed already.
    safe = not reader.commits and not buffer_of(reader.target).rewritten if plain else False
    return safe and once and not buffer.glued and _in_bounds(x)


def _padded_only(statements: list[Statement]) -> list[Statement]:
    """Those who read an array that is also padded read it from inside the padding."""
    readers, writes = _readers(statements), _writes(statements)
    pasted: dict[Statement, Statement] = {}  # by the statement that computes the array
    for statement in (s for s in statements if _fills_temporary(s, writes)):
        whole, uses = statement.target, readers[buffer_of(statement.target)]
        pastes = (s for s, x in uses if x == whole and s.form is Form.MAP and _pads(s, whole))
        paste = next(pastes, None)
        plain = all(s.form in (Form.MAP, Form.FOLD) and _in_bounds(x) for s, x in uses)
        if paste is not None and plain and not buffer_of(whole).glued:
            pasted[statement] = paste
            for reader, x in uses:
                if reader is not paste:
                    inside = paste.target.through(x.shape, x.at)
                    reader.operands = [inside if each == x else each for each in reader.operands]
    moved = set(pasted.values())
    return [each for s in statements if s not in moved for each in (s, pasted.get(s)) if each]


def _pads(statement: Statement, value: Access) -> bool:
    return buffer_of(statement.target).border is not None and statement.dims == value.shape
