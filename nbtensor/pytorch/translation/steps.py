"""An exported graph as the steps of a `GraphModule`, with each of its nodes given to a rule.

Every rule is tried here on symbolic tensors, so all the ops that are missing are known at once.

The graph has in-place ops. Most only spare memory, as `relu_` does, and become plain ones. The
rest really write. For the memory that those reach, and only there, our tensors are made to be
views exactly where PyTorch's are.
"""

import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from nbtensor.arrays.writing import write
from nbtensor.capture.tracing import Trace
from nbtensor.core.modes import Switch, pause
from nbtensor.core.nests import leaves_of, map_leaves
from nbtensor.core.tensor import Tensor, symbolic
from nbtensor.graph.devices import Device
from nbtensor.graph.dtypes import DType
from nbtensor.graph.errors import refusal
from nbtensor.graph.scopes import Scope
from nbtensor.nn.graph_module import Step
from nbtensor.pytorch.translation.memory import OUR_DTYPES, memory_of
from nbtensor.pytorch.translation.rules import PROMOTES, RULES, TAKES_RESULT, Result, Rule

_UNUSED = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator")
_CHECKS = ("_assert_tensor_metadata", "sym_constrain_range_for_size")  # of shapes, which are fixed
_PLAIN_TWINS = {
    "normal_.default": "normal_functional.default",
    "bernoulli_.float": "bernoulli.p",
    "__iand__.Tensor": "__and__.Tensor",
    "__ior__.Tensor": "__or__.Tensor",
}
_ON_SIZES = ("sym_", "_assert")
_DEEPEST = 4  # definitions within definitions


@dataclass(frozen=True)
class _Operand:
    """Among an op's arguments, the place of one of its tensors."""

    place: int


@dataclass(frozen=True)
class RuleCall:
    """One use of a rule. It takes the op's tensors, and has its other arguments already."""

    name: str
    rule: Rule
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any  # a `Result`, or a list of them
    dtype: DType | None = None  # for the first operand
    is_paused: bool = False  # it is under no_grad
    writes: bool = False  # to its first operand
    is_view: bool | None = None  # of its first operand; None if no write can tell

    def __call__(self, *operands: Any) -> Any:
        if not self.is_paused:
            return self._run(operands)
        with pause():
            out = self._run(operands)
            return out if self.writes or self.is_view else _each(Tensor.detach, out)

    def _run(self, operands: Sequence[Any]) -> Any:
        given = list(operands)
        if self.rule in PROMOTES:
            given = [x.astype(self.result.dtype, copy=False) for x in given]
        elif self.dtype is not None and given:
            given[0] = given[0].astype(self.dtype, copy=False)
        args, kwargs = map_leaves(
            lambda x: given[x.place] if type(x) is _Operand else x, (self.args, self.kwargs)
        )
        out = self.rule(*[self.result] * (self.rule in TAKES_RESULT), *args, **kwargs)
        if isinstance(self.result, Result):
            out = out.astype(self.result.dtype, copy=False)
        else:
            pairs = zip(out, self.result, strict=True)
            out = tuple(x if x is None else x.astype(y.dtype, copy=False) for x, y in pairs)
        if self.writes:
            write(operands[0], out)
            return operands[0]
        if self.is_view is False:
            return _each(Tensor.copy, out)
        if self.is_view and any(x._storage is not operands[0]._storage for x in leaves_of(out)):
            raise refusal(f"it writes to memory that it also reads through {self.name}")
        return out

    def __reduce__(self) -> tuple[Any, ...]:
        """Many rules are lambdas, so a pickle holds a rule's name in the table."""
        key = next((key for key, rule in RULES.items() if rule is self.rule), self.rule)
        return _restored, (key, vars(self) | {"rule": None})


def _restored(rule: Any, fields: dict[str, Any]) -> RuleCall:
    fields["rule"] = RULES[rule] if isinstance(rule, str) else rule
    return RuleCall(**fields)


def _each(function: Rule, out: Any) -> Any:
    return map_leaves(lambda x: x if x is None else function(x), out)


class _Definition(NamedTuple):
    """A rule that runs the simpler ops by which PyTorch defines another."""

    steps: tuple[Step, ...]
    inputs: tuple[str, ...]
    output: Any

    def __call__(self, *operands: Tensor) -> Any:
        values: dict[Any, Any] = dict(zip(self.inputs, operands, strict=True))
        for step in self.steps:
            values[step.output] = step.function(*(values[key] for key in step.inputs))
        return map_leaves(values.__getitem__, self.output)


