"""`Graph`: define a computation now, and run it later."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from nbtensor import hooks
from nbtensor.arrays.creation import asarray, zeros
from nbtensor.arrays.writing import fitted
from nbtensor.core.modes import MODE, Switch, pause
from nbtensor.core.nests import leaves_of, refilled
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor, symbol, symbolic, symbolic_constant
from nbtensor.graph.definition import Definition
from nbtensor.graph.devices import CPU, Device, as_device
from nbtensor.graph.dtypes import DType, as_dtype, float32
from nbtensor.graph.errors import DeviceError, DTypeError, GraphError, ShapeError
from nbtensor.graph.membership import label
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.scopes import SCOPE, call_path, scope
from nbtensor.graph.shapes import one_axis
from nbtensor.graph.sizes import Shape, Symbol
from nbtensor.graph.walk import ancestry
from nbtensor.io.files import PathLike
from nbtensor.ops.sources import constant, group, input_
from nbtensor.optim.optimizer import Optimizer
from nbtensor.static.building import GraphTrace, handle
from nbtensor.static.contents import Contents, checked_worker, scoped, sentence
from nbtensor.static.gradients import gradients_of
from nbtensor.static.minimizing import minimize
from nbtensor.static.variables import value_now

if TYPE_CHECKING:
    from nbtensor.static.session import Session


class Graph:
    """A computation that is defined first and run later, by a `Session`.

    Inside `with graph:`, ops and layers compute nothing. They check shapes, and give symbolic
    tensors that stand for nodes. Wherever a method takes a node, its name will do too.
    """

    def __init__(self) -> None:
        self._contents = Contents(weakref.ref(self))
        self._builder = GraphTrace(self._contents)
        self._blocks: list[Switch] = []
        self._optimizer_state: dict[tuple[Storage, Node], list[Node]] = {}

    def __enter__(self) -> Self:
        frame = MODE.get().frame or sys._getframe(1)
        self._blocks.append(Switch(trace=self._builder, recording=True, keep=False, frame=frame))
        self._blocks[-1].__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._blocks.pop().__exit__()
        if not self._blocks:
            self._builder.pause_building()

    @classmethod
    def from_model(
        cls,
        model: Callable[..., Any],
        example: Any,
        *,
        batch: bool = True,
        shapes: Mapping[str, Any] | None = None,
    ) -> Self:
        """The graph of what a model or function does. Its parameters and buffers become variables.

        Placeholders are named after the arguments of `forward`. The result is the output
        "output"; several are "output0", "output1" and so on, or keep the keys of a dict.

        Args:
            model: A module, or a function of tensors. It is left as it is.
            example: An input, or a tuple of inputs. Only shapes, dtypes and devices count.
            batch: Leave the first axis free, in each input that agrees on it with the first.
            shapes: For inputs with other free axes, their shapes by name, as in
                `{"x": ("steps", "batch", 65)}`.
        """
        from nbtensor.static.models import trace_model

        return trace_model(cls, model, example, batch, shapes or {})

    # Where values come from

    def placeholder(self, name: str, shape: Any, dtype: Any = float32) -> Tensor:
        """A value that each run is fed.

        Args:
            name: Its name within the open scopes.
            shape: Its sizes. None leaves an axis free, to be as long as that same axis of the
                other placeholders. A string leaves it free under a name of its own.
            dtype: What a feed is converted to.
        """
        name = self._contents.unused(SCOPE.get(), name)
        device = self._builder.device or CPU
        node = self._builder.source(_free_shape(name, shape), as_dtype(dtype), device, name)
        self._contents.add_placeholder(node, name)
        return handle(node)

    def variable(
        self, name: str, initial: Any, dtype: Any = None, *, trainable: bool | None = None
    ) -> Tensor:
        """A value that each session keeps between runs.

        Args:
            name: Its name within the open scopes.
            initial: Values, or an expression that each session computes once, such as
                `nbt.zeros(3)` or `nbt.random.truncated_normal(0, 0.1, 3)` inside `with graph:`.
            dtype: By default that of `initial`.
            trainable: Whether optimisers may move it. By default, if it holds floats.
        """
        name = self._contents.unused(SCOPE.get(), name)
        if isinstance(initial, Tensor) and initial._data is None:
            with self._building():
                start = asarray(initial, dtype, device=self._builder.device)
            _check_initialiser(self._contents, name, self._node(start))
        else:
            with Switch(trace=None, recording=False):
                start = asarray(initial, dtype)
        values = start._node() if start._data is None else start._data
        trainable = _is_trainable(name, start.dtype, trainable)
        device = self._builder.device or start.device
        return handle(self._builder.variable(name, values, device, trainable, "own"))

    def const(self, name: str, value: Any, dtype: Any = None) -> Tensor:
        """A named value that never changes.

        Args:
            name: Its name within the open scopes.
            value: A number, lists, an array or a tensor. It is copied.
            dtype: By default as in `nbt.tensor`.
        """
        name = self._contents.unused(SCOPE.get(), name)
        with Switch(trace=None, recording=False):
            if isinstance(value, Tensor) and value._data is None:
                fixed = _fixed_value(self._contents, name, value)
                values = fixed.astype(fixed.dtype if dtype is None else as_dtype(dtype))
                shape, device = value.shape, value.device
                self._contents.folded.append(value._node())
            else:
                real = asarray(value, dtype)
                values, shape, device = real.numpy(), real.shape, real.device
            made = symbolic_constant(values, shape, values.dtype, self._builder.device or device)
        made._node().after = self._builder.dependencies
        self._contents.add(made._node(), name)
        self._contents.constants.append(made._node())
        return made

    def size(self, x: Tensor | str, axis: int = 0) -> Tensor:
        """The length that an axis of `x` has when the graph runs, as an int64 scalar."""
        node = self._node(x)
        length = node.shape[one_axis("size", axis, node.shape)]
        with Switch(trace=None):
            made = symbolic_constant(
                length, (), np.dtype(np.int64), self._builder.device or node.device
            )
        made._node().after = self._builder.dependencies
        self._contents.add(made._node(), scoped(SCOPE.get(), "size"))
        return made

    def output(self, name: str, x: Tensor) -> Tensor:
        """Give `x` a name, and mark it as a result of the graph. Returns `x`."""
        name = self._contents.unused(SCOPE.get(), name)
        node = self._node(x)
        if not set(node.after).issuperset(self._builder.dependencies):
            with self._building():  # an older node cannot be made to wait, but its copy can
                node = symbolic(node).copy()._node()
        self._contents.add_output(node, name)
        return handle(node)

    # Updates

    def assign(self, variable: Tensor | str, value: Any, *, name: str | None = None) -> Tensor:
        """An update: a run that needs it leaves `value` in `variable`. It gives that new value."""
        return self._update("assign", variable, lambda old: value, name)

    def assign_add(self, variable: Tensor | str, value: Any, *, name: str | None = None) -> Tensor:
        """An update that adds `value` to `variable`."""
        return self._update("assign_add", variable, lambda old: old + value, name)

    def assign_sub(self, variable: Tensor | str, value: Any, *, name: str | None = None) -> Tensor:
        """An update that subtracts `value` from `variable`."""
        return self._update("assign_sub", variable, lambda old: old - value, name)

    def apply_gradient_descent(
        self, variable: Tensor | str, lr: Any, gradient: Tensor, *, name: str | None = None
    ) -> Tensor:
        """An update that subtracts `lr * gradient` from `variable`. `lr` may be a node too."""
        _check_gradient(self._variable(variable, "apply_gradient_descent"), gradient)
        return self._update("descend", variable, lambda old: old - lr * gradient, name)

    def group(self, *nodes: Any, name: str | None = None) -> Tensor:
        """A node with no value, which makes a run need all of `nodes`. Lists are taken apart."""
        return self._group([self._node(x) for x in leaves_of(nodes)], name, "group")

    def control_dependencies(self, *nodes: Any) -> AbstractContextManager[None]:
        """A run that needs an op made in this `with` block also needs all of `nodes`."""
        after = (*self._builder.dependencies, *map(self._node, leaves_of(nodes)))
        return self._under("dependencies", tuple(dict.fromkeys(after)))

    def device(self, device: Device) -> AbstractContextManager[None]:
        """Put what is made in this `with` block on `device`. Operands from elsewhere are copied."""
        return self._under("device", as_device(device))

    def worker(self, worker: int | str) -> AbstractContextManager[None]:
        """Put what is made in this `with` block on a worker of the session's cluster.

        Gradients, optimiser state and updates go with it. A session with no cluster ignores this.

        Args:
            worker: Its name in Dask, or its number, counting from 0 in the order of the names.
        """
        return self._contents.placement.on(checked_worker(worker))

    def gradients(self, loss: Tensor | str, variables: Any = None) -> Any:
        """Add the backward graph, in the scope `gradients`, and return the gradients of `loss`.

        Args:
            loss: A float node. If it is not a scalar, it is summed.
            variables: Any float nodes or a layer's parameters: one, a list or a dict, which the
                result follows. By default a dict of all trainable variables. One that the loss
                does not depend on gets zeros.
        """
        wanted = self.trainable_variables if variables is None else variables
        wanted = list(wanted) if _is_other_iterable(wanted) else wanted
        with self._building(anywhere=True), scope("gradients"):
            root, nodes = self._node(loss), [self._node(x) for x in leaves_of(wanted)]
            found = gradients_of(self._contents, root, nodes)
            return refilled(
                wanted,
                [
                    symbolic(found[n]._node())
                    if n in found
                    else zeros(n.shape, n.dtype, device=n.device)
                    for n in nodes
                ],
            )

    # Finding nodes

    @property
    def nodes(self) -> dict[str, Tensor]:
        """The nodes by name, oldest first, without those that only initialise variables."""
        return self._handles(node for node in self._contents.working_nodes() if not node.parts)

    @property
    def placeholders(self) -> dict[str, Tensor]:
        """The placeholders by name."""
        return self._handles(self._contents.placeholders)

    @property
    def variables(self) -> dict[str, Tensor]:
        """The variables by name, with those of layers, optimisers and the random generator."""
        return self._handles(self._contents.variables)

    @property
    def trainable_variables(self) -> dict[str, Tensor]:
        """The variables that an optimiser may move, by name."""
        return self._handles(v.node for v in self._contents.variables.values() if v.trainable)

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The nodes that were marked with `output`, by name."""
        return {name: handle(node) for name, node in self._contents.outputs.items()}

    def name_of(self, x: Tensor) -> str:
        """The full name of a node, or of the variable that a layer's parameter became."""
        return self._contents.names[self._node(x)]

    def __getitem__(self, name: str) -> Tensor:
        return handle(self._node(self._contents.find(name)))

    def __contains__(self, x: object) -> bool:
        if not isinstance(x, Tensor):
            return isinstance(x, str) and x in self._contents.by_name
        if x._data is None:
            return x._node() in self._contents.names
        return x._storage in self._builder.variable_of

    def __iter__(self) -> Iterator[str]:
        return iter(self.nodes)

    def __repr__(self) -> str:
        contents = self._contents
        counts = len(self.nodes), len(contents.placeholders), len(contents.variables)
        words = zip(counts, ("node", "placeholder", "variable"), strict=True)
        return f"<Graph: {', '.join(f'{n:,} {word}' + 's' * (n != 1) for n, word in words)}>"

    # Files

    def save(self, path: PathLike, *, session: Session | None = None, outputs: Any = None) -> None:
        """Write the whole graph as an ONNX file, whose forward part other runtimes can run.

        Args:
            path: The file, usually with the suffix ".onnx".
            session: Save the variables with the values that they have there, not their first ones.
            outputs: The nodes that other runtimes are to compute. By default the graph's
                `outputs`, or else the last nodes that are no part of the gradients and updates,
                less those that behave as in training, as with dropout.
        """
        from nbtensor.static.files import save_graph

        save_graph(self, path, session, outputs)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        device: Device | None = None,
        shapes: Mapping[str, Any] | None = None,
        constants: Mapping[str, Any] | None = None,
        trainable: Mapping[str, bool] | None = None,
    ) -> Self:
        """The graph in an ONNX file, ours or another program's. Loading runs no code.

        Args:
            path: The file. Any data that it keeps in other files must be inside its folder.
            device: Put every node there. By default each goes where it was.
            shapes: For another program's model, shapes for its inputs, in place of the file's.
            constants: For another program's model, values for inputs that are to be fixed, not
                fed. An input that decides a shape, such as the axes of a sum, must be.
            trainable: Whether optimisers may move some variables, by their names or by patterns,
                as in `{"encoder.*": False, "scale": True}`. The last match counts.
        """
        from nbtensor.static.files import load_graph

        return load_graph(cls, path, device, trainable, shapes=shapes, constants=constants)

    def _repr_mimebundle_(self, **_: object) -> Any:
        return hooks.find("static_graph")(self)

    # As plain data

    def _definition(self) -> Definition:
        """What the graph holds now. Optimisers' settings have their present values."""
        now = {node: np.array(float(read())) for node, read in self._contents.settings.items()}
        return self._contents.definition().with_values(now)

    @classmethod
    def _from_definition(cls, definition: Definition) -> Self:
        graph = cls()
        graph._contents.fill(definition)
        graph._builder.resume_drawing()
        return graph

    # Inside

    @contextmanager
    def _building(self, *, anywhere: bool = False) -> Iterator[None]:
        """`with self`, for a method. With `anywhere`, ops go where their operands are."""
        placement = self._contents.placement
        with (
            self,
            self._under("device", None if anywhere else self._builder.device),
            placement.on(... if anywhere else placement.choice),
        ):
            yield

    @contextmanager
    def _under(self, field: str, value: Any) -> Iterator[None]:
        before = getattr(self._builder, field)
        setattr(self._builder, field, value)
        try:
            yield
        finally:
            setattr(self._builder, field, before)

    def _node(self, x: Any) -> Node:
        """The node of this graph that a tensor or a name stands for."""
        return _node_of(self._contents, self._builder.variable_of, x)

    def _variable(self, x: Any, who: str) -> Node:
        if (node := self._node(x)) not in self._contents.variables:
            raise GraphError(f"{who} changes variables, but got {label(node)}. Use graph.variable.")
        return node

    def _handles(self, nodes: Iterable[Node]) -> dict[str, Tensor]:
        return {self._contents.names[node]: handle(node) for node in nodes}

    def _name(self, name: str | None, default: str) -> str:
        where = SCOPE.get()
        return scoped(where, default) if name is None else self._contents.unused(where, name)

    def _update(
        self, kind: str, variable: Any, rule: Callable[[Tensor], Any], name: str | None
    ) -> Tensor:
        target, name = self._variable(variable, kind), self._name(name, kind)
        with self._building(), pause(), self._contents.placement.beside(target):
            value = _new_value(target, rule, self._builder.device is not None)
            node = self._builder.update(target, self._builder.stand_in(value)._node(), name)
            node.calls = call_path(MODE.get().frame, 1)
        return symbolic(node)

    def _minimize(self, optimizer: Optimizer, loss: Tensor, name: str | None) -> Tensor:
        """What `optimizer.minimize(loss)` asks of the graph that holds `loss`."""
        return minimize(self, optimizer, loss, name)

    def _group(self, nodes: Sequence[Node], name: str | None, default: str) -> Tensor:
        node = make_node(group, after=tuple(dict.fromkeys((*self._builder.dependencies, *nodes))))
        node.calls = call_path(MODE.get().frame, 1)
        self._contents.add(node, self._name(name, default))
        return symbolic(node)


