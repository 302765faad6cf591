"""Steps that hold for sizes which are not fixed, as a loss needs to be summed batch by batch.

The code is exported twice, with other prime numbers for those sizes. If the two graphs differ only
in their shapes, each prime factor of a size gives way to the symbol that it stood for.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nbtensor.core.tensor import symbol
from nbtensor.graph.sizes import symbols_in
from nbtensor.nn.graph_module import Step
from nbtensor.pytorch.translation.rules import TAKES_RESULT, Result
from nbtensor.pytorch.translation.steps import RuleCall

_PRIMES = (101, 103, 107), (109, 113, 127)


def trial_sizes(shapes: Sequence[Sequence[Any]]) -> list[dict[str, int]]:
    """Two sets of numbers for the symbols. Raises `ValueError` if there are too many."""
    names = sorted(symbols_in(shapes))
    return [dict(zip(names, primes[: len(names)], strict=True)) for primes in _PRIMES]


def generalised(trials: Sequence[Sequence[Step]], sizes: Sequence[dict[str, int]]) -> list[Step]:
    """`trials` are the steps at each of `sizes`. Raises `ValueError` if they differ."""
    steps = []
    for pair in zip(*trials, strict=True):
        first, second = map(_free, pair, sizes)
        if _outline(first) != _outline(second):
            raise ValueError("The code computes with a size.")
        steps.append(first)
    return steps


def _free(step: Step, primes: dict[str, int]) -> Step:
    def size(number: Any) -> Any:
        factor: Any = 1
        for name, prime in primes.items():
            while number and number % prime == 0:
                number, factor = number // prime, factor * symbol(name)
        return number * factor

    def free(result: Any) -> Any:
        if isinstance(result, Result):
            return result._replace(shape=tuple(map(size, result.shape)))
        return list(map(free, result))

    call = step.function
    if not isinstance(call, RuleCall):
        return step
    return step._replace(function=replace(call, result=free(call.result)))


def _outline(step: Step) -> str:
    """A rule that is given its result's shape does not read the one among its arguments."""
    call: Any = step.function
    if isinstance(call, RuleCall):
        args = [x for x in call.args if type(x) is not tuple or call.rule not in TAKES_RESULT]
        return repr((id(call.rule), args, call.kwargs, call.result, step.inputs))
    return repr((type(call), step.inputs))
