"""Einstein summation, as a chain of matrix products."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple, TypeAlias

from nbtensor.arrays.creation import promote_operands
from nbtensor.arrays.matrices import diagonal
from nbtensor.arrays.writing import into
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.sizes import comparing_formulas

Label: TypeAlias = str | int  # a letter, or one of the ellipsis's axes, counted from the right

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    x: Tensor
    labels: list[Label]  # one for each axis

    def grouped(self, *groups: list[Label]) -> Tensor:
        """The tensor with one axis for each group of labels."""
        axes = [[self.labels.index(label) for label in group] for group in groups]
        shape = [math.prod(self.x.shape[axis] for axis in group) for group in axes]
        return self.x.transpose([axis for group in axes for axis in group]).reshape(shape)


@comparing_formulas
def einsum(
    subscripts: str, /, *operands: Any, optimize: Any = True, out: Tensor | None = None
) -> Tensor:
    """Multiply the operands, and sum over the letters that are not in the result.

    "ij,jk->ik" is a matrix product, "ii" a trace, and "...i,...i->..." a stack of dot products.
    The cheapest pair is always multiplied first, so `optimize` changes nothing.
    """
    tensors = promote_operands("einsum", *operands)
    terms, result = _parse(subscripts, tensors)
    sizes = _sizes(subscripts, terms)
    terms = [_plain(term, sizes) for term in terms]
    while len(terms) > 1:
        pair = min(
            itertools.combinations(range(len(terms)), 2), key=lambda p: _cost(terms, p, sizes)
        )
        b, a = terms.pop(pair[1]), terms.pop(pair[0])
        needed = {*result, *(label for term in terms for label in term.labels)}
        terms.append(_multiplied(a, b, needed, sizes))
    x, labels = _summed(terms[0], result)
    x = x.transpose([labels.index(label) for label in result])
    return into(out, x.copy() if x._storage is tensors[0]._storage else x)


def _parse(subscripts: str, tensors: list[Tensor]) -> tuple[list[_Term], list[Label]]:
    if not isinstance(subscripts, str):
        raise TypeError("einsum: pass the subscripts first, as a string such as 'ij,jk->ik'.")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if len(texts := inputs.split(",")) != len(tensors):
        raise ValueError(
            f"einsum: {subscripts!r} names {len(texts)} operands, but got {len(tensors)}."
        )
    terms = []
    for text, x in zip(texts, tensors, strict=True):
        before, dots, after = _split(text)
        spare = x.ndim - len(before + after)
        if spare < 0 or (spare and not dots):
            raise ShapeError(
                f"einsum: {text!r} does not fit shape {x.shape}. Write one letter for each axis, "
                "or ... for the others."
            )
        terms.append(_Term(x, [*before, *range(-spare, 0), *after]))

    counts = Counter(label for term in terms for label in term.labels)
    stacked = sorted(label for label in counts if isinstance(label, int))
    if not arrow:
        return terms, [
            *stacked,
            *sorted(x for x in counts if isinstance(x, str) and counts[x] == 1),
        ]
    before, dots, after = _split(output)
    result: list[Label] = [*before, *stacked, *after]
    if len(set(result)) < len(result) or not set(result) <= set(counts) or (stacked and not dots):
        raise ValueError(
            f"einsum: the result in {subscripts!r} must use letters of the operands, each once, "
            "and keep their ... if they have one."
        )
    return terms, result


def _split(text: str) -> tuple[str, ...]:
    if (match := _TERM.fullmatch(text)) is None:
        raise ValueError(f"einsum: {text!r} is not letters with at most one ... among them.")
    return match.groups("")


def _sizes(subscripts: str, terms: list[_Term]) -> dict[Label, Any]:
    sizes: dict[Label, Any] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            if size not in (1, sizes[label]) or size != x.shape[labels.index(label)]:
                name = label if isinstance(label, str) else "..."
                raise ShapeError(
                    f"einsum: in {subscripts!r}, the axes named {name} differ in size. The shapes "
                    f"are {', '.join(str(term.x.shape) for term in terms)}."
                )
    return sizes


def _plain(term: _Term, sizes: dict[Label, Any]) -> _Term:
    """The term without repeated labels, and without the axes that would only be stretched."""
    x, labels = term
    for label in term.labels:
        while len(axes := [i for i, other in enumerate(labels) if other == label][:2]) == 2:
            x = diagonal(x, 0, *axes)
            labels = [*(other for i, other in enumerate(labels) if i not in axes), label]
    kept = [label for label, size in zip(labels, x.shape, strict=True) if size == sizes[label]]
    return _Term(x.reshape([sizes[label] for label in kept]) if kept != labels else x, kept)


def _cost(terms: list[_Term], pair: tuple[int, ...], sizes: dict[Label, Any]) -> tuple[bool, int]:
    """Pairs with something in common come first, and of those the one with the fewest products."""
    a, b = (set(terms[i].labels) for i in pair)
    return a.isdisjoint(b), math.prod(n if isinstance(n := sizes[x], int) else 64 for x in a | b)


def _summed(term: _Term, needed: Collection[Label]) -> _Term:
    x, labels = term
    if not (axes := [axis for axis, label in enumerate(labels) if label not in needed]):
        return term
    return _Term(x.sum(axes, dtype=x.dtype), [label for label in labels if label in needed])


def _multiplied(a: _Term, b: _Term, needed: set[Label], sizes: dict[Label, Any]) -> _Term:
    a, b = _summed(a, {*needed, *b.labels}), _summed(b, {*needed, *a.labels})
    stack = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    stacks = [stack] if stack else []
    left, right = a.grouped(*stacks, rows, inner), b.grouped(*stacks, inner, columns)
    labels = [*stack, *rows, *columns]
    product = left @ right if inner else left * right
    return _Term(product.reshape([sizes[label] for label in labels]), labels)
