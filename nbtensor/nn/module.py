"""Modules hold parameters and other modules, and say what to compute with them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from inspect import signature
from reprlib import recursive_repr
from typing import Any, Self

import numpy as np

from nbtensor import hooks
from nbtensor.arrays.creation import asarray, tensor
from nbtensor.core import gradients
from nbtensor.core.modes import MODE, pause, train_mode
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import Device, as_device
from nbtensor.graph.dtypes import as_dtype
from nbtensor.graph.errors import DTypeError, FailedModule, ShapeError, refusal
from nbtensor.graph.scopes import SCOPE, CallPath, Scope
from nbtensor.nn.forward_hooks import ForwardHook, RemovableHandle
from nbtensor.nn.parameter import Parameter, constructs_outside_graph


class Module:
    """The base of all layers and models. Assign parameters and modules, and define `forward`.

    They are found in attributes, and in lists, tuples and dicts that are attributes.
    """

    _pinned: bool | None = None
    _forward_hooks: tuple[ForwardHook, ...] = ()
    _is_container = False  # others may call the modules in it directly
    _buffer_names: tuple[str, ...] = ()
    _unsaved_names: tuple[str, ...] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = constructs_outside_graph(cls.__init__)  # type: ignore[method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the module computes. Define this, and call the module itself: `model(x)`."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x).")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward_in_scope(None, args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        replaces = isinstance(vars(self).get(name), Parameter)
        if replaces and not isinstance(value, Parameter | None):
            raise TypeError(
                f"{type(self).__name__}.{name} is a parameter, and a {type(value).__name__} in its "
                f"place would be neither trained nor saved. Write .{name}[...] = values, assign "
                f"an nn.Parameter, or del .{name} first."
            )
        super().__setattr__(name, value)

    def _forward_in_scope(
        self, name: str | None, args: Any, kwargs: Any, calls: CallPath | None = None
    ) -> Any:
        """`forward`, in a scope that bears this module's name. Its caller may know `name`."""
        kind, outer = type(self).__name__, SCOPE.get()
        holder = None if outer is None or outer.module is None else outer
        if holder is not None:
            if name is None:
                name = holder.module._name_of(self)
            if name is None or holder.is_stray:
                holder, name = self._place_among(holder, name)
        is_stray = outer is not None and holder is None and outer.module is not None
        scope = Scope(name or kind, outer, kind, self, calls, holder, is_stray)
        token = SCOPE.set(scope)
        try:
            if (mode := MODE.get()).probe is not None:
                scope.calls = None
                return mode.probe.call(scope, args, kwargs)
            if self._forward_hooks:
                scope.calls = None  # a hook is the user's code
                return self._forward_with_hooks(args, kwargs)
            if self._pinned is None and mode.trace is None:
                if len(args) == 1 and not kwargs:  # Python calls quicker with nothing to unpack
                    return self.forward(args[0])
                return self.forward(*args, **kwargs)
            return self._forward_in_mode(args, kwargs)
        except Exception as error:
            FailedModule.note(error, self, args, scope)
            raise
        finally:
            scope.module = None  # the graph keeps the scope, but should not keep the module
            SCOPE.reset(token)

    def _place_among(self, caller: Scope, name: str | None) -> tuple[Scope | None, str | None]:
        """The running part of the model that holds this module, and its name there.

        The caller does not hold it, or is itself no part of the model, like `self.layers[1:]`.
        """
        scope = caller.parent
        while scope is not None:
            is_part = scope.kind and scope.module is not None and not scope.is_stray
            if is_part and (found := scope.module._name_of(self)) is not None:
                return scope, found
            scope = scope.parent
        return None, name

    def _forward_in_mode(self, args: Any, kwargs: Any) -> Any:
        if (trace := MODE.get().trace) is not None and trace.defines_graph:
            with train_mode(self._mode()):
                return trace.call(self, lambda: self.forward(*args, **kwargs))
        if self._pinned is None:
            return self.forward(*args, **kwargs)
        with train_mode(self._mode()):
            return self.forward(*args, **kwargs)

    # Hooks

    def _forward_with_hooks(self, args: Any, kwargs: Any) -> Any:
        for hook in self._forward_hooks:
            if hook.is_pre:
                args, kwargs = hook.before(self, args, kwargs)
        out = self._forward_in_mode(args, kwargs)
        for hook in self._forward_hooks:
            if not hook.is_pre:
                out = hook.after(self, args, kwargs, out)
        return out

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Have `hook(module, args)` called before each call. It may return other arguments.

        Args:
            hook: It is called until the handle's `remove()`, or the end of `with handle:`.
            prepend: Call it before the hooks that are there already.
            with_kwargs: Call `hook(module, args, kwargs)`, which may return `(args, kwargs)`.
        """
        entry = ForwardHook(hook, is_pre=True, with_kwargs=with_kwargs)
        return RemovableHandle(self, entry, prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Have `hook(module, args, output)` called after each call. It may return another output.

        Args:
            hook: It is called until the handle's `remove()`, or the end of `with handle:`.
            prepend: Call it before the hooks that are there already.
            with_kwargs: Call `hook(module, args, kwargs, output)`.
        """
        entry = ForwardHook(hook, is_pre=False, with_kwargs=with_kwargs)
        return RemovableHandle(self, entry, prepend)

    # Training mode

    @property
    def training(self) -> bool:
        """Whether this module would run in training mode now."""
        return self._mode()

    def _mode(self) -> bool:  # a Gluon block may use the name `training` for a flag of its own
        mode = MODE.get()
        if self._pinned is None or (self._pinned and mode.evaluating):
            return mode.training
        return self._pinned

    def train(self, mode: bool | None = True) -> Self:
        """Pin this module and all inside it to training mode, or out of it. None unpins them."""
        for module in self.modules():
            module._pinned = None if mode is None else bool(mode)
        return self

    def eval(self) -> Self:
        """Pin this module and all inside it out of training mode, even inside `record()`."""
        return self.train(False)

    # What it holds

    def _members(self) -> Iterator[tuple[str, Module | Tensor]]:
        """The modules and tensors directly inside this one, by name."""
        for name, value in vars(self).items():
            yield from _named(name, value)

    def _name_of(self, child: Module) -> str | None:
        """The path from this module to `child`, such as `blocks.1`."""
        for name, value in vars(self).items():
            if value is child:
                return name
        for name, value in vars(self).items():
            if isinstance(value, Module):  # such as a ModuleList, which is never called itself
                for key, item in vars(value).items():
                    if item is child:
                        return f"{name}.{key}"
        found = next((name for name, member in self._members() if member is child), None)
        if found:
            return found
        # A layer with nothing in it may be new, as in `nn.ReLU()(x)`, and not worth a full search.
        is_bare = next(child._members(), None) is None
        return next((path for path, x in self._descendants(is_bare)[1:] if x is child), None)

    def named_children(self) -> list[tuple[str, Module]]:
        """The modules directly inside this one."""
        return [(name, member) for name, member in self._members() if isinstance(member, Module)]

    def children(self) -> list[Module]:
        """The modules directly inside this one."""
        return [child for _, child in self.named_children()]

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, named "", and all inside it, each once."""
        return self._descendants(only_containers=False)

    def _descendants(self, only_containers: bool) -> list[tuple[str, Module]]:
        found: dict[int, tuple[str, Module]] = {}
        waiting: list[tuple[str, Module]] = [("", self)]
        while waiting:
            path, module = waiting.pop()
            if id(module) not in found:
                found[id(module)] = (path, module)
                if not only_containers or module._is_container or module is self:
                    waiting += [(_join(path, n), m) for n, m in reversed(module.named_children())]
        return list(found.values())

    def get_submodule(self, target: str) -> Module:
        """The module at a path such as "layer2.0.conv1", which is its prefix in `state_dict`."""
        if not isinstance(target, str):
            raise TypeError(f"get_submodule: got {target!r}. Pass a path as text, such as '0'.")
        module, rest = self, target
        while rest:
            # A name has dots of its own if the module lies in a plain list or dict.
            for name, child in module.named_children():
                if rest == name or (rest.startswith(f"{name}.") and rest != f"{name}."):
                    module, rest = child, rest[len(name) + 1 :]
                    break
            else:
                paths = [path for path, _ in self.named_modules()]
                raise AttributeError(
                    f"{type(self).__name__} has no layer {target!r}. {suggest_paths(target, paths)}"
                )
        return module

    def modules(self) -> list[Module]:
        """This module and all inside it, each once."""
        return [module for _, module in self.named_modules()]

    def _named_tensors(self, *, unsaved: bool = False) -> dict[str, Tensor]:
        """The parameters and buffers, under every name that leads to them."""
        found: dict[str, Tensor] = {}
        waiting: list[tuple[str, Module, tuple[int, ...]]] = [("", self, ())]
        while waiting:
            path, module, above = waiting.pop()
            if id(module) in above:  # a module may point back at one that holds it
                continue
            for name, member in module._members():
                held = isinstance(member, Parameter) or name in module._buffer_names
                wanted = unsaved or name not in module._unsaved_names
                if held and wanted and isinstance(member, Tensor):
                    found[_join(path, name)] = member
            children = reversed(module.named_children())
            waiting += [(_join(path, n), child, (*above, id(module))) for n, child in children]
        return found

    def _each_tensor_once(self) -> list[tuple[str, Tensor]]:
        first: dict[int, tuple[str, Tensor]] = {}
        for name, member in self._named_tensors(unsaved=True).items():
            first.setdefault(id(member), (name, member))
        return list(first.values())

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Every parameter with its dotted name. One that is shared is listed once."""
        return [(name, x) for name, x in self._each_tensor_once() if isinstance(x, Parameter)]

    def parameters(self) -> list[Parameter]:
        """Every parameter, once."""
        return [parameter for _, parameter in self.named_parameters()]

    def register_buffer(self, name: str, value: Any, persistent: bool = True) -> None:
        """Keep a copy of `value` in the attribute `name`, as state that is not learned.

        It moves with `to`, and is in `state_dict` if it is `persistent`.
        """
        with pause():
            setattr(self, name, None if value is None else tensor(value))
        self._buffer_names = (*(n for n in self._buffer_names if n != name), name)
        others = tuple(n for n in self._unsaved_names if n != name)
        self._unsaved_names = others if persistent else (*others, name)

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        """Every buffer with its dotted name."""
        return [(name, x) for name, x in self._each_tensor_once() if not isinstance(x, Parameter)]

    def buffers(self) -> list[Tensor]:
        """Every buffer, once."""
        return [buffer for _, buffer in self.named_buffers()]

    # Changing what it holds

    def apply(self, function: Callable[[Module], object]) -> Self:
        """Call `function` on each module inside this one, children first, and on this one."""
        done: set[int] = set()

        def visit(module: Module) -> None:
            if id(module) not in done:
                done.add(id(module))
                for child in module.children():
                    visit(child)
                function(module)

        visit(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze every parameter (False), or let them all learn again."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move parameters and buffers to a device, or convert the floats among them, or both.

        They stay the same objects, so an optimiser that holds them carries on. Gradients follow.
        """
        if dtype is None and not isinstance(device, Device | None):
            if isinstance(device, str) and not device.startswith("float"):
                as_device(device)  # type: ignore[arg-type]
            device, dtype = None, device
        if dtype is not None and as_dtype(dtype).kind != "f":
            raise DTypeError(f"A module's weights are floats, not {as_dtype(dtype)}.")
        if MODE.get().trace:
            raise refusal("it moves or converts a module")
        with pause():
            moves = [
                (old, asarray(old, dtype if old.dtype.kind == "f" else None, device=device))
                for _, old in self._each_tensor_once()
            ]
        for old, new in moves:
            if new is not old:
                before = old._storage
                old._storage, old._step, old._data = new._storage, None, new._data
                if before.attached:
                    old.attach_grad()
                    if before.grad is not None:
                        old._storage.grad = before.grad.detach().astype(old.dtype).to(old.device)
                old._storage.fresh = before.fresh
        return self

    def zero_grad(self) -> None:
        """Set every parameter's `.grad` to None. Backward passes then add up, until a step."""
        gradients.clear(self.parameters())

    # Saving

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the parameters and buffers, by name."""
        return {name: member.detach() for name, member in self._named_tensors().items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Overwrite parameters and buffers with `state`. If any does not fit, nothing changes.

        With `strict=False`, names that only one side has are passed over, unless none matches.
        """
        own = self._named_tensors()
        values = {
            name: asarray(state[name], own[name].dtype, device=own[name].device)
            for name in own
            if name in state
        }
        strict = strict or bool(own and state and not values)
        faults = [f"{name} is missing" for name in own if strict and name not in state]
        faults += [f"{name} is not in the model" for name in state if strict and name not in own]
        faults += [
            f"{name} has shape {value.shape} but the model's has {own[name].shape}"
            for name, value in values.items()
            if value.shape != own[name].shape
        ]
        first: dict[int, str] = {}
        for name, value in values.items() if not faults else ():
            other = first.setdefault(id(own[name]), name)
            if other != name and not np.array_equal(value.numpy(), values[other].numpy(), True):
                faults.append(f"{other} and {name} differ, but are one tensor in the model")
        if faults:
            raise ShapeError(
                f"load_state_dict: {'; '.join(faults)}. Nothing was loaded. Build the model as it "
                "was when the state was saved."
            )
        with pause():
            for name, value in values.items():
                own[name][...] = value

    # Showing

    def extra_repr(self) -> str:
        """The settings to print between this module's brackets."""
        return ""

    @recursive_repr()
    def __repr__(self) -> str:
        lines = [
            f"  ({name}): {child!r}".replace("\n", "\n  ") for name, child in self.named_children()
        ]
        inside = "\n".join([self.extra_repr(), *lines, ""]) if lines else self.extra_repr()
        return f"{type(self).__name__}({inside})"

    def _repr_mimebundle_(self, **_: object) -> Any:
        return hooks.find("module_tree")(self)


class Configured(Module):
    """A module that prints the settings in which it differs from its constructor's defaults."""

    def extra_repr(self) -> str:
        shown = []
        for name, parameter in signature(type(self)).parameters.items():
            value = vars(self).get(name, parameter.default)
            if name == "bias" and not isinstance(value, bool):
                value = value is not None  # the attribute is the bias itself
            if isinstance(value, Tensor | Module) or value is parameter.empty:
                continue
            if type(value) is tuple and len(set(value)) == 1:
                value = value if name.endswith("shape") and len(value) > 1 else value[0]
            text = getattr(value, "__name__", None) or repr(value)
            if parameter.default is parameter.empty:
                shown.append(text)
            elif value != parameter.default:
                shown.append(f"{name}={text}")
        return ", ".join(shown)


def suggest_paths(wrong: object, paths: Iterable[str]) -> str:
    """A sentence with the paths that may have been meant."""
    known = [path for path in paths if path]
    ending = [path for path in known if path.endswith(f".{wrong}")]
    if close := ending[:3] or get_close_matches(str(wrong), known):
        return f"Did you mean {' or '.join(map(repr, close))}?"
    listed = ", ".join(map(repr, known[:8])) + (", ..." if len(known) > 8 else "")
    return f"The layers are {listed}." if known else "It has no layers inside it."


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _named(name: str, value: Any) -> Iterator[tuple[str, Module | Tensor]]:
    if isinstance(value, Module | Tensor):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named(f"{name}.{key}", item)