class Translator:
    """Translates one graph. The key of each value is its node.

    Args:
        held: The inputs that outlast a call, so that a write to one must be real.

    Attributes:
        is_whole: Whether every node could be translated.
        missing: The names of the ops that could not.
    """

    def __init__(self, graph: Any, held: Sequence[Node], device: Device, depth: int = 0) -> None:
        self._device, self._depth = device, depth
        self._same: dict[Node, Any] = {}  # the nodes at the edges of a no_grad block
        self._lines = list(self._inlined(graph, False))
        self.outputs = self._resolved(graph.graph.output_node().args[0])
        self._last_read: dict[Node, int] = {}
        for place, (node, _) in enumerate(self._lines):
            self._last_read |= dict.fromkeys(self._operands(node), place)
        self._last_read |= dict.fromkeys(leaves_of(self.outputs), len(self._lines))
        self._writers = self._real_writes(graph, held)
        self._written = {x for node in self._writers for x in _memory(self._operands(node)[0])}
        self._scopes: dict[tuple[str, ...], Scope] = {}
        self.missing: dict[str, None] = {}
        self.is_whole = True
        self.steps = [step for line in self._lines if (step := self._step(*line))]

    def _inlined(self, graph: Any, is_paused: bool) -> Iterator[tuple[Node, bool]]:
        for node in graph.graph.nodes:
            if node.op != "call_function" or _name(node.target) in _CHECKS:
                continue
            if _name(node.target) == "wrap_with_set_grad_enabled":
                is_on, body, *operands = node.args
                inner = getattr(graph, body.target)
                inputs = inner.graph.find_nodes(op="placeholder")
                self._same.update(zip(inputs, self._resolved(operands), strict=True))
                yield from self._inlined(inner, not is_on)
                self._same[node] = self._resolved(inner.graph.output_node().args[0])
            elif node.target is operator.getitem and type(self._same.get(node.args[0])) is tuple:
                self._same[node] = self._same[node.args[0]][node.args[1]]
            else:
                yield node, is_paused

    def _resolved(self, value: Any) -> Any:
        found = map_arg(value, lambda node: self._same.get(node, node))
        return tuple(found) if isinstance(found, list | tuple) else found

    def _operands(self, node: Node) -> list[Node]:
        found: list[Node] = []
        map_arg((node.args, node.kwargs), lambda x: found.append(self._same.get(x, x)))
        return found

    def _real_writes(self, graph: Any, held: Sequence[Node]) -> set[Node]:
        """The in-place ops whose memory is read later in any way but through their result."""
        needed_until: dict[int, float] = {x: float("inf") for node in held for x in _memory(node)}

        def note(node: Node) -> None:
            for memory in _memory(node):
                until = self._last_read.get(node, -1)
                needed_until[memory] = max(needed_until.get(memory, -1), until)

        for node in graph.graph.find_nodes(op="placeholder"):
            note(node)
        writers = set()
        for place, (node, is_paused) in enumerate(self._lines):
            if _is_in_place(node.target) and _name(node.target) != "detach_":
                memories = _memory(self._operands(node)[0])
                if is_paused or any(needed_until.get(x, -1) > place for x in memories):
                    writers.add(node)
            note(node)
        return writers

    def _step(self, node: Node, is_paused: bool) -> Step | None:
        operands = self._operands(node)
        function: Rule | None = None
        if node.target is operator.getitem:
            function = operator.itemgetter(node.args[1])
        elif isinstance(node.target, torch._ops.OpOverload):
            function = self._checked(node, operands, self._by_rule)
            function = function or self._checked(node, operands, self._by_definition)
        if isinstance(function, RuleCall):
            function = replace(function, is_paused=is_paused, writes=node in self._writers)
            own, first = _memory(node), _memory(operands[0]) if operands else set()
            if (own | first) & self._written and not _is_in_place(node.target):
                function = replace(function, is_view=own <= first)
        if function is None:
            # Arithmetic on sizes that are not fixed only follows from an op that is named already.
            if hasattr(node.target, "namespace") and not _name(node.target).startswith(_ON_SIZES):
                name = _name(node.target).removeprefix("wrap_with_")
                self.missing[f"{name} with out=" if "out" in node.kwargs else name] = None
            self.is_whole = False
            return None
        return Step(function, tuple(operands), node, self._scope(node))

    def _checked(self, node: Node, operands: list[Node], make: Any) -> RuleCall | None:
        """The op that `make` gives, if it runs and has the right shapes."""
        trace = Trace()
        with suppress(Exception), Switch(trace=trace, recording=False, keep=False, probe=None):
            op: RuleCall = make(node, operands)
            specs = [self._result(x.meta["val"]) for x in operands]
            out = op(*(symbolic(trace.input(*spec)) for spec in specs))
            if isinstance(op.result, Result):
                return op if out.shape == op.result.shape else None
            used = {user.args[1] for user in node.users if user.users}
            if all(out[n].shape == op.result[n].shape for n in used):
                return op
        return None

    def _by_rule(self, node: Node, operands: list[Node]) -> RuleCall:
        target = _plain(node.target)
        _require(target.namespace == "aten" and not target._schema.is_mutable)
        rule = RULES.get(f"{_name(target)}.{target._overloadname}") or RULES[_name(target)]
        places = iter(range(len(operands)))
        given, named = map_arg((node.args, node.kwargs), lambda _: _Operand(next(places)))
        args, kwargs, dtype = [], {}, None
        for place, argument in enumerate(node.target._schema.arguments):
            name = argument.name
            value = given[place] if place < len(given) else named.get(name, argument.default_value)
            _require(name != "generator" or value is None)
            if name == "dtype" and value is not None:
                dtype = self._result(node.meta["val"]).dtype
            if name in _UNUSED:
                continue
            value = tuple(value) if isinstance(value, list) else value
            if argument.kwarg_only:
                kwargs[name] = value
            else:
                args.append(value)
        return RuleCall(
            _name(target), rule, tuple(args), kwargs, self._result(node.meta["val"]), dtype
        )

    def _by_definition(self, node: Node, operands: list[Node]) -> RuleCall:
        target, values = _plain(node.target), [x.meta["val"] for x in operands]
        _require(self._depth < _DEEPEST and not target._schema.is_mutable)

        def call(*tensors: Any) -> Any:
            supply = iter(tensors)
            args, kwargs = map_arg((node.args, node.kwargs), lambda _: next(supply))
            return target(*args, **kwargs)

        with node.meta["val"].fake_mode if not values else values[0].fake_mode:
            examples = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in values]
            graph = make_fx(call, _definitions())(*examples)
        _require(all(inner.target is not target for inner in graph.graph.nodes))
        inputs = graph.graph.find_nodes(op="placeholder")
        inside = Translator(graph, inputs, self._device, self._depth + 1)
        _require(inside.is_whole)
        steps = (Step(s.function, _names(s.inputs), str(s.output)) for s in inside.steps)
        rule = _Definition(tuple(steps), _names(inputs), map_leaves(str, inside.outputs))
        args = tuple(map(_Operand, range(len(operands))))
        return RuleCall(_name(target), rule.__call__, args, {}, self._result(node.meta["val"]))

    def _result(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._result(part) for part in value]
        _require(all(type(size) is int for size in value.shape))  # else it depends on values
        return Result(tuple(value.shape), OUR_DTYPES[value.dtype], self._device)

    def _scope(self, node: Node) -> Scope | None:
        """The layers that were running, as far as each holds the next."""
        scope, outer, calls = None, "function", tuple[str, ...]()
        for call, (path, kind) in node.meta.get("nn_module_stack", {}).items():
            if path.startswith(f"{outer}."):
                calls = (*calls, call)
                inner = Scope(path.removeprefix(f"{outer}."), scope, kind.rpartition(".")[2])
                scope, outer = self._scopes.setdefault(calls, inner), path
        return scope


