"""From nodes to statements. An op with no rule here is handed back to NumPy."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbtensor.compiler.backends.interface import ProgramSpec
from nbtensor.compiler.ir import (
    CACHE,
    CHECKS,
    Access,
    Buffer,
    Dims,
    Form,
    Ramp,
    Statement,
    affine,
    buffer_of,
)
from nbtensor.compiler.passes import bfloat16
from nbtensor.compiler.passes.loops import tidy_loops, with_concats_last
from nbtensor.compiler.passes.scalars import in_scalars
from nbtensor.compiler.passes.simplify import number_of, simplify
from nbtensor.compiler.passes.statements import Writer, filled, fresh, ramp
from nbtensor.compiler.passes.windows import WINDOW_RULES
from nbtensor.graph.devices import Array
from nbtensor.graph.dtypes import DType, float16, float32, float64, int64, uint32
from nbtensor.graph.node import Node
from nbtensor.graph.op import OPS
from nbtensor.graph.subgraph import Subgraph, depending_on
from nbtensor.graph.walk import interpret
from nbtensor.ops.control import apart
from nbtensor.ops.indexing import scatter
from nbtensor.ops.kernels import LONGEST_CHAIN, LONGEST_MATRIX_PRODUCT
from nbtensor.ops.movement import concat
from nbtensor.ops.slicing import put

# Whether the back end has this elementwise op for operands of this dtype.
HasOp = Callable[[str, DType], bool]

_FOLDS = {"sum": "add", "max": "maximum", "min": "minimum"}
_LARGE_SIDE = 1024  # of a product that it pays to copy the operands for


@dataclass
class Lowered:
    """One graph as statements."""

    setup: list[Statement]
    body: list[Statement]
    feeds: list[Access]
    outputs: list[Access]


@dataclass
class Shared:
    """What the graphs of a program have in common."""

    updated: set[int]  # the slots that some graph writes to
    state: dict[int, Access] = field(default_factory=dict)  # by slot
    constants: list[tuple[Access, Array]] = field(default_factory=list)


def lower(spec: ProgramSpec, has_op: HasOp, lanes: int = 0) -> tuple[list[Lowered], Shared]:
    """With the `lanes` of a CPU's vectors, convolutions take forms that suit its caches."""

    def expands(node: Node) -> bool:
        return _is_native(node) and not _is_elementwise(node, has_op)

    shared = Shared(spec.updated_slots())
    graphs = (in_scalars(tidy_loops(simplify(graph, expands))) for graph in spec.graphs)
    return [_Lowering(graph, spec, shared, has_op, lanes).run() for graph in graphs], shared


def _is_native(node: Node) -> bool:
    """Whether the machine computes in the dtypes of this node. Any dtype can be moved about."""
    dtypes = [x.dtype for x in (node, *node.inputs)] + [part.dtype for part in node.parts]
    return all(dtype.kind in "buif" and dtype != float16 for dtype in dtypes)


def _is_elementwise(node: Node, has_op: HasOp) -> bool:
    """Whether the back end computes this node in one go. It knows the settings of few ops."""
    name = node.op.name
    plain = not node.attrs or name in ("astype", *CHECKS)
    return plain and _in_table(node) and has_op(name, node.inputs[-1].dtype)


def _in_table(node: Node) -> bool:
    """A user's own function may have any name."""
    return OPS.get(node.op.name) is node.op


