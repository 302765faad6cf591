"""Grouping statements into kernels, so that values pass between them in registers.

It works from the end of the step backwards. A statement is ready when all that wait for it have
their place; it joins the kernel that is being formed if it can run in the same loop. So a matrix
product ends up at the head of the kernel that adds its bias, or that updates its weights.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from nbtensor.compiler.ir import (
    Access,
    Buffer,
    Dims,
    Form,
    Kernel,
    Statement,
    buffer_of,
    each_kernel,
)

_LONGEST = 96  # statements in a kernel: the time to compile one grows faster than its length
_ALONE = (Form.HOST, Form.SCATTER, Form.LOOP, Form.WHILE, Form.BRANCH)


def fuse(statements: Sequence[Statement]) -> list[Kernel]:
    """The kernels, in an order in which they can run."""
    order = {statement: place for place, statement in enumerate(statements)}
    waiting = dict.fromkeys(statements, 0)
    for statement in statements:
        for earlier in statement.after:
            waiting[earlier] += 1
    ready: dict[Dims, set[Statement]] = defaultdict(set)  # by the sizes of their loops
    for statement in statements:
        if not waiting[statement]:
            ready[statement.dims].add(statement)

    kernels, families = [], _families(statements)
    while any(ready.values()):
        group = _Group(families)
        # Scalars are left as long as possible, so that they gather in few kernels.
        arrays = chain.from_iterable(alike for dims, alike in ready.items() if dims)
        joiner = max(list(arrays) or ready[()], key=order.__getitem__, default=None)
        while joiner is not None:
            group.add(joiner)
            ready[joiner.dims].remove(joiner)
            for earlier in joiner.after:
                waiting[earlier] -= 1
                if not waiting[earlier]:
                    ready[earlier.dims].add(earlier)
            joiner = max(
                filter(group.takes, ready[joiner.dims]), key=order.__getitem__, default=None
            )
        members = sorted(group.members, key=lambda s: (s.form is not Form.FOLD, order[s]))
        kernels.append(Kernel(members, bodies=list(map(fuse, members[0].bodies))))
    return kernels[::-1]


def _families(statements: Sequence[Statement]) -> dict[Statement, Statement]:
    """For each statement, a token that it shares with all that could run in one loop with it."""
    parent = {statement: statement for statement in statements}

    def root(statement: Statement) -> Statement:
        while parent[statement] is not statement:
            parent[statement] = parent[parent[statement]]
            statement = parent[statement]
        return statement

    for statement in statements:
        for earlier, same_loop in statement.after.items():
            if same_loop:
                parent[root(statement)] = root(earlier)
    return {statement: root(statement) for statement in statements}


class _Group:
    def __init__(self, families: dict[Statement, Statement]) -> None:
        self._families = families
        self.members: list[Statement] = []
        self._has_fold = False
        self._needs: dict[Statement, bool] = {}  # and whether each may run in this loop
        self._operands: set[Access] = set()

    def add(self, statement: Statement) -> None:
        self.members.append(statement)
        self._has_fold |= statement.form is Form.FOLD
        for earlier, same_loop in statement.after.items():
            self._needs[earlier] = same_loop and self._needs.get(earlier, True)
        self._operands.update(filter(_is_full_result, statement.operands))

    def takes(self, statement: Statement) -> bool:
        first = self.members[0]
        if len(self.members) == _LONGEST:
            return False
        if statement.form in _ALONE or first.form in _ALONE:
            return False
        if statement.form is Form.FOLD:
            return not self._has_fold and self._needs.get(statement, False)
        if statement.can_fail and any(member.commits for member in self.members):
            return False
        if statement in self._needs or not statement.dims:
            return self._needs.get(statement, True)
        kin = self._families[statement] is self._families[first] and _is_final(statement)
        return kin or not self._operands.isdisjoint(statement.operands)


def _is_final(statement: Statement) -> bool:
    """Whether it writes state or an output. Nothing waits for it, to draw it into a kernel."""
    buffer = buffer_of(statement.target)
    return statement.commits or (buffer.lasting and buffer.dense)


def _is_full_result(operand: Access) -> bool:
    source = operand.source
    return isinstance(source, Buffer) and not source.lasting and source.dims == operand.shape


def mark_stores(kernels: Sequence[Kernel]) -> None:
    """Note which of each kernel's results must reach memory."""
    kernels = each_kernel(kernels)
    read = {buffer for kernel in kernels for buffer in kernel.reads()}
    for kernel in (kernel for kernel in kernels if not kernel.bodies):
        written = (buffer_of(t) for statement in kernel.statements for t in statement.targets)
        kernel.stored = {b for b in written if b in read or b.lasting or b.dense}
