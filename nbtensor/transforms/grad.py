"""`grad`: from a function to the function that gives its gradient. And `gradients`, of a result.

Each call records the function on variables of its own, and runs the backward pass to just those.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from itertools import islice
from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray, ones_like, zeros
from nbtensor.core.backward import OnArrays, backpropagate, route_from
from nbtensor.core.base import traced_or_self
from nbtensor.core.higher_order import OnTensors
from nbtensor.core.modes import MODE, Switch, is_building
from nbtensor.core.nests import leaves_of, map_leaves, refilled, unwrapped
from nbtensor.core.tensor import Tensor, symbolic, wrap
from nbtensor.graph.devices import copied
from nbtensor.graph.errors import DTypeError, GradientError
from nbtensor.graph.node import TINY, Node, make_node
from nbtensor.graph.op import Kind, Op, Value
from nbtensor.graph.walk import ancestry
from nbtensor.ops.sources import pick, variable

# The running backward pass is the first half of a `jvp`: its graph is wanted, but not its values.
FOR_JVP = ContextVar("for_jvp", default=False)


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """The function that gives the gradient of `function` with respect to its argument `argnums`.

    That argument is a tensor, or a list, tuple or dict of tensors, and its gradient has the same
    structure. Several `argnums` give a tuple. A result that is not a scalar is summed. No `.grad`
    changes. The gradient can be differentiated again, as in `grad(grad(f))`.

    `function` is given a copy of the argument. If it uses the original instead, the call raises.

    With `has_aux`, `function` returns (result, anything else), and so does the new function:
    (gradient, anything else).
    """
    both = value_and_grad(function, argnums, has_aux=has_aux)

    @functools.wraps(function)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the new function returns (what `function` returned, gradient)."""
    if not callable(function):
        raise TypeError(
            f"grad takes a function, but got a {type(function).__name__}. Write grad(f)(x), or "
            "call y.backward() and read x.grad."
        )

    @functools.wraps(function)
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call = RecordedCall("grad", function, argnums, args, kwargs, has_aux)
        y = as_result("grad", call.result[0] if has_aux else call.result)
        unreached: list[Node] = []
        gradients = refilled(call.wanted, differentiate(y, ones_like(y), call.variables, unreached))
        if unreached:
            call.refuse_originals([y])
        value = (y, call.result[1]) if has_aux else y
        return handed_back(value), gradients

    return both


def handed_back(results: Any) -> Any:
    """What a recorded call returned. It keeps its history only if the caller is recording."""
    return results if MODE.get().recording else map_leaves(_without_past, results)


