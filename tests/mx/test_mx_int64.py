"""An int64 keeps the digits that a float64 would lose."""

import pytest

from nbtensor.mx import nd, np

ODD = 2**53 + 1
FUNCTIONS = "abs ceil fix floor rint round trunc".split()  # noqa: SIM905


@pytest.mark.parametrize("module", [nd, np], ids=["nd", "np"])
def test_operators_keep_every_digit(module):
    x = module.array([ODD], dtype="int64")
    results = [x + 0, x * 1, x**1, x.clip(0, 2**60), x.sum(), x.max(), module.maximum(x, 0)]
    results += [module.zeros(1, dtype="int64") + ODD, module.full(1, ODD, dtype="int64")]
    results += [getattr(module, name)(x) for name in FUNCTIONS]
    assert [result.asnumpy().item() for result in results] == [ODD] * len(results)
    assert module.arange(ODD, ODD + 2, dtype="int64").asnumpy().tolist() == [ODD, ODD + 1]


def test_relu_and_powers_of_integers():
    assert nd.relu(nd.array([ODD, -3], dtype="int64")).asnumpy().tolist() == [ODD, 0]
    bases, exponents = (nd.array(x, dtype="int64") for x in ([3, 2, -1, 1], [39, -1, -3, -2]))
    assert (bases**exponents).asnumpy().tolist() == [3**39, 0, -1, 1]