def _is_other_iterable(x: Any) -> bool:
    """Such as the values of a dict."""
    return isinstance(x, Iterable) and not isinstance(x, Tensor | str | list | tuple | dict)


# What the methods accept


def _node_of(contents: Contents, variable_of: Mapping[Storage, Node], x: Any) -> Node:
    """The node that a name, a symbolic tensor or a layer's parameter stands for."""
    if isinstance(x, str | Node):
        node = contents.find(x) if isinstance(x, str) else x
        if node.parts:
            raise GraphError(
                f"{sentence(label(node))} has {len(node.parts)} outputs. Use one of the tensors "
                "that the op returned."
            )
        return node
    if not isinstance(x, Tensor):
        raise TypeError(f"Expected a node of the graph or its name, but got {x!r:.60}.")
    if x._data is None:
        node = x._node()
    elif (variable := variable_of.get(x._storage)) is not None:
        node = variable if x._step is None else x._step.node(variable)
    else:
        raise GraphError(
            f"This tensor of shape {x.shape} has values, and is no node of the graph. Compute it "
            "inside `with graph:`; if it is a parameter, call its layer there first."
        )
    contents.adopt(node)
    return node


def _free_shape(name: str, shape: Any) -> Shape:
    """A placeholder's shape, with a symbol for each free axis."""
    sizes: list[Any] = []
    for axis, size in enumerate(shape if isinstance(shape, tuple | list) else [shape]):
        if size is None and shape is not None:
            sizes.append(symbol(f"axis{axis}" if axis else "batch"))
        elif isinstance(size, str) and size.isidentifier():
            sizes.append(symbol(size))
        elif isinstance(size, Symbol):
            sizes.append(size)
        elif isinstance(size, int | np.integer) and size >= 0:
            sizes.append(operator.index(size))
        else:
            raise ShapeError(
                f"The placeholder {name!r} cannot have the shape {shape!r}. Give each axis a size, "
                "None or a name, as in (None, 3) or ('time', 3). A scalar's shape is ()."
            )
    return tuple(sizes)


