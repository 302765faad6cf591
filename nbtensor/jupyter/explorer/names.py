"""What the user's variables call the nodes of a graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor
from nbtensor.debug.foreign import pytorch_types
from nbtensor.display.explorer import Name
from nbtensor.graph.devices import Array
from nbtensor.graph.node import Node
from nbtensor.jupyter.shell import variables
from nbtensor.nn.module import Module
from nbtensor.nn.parameter import Parameter


class TensorNames:
    """What the variables of a namespace call tensors. Of several names, the first counts."""

    def __init__(self, namespace: Mapping[str, object]) -> None:
        self.tensors = [
            (Name(n, isinstance(x, Parameter)), x) for n, x in variables(namespace, Tensor)
        ]
        self.models: list[Module] = []
        # Those of PyTorch.
        tensor_type, module_type = pytorch_types()
        self.theirs: list[tuple[Name, Any]] = [
            (Name(n, type(x).__name__ == "Parameter"), x)
            for n, x in variables(namespace, tensor_type)
        ]
        self._their_models: list[Any] = []
        for name, module in (*variables(namespace, Module), *variables(namespace, module_type)):
            self.add_model(f"{name}.", module)

    def add_model(self, prefix: str, module: Any) -> None:
        is_ours = isinstance(module, Module)
        (self.models if is_ours else self._their_models).append(module)
        tensors = self.tensors if is_ours else self.theirs
        tensors += [(Name(prefix + n, True), x) for n, x in module.named_parameters()]
        tensors += [(Name(prefix + n, is_buffer=True), x) for n, x in module.named_buffers()]

    def prefer(self, results: Sequence[Tensor]) -> None:
        self.tensors.sort(key=lambda named: not any(named[1] is x for x in results))

    def held(self) -> dict[Node, Array]:
        """The values that the tensors still have, by node. Shared memory may have changed."""
        return {
            node: x._data
            for _, x in self.tensors
            if x._data is not None and not x._storage.shared and (node := existing_node(x))
        }

    def namer(self) -> Callable[[Node], Name | None]:
        by_node = {node: name for name, x in reversed(self.tensors) if (node := existing_node(x))}
        by_cell, by_id = self._by_cell(), self._by_id()
        if self.theirs:
            from nbtensor.pytorch.seeing.nodes import RECORDED

            by_node = {
                n: name for name, x in self.theirs[::-1] if (n := RECORDED.known(x))
            } | by_node

        def name_of(node: Node) -> Name | None:
            found = by_node.get(node)
            if found or node.inputs:
                return found
            if original := node.attrs.get("copy_of"):
                return by_id.get(id(original()))
            # A parameter has a new node after each update, but the old one still knows its cell.
            owner, given = node.attrs.get("owner"), node.attrs.get("name")
            return (by_cell.get(owner()) if owner else None) or (
                Name(str(given)) if given else None
            )

        return name_of

    def parameters(self) -> list[list[str]]:
        """For each model, the names of the parameters that it means to learn."""
        names = self._by_cell()
        learnt = (
            [p._storage for _, p in model.named_parameters() if p._storage.attached]
            for model in self.models
        )
        by_id = self._by_id()
        return [[names[cell].text for cell in cells] for cells in learnt] + [
            [by_id[id(p)].text for p in model.parameters() if p.requires_grad and id(p) in by_id]
            for model in self._their_models
        ]

    def _by_id(self) -> dict[int, Name]:
        return {id(x): name for name, x in reversed(self.theirs)}

    def _by_cell(self) -> dict[Storage | None, Name]:
        return {x._storage: name for name, x in reversed(self.tensors) if x._step is None}


def existing_node(x: Tensor) -> Node | None:
    """The node that `x` has already, if any."""
    if x._step is None:
        return x._storage.node
    built = x._step.built
    return built[1] if built and built[0] is x._storage.node else None
