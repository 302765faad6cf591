"""A module of ours that has the layers and weights of PyTorch's, and runs its translation.

An exported graph holds for one set of shapes and one mode, so there is a translation for each.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from nbtensor.capture.guards.snapshot import Snapshot
from nbtensor.compiler.cache import LRU
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU, Device
from nbtensor.graph.dtypes import DType
from nbtensor.graph.errors import CompileError, refusal
from nbtensor.graph.sizes import evaluate, symbols_in
from nbtensor.nn.graph_module import Builder, GraphModule, Step
from nbtensor.nn.inputs import as_tensor_like
from nbtensor.pytorch.translation import free_sizes, memory
from nbtensor.pytorch.translation.exporting import export, python_state, tensor_state, unobserved
from nbtensor.pytorch.translation.layouts import Layout, flattened
from nbtensor.pytorch.translation.steps import Translator

_MOST_KEPT = 64  # translations
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict)

Modes = tuple[bool, ...] | None  # whether each layer trains; None leaves them as they are


class Call(NamedTuple):
    """All that a translation holds for."""

    layout: Layout  # of (args, kwargs)
    specs: tuple[tuple[tuple[Any, ...], DType], ...]
    modes: Modes
    device: Device
    gradients: tuple[bool, ...]  # whether each tensor needs one. Only then is a custom one seen.


class Translation(NamedTuple):
    """If there is a `fault` or an op is `missing`, it cannot run."""

    fault: str | None = None
    missing: tuple[str, ...] = ()
    layout: Layout | None = None  # of the result, if the code could be exported
    specs: tuple[tuple[tuple[Any, ...], DType], ...] = ()
    steps: Sequence[Step] = ()
    inputs: Sequence[Hashable] = ()
    outputs: Sequence[Hashable] = ()


def reason_for(*translations: Translation) -> str | None:
    """Why these cannot all run."""
    reasons = list(dict.fromkeys(one.fault for one in translations if one.fault))
    if missing := list(dict.fromkeys(name for one in translations for name in one.missing)):
        reasons.append(f"there is no rule for its use of {', '.join(missing)}")
    return ", and ".join(reasons) or None


class Source:
    """A function or a module of PyTorch's, and its translations so far.

    Args:
        is_fixed: Refuse to translate it again once it has other layers or weights.

    Attributes:
        version: Counts the times that those were forgotten, as the function had changed.
        has_failed: For its users to note that it is not worth translating again.
    """

    def __init__(self, function: Callable[..., Any], is_fixed: bool = False) -> None:
        self.function, self.version, self.has_failed = function, 0, False
        self._known = LRU[Translation](_MOST_KEPT)
        self._state: list[Snapshot] = []
        self._read: dict[tuple[int, bool], tuple[Any, object]] = {}  # tensors, with their state
        self._first_outline = self._outline() if is_fixed else None

    def _fixed_settings(self) -> dict[str, object]:
        """Compiled code watches this, in place of PyTorch's objects."""
        return {"version": self.version}

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # a copy of the module brings its own weights

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.function, self._first_outline is not None)

    def layers(self) -> dict[str, Any]:
        if not isinstance(self.function, torch.nn.Module):
            return {}
        return dict(self.function.named_modules(remove_duplicate=False))

    def weights(self) -> dict[str, Any]:
        """The parameters and buffers, in the order of `state_dict`."""
        return {
            f"{path}.{name}".lstrip("."): tensor
            for path, layer in self.layers().items()
            for name, tensor in (layer._parameters | layer._buffers).items()
            if tensor is not None
        }

    def _outline(self) -> tuple[object, ...]:
        kinds = [(path, type(layer)) for path, layer in self.layers().items()]
        return kinds, [(path, x.shape, x.dtype) for path, x in self.weights().items()]

    def refresh(self) -> None:
        """Forget the translations if a Python value or a tensor that they depend on has changed."""
        is_stale = any(tensor_state(x, key[1]) != old for key, (x, old) in self._read.items())
        if is_stale or (self._state and not self._state[0].holds()):
            self._known.clear()
            self._read.clear()
            self._state.clear()
            self.version += 1

    def translation(self, call: Call) -> Translation:
        if symbols_in([shape for shape, _ in call.specs]):
            return self._for_free_sizes(call)
        return self._known.get(call) or self._known.put(call, self._translated(call))

    @contextmanager
    def in_modes(self, modes: Modes) -> Iterator[None]:
        layers = [] if modes is None else list(self.layers().values())
        before = [layer.training for layer in layers]
        try:
            _set_modes(layers, modes or ())
            yield
        finally:
            _set_modes(layers, before)

    def _for_free_sizes(self, call: Call) -> Translation:
        shapes = [shape for shape, _ in call.specs]
        with suppress(ValueError):
            sizes = free_sizes.trial_sizes(shapes)
            trials = [self.translation(call._replace(specs=evaluate(call.specs, x))) for x in sizes]
            if reason_for(*trials):
                return Translation(reason_for(*trials))
            steps = free_sizes.generalised([trial.steps for trial in trials], sizes)
            return trials[0]._replace(steps=steps)
        return Translation("it computes with a size that is not fixed")

    def _translated(self, call: Call) -> Translation:
        with unobserved(), Switch(trace=None, recording=False, keep=False, probe=None):
            if self._first_outline not in (None, self._outline()):
                return Translation("the model has been changed since from_torch was called")
            is_stale = bool(self._state) and not self._state[0].holds()
            try:
                with self.in_modes(call.modes):
                    return self._exported(call)
            except CompileError as error:
                return Translation(str(error))
            finally:
                if not is_stale:  # export puts equal containers in the place of some
                    self._state[:] = [python_state(self.function, "model")]

    def _note(self, tensors: Iterable[Any], *, with_values: bool = False) -> None:
        for x in tensors:
            self._read.setdefault((id(x), with_values), (x, tensor_state(x, with_values)))

    def _exported(self, call: Call) -> Translation:
        weights = self.weights()
        paths = {id(tensor): path for path, tensor in weights.items()}
        is_there = call.device is not CPU and all(x.is_cuda for x in weights.values())
        place = f"cuda:{call.device.index}" if is_there else "cpu"
        examples = [
            torch.zeros(shape, dtype=memory.THEIR_DTYPES[dtype], device=place, requires_grad=wanted)
            for (shape, dtype), wanted in zip(call.specs, call.gradients, strict=True)
        ]
        with torch.enable_grad():  # the code may write to its inputs, so they cannot be leaves
            examples = [x.clone() if x.requires_grad else x for x in examples]
        self._note(weights.values())
        graph, inputs, held, layout, built_in = export(self.function, call.layout, examples)
        self._note(held.values())
        self._note(built_in, with_values=True)
        found = Translator(graph, list(held), call.device)
        values = [node.meta["val"] for node in found.outputs]
        specs = tuple((tuple(x.shape), memory.OUR_DTYPES.get(x.dtype)) for x in values)
        if not found.is_whole:
            is_fixed = all(type(n) is int for shape, _ in specs for n in shape)
            fault = None if found.missing else "it has sizes that depend on its values"
            known: Any = (layout, specs) if is_fixed and all(d for _, d in specs) else ()
            return Translation(fault, tuple(found.missing), *known)

        numbers = {node: n for n, node in enumerate((*held, *inputs, *(s[2] for s in found.steps)))}
        steps: dict[Hashable, Step] = {}

        def key(node: Any, layer: str) -> Hashable:
            """A layer finds a weight itself only if it holds it. Any other is handed to it."""
            if node not in held:
                return numbers[node]
            tensor = held[node]
            if id(tensor) not in paths:
                first[numbers[node]] = Step(_Held(tensor, call.device), (), numbers[node])
                return numbers[node]
            homes = (path for path, x in weights.items() if x is tensor and path.startswith(layer))
            if (home := next(homes, None)) is not None:
                return home
            first[numbers[node]] = Step(_itself, (paths[id(tensor)],), numbers[node])
            return numbers[node]

        first: dict[Hashable, Step] = {}
        for function, operands, node, scope in found.steps:
            layer = "".join(f"{name}." for name in scope.path) if scope else ""
            keys = tuple(key(operand, layer) for operand in operands)
            steps[node] = Step(function, keys, numbers[node], scope)
        outputs = [key(node, "") for node in found.outputs]
        ends = [numbers[node] for node in inputs], outputs
        return Translation(None, (), layout, specs, [*first.values(), *steps.values()], *ends)  # type: ignore[arg-type]


