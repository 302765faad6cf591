"""`probe` of a PyTorch model: hooks on its layers, and one backward pass to their results."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace as with_fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from nbtensor.core.modes import MODE, Switch, pause
from nbtensor.debug.probe.attention import handwritten
from nbtensor.debug.probe.listening import Visit, check_replacement, visit_at
from nbtensor.debug.probe.probing import assemble, check_loss
from nbtensor.debug.probe.results import Experiment, Probe
from nbtensor.debug.probe.structures import map_tensors
from nbtensor.graph.devices import Array
from nbtensor.graph.node import Node
from nbtensor.graph.scopes import Scope
from nbtensor.graph.walk import ancestry
from nbtensor.pytorch.seeing.arrays import as_array, is_dense, tensors_of
from nbtensor.pytorch.seeing.calls import Draws, drawing
from nbtensor.pytorch.seeing.nodes import Nodes
from nbtensor.pytorch.seeing.recording import Recorder
from nbtensor.pytorch.seeing.running import copies, stand_ins, unchanged

__all__ = ["copies", "loss_of", "replacing", "run", "unchanged"]

_map = partial(map_tensors, kind=torch.Tensor)


class _Replacer:
    """Passes the results of some of a model's layers through the user's functions."""

    def __init__(self, experiment: Experiment) -> None:
        self._model, self._replace = experiment.model, experiment.replace
        self._thread: int | None = threading.get_ident()  # the calls of others are not its own

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for path, module in self._model.named_modules():
                with suppress(RuntimeError):  # a scripted module takes no hooks
                    before, after = (
                        partial(self._if_own, f, path) for f in (self.enter, self.leave)
                    )
                    hooks.enter_context(module.register_forward_pre_hook(before))
                    hooks.enter_context(module.register_forward_hook(after, with_kwargs=True))
            yield

    def enter(self, path: str, module: Any, args: Any) -> None:
        """The layer at `path` is being called."""

    def leave(self, path: str, module: Any, args: Any, kwargs: Any, old: Any) -> Any:
        """What its caller is to get."""
        if path not in self._replace:
            return old
        thread, self._thread = self._thread, None  # nor are those that the function makes
        try:
            new = self._replace[path](_map(torch.clone, old))
        finally:
            self._thread = thread
        if not (like := tensors_of(old)):
            return new

        def own(x: Any) -> torch.Tensor:
            if isinstance(x, torch.Tensor):
                return x.clone()  # the model may write to it
            dtype = like[0].dtype if x.dtype.kind == "f" else None
            return torch.as_tensor(np.array(x), dtype=dtype, device=like[0].device)

        new = _map(own, new, arrays=True)
        check_replacement(path, old, new, torch.Tensor)
        return new

    def _if_own(self, hook: Callable[..., Any], *args: Any) -> Any:
        return hook(*args) if threading.get_ident() == self._thread else None


class _Tap(NamedTuple):
    """Where the gradient of a result arrives in PyTorch's graph."""

    edge: GradientEdge
    # After a write to a view, the graph goes round it, and straight to what it looks into.
    whole: GradientEdge | None = None
    strides: Any = None
    window: Any = None

    @classmethod
    def at(cls, x: torch.Tensor) -> "_Tap":
        if (whole := x._base) is None or not whole.requires_grad or whole.is_leaf:
            return cls(get_gradient_edge(x))
        window = x.shape, x.stride(), x.storage_offset() - whole.storage_offset()
        return cls(get_gradient_edge(x), get_gradient_edge(whole), whole.stride(), window)