def _without_past(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value._storage.tracked else value


class RecordedCall:
    """One call of `function`, in which the arguments `argnums` were replaced by variables."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        argnums: int | Sequence[int],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        has_aux: bool = False,
    ) -> None:
        positions = [argnums] if isinstance(argnums, int | np.integer) else list(argnums)
        if any(not -len(args) <= position < len(args) for position in positions):
            raise TypeError(
                f"{name}: argnums is {argnums}, but the call has {len(args)} positional arguments. "
                "Pass the ones to differentiate by position."
            )
        arguments, copies = list(args), {}

        def copy_of(value: Any) -> Tensor:
            x = as_variable(name, value)
            if isinstance(value, Tensor):  # a `grad` further out hands its originals on to this one
                x._storage.originals = (value, *value._storage.originals)
                if value._storage.originals:
                    value._storage.originals = ()
            copies[x._node()] = x._storage
            return x

        with Switch(recording=True):
            for position in sorted({position % len(args) for position in positions}):
                arguments[position] = map_leaves(copy_of, args[position])
            # Both are noted now, as the function may change its lists and write to its tensors.
            chosen = tuple(map_leaves(Tensor._node, arguments[position]) for position in positions)
            self.wanted = chosen[0] if isinstance(argnums, int | np.integer) else chosen
            self.variables: list[Node] = leaves_of(chosen)
            self.result = function(*arguments, **kwargs)
        if has_aux and not (isinstance(self.result, tuple) and len(self.result) == 2):
            raise TypeError(
                f"{name}: with has_aux=True the function must return a pair, (result, anything "
                f"else), but it returned a {type(self.result).__name__}."
            )
        self._name, self._function, self._copies, self._has_aux = name, function, copies, has_aux
        self._passed, self._given = (arguments, kwargs), (args, positions)

    def refuse_originals(self, results: Sequence[Tensor]) -> None:
        """Raise if `results` came from an original and not its copy, whose gradient would be 0."""
        first = min((node.number for node in self._copies), default=0)
        nodes = [y._node() for y in results]
        used = set(ancestry(nodes, lambda node: node.number > first and node not in self._copies))
        passed = set(map(id, leaves_of(self._passed)))
        originals = [x for node in self._copies.keys() - used for x in self._copies[node].originals]
        if (trace := MODE.get().trace) is not None:
            for x in originals:
                trace.note_ignored(x)  # the original of a compiled call's argument is outside
        originals = [x for x in originals if id(x) not in passed]
        found = [x for x in originals if traced_or_self(x)._node() in used]
        if not found and trace is None:
            found = self._used_unrecorded([x for x in originals if not x._storage.tracked])
        if found:
            raise GradientError(
                f"{self._name}: the function ignores its argument of shape {found[0].shape} and "
                "uses the original tensor, so the derivative would be 0. Compute the result from "
                "the argument. For a model's parameters, use nn.functional_call, or record() and "
                "backward(). If 0 is meant, pass x.detach()."
            )

    def _used_unrecorded(self, originals: list[Tensor]) -> list[Tensor]:
        """Those that the result comes from. They have no gradient, so their ops left no nodes.

        If the function can reach one at all, it is called again with every op kept, and undone.
        """
        if not originals:
            return []
        from nbtensor.capture import references, undo

        roots = self._function, self._passed
        within_reach = set(map(id, islice(references.reachable(*roots), references.MOST_OBJECTS)))
        if not (originals := [x for x in originals if id(x) in within_reach]):
            return []
        (args, positions), kwargs = self._given, self._passed[1]
        with undo.restoring([*undo.tensors_and_generators(*roots), *undo.global_generators()]):
            nodes = [x._node() for x in originals]
            with Switch(keep=True):
                again = RecordedCall(self._name, self._function, positions, args, kwargs).result
            results = leaves_of(again[0] if self._has_aux else again)
            ends = [y._node() for y in results if isinstance(y, Tensor)]
            used = ancestry(ends, lambda node: node.op.differentiable or node.op is pick)
        return [x for x, node in zip(originals, nodes, strict=True) if node in used]


def as_variable(name: str, value: Any) -> Tensor:
    """A copy of `value` to differentiate with respect to. It keeps its history."""
    if value is None or isinstance(value, str) or callable(value):
        raise TypeError(
            f"{name} differentiates by tensors, alone or in lists, tuples and dicts, but got a "
            f"{type(value).__name__}. For a model's parameters, use nn.functional_call, "
            "or record() and backward()."
        )
    x = traced_or_self(asarray(value))
    if x.dtype.kind not in "fc":
        raise DTypeError(
            f"{name}: only floats have gradients, but the argument is {x.dtype}. Write 2.0, not 2."
        )
    past = (x._node(),) if x._data is None or x._storage.tracked else ()
    attrs = {"shape": x.shape, "dtype": x.dtype, "name": x._storage.name, "owner": None}
    node = make_node(variable, past, attrs, device=x.device)
    node.tracked = True
    if x._data is None:
        return symbolic(node)
    data = copied(x._data)
    node.value = data if data.size <= TINY else None
    tensor = wrap(data)
    tensor._storage.become(node)
    return tensor


def as_result(name: str, value: Any) -> Tensor:
    """What a function returned, as a tensor that can be differentiated."""
    if value is None or isinstance(value, tuple | dict):
        raise TypeError(
            f"{name}: the function must return a tensor, but it returned a {type(value).__name__}. "
            "To return more beside it, give grad has_aux=True."
        )
    with Switch(recording=True):  # a list of tensors is stacked
        y = traced_or_self(asarray(value))
    if y.dtype.kind != "f":
        raise DTypeError(
            f"{name}: the function must return real floats, but it returned {y.dtype}."
        )
    return y


def differentiate(
    y: Tensor, head: Tensor, variables: list[Node], unreached: list[Node] | None = None
) -> list[Tensor]:
    """The gradient of `y` at each variable. Frees nothing.

    A variable that `y` does not depend on gets zeros, and is added to `unreached`.
    """
    return pull_back([y._node()], [head], variables, unreached, as_graph=y._data is None)


@np.errstate(divide="ignore", invalid="ignore")
def pull_back(
    roots: Sequence[Node],
    heads: Sequence[Tensor],
    targets: Sequence[Node],
    unreached: list[Node] | None = None,
    *,
    as_graph: bool = False,
    for_jvp: bool = False,
) -> list[Tensor]:
    """The gradient at each target, given that of each root. As `differentiate`, in one pass."""
    mode = MODE.get()
    as_graph = as_graph or mode.recording or mode.trace is not None
    starts = list(heads) if as_graph else [head._data for head in heads]
    wanted, found = set(targets), {}

    def visit(node: Node, g: Value) -> None:
        if node in wanted:
            found[node] = g.copy() if as_graph else wrap(copied(g))

    if roots:
        root = roots[0] if len(roots) == 1 else one_root(roots, starts)
        values = OnTensors() if as_graph else OnArrays()
        token = FOR_JVP.set(for_jvp)
        try:
            backpropagate(root, starts[0], values, targets=wanted, visit=visit)
        finally:
            FOR_JVP.reset(token)
    gradients = []
    for x in targets:
        if x not in found:
            gradients.append(zeros(x.shape, x.dtype, device=x.device))
            if unreached is not None:
                unreached.append(x)
        else:
            gradients.append(found[x] if x in wanted else found[x].copy())
            wanted.discard(x)  # a target that is named twice gets two tensors
    return gradients


def one_root(roots: Sequence[Node], heads: Sequence[Value]) -> Node:
    """Where a backward pass from several roots starts. It hands each its gradient from `heads`."""
    like = roots[0]
    node = Node(
        _Heads("heads"), tuple(roots), {"heads": heads}, like.shape, like.dtype, like.device
    )
    node.tracked = True
    return node


class _Heads(Op):
    kind = Kind.MOVEMENT
    built_in = False

    def vjps(self, wrts: list[int], known: list[Value], attrs: dict[str, Any]) -> list[Value]:
        return [attrs["heads"][wrt] for wrt in wrts]


def gradients(loss: Tensor, tensors: Any) -> Any:
    """The gradient of the recorded `loss` at each of `tensors`, in the same structure.

    Unlike `backward()`, it changes no `.grad` and frees nothing. Inside `record()` the gradients
    are recorded too, so they can be part of a loss or be differentiated again.

    Args:
        loss: If it is not a scalar, it is summed.
        tensors: A tensor, or lists, tuples and dicts of them. Each is a parameter, an attached
            tensor or a recorded result. One that `loss` does not depend on gets zeros.
    """
    tensors = list(tensors) if isinstance(tensors, Iterator) else tensors
    y = _recorded("the loss", loss)
    if y.dtype.kind != "f":
        raise DTypeError(f"gradients: a loss is real, but this one is {y.dtype}. Take abs(loss).")
    xs = [_recorded(f"tensor {place}", x) for place, x in enumerate(leaves_of(tensors))]
    # An attached tensor gets a new variable with each write, such as an optimiser's step.
    variables: dict[Any, list[Node]] = {}
    for node in route_from(y._node()):
        if node.op is variable and node.attrs["owner"] is not None:
            variables.setdefault(node.attrs["owner"](), []).append(node)
    groups = [(x._step is None and variables.get(x._storage)) or [x._node()] for x in xs]
    unreached: list[Node] = []
    targets = [node for group in groups for node in sorted(group, key=lambda node: node.number)]
    shares = iter(differentiate(y, ones_like(y), targets, unreached))
    for x, (node, *_) in zip(xs, groups, strict=True):
        is_late = len(unreached) == len(targets) and node.number > y._node().number
        if node in unreached and (x._step is not None or (is_late and not x._storage.stands_in)):
            raise GradientError(
                f"gradients: the loss was not computed from this tensor of shape {x.shape}. Attach "
                "a tensor before using it. For a part such as x[0], ask for x and index the result."
            )
    return refilled(
        tensors, [sum(islice(shares, len(group) - 1), next(shares)) for group in groups]
    )


def _recorded(name: str, value: Any) -> Tensor:
    if not isinstance(value := unwrapped(value), Tensor):
        way_out = "nbt.grad(f)(x)" if name == "the loss" else "model.parameters()"
        raise TypeError(
            f"gradients takes tensors, but {name} is a {type(value).__name__}. Did you mean "
            f"{way_out}?"
        )
    x = traced_or_self(value)
    if not x._storage.tracked:
        way_out = "Call x.attach_grad() on the inputs, and compute inside `with nbt.record():`."
        raise GradientError(
            f"gradients: no gradient flows through {name}, a {x.dtype} tensor of shape {x.shape}. "
            + ("In a static graph, use graph.gradients." if is_building() else way_out)
        )
    return x
