"""Functions that bring their own gradient."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from nbtensor.arrays.creation import asarray, zeros
from nbtensor.core.base import traced_or_self
from nbtensor.core.modes import BEGAN, MODE, Switch, pause
from nbtensor.core.nests import leaves_of, map_leaves
from nbtensor.core.recording import record_op
from nbtensor.core.tensor import Tensor, apply, wrap
from nbtensor.graph.devices import Array, ArrayModule, copied
from nbtensor.graph.dtypes import default_for
from nbtensor.graph.errors import CompileError, GradientError, ShapeError
from nbtensor.graph.op import OUT, Kind, Mapped, Op, Spec, Value
from nbtensor.graph.sizes import comparing_formulas
from nbtensor.ops.batching import all_mapped
from nbtensor.ops.reductions import sum_to
from nbtensor.transforms.vmap import vmap

_HARMLESS_READS = {"prints a tensor", "writes to a tensor"}


class Function:
    """An operation with a gradient of your own. Subclass it, and call an instance.

        class Cube(nbt.Function):
            def forward(self, x):
                return x**3

            def backward(self, g, out, x):
                return g * 3 * x**2

        y = Cube()(x)

    Positional arguments are tensors. Keyword arguments are settings, and go to both methods. A
    call is one node in the graph, whatever `forward` does. If `backward` is written in tensor
    operations, the function can be differentiated to any order.
    """

    def __init__(self, *args: Any) -> None:
        if args:
            name = type(self).__name__
            raise TypeError(f"{name} is a class. Make an instance and call that: {name}()(x).")

    def forward(self, *args: Any, **settings: Any) -> Any:
        """(*inputs) -> the result, or a tuple of results. It may compute in NumPy."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x).")

    def backward(self, *args: Any, **settings: Any) -> Any:
        """(g, out, *inputs) -> the gradient of each input, given `g`, that of the result `out`.

        With several results, `g` and `out` are tuples. None stands for a gradient of zero.
        """
        raise GradientError(
            f"{type(self).__name__} has no gradient. Define backward(self, g, out, x), where g is "
            "the gradient of the result out."
        )

    def __call__(self, *args: Any, **settings: Any) -> Any:
        inputs = _as_tensors(args)
        op = _Call(self, settings, len(inputs))
        BEGAN.set(perf_counter())
        results, mode = op.forward(inputs), MODE.get()
        if any(y._data is None for y in results):
            return op.shaped(_as_tuple(apply(op, (*inputs, *op.take_held(), *results), {})))
        if mode.recording:
            arrays = [x._data for x in inputs]
            record_op(op, inputs, arrays, {}, results if len(results) > 1 else results[0], mode, 2)
        return op.shaped(results)