class _Listener(_Replacer):
    """Also keeps a copy of each result, and sees that a gradient can be taken at it."""

    def __init__(self, experiment: Experiment, recorder: Recorder) -> None:
        super().__init__(experiment)
        self.visits: dict[Scope, Visit] = {}
        self.ends: list[Node] = []
        self._recorder = recorder
        self._taps: dict[int, _Tap] = {}  # by the id of a copy
        self._views: dict[int, tuple[torch.Tensor, int]] = {}  # with the count of writes so far
        self._copies: dict[Any, tuple[torch.Tensor, int]] = {}

    def enter(self, path: str, module: Any, args: Any) -> None:
        self.visits[self._scope()] = Visit(path, type(module).__name__)

    def leave(self, path: str, module: Any, args: Any, kwargs: Any, old: Any) -> Any:
        out = super().leave(path, module, args, kwargs, old)
        if torch.is_grad_enabled():
            given = set(map(id, tensors_of((args, kwargs))))
            out = _map(lambda x: _with_own_edge(x, id(x) in given), out)
        visit = self.visits[self._scope()]
        visit.value, visit.has_returned = _map(self.copy_of, out), True
        return out

    def copy_of(self, x: torch.Tensor) -> torch.Tensor:
        """Its present values. A block and its last layer share one copy."""
        with pause():
            if not x.requires_grad or not is_dense(x):
                return x.detach().clone()
            self.ends += filter(None, [self._recorder.nodes.known(x)])
            tap = _Tap.at(x)
            key = tap.edge.node, tap.edge.output_nr
            if key not in self._copies or self._copies[key][1] != x._version:
                self._copies[key] = (copy := x.detach().clone()), x._version
                self._taps[id(copy)] = tap
                if tap.whole is not None:
                    self._views[id(copy)] = x, x._version
            return self._copies[key][0]

    def gradients(self, loss: torch.Tensor) -> dict[int, torch.Tensor | None]:
        """By the id of a copy. The pass goes no further, so no weight's gradient is computed."""
        written = {key for key, (x, version) in self._views.items() if x._version != version}
        edges = [tap.whole if key in written else tap.edge for key, tap in self._taps.items()]
        # The graph may reach back into one of the user's, which must not be freed.
        grad = partial(torch.autograd.grad, retain_graph=True, allow_unused=True)
        found = dict(zip(self._taps, grad(loss, edges) if edges else (), strict=True))
        for key, g in found.items():
            if g is not None and key in written:
                tap = self._taps[key]
                g = g.new_empty_strided(g.shape, tap.strides).copy_(g).as_strided(*tap.window)
            found[key] = g if g is None else g.clone()  # two layers may have been handed one
        return found

    def _scope(self) -> Scope:
        scope = self._recorder.places.here(MODE.get().frame).scope
        assert scope is not None
        return scope


def _with_own_edge(x: torch.Tensor, was_given: bool) -> torch.Tensor:
    """`x`, such that the gradient at it is that of the layer's result and nothing else."""
    if not x.is_floating_point() or not is_dense(x):
        return x
    if not x.requires_grad:  # it comes from frozen layers, or from none with weights
        return x.detach().requires_grad_().clone()
    return x.view_as(x) if was_given or x.is_leaf else x


def _softmaxes(op: str, x: torch.Tensor) -> Array | None:
    """Only these values are needed of a pass, to tell attention."""
    return np.array(as_array(x)) if op in ("softmax", "exp", "attention_weights") else None


def run(experiment: Experiment) -> Probe:
    experiment = with_fields(experiment, draws=Draws.of(torch.default_generator))
    recorder = Recorder(Nodes(_softmaxes))
    listener, model = _Listener(experiment, recorder), experiment.model
    inputs, keywords = stand_ins((experiment.inputs, experiment.keywords), model, recorder.nodes)
    recording = Switch(recording=True, keep=False, pytorch=recorder, frame=None)
    with closing(recorder.open()), recording, listener.hooked():
        returned = experiment.function(*inputs, **keywords)
    with pause():
        output = _map(listener.copy_of, returned)
        objective = loss_of(returned, experiment.loss)
        gradients = {} if objective is None else listener.gradients(objective)
        _add_attention(listener, recorder.nodes, model)
        number = None if objective is None else objective.detach().clone()
        visits = listener.visits.values()
        return assemble(
            experiment, visits, lambda x: gradients.get(id(x)), output, number, torch.Tensor
        )


@contextmanager
def replacing(experiment: Experiment) -> Iterator[None]:
    """For running the model again, with the same replacements and random numbers."""
    with _Replacer(experiment).hooked(), drawing(experiment.draws):
        yield


def loss_of(output: Any, loss: Callable[[Any], Any] | None) -> torch.Tensor | None:
    """The number to differentiate. None if no `loss` is given and the output has no gradient."""
    if loss is None:
        return next((x.sum() for x in tensors_of(output) if x.requires_grad), None)
    value = loss(output)
    check_loss(value, isinstance(value, torch.Tensor), getattr(value, "requires_grad", False))
    return value.sum() if value.shape else value


def _add_attention(listener: _Listener, nodes: Nodes, model: torch.nn.Module) -> None:
    graph = ancestry(listener.ends)
    fused = [(node, node, node.value) for node in graph if node.op.name == "attention_weights"]
    weights = set(map(nodes.known, model.parameters()))
    for reader, node, values in (*fused, *handwritten(graph, (), weights)):
        if (visit := visit_at(listener.visits, reader.scope)) is not None:
            visit.attentions.append((node, torch.from_numpy(values)))
