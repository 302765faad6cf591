"""`probe`: one forward pass with a listener, and one backward pass to the layers' results."""

import inspect
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace as with_fields
from typing import Any, cast

import numpy as np

from nbtensor.arrays.creation import ones_like, tensor
from nbtensor.capture.undo import global_generators, restoring, tensors_and_generators
from nbtensor.core.backward import OnArrays, backpropagate
from nbtensor.core.modes import MODE, Switch, pause
from nbtensor.core.nests import unwrapped
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.debug.foreign import is_pytorch, pytorch_types
from nbtensor.debug.labels import are_names, label_names
from nbtensor.debug.probe.attention import handwritten
from nbtensor.debug.probe.listening import Listener, Replacements, Replacer, Visit, visit_at
from nbtensor.debug.probe.results import Experiment, LayerProbe, Probe, why_absent
from nbtensor.debug.probe.structures import map_tensors, tensors_in
from nbtensor.graph.devices import Array, copied
from nbtensor.graph.errors import GradientError, refusal
from nbtensor.graph.node import Node
from nbtensor.graph.scopes import SCOPE
from nbtensor.graph.walk import ancestry
from nbtensor.nn.module import Module


def probe(
    model: Callable[..., Any],
    /,
    *inputs: Any,
    loss: Callable[[Any], Any] | None = None,
    replace: Mapping[str, Callable[[Any], Any]] | None = None,
    labels: Any = None,
    **keyword_inputs: Any,
) -> Probe:
    """Run a model once, and give each layer's `.value`, `.grad` and `.attention` by its path.

    A path is a prefix in `state_dict`, such as "layer2.0.conv1". The result also has `.output`, and
    shows as `show_graph` does. The model, its gradients and the random state stay as they are.

    Args:
        model: A module, or a method of one. Ours runs out of training mode, unless it is pinned.
            PyTorch's runs in the mode that it is in, and gives PyTorch's tensors.
        inputs: Its arguments. It gets copies of the tensors and arrays.
        loss: A function of the output, whose gradients are taken. By default, the sum of the
            output, or of the first tensor in it that has a gradient.
        replace: For some paths, a function from the layer's result to the one to go on with.
        labels: The names of the classes or tokens, for the picture.
        keyword_inputs: Further arguments of the model, which it is given by name.
    """
    if MODE.get().trace is not None:
        raise refusal("it calls probe, which needs values")
    modules = Module, pytorch_types()[1]
    is_own = isinstance(model, modules) or is_pytorch(getattr(model, "__self__", None))
    function = model if is_own else getattr(model, "__wrapped__", model)
    owner = getattr(function, "__self__", function)
    if not isinstance(owner, modules):
        kind = model if isinstance(model, type) else type(model)
        name = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
        raise TypeError(
            f"probe: got {'the class' if kind is model else 'a'} {name}. Pass an nn.Module of "
            "nbtensor or PyTorch that you have made, or a method of one, and then its inputs."
        )
    if loss is not None and not callable(loss):
        raise TypeError(
            f"probe: loss is a {type(loss).__name__}. Pass a function of the output, as in "
            "loss=lambda out: nn.cross_entropy(out, y)."
        )
    names: tuple[str, ...] = ()
    if labels is not None:
        if "labels" in signature_of(function).parameters and not are_names(labels):
            keyword_inputs["labels"] = labels  # a model that computes its own loss
        elif isinstance(labels, Tensor | pytorch_types()[0]):
            raise TypeError(
                "probe: labels is a tensor, not a list of names. Pass those of the classes or "
                "tokens. For the right answers, pass loss=lambda out: nn.cross_entropy(out, y)."
            )
        else:
            names = label_names(labels, "probe")
    prober = prober_of(owner)
    inputs, keyword_inputs = prober.copies((inputs, keyword_inputs), owner)
    replace = _checked(owner, {} if replace is None else replace)
    experiment = Experiment(owner, function, inputs, keyword_inputs, loss, replace, names)
    with prober.unchanged(owner):
        return prober.run(experiment)


def prober_of(model: Any) -> Any:
    """The file that has `copies`, `unchanged`, `run`, `replacing` and `loss_of` for this model."""
    if isinstance(model, Module):
        return sys.modules[__name__]
    from nbtensor.pytorch.seeing import probing

    return probing


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    is_module = isinstance(function, Module) or is_pytorch(function)
    return inspect.signature(cast(Any, function).forward if is_module else function)


