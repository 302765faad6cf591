"""What the methods of a `Graph` accept."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.writing import fitted
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor, symbol, symbolic
from nbtensor.graph.dtypes import DType
from nbtensor.graph.errors import DeviceError, DTypeError, GraphError, ShapeError
from nbtensor.graph.membership import label
from nbtensor.graph.node import Node
from nbtensor.graph.sizes import Shape, Symbol
from nbtensor.graph.walk import ancestry
from nbtensor.ops.sources import constant, input_
from nbtensor.static.contents import Contents, sentence
from nbtensor.static.variables import value_now


def node_of(contents: Contents, variable_of: Mapping[Storage, Node], x: Any) -> Node:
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


def free_shape(name: str, shape: Any) -> Shape:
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


def initialiser(contents: Contents, name: str, node: Node) -> None:
    """A session computes it before anything is fed."""
    for each in ancestry([node]):
        if each in contents.placeholders:
            raise GraphError(
                f"The first value of the variable {name!r} depends on {label(each)}, which is fed "
                "only later. Start it from zeros, and set it with graph.assign."
            )
    if any(isinstance(size, Symbol) for size in node.shape):
        raise ShapeError(f"The variable {name!r} cannot have a free axis, as in {node.shape}.")


def trainable(name: str, dtype: DType, wanted: bool | None) -> bool:
    if wanted and dtype.kind != "f":
        raise DTypeError(f"The variable {name!r} is {dtype}, but only floats can be trained.")
    return dtype.kind == "f" if wanted is None else bool(wanted)


def fixed_value(contents: Contents, name: str, x: Tensor) -> NDArray[Any]:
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


def gradient(variable: Node, given: Any) -> None:
    if (shape := getattr(given, "shape", None) or np.shape(given)) != variable.shape:
        raise ShapeError(
            f"{sentence(label(variable))} has shape {variable.shape}, but its gradient has shape "
            f"{shape}. Sum the gradient over the axes that the variable was broadcast along."
        )


def new_value(variable: Node, rule: Callable[[Tensor], Any], moves: bool) -> Tensor:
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
