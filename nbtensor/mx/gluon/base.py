"""`Block`: a module with Gluon's names, parameters and files."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import Device
from nbtensor.graph.scopes import SCOPE
from nbtensor.mx.arrays import array_kind
from nbtensor.mx.context import context_of
from nbtensor.mx.gluon import files
from nbtensor.mx.gluon.naming import NameScope, new_scope
from nbtensor.mx.gluon.parameter import Contexts, Parameter
from nbtensor.mx.gluon.parameter_dict import ParameterDict
from nbtensor.mx.gluon.values import require, to_arrays, to_tensors
from nbtensor.nn.module import Module


class HookHandle:
    """`detach()` removes the hook, as does the end of a `with` block."""

    def __init__(self, hooks: dict[int, Any], hook: Callable[..., Any]) -> None:
        self._hooks, self._key = hooks, id(hook)
        hooks[self._key] = hook

    def detach(self) -> None:
        self._hooks.pop(self._key, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()


class Block(Module):
    """The base of Gluon's layers and models. Assign blocks and parameters, and define `forward`.

    It is an `nn.Module` too: called on tensors, it returns tensors.

    Args:
        prefix: What its parameters' names begin with. By default its class and a number.
        params: The `params` of another block, to share that block's parameters.
    """

    def __init__(self, prefix: str | None = None, params: ParameterDict | None = None) -> None:
        self._scope = new_scope(self._alias(), prefix, params)
        self._prefix, self._params = self._scope.prefix, self._scope.params
        self._children: dict[str, Block] = {}
        self._reg_params: dict[str, Parameter] = {}
        self._forward_pre_hooks: dict[int, Callable[..., Any]] = {}
        self._forward_hooks: dict[int, Callable[..., Any]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if isinstance(old, Block | Parameter) and not isinstance(value, type(old)):
            raise TypeError(
                f"{type(self).__name__}.{name} is a {type(old).__name__}, and cannot become a "
                f"{type(value).__name__}. Use another name, or set_data for a parameter's values."
            )
        if isinstance(value, Block | Parameter) and "_children" not in vars(self):
            raise AttributeError(f"Call super().__init__() before assigning self.{name}.")
        if isinstance(value, Block):
            self.register_child(value, name)
        elif isinstance(value, Parameter):
            require(
                name not in self._reg_params,
                f"The parameter {name} cannot be replaced. To share one, pass params=.",
            )
            self._reg_params[name] = value
        object.__setattr__(self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Tensor):
            return to_tensors(self(*to_arrays(args, array_kind(), None), **kwargs))
        for hook in self._forward_pre_hooks.values():
            hook(self, args)
        caller = getattr(SCOPE.get(), "module", None)
        out = self._forward_in_scope(
            None if caller is None else caller._name_of(self), args, kwargs
        )
        for hook in self._forward_hooks.values():
            hook(self, args, out)
        return out

    def __repr__(self) -> str:
        lines = (f"  ({name}): {indented(child)}" for name, child in self._children.items())
        return "{}(\n{}\n)".format(type(self).__name__, "\n".join(lines))

    # Names

    def _alias(self) -> str:
        return type(self).__name__.lower()

    @property
    def prefix(self) -> str:
        return self._prefix

    @property
    def name(self) -> str:
        """The prefix, without its last underscore."""
        return self._prefix.removesuffix("_")

    def name_scope(self) -> NameScope:
        """A `with` block in which new blocks get this block's prefix before their own."""
        return self._scope

    # What it holds

    @property
    def params(self) -> ParameterDict:
        """Its own parameters, without those of its children."""
        return self._params

    def register_child(self, block: Block, name: str | None = None) -> None:
        """Make `block` a child. Assigning it to an attribute does that by itself."""
        if not isinstance(block, Block):
            raise TypeError(f"{block!r} is not a block. Pass nn.Dense(10), or nn.Lambda(function).")
        self._children[str(len(self._children)) if name is None else name] = block

    def _walk(self) -> Iterator[tuple[str, Block]]:
        """This block and all inside it, parents first, each with its path as a prefix."""
        waiting: list[tuple[str, Block, tuple[int, ...]]] = [("", self, ())]
        while waiting:
            path, block, above = waiting.pop()
            if id(block) not in above:
                yield path, block
                children = reversed(block._children.items())
                waiting += [(f"{path}{n}.", child, (*above, id(block))) for n, child in children]

    def collect_params(self, select: str | None = None) -> ParameterDict:
        """The parameters of this block and all inside it, by their full names.

        Args:
            select: A regular expression that the names must match, such as ".*weight".
        """
        found = ParameterDict(self._params.prefix)
        for _, block in self._walk():
            block._warn_of_hidden_blocks()
            found.update({n: p for n, p in block.params.items() if re.match(select or "", n)})
        return found

    def _warn_of_hidden_blocks(self) -> None:
        known = set(map(id, self._children.values()))
        for name, member in Module._members(self):
            if isinstance(member, Block) and id(member) not in known:
                warnings.warn(
                    f"{type(self).__name__}.{name} is a block in a plain list or dict, so it is "
                    "neither initialized nor trained. Use nn.Sequential, or register_child.",
                    stacklevel=3,
                )
                return

    def _saved_params(self) -> Mapping[str, Parameter]:
        """Its own parameters, by the names that they have in a file."""
        return self._reg_params

    def _collect_params_with_prefix(self) -> dict[str, Parameter]:
        return {
            path + n: p for path, block in self._walk() for n, p in block._saved_params().items()
        }

    def initialize(
        self,
        init: Any = None,
        ctx: Contexts = None,
        verbose: bool = False,
        force_reinit: bool = False,
    ) -> None:
        """Give every parameter its values: now, or at the first call if its shape is not known.

        Args:
            init: For those with no initializer of their own. By default `init.Uniform()`.
            ctx: A context, or several, to hold a copy each.
            verbose: Log each parameter.
            force_reinit: Replace values that are there already.
        """
        self.collect_params().initialize(init, ctx, verbose, force_reinit)

    def hybridize(self, active: bool = True, **kwargs: Any) -> None:
        """Compile the hybrid blocks inside this one, or stop that."""
        for child in self._children.values():
            child.hybridize(active, **kwargs)

    def cast(self, dtype: Any) -> None:
        """Convert every parameter to another dtype."""
        for child in self._children.values():
            child.cast(dtype)
        for param in self.params.values():
            param.cast(dtype)

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> HookHandle:
        """Have `hook(block, inputs)` called before each call."""
        return HookHandle(self._forward_pre_hooks, hook)

    def register_forward_hook(self, hook: Callable[..., Any]) -> HookHandle:
        """Have `hook(block, inputs, output)` called after each call."""
        return HookHandle(self._forward_hooks, hook)

    def summary(self, *inputs: Any) -> None:
        """Call the block, and print the output shape and parameter count of each layer."""
        from nbtensor.mx.gluon.summary import summary

        print(summary(self, inputs))

    # Files

    def save_parameters(self, filename: str, deduplicate: bool = False) -> None:
        """Write a `.params` file, whose names follow the structure, as in "0.weight".

        Args:
            filename: The file.
            deduplicate: Write a shared parameter under only one of its names.
        """
        params = self._collect_params_with_prefix()
        if deduplicate:
            params = {name: p for p, name in {p: name for name, p in params.items()}.items()}
        files.save(filename, params)

    def load_parameters(
        self,
        filename: str,
        ctx: Contexts = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """Read a `.params` file. If it does not fit, nothing changes.

        Args:
            filename: The file.
            ctx: Where to put parameters that are not initialized yet.
            allow_missing: Pass over parameters that the file lacks.
            ignore_extra: Pass over arrays that the block lacks.
            cast_dtype: Convert where the dtypes differ.
            dtype_source: Whose dtype wins then: "current" or "saved".
        """
        arrays, params = files.read(filename), self._collect_params_with_prefix()
        error: type[Exception] = ValueError
        if not any("." in name for name in arrays):  # as from `save_params` or `export`
            arrays = {files.plain_name(name): x for name, x in arrays.items()}
            full = dict(self.collect_params().items())
            short = {name.removeprefix(self._prefix): p for name, p in full.items()}
            params = max(params, short, full, key=lambda names: len(names.keys() & arrays.keys()))
            error = AssertionError
        files.match(params, arrays, str(filename), allow_missing, ignore_extra, error)
        files.fill(params, arrays, ctx, cast_dtype, dtype_source)

    def save_params(self, filename: str) -> None:
        """The older form of `save_parameters`, whose names are the full ones less the prefix."""
        self.collect_params().save(filename, strip_prefix=self.prefix)

    load_params = load_parameters

    # As a module of nbtensor

    @property
    def training(self) -> bool:
        """Whether it would run in training mode now, unless a subclass keeps a flag here."""
        return vars(self).get("training", super().training)

    @training.setter
    def training(self, value: Any) -> None:
        vars(self)["training"] = value

    def _own_params(self) -> dict[str, Parameter]:
        """Those that are attributes, and then those that are only in `params`."""
        named = set(self._reg_params.values())
        rest = {n: p for n, p in self._params.items() if p not in named}
        return self._reg_params | {n.removeprefix(self._params.prefix): p for n, p in rest.items()}

    def _members(self) -> Iterator[tuple[str, Module | Tensor]]:
        for name, param in self._own_params().items():
            if param._data:
                yield name, param._data[0]._tensor
        yield from self._children.items()

    @property
    def _buffer_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(n for n, param in self._own_params().items() if not param._differentiable)

    def _name_of(self, child: Module) -> str | None:
        for name, block in self._children.items():
            if block is child:
                return name
        return super()._name_of(child)

    def _by_path(self) -> dict[str, Parameter]:
        return {path + n: p for path, block in self._walk() for n, p in block._own_params().items()}

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the parameters, as tensors, by their paths: "0.weight"."""
        return {name: param._reduce()._tensor for name, param in self._by_path().items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Take the values of a `state_dict`, which also settles shapes that are not known yet."""
        params = self._by_path()
        files.match(params, state, "the state", not strict, not strict, ValueError)
        files.fill(params, state, None, True, "current")

    def zero_grad(self) -> None:
        """Set every gradient to zeros."""
        self.collect_params().zero_grad()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze every parameter (False), or let them all learn again."""
        self.collect_params().setattr("grad_req", "write" if requires_grad else "null")
        return self

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """`reset_ctx` for one of nbtensor's devices, and `cast`."""
        if not isinstance(device, Device | None):
            device, dtype = None, device
        if dtype is not None:
            self.cast(dtype)
        if device is not None:
            self.collect_params().reset_ctx(context_of(device))
        return self


class Described(Block):
    """A block whose text is its settings, on one line."""

    def _spelled_out(self) -> str:
        """The settings as Gluon prints them. A card shows `extra_repr`, which may be shorter."""
        return self.extra_repr()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._spelled_out()})"


def mapping(inputs: int, outputs: int) -> str:
    """The sizes of a layer, as Gluon prints them."""
    return f"{inputs or None} -> {outputs}"


def indented(block: Block) -> str:
    """A block's text, for a place inside another's."""
    return repr(block).replace("\n", "\n  ")