def _check_initialiser(contents: Contents, name: str, node: Node) -> None:
    """A session computes it before anything is fed."""
    for each in ancestry([node]):
        if each in contents.placeholders:
            raise GraphError(
                f"The first value of the variable {name!r} depends on {label(each)}, which is fed "
                "only later. Start it from zeros, and set it with graph.assign."
            )
    if any(isinstance(size, Symbol) for size in node.shape):
        raise ShapeError(f"The variable {name!r} cannot have a free axis, as in {node.shape}.")


def _is_trainable(name: str, dtype: DType, wanted: bool | None) -> bool:
    if wanted and dtype.kind != "f":
        raise DTypeError(f"The variable {name!r} is {dtype}, but only floats can be trained.")
    return dtype.kind == "f" if wanted is None else bool(wanted)


def _fixed_value(contents: Contents, name: str, x: Tensor) -> NDArray[Any]:
    """The values of an expression that is to be a constant. A fill stays one number."""
    contents.adopt(node := x._node())
    if node.op is constant and not isinstance(node.attrs["value"], Symbol):
        return np.asarray(node.attrs["value"], node.dtype)
    for each in ancestry([node]):
        if each.op is input_:
            raise GraphError(
                f"The constant {name!r} would depend on {label(each)}, which changes. To name a "
                "node, use graph.output; to draw random numbers once, use graph.variable."
            )
    return value_now(contents, node).numpy()


def _check_gradient(variable: Node, given: Any) -> None:
    if (shape := getattr(given, "shape", None) or np.shape(given)) != variable.shape:
        raise ShapeError(
            f"{sentence(label(variable))} has shape {variable.shape}, but its gradient has shape "
            f"{shape}. Sum the gradient over the axes that the variable was broadcast along."
        )


def _new_value(variable: Node, rule: Callable[[Tensor], Any], moves: bool) -> Tensor:
    """What `rule` makes of a variable, in the variable's shape and dtype."""
    old = symbolic(variable)
    try:
        value = rule(old)
        given = value if isinstance(value, Tensor) else np.asarray(value)
        if given.dtype.kind not in "biu" and not np.can_cast(given.dtype, old.dtype, "same_kind"):
            raise DTypeError(f"it is {old.dtype}, and cannot hold {given.dtype}. Use .astype.")
        if moves or not isinstance(value, Tensor):
            value = asarray(value, old.dtype, device=old.device)
        return fitted(value, old, old.shape)
    except (ShapeError, DTypeError, DeviceError) as error:
        error.args = (f"Cannot update {label(variable)}: {error}",)
        raise
