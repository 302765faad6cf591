"""What `probe` returns: a mapping from each layer's path to what happened there."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from nbtensor import hooks
from nbtensor.core.tensor import Tensor
from nbtensor.debug.foreign import pytorch_types
from nbtensor.debug.probe.listening import Replacements
from nbtensor.debug.probe.structures import tensors_in
from nbtensor.nn.module import Module, suggest_paths

_MOST_ROWS = 40


@dataclass(frozen=True, eq=False, repr=False)
class LayerProbe:
    """What one layer gave. If it was called several times, this is its last call.

    Attributes:
        path: The layer's prefix in `state_dict`.
        kind: The name of its class.
        value: Its result: a tensor, or the tuple, dict or dataclass that it returned.
        grad: The gradient of the loss, laid out like `value`. None where none arrives.
        attentions: The weights of each attention that the layer itself computed, in order.
    """

    path: str
    kind: str
    value: Any
    grad: Any
    attentions: tuple[Tensor, ...]
    _earlier: tuple[LayerProbe, ...] = ()

    @property
    def attention(self) -> Tensor | None:
        """Its last attention weights, (batch, heads, queries, keys). None if it has none."""
        return self.attentions[-1] if self.attentions else None

    @property
    def calls(self) -> tuple[LayerProbe, ...]:
        """Each call of the layer, in order."""
        return (*self._earlier, self)

    def _facts(self) -> str:
        tensors = tensors_in(self.value) or tensors_in(self.value, pytorch_types()[0])
        facts = [" ".join(str(tuple(x.shape)) for x in tensors) or "no tensor"]
        facts += [f"attention {tuple(self.attentions[-1].shape)}"] if self.attentions else []
        facts += [f"last of {len(self.calls)} calls"] if self._earlier else []
        return ", ".join(facts)

    def __repr__(self) -> str:
        return f"<{self.kind} {self.path!r}: {self._facts()}>"


@dataclass(frozen=True)
class Experiment:
    """What `probe` was asked to run."""

    model: Any  # a module of ours, or of PyTorch
    function: Callable[..., Any]  # the model, or one of its methods
    inputs: tuple[Any, ...]
    keywords: dict[str, Any]
    loss: Callable[[Any], Any] | None
    replace: Replacements
    labels: tuple[str, ...]
    draws: Any = None  # the state of PyTorch's random numbers when it ran


class Probe(Mapping[str, LayerProbe]):
    """The layers that ran, by path, in the order of their first calls. The model's own path is "".

    Attributes:
        output: What the model returned.
        loss: The number whose gradients these are. None if the output has no gradient.
    """

    def __init__(
        self,
        experiment: Experiment,
        layers: dict[str, LayerProbe],
        output: Any,
        loss: Tensor | None,
    ) -> None:
        self._experiment, self._layers = experiment, layers
        self.output, self.loss = output, loss

    def __getitem__(self, path: str) -> LayerProbe:
        if path not in self._layers:
            raise KeyError(why_absent(self._experiment.model, path, self._layers))
        return self._layers[path]

    def __contains__(self, path: object) -> bool:
        return path in self._layers

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self._layers)

    def __repr__(self) -> str:
        layers = [layer for path, layer in self._layers.items() if path]
        shown = layers[:_MOST_ROWS]
        paths = max((len(layer.path) for layer in shown), default=0)
        kinds = max((len(layer.kind) for layer in shown), default=0)
        lines = [f"Probe of {type(self._experiment.model).__name__}"]
        lines += [f"  {x.path:{paths}}  {x.kind:{kinds}}  {x._facts()}" for x in shown]
        lines += [f"  and {len(layers) - len(shown):,} more"] if layers[_MOST_ROWS:] else []
        return "\n".join(lines)

    def _repr_mimebundle_(self, **_: object) -> Any:
        return hooks.find("probe_view")(self)


def why_absent(model: Module, path: Any, called: Collection[str]) -> str:
    """Why `path` is not among the layers that were `called`, and what to ask for."""
    if not isinstance(path, str):
        return f"{path!r} is no path. Paths are text. {suggest_paths(path, called)}"
    try:
        layer = model.get_submodule(path)
    except AttributeError:
        paths = [each for each, _ in model.named_modules()]
        return f"{type(model).__name__} has no layer {path!r}. {suggest_paths(path, paths)}"
    if twin := next((other for other in called if model.get_submodule(other) is layer), None):
        return f"{path!r} is the same layer as {twin!r}. Use that path, which has all its calls."
    inner = next((other for other in called if other.startswith(f"{path}.")), None)
    way_out = f"Use a layer inside it, such as {inner!r}" if inner else "Only layer(x) is seen"
    aside = "" if inner else ", and not layer.forward(x) or a use of its weights"
    return f"The {type(layer).__name__} at {path!r} was not called. {way_out}{aside}."
