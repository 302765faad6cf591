"""The health of the layers in a PyTorch loop, from one recorded step.

The gradients are read as `backward()` returns, and the update once the weights have moved. So it
makes no difference where the loop calls `zero_grad()` or logs its loss. The recording also shows
activations that are functions, such as `F.relu`, which no hook sees.
"""

import inspect
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from nbtensor.core.modes import pause
from nbtensor.graph.devices import Array
from nbtensor.graph.walk import ancestry
from nbtensor.pytorch.seeing.arrays import as_array, is_dense
from nbtensor.pytorch.seeing.naming import Invocation
from nbtensor.pytorch.seeing.nodes import Nodes
from nbtensor.pytorch.seeing.recording import Listening, Recorder
from nbtensor.pytorch.seeing.running import uncompiled
from nbtensor.training.monitor.health import applied_twice, layer_outputs
from nbtensor.training.monitor.loop_health import LoopHealth, first_rows
from nbtensor.training.monitor.readings import Reading

_LOGS_WITHOUT_PASS, _LOGS_WITHOUT_UPDATE = 3, 32  # after which there is no more waiting


@dataclass
class _Step:
    """What has been seen of the step that is being measured."""

    recorder: Recorder | None = None  # until the backward pass
    outputs: dict[str, dict[str, Any]] = field(default_factory=dict)  # by layer
    twice: str | None = None
    gradients: dict[int, torch.Tensor] = field(default_factory=dict)  # by the parameter's id
    moves: dict[str, float] | None = None  # the length of each layer's update
    logs: int = 0
    scale: float = 1.0  # by which a `GradScaler` has multiplied the loss
    has_overflowed: bool = False  # so that the scaler skips the update, and lowers its scale


class PyTorchHealth(LoopHealth):
    """After `begin`, it needs as many steps as it takes until `is_ready`."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        scripted = torch.jit.ScriptModule  # which takes no hooks
        self._modules = {k: x for k, x in self._modules.items() if not isinstance(x, scripted)}
        self._step = _Step()
        self._is_open = False
        self._listening: dict[int, ExitStack] = {}  # PyTorch has a stack of modes for each thread

    def begin(self) -> None:
        super().begin()
        stack = self._listening[threading.get_ident()] = ExitStack()
        stack.enter_context(uncompiled())
        stack.enter_context(Listening(self._hear))
        self._step, self._is_open = _Step(Recorder(Nodes(_sample), with_attention=False)), True

    def close(self) -> None:
        super().close()
        self._is_open, self._step.recorder = False, None
        self._listening.pop(threading.get_ident(), ExitStack()).close()

    def is_ready(self) -> bool:
        step = self._step
        step.logs += 1
        self._note_update()
        patience = _LOGS_WITHOUT_UPDATE if step.gradients else _LOGS_WITHOUT_PASS
        return step.moves is not None or step.logs >= patience

    def end(self, steps: int, step: int = 0, loss: float | None = None) -> Reading | None:
        self._pass.scale = self._step.scale
        reading = super().end(steps, step, loss)
        seen, self._step = self._step, _Step()
        if seen.has_overflowed:
            return None
        return replace(reading, twice=seen.twice) if reading and seen.gradients else reading

    def _copy_weights(self) -> None:
        # A lazy layer has none before its first pass, after which they are copied in any case.
        if not any(torch.nn.parameter.is_lazy(x) for own in self.layers.values() for x in own):
            super()._copy_weights()

    def _gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        seen = self._step.gradients  # none if no backward() was, as with a loop on another thread
        return seen.get(id(parameter)) if seen else _dense_gradient(parameter)

    def _move(self, name: str, before: list[torch.Tensor], steps: int) -> float:
        seen = self._step.moves
        return seen[name] if seen else super()._move(name, before, steps)

    def _output(self, name: str, *others: Any) -> dict[str, Any]:
        return self._step.outputs.get(name) or super()._output(name, *others)

    def _hear(self, call: Invocation) -> Any:
        step = self._step
        if not self._is_open or step.moves is not None:
            return call()
        if call.function is torch.Tensor.backward:
            self._note_update()
            returned = call()
            if step.moves is None:
                with pause(), np.errstate(all="ignore"), suppress(Exception):  # the loop goes on
                    self._note_backward(call.args[0])
            return returned
        if call.function is torch.Tensor.mul and (scaler := _calling_scaler()):
            with pause():
                step.scale = scaler.get_scale()
        if step.recorder is None or not torch.is_grad_enabled():
            return call()
        return step.recorder.record(call, False, None)

    def _note_backward(self, loss: torch.Tensor) -> None:
        step = self._step
        if step.recorder is not None:
            known = step.recorder.nodes.known
            owners: Any = {
                known(x): (name, self._kinds.get(name, ""))
                for name, parameters in self.layers.items()
                for x in parameters
            }
            graph = ancestry([root]) if (root := known(loss)) else []
            if root is None or not any(node in owners for node in graph):
                return  # its forward pass came before `begin`, or is another model's
            ends = [node for node in graph if node.scope] or [root]  # no penalty on the weights
            step.outputs = {name: x for (name, _), x in layer_outputs(ends, owners)[0].items()}
            step.recorder, step.twice = None, applied_twice(root)
            self._copy_weights()
        found = {id(x): _dense_gradient(x) for own in self.layers.values() for x in own}
        # Again after each pass that adds to them.
        step.gradients = {key: g / step.scale for key, g in found.items() if g is not None}
        if step.scale != 1:
            step.has_overflowed = not all(g.isfinite().all() for g in step.gradients.values())

    def _note_update(self) -> None:
        step, move = self._step, super()._move
        if step.moves is None and step.gradients:
            with pause():
                moves = {name: move(name, before, 1) for name, before in self._before.items()}
            step.moves = moves if any(moves.values()) else None


def _calling_scaler() -> Any:
    """The `GradScaler` whose `scale` is running. Nothing in the graph tells it from a factor."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not torch.amp.GradScaler.scale.__code__:
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def _dense_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    gradient = parameter.grad
    return gradient if gradient is None or is_dense(gradient) else gradient.to_dense()


def _sample(op: str, x: torch.Tensor) -> Array | None:
    if op == "variable" or not x.ndim or not x.numel():
        return None
    return np.array(as_array(first_rows(x)))