class _Held:
    """A step that gives a tensor which the code reads, although it is none of its own weights."""

    def __init__(self, tensor: Any, device: Device) -> None:
        is_weight = tensor.requires_grad or memory.has_mirror(tensor)
        self._tensor = memory.mirror(tensor) if is_weight else memory.ours(tensor).to(device)

    def __call__(self) -> Tensor:
        return self._tensor


def _itself(x: Tensor) -> Tensor:
    return x


def _set_modes(layers: Sequence[Any], modes: Sequence[bool]) -> None:
    if layers and layers[0].training != modes[0]:
        layers[0].train(modes[0])  # a layer may do more there than set its flag
    for layer, mode in zip(layers, modes, strict=False):
        layer.training = mode


class _Programs:
    """Each translation, as a program for the layers of one module."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._built: dict[int, tuple[Translation, Any]] = {}

    def _fixed_settings(self) -> dict[str, object]:
        return {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Programs, (self.builder,)

    def program_for(self, translation: Translation) -> Any:
        if id(translation) not in self._built:
            if len(self._built) > _MOST_KEPT:
                self._built.clear()
            ends = list(translation.inputs), list(translation.outputs)
            program = self.builder.another(translation.steps, *ends)
            self._built[id(translation)] = translation, program
        return self._built[id(translation)][1]


class TorchModule(GraphModule):
    """It has copies of `source`'s weights or, if it `shares`, their very memory."""

    def __init__(self, source: Source, *, shares: bool) -> None:
        own = memory.mirror if shares else memory.copied
        tensors = {x: own(x, path) for path, x in source.weights().items()}
        weights = {path: tensors[x] for path, x in source.weights().items()}
        layers = source.layers()
        builder = Builder(self, (), weights, {})
        builder.add_layers({path: type(x).__name__ for path, x in layers.items() if path})
        self._source, self._cache = source, _Programs(builder)
        for path, layer in layers.items():
            own = builder.layer_at(path)
            own._is_container = isinstance(layer, _CONTAINERS)
            own._unsaved_names = tuple(sorted(layer._non_persistent_buffers_set))
        self._paths = tuple(layers)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors, call = self._call(args, kwargs)
        return self._translated(tensors, self._source.translation(call))

    def _translated(self, tensors: Sequence[Tensor], translation: Translation) -> Any:
        if reason := reason_for(translation):
            raise refusal(f"PyTorch's code cannot be translated, as {reason}")
        assert translation.layout is not None
        results = self._cache.program_for(translation).run(self, tensors, {})
        return translation.layout.filled(results, for_pytorch=False)

    def _call(self, args: Any, kwargs: Any) -> tuple[list[Tensor], Call]:
        arrays: Any = Tensor | np.ndarray | torch.Tensor
        given, layout = flattened((args, kwargs), arrays, strict=True)
        like = self._cache.builder.weights()[:1]
        given = [memory.ours(x) if isinstance(x, torch.Tensor) else x for x in given]
        tensors = [as_tensor_like(x, *like) for x in given]
        specs = tuple((x.shape, x.dtype) for x in tensors)
        device = next((x.device for x in (*like, *tensors)), CPU)
        gradients = tuple(x.requires_grad for x in tensors)
        return tensors, Call(layout, specs, self._modes(), device, gradients)

    def _modes(self) -> Modes:
        return tuple(self._cache.builder.layer_at(path)._mode() for path in self._paths)


def translated(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TorchModule:
    """For `from_torch`."""
    # A copy of the model would not do, as a lambda in it would still call the original's layers.
    module = TorchModule(source := Source(model, is_fixed=True), shares=False)
    builder = module._cache.builder
    for path, layer in source.layers().items():
        builder.layer_at(path)._pinned = None if layer.training else False
    with Switch(training=True):
        found = source.translation(module._call(args, kwargs)[1])
    if reason := reason_for(found):
        raise CompileError(
            f"from_torch cannot translate the model, as {reason}. nbt.fit trains it all the same, "
            "with PyTorch's kernels."
        )
    builder.another(found.steps, list(found.inputs), list(found.outputs), is_default=True)
    return module