def copies(inputs: Any, model: Module) -> Any:
    """With a tensor of its own, that has no past, for each tensor and each array of numbers."""
    # As an operand, a float64 array would not have widened the model either.
    is_wide = any(x.dtype == np.float64 for x in model.parameters())

    def own(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.detach()
        if x.dtype.kind not in "biufc":
            return x
        return tensor(x, np.float32 if x.dtype == np.float64 and not is_wide else x.dtype)

    with pause():
        return map_tensors(own, inputs, arrays=True)


@contextmanager
def unchanged(model: Module) -> Iterator[None]:
    """Afterwards, put back the model's tensors and attributes, and the random state."""
    modules = model.modules()
    held = (value for module in modules for value in vars(module).values())
    containers = [value for value in held if isinstance(value, list | dict | set)]
    with restoring([*tensors_and_generators(model), *modules, *containers, *global_generators()]):
        yield


def _checked(model: Any, replace: Any) -> Replacements:
    if not isinstance(replace, Mapping):
        raise TypeError(
            f"probe: replace is a {type(replace).__name__}. Pass functions by path, as in "
            "replace={'fc1': lambda h: h * 0}."
        )
    for path, function in replace.items():
        try:
            model.get_submodule(path)
        except (AttributeError, TypeError):
            paths = [path for path, _ in model.named_modules()]
            raise ValueError(f"probe: in replace, {why_absent(model, path, paths)}") from None
        if not callable(function):
            raise TypeError(
                f"probe: replace[{path!r}] is a {type(function).__name__}. Pass a function of the "
                "layer's result; for a fixed one, lambda h: value."
            )
    return dict(replace)


def run(experiment: Experiment) -> Probe:
    model, listener = experiment.model, Listener(experiment.model, experiment.replace)
    inputs, keywords = copies((experiment.inputs, experiment.keywords), model)  # to write to
    token = SCOPE.set(None)
    try:
        with Switch(recording=True, training=False, keep=False, probe=None):
            with Switch(probe=listener):
                returned = experiment.function(*inputs, **keywords)
            output = map_tensors(listener.copy_of, returned)
            with Switch(rehearsal=lambda optimizer: None):  # so that nothing is compiled for it
                objective = loss_of(returned, experiment.loss)
    finally:
        SCOPE.reset(token)
    _add_handwritten_attention(listener, model)
    gradients = {} if objective is None else _gradients(objective, set(listener.nodes.values()))

    def gradient_of(x: Tensor) -> Tensor | None:
        node = listener.nodes.get(id(x))
        return None if node is None else gradients.get(node)

    number = None if objective is None else wrap(copied(objective._data))
    with pause():
        return assemble(experiment, listener.visits.values(), gradient_of, output, number, Tensor)


def assemble(
    experiment: Experiment,
    visits: Iterable[Visit],
    gradient_of: Callable[[Any], Any],
    output: Any,
    loss: Any,
    kind: type,
) -> Probe:
    """The result, from the calls of the layers. `kind` is the class of the tensors."""
    calls: dict[str, list[LayerProbe]] = {}
    for visit in (visit for visit in visits if visit.has_returned):
        value = visit.value
        grad = map_tensors(gradient_of, value, kind=kind) if tensors_in(value, kind) else None
        visit.attentions.sort(key=lambda found: found[0].number)
        attentions = tuple(_by_head(weights) for _, weights in visit.attentions)
        layer = LayerProbe(visit.path, visit.kind, value, grad, attentions)
        calls.setdefault(visit.path, []).append(layer)
    for path in experiment.replace:
        if path not in calls:
            why = why_absent(experiment.model, path, calls)
            raise ValueError(f"probe: nothing was replaced. {why}")
    layers = {
        path: with_fields(each[-1], _earlier=tuple(each[:-1])) for path, each in calls.items()
    }
    return Probe(experiment, layers, output, loss)


def replacing(experiment: Experiment) -> AbstractContextManager[None]:
    """For running the model again, with the same replacements."""
    return Switch(probe=Replacer(experiment.model, experiment.replace))


def loss_of(output: Any, loss: Callable[[Any], Any] | None) -> Tensor | None:
    """The number to differentiate. None if no `loss` is given and the output has no gradient."""
    if loss is None:
        return next((x.sum() for x in tensors_in(output) if x._storage.tracked), None)
    is_tensor = isinstance(value := unwrapped(loss(output)), Tensor)
    check_loss(value, is_tensor, is_tensor and value._storage.tracked)
    return value.sum() if value.shape else value


def check_loss(value: Any, is_tensor: bool, has_gradient: bool) -> None:
    if not is_tensor:
        raise TypeError(
            f"probe: loss returned a {type(value).__name__}. Return a tensor that is computed "
            "from the output, with no .item() or NumPy on the way."
        )
    if not has_gradient:
        raise GradientError(
            f"probe: loss returned a {value.dtype} tensor of shape {tuple(value.shape)} that has "
            "no gradient. Compute it from the output, as floats, with no argmax or detach()."
        )


def _add_handwritten_attention(listener: Listener, model: Module) -> None:
    known = {node for visit in listener.visits.values() for node, _ in visit.attentions}
    weights = {x._storage.node for x in model.parameters()}
    for product, softmax, values in handwritten(ancestry(listener.nodes.values()), known, weights):
        if (visit := visit_at(listener.visits, product.scope)) is not None:
            visit.attentions.append((softmax, wrap(values)))


def _by_head(weights: Any) -> Any:
    """As (batch, heads, queries, keys)."""
    *lead, queries, keys = (1, *weights.shape) if weights.ndim == 1 else weights.shape
    shape = lead[0] if lead else 1, math.prod(lead[1:]), queries, keys
    return weights.reshape(shape)


def _gradients(loss: Tensor, targets: set[Node]) -> dict[Node, Tensor]:
    """The pass goes no further than the targets, so the weights' gradients are never computed."""
    found = {}

    def keep(node: Node, g: Array) -> None:
        if node in targets:
            found[node] = wrap(copied(g))  # the pass may go on to overwrite it

    with pause(), np.errstate(all="ignore"):
        head = ones_like(loss)._data
        backpropagate(loss._node(), head, OnArrays(), targets=targets, free=True, visit=keep)
    return found
