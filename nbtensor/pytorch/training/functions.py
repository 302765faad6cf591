"""A model, a loss or a metric of PyTorch's, as `fit` calls it: with our tensors."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from nbtensor.capture.references import outer_variables
from nbtensor.core.modes import MODE, pause
from nbtensor.core.tensor import Tensor
from nbtensor.nn.losses import STAND_IN
from nbtensor.pytorch.seeing.health import PyTorchHealth
from nbtensor.pytorch.translation import memory
from nbtensor.pytorch.translation.layouts import Layout, flattened
from nbtensor.pytorch.translation.module import Call, Modes, Source, TorchModule, reason_for
from nbtensor.transforms.custom import Function


class Keywords:
    """If batches are dicts, their keys. The model then takes the columns under those names."""

    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()

    def _fixed_settings(self) -> dict[str, object]:
        return {"names": self.names}

    def arguments(self, columns: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        return ((), dict(zip(self.names, columns, strict=True))) if self.names else (columns, {})


class TorchFunction(TorchModule):
    """It runs the translation where our graph is needed, and otherwise PyTorch's own code."""

    def __init__(self, source: Source, keywords: Keywords | None = None) -> None:
        super().__init__(source, shares=True)
        function = source.function
        named = function.func if isinstance(function, partial) else function
        self.__name__ = getattr(named, "__name__", type(named).__name__)
        self._keywords = keywords or Keywords()
        self._is_copy = False  # its weights are not PyTorch's
        source.refresh()
        source.has_failed = False

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        mode, source = MODE.get(), self._source
        tensors, call = self._call(args, kwargs)
        if mode.trace is not None or self._is_copy:
            return self._translated(tensors, source.translation(call))
        if (mode.keep or STAND_IN.get()) and not source.has_failed:  # someone will read the graph
            source.refresh()
            source.has_failed = reason_for(translation := source.translation(call)) is not None
            if not source.has_failed:
                return self._translated(tensors, translation)
        return self._by_pytorch(tensors, call)

    def _call(self, args: Any, kwargs: Any) -> tuple[list[Tensor], Call]:
        args, named = self._keywords.arguments(args)
        return super()._call(args, named | kwargs)

    def _modes(self) -> Modes:
        return None if MODE.get().training else (False,) * len(self._paths)

    def _by_pytorch(self, tensors: list[Tensor], call: Call) -> Any:
        source, is_recording = self._source, MODE.get().recording
        inputs = [
            memory.theirs(x).requires_grad_(is_recording and x.requires_grad) for x in tensors
        ]
        args, kwargs = call.layout.filled(inputs, for_pytorch=True)

        def run() -> tuple[list[Any], Layout]:
            return flattened(source.function(*args, **kwargs), torch.Tensor)

        watch = _Outputs(source.function) if MODE.get().keep and self._paths else None
        with pause(), source.in_modes(call.modes), torch.set_grad_enabled(is_recording):
            outputs, layout = watch.run(run) if watch else run()
        results = [memory.ours(x.clone(), "A result") for x in outputs]
        pairs = dict(zip(inputs, tensors, strict=True))
        pairs |= {x: memory.mirror(x) for x in source.weights().values()}
        pairs = {theirs: ours for theirs, ours in pairs.items() if theirs.requires_grad}
        if pairs and (places := [n for n, x in enumerate(outputs) if x.requires_grad]):
            node = PyTorch([outputs[n] for n in places], list(pairs), watch)
            for place, result in zip(places, node(*pairs.values()), strict=True):
                results[place] = result
        return layout.filled(results, for_pytorch=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo), _is_copy=True)
        return twin


class _Outputs(PyTorchHealth):
    """What the layers give in one pass, seen as in a loop of the user's own."""

    def run(self, call: Callable[[], tuple[list[Any], Layout]]) -> tuple[list[Any], Layout]:
        self.begin()
        try:
            outputs, layout = call()
            if recorded := [x for x in outputs if x.requires_grad]:
                with np.errstate(all="ignore"):
                    self._note_backward(recorded[0])
            return outputs, layout
        finally:
            self.close()

    def _copy_weights(self) -> None:
        """No step is taken."""

    def figures(self) -> tuple[dict[str, dict[str, Any]], float | None]:
        return self._step.outputs, self._pass.largest_input


class PyTorch(Function):
    """All that PyTorch has computed, as one node of our graph.

    Attributes:
        layer_figures: For the dashboard, which cannot find the layers' results in the graph.
    """

    def __init__(self, outputs: list[Any], inputs: list[Any], watch: _Outputs | None) -> None:
        self._outputs, self._inputs = outputs, inputs
        self.layer_figures = watch and watch.figures

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(memory.ours, self._outputs))

    def backward(self, g: tuple[Tensor, ...], *_: Any) -> tuple[Tensor | None, ...]:
        heads = list(map(memory.theirs, g))
        options = {"retain_graph": True, "allow_unused": True}
        found = torch.autograd.grad(self._outputs, self._inputs, heads, **options)
        return tuple(None if x is None else memory.ours(x.to_dense().contiguous()) for x in found)


class _Holder(torch.nn.Module):
    """A function, with the modules that it names as its layers. Their modes can then be set."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        object.__setattr__(self, "_function", function)  # it is no layer
        inner, named = function, dict[str, Any]()
        if isinstance(function, partial):
            inner, named = function.func, {str(n): x for n, x in enumerate(function.args)}
            named |= function.keywords
        named |= {"model": getattr(inner, "__self__", inner), **outer_variables(inner)}
        self._modules.update((n, x) for n, x in named.items() if isinstance(x, torch.nn.Module))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def as_module(model: Callable[..., Any]) -> Any:
    return model if isinstance(model, torch.nn.Module) else _Holder(model)
