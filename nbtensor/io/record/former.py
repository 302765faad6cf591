"""Ops that saved graphs may hold, but that the table has no more."""

from typing import Any

from nbtensor.capture.tracing import Trace
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import symbolic
from nbtensor.graph.devices import Device
from nbtensor.graph.dtypes import bool_
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.op import OPS
from nbtensor.graph.subgraph import cut_out, input_like
from nbtensor.io.record.soundness import check_node, require
from nbtensor.ops.control import cond
from nbtensor.ops.recurrence import Recurrence
from nbtensor.ops.sources import constant_node


def through_time(inputs: tuple[Node, ...], attrs: dict[str, Any], device: Device) -> Node:
    """(*gradients of a recurrence's results, *those results, *its inputs) -> each input's gradient.

    Other nodes pick their values from this one, so the ops go into the body of a sure branch.
    """
    layer: Any = OPS[attrs.pop("layer")]
    require(isinstance(layer, Recurrence), f"{layer} is no recurrence")
    own, count = [input_like(node) for node in inputs], 3 if layer.name == "lstm" else 2
    check_node(make_node(layer, inputs[2 * count :], attrs, device=device))
    with Switch(trace=Trace(), recording=False, keep=False):
        values = [symbolic(node) for node in own]
        g, out, operands = values[:count], values[count : 2 * count], values[2 * count :]
        shares = [share._node() for share in layer.through_time(g, out, *operands, **attrs)]
    sure = constant_node(bool_.type(True), (), bool_, device)
    return make_node(cond, (sure, *inputs), {"bodies": (cut_out(own, shares),) * 2}, device=device)