class _Lowering:
    def __init__(
        self, graph: Subgraph, spec: ProgramSpec, shared: Shared, has_op: HasOp, lanes: int
    ) -> None:
        self.graph, self.shared, self.has_op = graph, shared, has_op
        self.feeds, self.slots = graph.inputs[: spec.feeds], spec.slots(graph)
        self.direct = {each.output: each for each in spec.direct} if lanes else {}
        self.writer = Writer(lanes=lanes)
        self.writer.bfloat16 = spec.bfloat16 and bool(lanes)
        self.values: dict[Node, Any] = {}  # an access, or a list for several outputs
        self.spare = _overwritable(graph.nodes, graph.results)

    def run(self) -> Lowered:
        graph, writer, values = self.graph, self.writer, self.values
        feeds = [fresh(node.shape, node.dtype, dense=True) for node in self.feeds]
        overwritten = {d.output: feeds[d.feed] for d in self.direct.values() if d.feed is not None}
        for feed in overwritten.values():
            buffer_of(feed).lasting = True
        for node, feed in zip(self.feeds, feeds, strict=True):
            values[node] = filled(node.shape, node.dtype, 0) if 0 in node.shape else feed
        interpret([*graph.results, *graph.updates], self._lower, values)
        writer.origin = None
        can_fail = any(statement.can_fail for statement in writer.body)
        outputs, updates = [], [(values[old], values[new]) for old, new in graph.updates.items()]
        for number, node in enumerate(graph.outputs):
            own = fresh(node.shape, node.dtype, dense=True, lasting=True)
            outputs.append(place := overwritten.get(number, own))
            is_lasting = number in self.direct and self.direct[number].lasting
            if place is not own or (can_fail and is_lasting):
                updates.append((place, values[node]))
            else:
                writer.paste(place, values[node])
        self._commit(updates)
        return Lowered(writer.setup, writer.body, feeds, outputs)

    def _commit(self, updates: Sequence[tuple[Access, Access]]) -> None:
        """State changes last, and only when nothing can fail any more."""
        writer, changes = self.writer, []
        for state, value in updates:
            old_state = isinstance(value.source, Buffer) and value.source.lasting
            if value != state:
                changes.append((state, writer.copy(value) if old_state else value))
        for state, value in changes:
            writer.paste(state, value, commits=True)
        checks = dict.fromkeys((s for s in writer.body if s.can_fail), False)
        for statement in writer.body:
            if statement.commits:
                statement.after.update(checks)

    def _lower(self, node: Node, inputs: list[Any]) -> Any:
        """The rule for an op is the method `_move_<name>` or `_compute_<name>`, if there is one."""
        self.writer.origin = node.scope
        name = node.op.name if _in_table(node) else ""
        if name == "input":
            return self._state(node)
        if name == "pick":
            return inputs[0][node.attrs["part"]]
        if 0 in node.shape:
            return filled(node.shape, node.dtype, 0)
        if moves := getattr(self, f"_move_{name}", None):
            return moves(node, *inputs) or self._host(node, inputs)
        if _is_native(node):
            if computes := getattr(self, f"_compute_{name}", None):
                return computes(node, *inputs) or self._host(node, inputs)
            if name in WINDOW_RULES and not any(0 in x.shape for x in inputs):
                return self._slide(node, inputs)
            if name in _FOLDS:
                return self._reduce(node, *inputs)
            if _is_elementwise(node, self.has_op):
                check = name in CHECKS
                return self.writer.map(name, node.shape, node.dtype, inputs, node.attrs, check)
        return self._host(node, inputs)

    def _state(self, node: Node) -> Access:
        slot, shared = self.slots[node], self.shared
        if 0 in node.shape:
            return filled(node.shape, node.dtype, 0)
        if slot not in shared.state:
            steady = slot not in shared.updated
            shared.state[slot] = fresh(node.shape, node.dtype, lasting=True, steady=steady)
        return shared.state[slot]

    def _host(self, node: Node, inputs: Sequence[Access]) -> Any:
        specs = node.parts or (node,)
        results = [fresh(spec.shape, spec.dtype, dense=True) for spec in specs]
        # Its operands are made arrays once, so each must have one place.
        operands = [
            self.writer.copy(x) if isinstance(x.source, Ramp) or x.shifts else x for x in inputs
        ]
        self.writer.add(
            Statement(Form.HOST, node.op.name, (), operands, results, detail=node, can_fail=True)
        )
        return results if node.parts else results[0]

    # Ops that only move elements

    def _move_constant(self, node: Node) -> Access:
        if (number := number_of(node)) is not None:
            return filled(node.shape, node.dtype, number)
        array = np.asarray(node.attrs["value"], node.dtype)
        place = fresh(array.shape, node.dtype, lasting=True, steady=True)
        self.shared.constants.append((place, array))
        return place.stretched(node.shape)

    def _move_positions(self, node: Node, like: Access) -> Access:
        return ramp(node.shape, int64)

    def _move_reshape(self, node: Node, x: Access) -> Access:
        return self.writer.reshape(x, node.shape)

    def _move_transpose(self, node: Node, x: Access) -> Access:
        return x.along(node.attrs["axes"])

    def _move_broadcast_to(self, node: Node, x: Access) -> Access:
        return x.stretched(node.shape)

    def _move_index(self, node: Node, x: Access) -> Access:
        return x.sliced(node.attrs["key"])

    def _move_put(self, node: Node, x: Access, value: Access) -> Access:
        # Writing over a value that is needed no more keeps a loop that fills rows linear.
        out = x if node in self.spare else self.writer.own(x)
        self.writer.paste(out.sliced(node.attrs["key"]), value)
        return out

    def _move_concat(self, node: Node, *parts: Access) -> Access:
        out = fresh(node.shape, node.dtype)
        self.writer.paste_all(out, parts, node.attrs["axis"])
        return out

    def _move_gather(self, node: Node, x: Access, *indices: Access) -> Access | None:
        return None if 0 in x.shape else self.writer.gather(x, indices, node.shape)

    def _move_scatter(self, node: Node, x: Access, value: Access, *indices: Access) -> Access:
        is_spare = node in self.spare and all(y.source is not x.source for y in (value, *indices))
        out = x if is_spare else self.writer.own(x)
        if 0 not in value.shape:
            self.writer.scatter("copy", out, indices, value)
        return out

    # Loops and branches

    def _move_scan(self, node: Node, *operands: Access) -> list[Access]:
        outer, attrs = self.writer, node.attrs
        firsts, xs, constants = apart(operands, attrs["carries"], attrs["scanned"])
        carry = [outer.own(x) for x in firsts]
        ys = [fresh(*spec) for spec in node.parts[len(carry) :]]
        if attrs["length"]:
            xs = [outer.own(x) if isinstance(x.source, Ramp) else x for x in xs]
            x, y = ([a.row(outer.depth, attrs["reverse"]) for a in each] for each in (xs, ys))
            turn = self._turn(attrs["body"], Writer(outer, outer.depth + 1), carry, x, constants, y)
            outer.control(Form.LOOP, [turn], [*carry, *ys], turns=attrs["length"])
        return list(map(_unless_empty, [*carry, *ys]))

    def _move_while_loop(self, node: Node, *operands: Access) -> list[Access]:
        outer, (firsts, _, constants) = self.writer, apart(operands, node.attrs["carries"], 0)
        carry = [outer.own(x) for x in firsts]
        turn = self._turn(node.attrs["body"], Writer(outer, outer.depth), carry, [], constants, [])
        outer.control(Form.WHILE, [turn], carry, carry[:1])
        return list(map(_unless_empty, carry))

    def _move_cond(self, node: Node, flag: Access, *operands: Access) -> list[Access]:
        outer, results = self.writer, [fresh(*spec) for spec in node.parts]
        branches = [Writer(outer, outer.depth) for _ in range(2)]
        for body, writer in zip(node.attrs["bodies"], branches, strict=True):
            values = dict(zip(body.inputs, operands, strict=True))
            self._inside(writer, body, values, results, _overwritable(body.nodes, body.results))
        outer.control(Form.BRANCH, branches, results, [outer.own(flag)])
        return list(map(_unless_empty, results))

    def _turn(
        self,
        body: Subgraph,
        writer: Writer,
        carry: list[Access],
        x: list[Access],
        constants: list[Access],
        y: list[Access],
    ) -> Writer:
        """Write a loop's body. What is the same in every turn is computed before the loop."""
        body = with_concats_last(body) if writer.lanes else body
        writer.carried = {part.source for part in carry}
        given = map(_unless_empty, [*carry, *x, *constants])
        values: dict[Node, Any] = dict(zip(body.inputs, given, strict=True))
        varying = depending_on(body.inputs[: len(carry) + len(x)], body.nodes)
        spare = _overwritable(body.nodes, body.results, body.inputs[: len(carry)])
        interpret([node for node in body.nodes if node not in varying], self._lower, values)
        self._inside(writer, body, values, y, {n for n in spare if n.inputs[0] in varying})
        # The carry changes last. A part that moves to another part must be read before that.
        changes = [
            (part, writer.copy(new) if new.source in writer.carried else new)
            for part, new in zip(carry, map(values.__getitem__, body.outputs), strict=False)
            if new != part
        ]
        for part, new in changes:
            writer.paste(part, new)
        return writer

    def _inside(
        self,
        writer: Writer,
        body: Subgraph,
        values: dict[Node, Any],
        places: list[Access],
        spare: set[Node],
    ) -> None:
        """Lower a body. Its last outputs go to `places` at once, from the kernel that made each."""
        wanted = list(zip(body.outputs[::-1], places[::-1], strict=False))
        outer = self.writer, self.spare
        self.writer, self.spare = writer, spare
        for node in body.nodes:
            (value,) = interpret([node], self._lower, values)
            for place in (place for output, place in wanted if output is node):
                if node.op is concat and writer.lanes:
                    writer.paste_all(place, [values[x] for x in node.inputs], node.attrs["axis"])
                else:
                    writer.paste(place, value)
        self.writer, self.spare = outer

    # Ops that compute

    def _compute_scatter_add(self, node: Node, value: Access, *indices: Access) -> Access:
        writer, shape, dtype = self.writer, node.shape, node.dtype
        table, row = shape[: len(indices)], shape[len(indices) :]
        picked = np.broadcast_shapes(*(index.shape for index in indices))
        count, places = math.prod(picked), math.prod(table)
        if dtype != float32 or 0 in value.shape:
            return self._sums_at(shape, indices, value)
        if count > LONGEST_CHAIN:  # any number of rows may meet at one place
            value = self._converted(value, float64)
        is_small = count <= LONGEST_CHAIN and math.prod(shape) * dtype.itemsize <= CACHE
        if is_small or places <= 4 * count:
            return self._converted(self._sums_at(shape, indices, value), dtype)
        # A large table is nearly all zeros, which need not be stored. Rows that meet are added up
        # at the last of them, and each place looks up its sum, or a row of zeros after them all.
        last = writer.own(filled(table, int64, count))
        writer.scatter("copy", last, indices, ramp(picked, int64))
        sums = self._sums_at((count + 1, *row), [writer.gather(last, indices, picked)], value)
        return writer.gather(self._converted(sums, dtype), [last], shape)

    def _sums_at(self, shape: Dims, indices: Sequence[Access], value: Access) -> Access:
        out = self.writer.own(filled(shape, value.dtype, 0))
        if 0 not in value.shape:
            self.writer.scatter("add", out, indices, value)
        return out

    def _converted(self, x: Access, dtype: DType) -> Access:
        if x.dtype == dtype:
            return x
        return self.writer.map("astype", x.shape, dtype, [x], {"dtype": dtype})

    def _compute_uniform(self, node: Node, key: Access) -> Access:
        low = self.writer.map("astype", key.shape, uint32, [key], {"dtype": uint32})
        high = self.writer.map("high_half", key.shape, uint32, [key])
        halves = (half.placed(node.shape, range(len(key.shape))) for half in (low, high))
        operands = [*halves, ramp(node.attrs["shape"], uint32)]
        return self.writer.map("uniform", node.shape, node.dtype, operands, node.attrs)

    def _compute_matmul(self, node: Node, a: Access, b: Access) -> Access:
        full, inner = (*node.shape, a.shape[-1]), node.ndim
        if min(len(a.shape), len(b.shape)) > 1 and min(full[-3:]) >= _LARGE_SIDE:
            # Rows that lie a power of two apart evict each other from the cache; ours are padded.
            a, b = (self.writer.own(x) if getattr(x.source, "dense", False) else x for x in (a, b))
        has_rows, has_columns = len(a.shape) > 1, len(b.shape) > 1
        stack = inner - has_rows - has_columns
        left = [*range(stack - len(a.shape[:-2]), stack + has_rows), inner]
        right = [*range(stack - len(b.shape[:-2]), stack), inner, *[inner - 1] * has_columns]
        factors = [a.placed(full, left), b.placed(full, right)]
        deep = full[-1] > LONGEST_MATRIX_PRODUCT and node.dtype == float32
        if deep and has_rows and has_columns and min(full[-3:]) > 1:
            return self._product_in_parts(factors)
        return self.writer.fold("add", factors, inner)

    def _product_in_parts(self, factors: list[Access]) -> Access:
        """A stack of shallower products, added up. Blocked kernels and cuBLAS sum in float32."""
        *outer, depth = factors[0].shape
        writer, rank, length = self.writer, len(outer), LONGEST_MATRIX_PRODUCT // 2
        parts, rest = divmod(depth, length)
        counters = [affine(rank + 2, {axis + 1: 1}) for axis in range(rank)]
        counters.append(affine(rank + 2, {0: length, rank + 1: 1}))
        cut = [x.through((parts, *outer, length), counters) for x in factors]
        stack = writer.fold("add", cut, rank + 1)
        total = writer.fold("add", [stack.along([*range(1, rank + 1), 0])], rank)
        if not rest:
            return total
        key = [*[slice(None)] * rank, slice(-rest, None)]
        end = writer.fold("add", [x.sliced(key) for x in factors], rank)
        return writer.map("add", total.shape, total.dtype, [total, end])

    def _slide(self, node: Node, inputs: list[Access]) -> Access:
        writer, rounds = self.writer, self.writer.bfloat16
        if rounds and bfloat16.is_quicker_unpacked(node, writer.lanes):
            inputs = [*(bfloat16.rounded(writer, x) for x in inputs[:2]), *inputs[2:]]
            writer.bfloat16 = False
        result = WINDOW_RULES[node.op.name](writer, node.shape, *inputs, **node.attrs)
        writer.bfloat16 = rounds
        return result

    def _reduce(self, node: Node, x: Access) -> Access:
        gone = list(node.attrs["axes"])
        kept = [axis for axis in range(len(x.shape)) if axis not in gone]
        out = self.writer.fold(_FOLDS[node.op.name], [x.along(kept + gone)], len(kept))
        return out.placed(node.shape, kept) if node.attrs["keepdims"] else out


def _unless_empty(x: Access) -> Access:
    return filled(x.shape, x.dtype, 0) if 0 in x.shape else x


def _overwritable(nodes: list[Node], roots: list[Node], carry: Collection[Node] = ()) -> set[Node]:
    """The writes whose first input has a buffer of its own, which nothing reads afterwards."""
    last_use = dict.fromkeys(roots, float("inf"))
    for node in reversed(nodes):
        # These may be lowered to another look at their input's buffer.
        looks = node.op.is_view or node.op.name in (*_FOLDS, *WINDOW_RULES)
        until = last_use.get(node, node.number) if looks else node.number
        for source in node.inputs:
            last_use[source] = max(last_use.get(source, 0), until)
    return {
        node
        for node in nodes
        if node.op in (put, scatter)
        and (node.inputs[0].op in (put, scatter, concat) or node.inputs[0] in carry)
        and last_use[node.inputs[0]] == node.number
    }
