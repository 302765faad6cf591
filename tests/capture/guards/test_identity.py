import sys
from collections import OrderedDict, deque
from types import CellType, SimpleNamespace

import pytest

from nbtensor.capture.guards import identity, native_check

A, B = [1.0], [1.0]  # equal, but not the same


def world():
    class LookupKind:
        size = 3

    return SimpleNamespace(
        first=[A, B],
        second=[B],
        table={"a": A, "b": B},
        ordered=OrderedDict(a=A, b=B),
        queue=deque([A]),
        members={1},
        empty={},
        kind=LookupKind,
        instance=LookupKind(),
        holder=SimpleNamespace(x=A),
        cell=CellType(A),
        unset=CellType(),
        variables={"v": A, "other": A},
    )


def watching(w, native):
    check = identity.IdentityCheck()
    for container in (w.first, w.second, w.table, w.ordered, w.queue, w.members, w.empty):
        check.at_contents(container)
    check.at_contents(vars(w.kind).values())
    for holder, name in [(w.holder, "x"), (w.holder, "absent")]:
        check.at_attribute(holder, name)
    for name in ("__class__", "__dict__"):
        check.at_attribute(w.instance, name)
    for cell in (w.cell, w.unset):
        check.at_attribute(cell, "cell_contents")
    for name in ("v", "absent"):
        check.at_variable(w.variables, name)
    check.remember()
    in_python = check.unchanged
    assert all(check.unchanged() for _ in range(identity._CHECKS_IN_PYTHON if native else 1))
    assert (check.unchanged is not in_python) == native
    return check


CHANGES = [
    "first[0] = B",
    "first.append(A)",
    "first.pop()",
    "second.insert(0, first.pop())",
    "table['b'] = A",
    "table['c'] = table.pop('b')",
    "table['a'] = table.pop('a')",
    "table.clear()",
    "ordered.move_to_end('a')",
    "queue.appendleft(A)",
    "members.add(2)",
    "empty[0] = None",
    "kind.size = 4",
    "instance.__class__ = type('Other', (), {})",
    "instance.__dict__ = {}",
    "holder.x = B",
    "del holder.x",
    "holder.absent = None",
    "cell.cell_contents = B",
    "del cell.cell_contents",
    "unset.cell_contents = A",
    "variables['v'] = B",
    "del variables['v']",
    "variables['absent'] = A",
]


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_every_change_is_seen(change, native):
    w = world()
    check = watching(w, native)
    w.variables["other"] = B
    assert check.unchanged()
    exec(change, {"A": A, "B": B}, vars(w))
    assert not check.unchanged()
    check.remember()
    assert check.unchanged()


def test_native_code_leaves_the_counts_of_references_alone():
    w = world()
    check = watching(w, native=True)
    for changed in (False, True):
        w.first[1] = A if changed else B
        objects = (A, B, w.first, w.holder, w.kind, vars(w.instance))
        before = list(map(sys.getrefcount, objects))
        assert all(check.unchanged() != changed for _ in range(100))
        assert list(map(sys.getrefcount, objects)) == before


def test_without_native_code_the_check_stays_in_python(monkeypatch):
    monkeypatch.setattr(native_check, "_compiled", lambda: None)
    w = world()
    check = watching(w, native=False)
    assert all(check.unchanged() for _ in range(50))
    w.first.pop()
    assert not check.unchanged()