class _Call(Op):
    """One call of a `Function`, as an op.

    While tracing, `forward` has left its operations in the graph, with no gradient. Their results
    are the last operands, and this op hands them on. Before them come the inputs, and then the
    *held* tensors: those on `self` and in the settings, which `backward` may read too.
    """

    kind = Kind.ELEMENTWISE
    promoted = slice(0)
    built_in = False

    def __init__(self, function: Function, settings: dict[str, Any], count: int) -> None:
        super().__init__(type(function).__name__)
        self.original, self.settings = function, settings
        self.arity = self.count = count  # the inputs; and those with the held tensors

    # Otherwise no two traces of one program would have the same graph.
    def __eq__(self, other: object) -> bool:
        return type(other) is _Call and (self.name, self.count) == (other.name, other.count)

    def __hash__(self) -> int:
        return hash((self.name, self.count))

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        self.function = copy.copy(self.original)  # what is left on `self` belongs to this call
        with pause():
            copies = [x.detach() for x in inputs]
        # Recording goes on, with nothing to follow, to catch a gradient that would be lost.
        with Switch(keep=False), self._blamed():
            returned = self.function.forward(*copies, **self.settings)
        self.gives_tuple = isinstance(returned, tuple | list)
        results = tuple(map(self._as_result, _as_tuple(returned) or (None,)))
        self.specs = [Spec(y.shape, y.dtype) for y in results]
        # Arrays on `self` were computed out of the graph's sight, like those that NumPy computes.
        self.left_arrays = any(
            hasattr(leaf, "shape") and leaf.dtype.kind in "fc"
            for name, value in vars(self.function).items()
            if value is not vars(self.original).get(name)
            for leaf in leaves_of(value)
        )
        return results

    def take_held(self) -> list[Tensor]:
        """The held tensors. As operands, they follow the graph when it is rewritten."""
        held = list(filter(_is_held, leaves_of((vars(self.function), self.settings))))
        self.count += len(held)
        return held

    def _holding(self, held: Sequence[Tensor]) -> tuple[Function, dict[str, Any]]:
        """The function and its settings, with these in place of the held tensors."""
        if not held:
            return self.function, self.settings
        supply, function = iter(held), copy.copy(self.function)

        def replaced(values: dict[str, Any]) -> dict[str, Any]:
            return {
                name: map_leaves(lambda x: next(supply) if _is_held(x) else x, value)
                if any(map(_is_held, leaves_of(value)))
                else value
                for name, value in values.items()
            }

        vars(function).update(replaced(vars(function)))
        return function, replaced(self.settings)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """If the user's code cannot be traced, `vmap` learns whose it is, and loops."""
        try:
            yield
        except CompileError as error:
            vars(error)["function"] = vars(error).get("function") or self.name
            raise

    def _as_result(self, value: Any) -> Tensor:
        if value is None:
            raise TypeError(
                f"{self}.forward returned nothing. Return a tensor, or a tuple of them."
            )
        with pause():
            y = asarray(value)
            lost, y = traced_or_self(y)._storage.tracked, y.detach()
        if lost and MODE.get().recording:
            raise GradientError(
                f"{self}.forward uses a tensor that has a gradient but is not one of its inputs, "
                "so that gradient would be lost. Pass it as a positional argument, or detach() it."
            )
        return y

    def shaped(self, values: tuple[Any, ...]) -> Any:
        """One value for each result, in the form in which `forward` returned them."""
        return values if self.gives_tuple else values[0]

    def infer(self, *operands: Spec) -> Spec | list[Spec]:
        specs = [Spec(y.shape, y.dtype) for y in operands[self.count :]] or self.specs
        return specs if len(specs) > 1 else specs[0]

    def compute(self, xp: ArrayModule, *arrays: Array) -> Any:
        if len(arrays) > self.count:
            return self.define(*arrays)
        with pause():  # an eager call is being worked out again
            results = tuple(y._data for y in self.forward([wrap(x) for x in arrays]))
        return results if len(results) > 1 else results[0]

    def define(self, *operands: Value) -> Value:
        results = tuple(y.copy() for y in operands[self.count :])
        return results if len(results) > 1 else results[0]

    def kept(self, wrt: int, count: int) -> tuple[int, ...]:
        return (OUT, *range(self.count))

    def vjps(self, wrts: list[int], known: list[Value], attrs: dict[str, Any]) -> list[Value]:
        groups = _as_tuple(known[0]), _as_tuple(known[1]), tuple(known[2 : 2 + self.count])
        on_arrays = not isinstance(groups[0][0], Tensor)
        reads: set[str] = set()
        with pause() if on_arrays else Switch(reads=reads), self._blamed():
            g, out, inputs = (tuple(map(_own_copy, group)) for group in groups)
            function, settings = self._holding(inputs[self.arity :])
            returned = comparing_formulas(function.backward, on=False)(
                self.shaped(g), self.shaped(out), *inputs[: self.arity], **settings
            )
            shares = self._one_each(returned) + (None,) * (self.count - self.arity)
            gradients = [self._fitted(shares[wrt], inputs[wrt], wrt) for wrt in wrts]
        if on_arrays:
            return [gradient._data for gradient in gradients]
        left_the_graph = self.left_arrays or reads - _HARMLESS_READS
        if left_the_graph or any(s is not None and not isinstance(s, Tensor) for s in shares):
            return [_DeadEnd(self.name)(gradient, *g, *out, *inputs) for gradient in gradients]
        return gradients

    def batch(self, mapped: Mapped, *operands: Value) -> Value:
        results = _OverRows(self)(*all_mapped(mapped, operands))
        return results if len(results) > 1 else results[0]

    def release(self) -> None:
        self.function = self.original

    def _one_each(self, returned: Any) -> tuple[Any, ...]:
        shares = _as_tuple(returned)
        if len(shares) != self.arity or returned is None:
            raise GradientError(
                f"{self}.backward returned {0 if returned is None else len(shares)} gradients, but "
                f"forward has {self.arity} inputs. Return one for each, with None for a zero."
            )
        return shares

    def _fitted(self, share: Any, x: Tensor, wrt: int) -> Tensor:
        if share is None:
            return zeros(x.shape, x.dtype, device=x.device)
        gradient = asarray(share, x.dtype, device=x.device)
        sizes = zip(x.shape[::-1], gradient.shape[::-1], strict=False)
        if gradient.ndim < x.ndim or any(own not in (1, size) for own, size in sizes):
            raise ShapeError(
                f"{self}.backward: the gradient of input {wrt} has shape {gradient.shape}, but "
                f"that input has shape {x.shape}. Return the input's shape, or the shape to which "
                "it was broadcast."
            )
        return gradient


class _OverRows(Function):
    """A traced call under `vmap`. It takes that call's operands, and maps its `backward`."""

    def __init__(self, call: _Call) -> None:
        self.call = call

    def forward(self, *operands: Tensor) -> tuple[Tensor, ...]:
        return operands[self.call.count :]

    def backward(self, g: Any, out: Any, *operands: Tensor) -> list[Tensor | None]:
        call = self.call
        wrts = [wrt for wrt in range(call.arity) if operands[wrt].dtype.kind in "fc"]

        def of_one_row(g: Any, out: Any, inputs: tuple[Tensor, ...]) -> dict[int, Tensor]:
            shares = zip(wrts, call.vjps(wrts, [g, out, *inputs], {}), strict=True)
            return {wrt: sum_to(share, inputs[wrt].shape) for wrt, share in shares}

        found = vmap(of_one_row)(g, out, operands[: call.count])
        return [found.get(wrt) for wrt in range(len(operands))]


class _DeadEnd(Function):
    """Hands on a gradient that was computed outside the graph, and refuses to go behind it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def forward(self, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient

    def backward(self, *_: Tensor) -> None:
        raise GradientError(
            f"{self.name} can be differentiated only once: its backward computes outside the "
            "graph, in NumPy or from arrays that forward left on self. For higher derivatives, "
            "write it in tensor operations on g, out and the inputs."
        )


def _is_held(value: Any) -> bool:
    is_symbolic = isinstance(value, Tensor) and value._data is None
    return is_symbolic and not value._is_number and not value._storage.tracked


def _own_copy(value: Value) -> Tensor:
    """The user's code may write to it, while other rules still read the original."""
    return value.copy() if isinstance(value, Tensor) else wrap(copied(value))


def _as_tensors(args: tuple[Any, ...]) -> list[Tensor]:
    """As among any operands, Python numbers take the dtype and device of a float tensor."""
    like = next((x for x in args if isinstance(x, Tensor) and x.dtype.kind == "f"), None)
    dtype, device = (default_for("f"), None) if like is None else (like.dtype, like.device)
    return [asarray(x, dtype, device=device) if type(x) is float else asarray(x) for x in args]


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)