@cache
def _definitions() -> dict[Any, Any]:
    """PyTorch's, for the ops that have no rule."""
    table = torch.export.default_decompositions().materialize()
    return {op: f for op, f in table.items() if _name(op) not in RULES}


def _require(condition: bool) -> None:
    if not condition:
        raise NotImplementedError


def _name(target: Any) -> str:
    return str(target.__name__).partition(".")[0]


def _names(nodes: Sequence[Any]) -> tuple[str, ...]:
    return tuple(map(str, nodes))


def _is_in_place(target: Any) -> bool:
    arguments = target._schema.arguments if isinstance(target, torch._ops.OpOverload) else ()
    return bool(arguments and arguments[0].alias_info and arguments[0].alias_info.is_write)


def _plain(target: Any) -> Any:
    """For an in-place op, its twin that makes a new tensor."""
    if not _is_in_place(target):
        return target
    _require(_name(target) == "detach_" or torch.Tag.inplace_view not in target.tags)
    name, overload = _PLAIN_TWINS.get(target.__name__, target.__name__).split(".")
    packet = getattr(torch.ops.aten, name if name.endswith("__") else name.removesuffix("_"))
    return getattr(packet, overload)


def _memory(node: Node) -> set[int]:
    """The storages of a node's tensors, as PyTorch has them."""
    values = (x for x in leaves_of(node.meta.get("val")) if isinstance(x, torch.Tensor))
    return {memory_of(x) for x in values if x.layout is torch.strided}
