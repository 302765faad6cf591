"""Every op under `vmap` and `jvp`, on the examples in `op_cases`, which no op can be without."""

import numpy as np
import pytest
from op_cases import all_cases, as_tuple

import nbtensor as nbt
from nbtensor.graph.op import OPS, Op

CASES = all_cases()
SMOOTH = [c for c in CASES if c.smooth and OPS[c.op].differentiable]
# No row reaches these: values enter and leave a graph there, or are taken out of a node's several.
ENDS = {"input", "constant", "variable", "assign", "group", "pick"}
ROWS = 3


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=[c.op for c in cases])


def assert_same(found, expected, tolerance):
    for y, wanted in zip(as_tuple(found), expected, strict=True):
        assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "fc":
            np.testing.assert_allclose(y.numpy(), wanted, tolerance, tolerance)
        else:
            np.testing.assert_array_equal(y.numpy(), wanted)


def test_every_op_has_a_batching_rule():
    """Without one, vmap would loop. A new op gets a method `batch`: see docs/extending.md."""
    ours = {name for name, op in OPS.items() if type(op).__module__.startswith("nbtensor.")}
    assert {name for name in ours - ENDS if type(OPS[name]).batch is Op.batch} == set()


@over(CASES)
def test_batching_agrees_with_a_loop(case):
    """With each input mapped alone, all but each, and all."""
    draws = [case.draw(seed=seed) for seed in range(ROWS)]
    places = frozenset(range(len(draws[0])))
    choices = {places, *(frozenset([i]) for i in places), *(places - {i} for i in places)}
    for mapped in sorted(filter(None, choices), key=sorted):
        rows = [[(row if i in mapped else draws[0])[i] for i in sorted(places)] for row in draws]
        looped = [as_tuple(case.call(*map(nbt.tensor, row))) for row in rows]
        expected = [np.stack([y.numpy() for y in ys]) for ys in zip(*looped, strict=True)]
        inputs = [
            nbt.tensor(np.stack(column) if i in mapped else column[0])
            for i, column in enumerate(zip(*rows, strict=True))
        ]
        in_axes = tuple(0 if i in mapped else None for i in sorted(places))
        assert_same(nbt.vmap(case.call, in_axes)(*inputs), expected, 1e-9)


@over([c for c in SMOOTH if any(a.dtype.kind in "fc" for a in c.draw())])
def test_jvp_matches_finite_differences(case):
    arrays, rng = case.draw(), np.random.default_rng(1)
    places = [i for i, a in enumerate(arrays) if a.dtype.kind in "fc"]

    def function(*floats):
        given = dict(zip(places, floats, strict=True))
        results = as_tuple(case.call(*(nbt.asarray(given.get(i, a)) for i, a in enumerate(arrays))))
        return [y for y in results if y.dtype.kind in "fc"]

    point = [arrays[i] for i in places]
    steps = [rng.normal(size=x.shape) * (1 + 2j if x.dtype.kind == "c" else 1) for x in point]
    above, below = (
        function(*(np.asarray(x + h * step) for x, step in zip(point, steps, strict=True)))
        for h in (1e-6, -1e-6)
    )
    expected = [((a - b) / 2e-6).numpy() for a, b in zip(above, below, strict=True)]
    assert_same(nbt.jvp(function, point, steps)[1], expected, 1e-5)
