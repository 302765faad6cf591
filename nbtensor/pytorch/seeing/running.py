"""Running a PyTorch model to look at it, and leaving it as it was."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import islice
from typing import Any

import numpy as np
import torch

from nbtensor.capture import references
from nbtensor.capture.undo import global_generators, is_generator, restoring
from nbtensor.core.modes import pause
from nbtensor.core.tensor import Tensor
from nbtensor.debug.probe.structures import map_tensors
from nbtensor.pytorch.seeing.arrays import is_dense
from nbtensor.pytorch.seeing.calls import Draws, drawing
from nbtensor.pytorch.seeing.naming import Invocation
from nbtensor.pytorch.seeing.nodes import RECORDED, Nodes
from nbtensor.pytorch.seeing.recording import Listening


def copies(inputs: Any, model: Any) -> Any:
    """With a tensor of its own, that has no past, for each tensor and each array of numbers."""
    weights = list(model.parameters()) if isinstance(model, torch.nn.Module) else []
    like = next((x for x in weights if x.is_floating_point()), torch.empty(0))

    def own(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.detach().clone()
        if not weights or x.dtype.kind not in "biufc":
            return x
        dtype = like.dtype if x.dtype.kind == "f" else None
        return torch.as_tensor(np.array(x), dtype=dtype, device=like.device)

    with pause(), torch.inference_mode(False):
        inputs = map_tensors(Tensor.numpy, inputs) if weights else inputs
        return map_tensors(own, inputs, arrays=True, kind=torch.Tensor)


def stand_ins(inputs: Any, model: Any, nodes: Nodes = RECORDED) -> Any:
    """Copies at which the graph begins. Floats have a gradient, and may still be written to."""

    def own(x: torch.Tensor) -> torch.Tensor:
        if is_dense(x):
            x = x.requires_grad_().clone() if x.is_floating_point() else x
            nodes.argument(x)
        return x

    with pause(), torch.inference_mode(False), torch.enable_grad():
        return map_tensors(own, copies(inputs, model), kind=torch.Tensor)


def uncompiled() -> AbstractContextManager[Any]:
    """Code under `torch.compile` runs eagerly, so that its calls are seen."""
    is_loaded = "torch._dynamo" in sys.modules  # if not, nothing has been compiled
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()


@contextmanager
def unchanged(subject: object) -> Iterator[None]:
    """Run with gradients. Then put back a model, or all that a function refers to."""
    found = [subject]
    if not isinstance(subject, torch.nn.Module):
        found = list(islice(references.reachable(subject), references.MOST_OBJECTS))
    models = (x for x in found if isinstance(x, torch.nn.Module))
    modules = list({id(each): each for model in models for each in model.modules()}.values())
    # A lazy layer keeps the weights that its first call makes.
    modules = [x for x in modules if not any(map(torch.nn.parameter.is_lazy, x.parameters(False)))]
    attributes = [value for module in modules for value in vars(module).values()]
    attributes, containers = _held_by(attributes)
    generators = [*filter(is_generator, (*found, *attributes)), *global_generators()]
    tensors = [x for x in (*found, *attributes) if isinstance(x, torch.Tensor)]
    tensors = [x for x in tensors if not torch.nn.parameter.is_lazy(x) and is_dense(x)]
    with ExitStack() as stack:
        for device in {x.device for x in tensors if x.device.type != "cpu"}:
            stack.enter_context(drawing(Draws.of(device)))
        stack.enter_context(restoring([*modules, *containers, *generators]))
        stack.enter_context(_unwritten(tensors, [x for m in modules for x in m.buffers(False)]))
        for context in (uncompiled(), torch.inference_mode(False), torch.enable_grad()):
            stack.enter_context(context)
        yield


def _held_by(attributes: list[Any]) -> tuple[list[Any], list[Any]]:
    """All the data in and behind a model's attributes, and those parts that Python code may change.

    It stops at a function, as what a hook of the user's collects is not the model's.
    """
    walker = references.Walker({str(n): x for n, x in enumerate(attributes)})
    held, mutable = [], []
    for found in islice(walker, len(attributes) + references.MOST_OBJECTS):
        if callable(value := found.value):
            continue
        held.append(value)
        kind = type(value)
        if issubclass(kind, np.ndarray):
            mutable += [value] if value.nbytes <= references.MOST_BYTES else []
        elif issubclass(kind, list | dict | set | deque) or walker.is_users(kind.__module__):
            mutable.append(value)
            walker.follow(found)
        elif issubclass(kind, tuple):
            walker.follow(found)
    return held, mutable


@contextmanager
def _unwritten(tensors: list[torch.Tensor], buffers: list[torch.Tensor]) -> Iterator[None]:
    """Weights are copied only if a call writes to them. A buffer may change unseen."""
    with pause():
        before = [(x, x.data, x.grad if x.is_leaf else None) for x in tensors]
        memory = {x.untyped_storage().data_ptr() for x in tensors}
        undo = [(x.data, x.data.clone()) for x in buffers if is_dense(x)]

    def back_up(call: Invocation) -> Any:
        for x in filter(is_dense, call.updated()):
            if not _is_transformed(x) and x.untyped_storage().data_ptr() in memory:
                undo.append((x.data, x.data.clone()))
        return call()

    for x, _, gradient in before:
        if gradient is not None:
            x.grad = None  # the code may call backward()
    try:
        with Listening(back_up):
            yield
    finally:
        with pause():
            for data, old in reversed(undo):
                if not torch.equal(data, old):
                    data.copy_(old)
            for x, data, gradient in before:
                if not x.is_set_to(data):
                    x.data = data
                if x.is_leaf:
                    x.grad = gradient


def _is_transformed(x: torch.Tensor) -> bool:
    """Under `torch.vmap` and its like, a tensor has no memory of its own."""
    return torch.func.debug_unwrap(x, recurse=False) is not x
