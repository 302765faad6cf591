"""Blocks: modules with Gluon's names, parameters and files. A `HybridBlock` can be compiled."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from importlib import import_module
from typing import Any, Self

from nbtensor.core.modes import MODE
from nbtensor.core.nests import leaves_of, map_leaves
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import Device
from nbtensor.io.files import PathLike
from nbtensor.mx import nd
from nbtensor.mx.arrays import BaseArray, array_kind
from nbtensor.mx.base import require
from nbtensor.mx.context import Context, context_of, current_context
from nbtensor.mx.gluon.parameter import (
    Contexts,
    Parameter,
    ParameterDict,
    check_names,
    load_values,
    plain_name,
    read_file,
    save_file,
)
from nbtensor.mx.lifting import Traced, to_arrays, to_tensors
from nbtensor.nn.forward_hooks import ForwardHook, RemovableHandle
from nbtensor.nn.module import Module

__all__ = ["Block", "HybridBlock"]

# Prefixes: `dense0_`, or `model0_dense0_` for a block that is made in its parent's name scope

_OPEN: ContextVar[tuple[NameScope, ...]] = ContextVar("nbtensor.mx.names", default=())


class NameScope:
    """What a block passes on to those that are made inside its `with block.name_scope()`."""

    def __init__(self, prefix: str, params: ParameterDict, is_transparent: bool = False) -> None:
        self.prefix, self.params, self._is_transparent = prefix, params, is_transparent
        self._made: Counter[str] = Counter()

    def __enter__(self) -> Self:
        _OPEN.set((*_OPEN.get(), _innermost() if self._is_transparent else self))
        return self

    def __exit__(self, *_: object) -> None:
        _OPEN.set(_OPEN.get()[:-1])

    def _fixed_settings(self) -> dict[str, object]:
        """Names mean nothing to compiled code."""
        return {}


_TOP = NameScope("", ParameterDict())


def _innermost() -> NameScope:
    return (_OPEN.get() or (_TOP,))[-1]


def new_scope(kind: str, prefix: str | None, shared: ParameterDict | None) -> NameScope:
    """The scope of a block that is being made now. Without a prefix, its kind is numbered."""
    outer = _innermost()
    if prefix is None:
        prefix = f"{kind}{outer._made[kind]}_"
        outer._made[kind] += 1
    if shared is None:
        params = ParameterDict(outer.params.prefix + prefix, outer.params._shared)
    elif isinstance(shared, ParameterDict):
        params = ParameterDict(shared.prefix, shared)
    else:
        raise TypeError(f"params= is a {type(shared).__name__}. Pass another block's .params.")
    return NameScope(outer.prefix + prefix, params, is_transparent=not prefix)


class HookHandle(RemovableHandle):
    """`detach()` removes the hook, as does the end of a `with` block."""

    def __init__(self, block: Block, function: Callable[..., Any], is_pre: bool) -> None:
        # In Gluon, a function that is registered twice is called once.
        same = (h for h in block._forward_hooks if h.function is function and h.is_pre == is_pre)
        super().__init__(block, next(same, ForwardHook(function, is_pre=is_pre, observer=True)))

    def detach(self) -> None:
        self.remove()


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
        return self._forward_in_scope(None, args, kwargs)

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

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> HookHandle:  # type: ignore[override]
        """Have `hook(block, inputs)` called before each call."""
        return HookHandle(self, hook, is_pre=True)

    def register_forward_hook(self, hook: Callable[..., Any]) -> HookHandle:  # type: ignore[override]
        """Have `hook(block, inputs, output)` called after each call."""
        return HookHandle(self, hook, is_pre=False)

    def summary(self, *inputs: Any) -> None:
        """Call the block, and print the output shape and parameter count of each layer."""
        print(_summary(self, inputs))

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
        save_file(filename, params)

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
        arrays, params = read_file(filename), self._collect_params_with_prefix()
        error: type[Exception] = ValueError
        if not any("." in name for name in arrays):  # as from `save_params` or `export`
            arrays = {plain_name(name): x for name, x in arrays.items()}
            full = dict(self.collect_params().items())
            short = {name.removeprefix(self._prefix): p for name, p in full.items()}
            params = max(params, short, full, key=lambda names: len(names.keys() & arrays.keys()))
            error = AssertionError
        check_names(params, arrays, str(filename), allow_missing, ignore_extra, error)
        load_values(params, arrays, ctx, cast_dtype, dtype_source)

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
        check_names(params, state, "the state", not strict, not strict, ValueError)
        load_values(params, state, None, True, "current")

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


def __getattr__(name: str) -> Any:
    if name == "SymbolBlock":  # MXNet keeps it here, and it builds on this file
        return import_module("nbtensor.mx.gluon.symbol_block").SymbolBlock
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class HybridBlock(Block):
    """A block that can be compiled. Define `hybrid_forward(self, F, x, ...)`.

    `F` is `nd`, with `F.np` and `F.npx`, except during `export`. Each parameter that is an
    attribute arrives as a keyword argument.
    """

    def __init__(self, prefix: str | None = None, params: ParameterDict | None = None) -> None:
        super().__init__(prefix, params)
        self._active = False
        self._programs = _Programs()

    def hybrid_forward(self, F: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define hybrid_forward(self, F, x).")

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        first = x if isinstance(x, BaseArray) else self._first_array((x, *args))
        if isinstance(first, Traced):
            weights = {name: first.variable_for(param) for name, param in self._reg_params.items()}
            return self.hybrid_forward(first.F, x, *args, **kwargs, **weights)
        ctx = first._ctx
        if self._active and not kwargs:
            if self._programs.first_call is None:
                layout = map_leaves(lambda x: ... if isinstance(x, BaseArray) else x, (x, *args))
                self._programs.first_call = layout, first._numpy_like
            if ctx.device_type != "gpu" and MODE.get().plain:
                return self._programs.run(self, first, (x, *args))
        return self._run(ctx, x, *args, **kwargs)

    def _first_array(self, args: tuple[Any, ...]) -> Any:
        for leaf in leaves_of(args):
            if isinstance(leaf, BaseArray | Traced):
                return leaf
        raise ValueError(
            f"{type(self).__name__} takes MXNet arrays, but got a {type(args[0]).__name__}. Make "
            "one with nd.array(data)."
        )

    def _run(self, ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
        if ctx is not current_context() and ctx._of_results is ctx:
            with ctx:
                return self._run(ctx, *args, **kwargs)
        for name, param in self._reg_params.items():
            if param._deferred_init is not None:
                self._finish_init(args)
            kwargs[name] = param.data(ctx)
        return self.hybrid_forward(nd, *args, **kwargs)

    def _finish_init(self, args: tuple[Any, ...]) -> None:
        params = [*self._reg_params.values(), *self.params.values()]
        if not all(param._has_shape() for param in params):
            self.infer_shape(*args)
        for param in params:
            param._finish_deferred_init()

    def infer_shape(self, *args: Any) -> None:
        """Work out the unknown sizes of its parameters from these inputs.

        By default it watches which operators `hybrid_forward` gives them to. Where that is not
        enough, override it to set `self.weight.shape`.
        """
        from nbtensor.mx.gluon.shape_inference import infer_shapes

        infer_shapes(self, self._first_array(args)._ctx, args)

    def register_child(self, block: Block, name: str | None = None) -> None:
        if not isinstance(block, HybridBlock):
            raise ValueError(
                f"The children of a HybridBlock must be HybridBlocks too, but got a "
                f"{type(block).__name__}. In place of Sequential, use HybridSequential."
            )
        super().register_child(block, name)

    def hybridize(self, active: bool = True, *args: Any, **kwargs: Any) -> None:
        """Run as native code, forward and backward, from the second call on.

        Code that cannot be compiled runs as before, and one line of the log says why.

        Args:
            active: False goes back to running op by op.
            args: MXNet's hints, such as `static_alloc`, have no effect; nor have `kwargs`.
        """
        self._active, self._programs = bool(active), _Programs()
        for child in self._children.values():
            child.hybridize(False)  # it is compiled as a part of this block

    @property
    def _last_compiled(self) -> Any:
        """What `nbt.explain` explains."""
        return self._programs.latest

    def export(self, path: PathLike, epoch: int = 0, remove_amp_cast: bool = True) -> None:
        """Write `path-symbol.json` and `path-0000.params`, for MXNet or `SymbolBlock.imports`.

        Hybridize the block and call it once first. Its input is named "data" in the file, and
        several are "data0", "data1" and so on.

        Args:
            path: What the names of both files begin with.
            epoch: The number in the name of the `.params` file.
            remove_amp_cast: Has no effect.
        """
        from nbtensor.mx.gluon.symbol_block import export

        if self._programs.first_call is None:
            raise RuntimeError(
                "Please first call block.hybridize() and then run forward with this block at "
                "least once before calling export."
            )
        export(self, *self._programs.first_call, path, epoch)


class _Programs:
    """A hybridized block's compiled forms: one for each context and class of array."""

    def __init__(self) -> None:
        self.compiled: dict[tuple[Context, type[BaseArray]], Any] = {}
        self.latest: Any = None
        self.first_call: tuple[Any, bool] | None = None  # its arguments' layout; whether of `np`

    def __reduce__(self) -> tuple[Any, ...]:
        return _Programs, ()

    def _fixed_settings(self) -> dict[str, Any]:
        """Compiled code does not depend on what else has been compiled."""
        return {}

    def run(self, block: HybridBlock, first: BaseArray, args: tuple[Any, ...]) -> Any:
        ctx, kind = key = first._ctx._of_results, type(first)
        if (compiled := self.compiled.get(key)) is None:
            # The first call settles the shapes of the parameters, and shows mistakes as they are.
            out = block._run(ctx, *args)
            self.compiled[key] = _compile(block, ctx, kind)
            return _listed(out)
        self.latest = compiled
        tensors = (first._tensor,) if len(args) == 1 and first is args[0] else to_tensors(args)
        return _listed(to_arrays(compiled(*tensors), kind, ctx))


def _compile(block: HybridBlock, ctx: Context, kind: type[BaseArray]) -> Any:
    from nbtensor.compiler.jit import jit

    def forward(*tensors: Any) -> Any:
        return to_tensors(block._run(ctx, *to_arrays(tensors, kind, ctx)))

    forward.__name__ = forward.__qualname__ = type(block).__name__
    return jit(forward)


def _listed(out: Any) -> Any:
    """Several results of a hybridized block are a list, even if its code returns a tuple."""
    return [_listed(item) for item in out] if type(out) in (tuple, list) else out


# The table that `Block.summary` prints

_WIDTH = 80


def _shapes(nest: Any) -> Any:
    if isinstance(nest, list | tuple):
        return [_shapes(item) for item in nest]
    return nest.shape if isinstance(nest, BaseArray) else nest


def _row(layer: str, values: Any, count: object) -> str:
    shapes = _shapes(values)
    text = ", ".join(map(str, shapes)) if isinstance(shapes, list) else str(shapes)
    return f"{layer:>20}  {text:>42} {count:>15}"


def _size(params: Any) -> int:
    return sum(param.list_data()[0].size for param in params)


def _summary(root: Block, inputs: Sequence[Any]) -> str:
    from nbtensor.mx.gluon.nn import HybridSequential, Sequential

    rows = [_row("Input", inputs, 0)]
    used: list[Parameter] = []

    def note(block: Block, _: object, out: Any) -> None:
        used.extend(block.params.values())
        rows.append(_row(f"{type(block).__name__}-{len(rows)}", out, _size(block.params.values())))

    with ExitStack() as hooks:
        for _, block in root._walk():
            require(
                not getattr(block, "_active", False),
                f"{block.name} is hybridized, so its layers cannot be watched. Call "
                "hybridize(False) first.",
            )
            if not isinstance(block, Sequential | HybridSequential):
                hooks.enter_context(block.register_forward_hook(note))
        root(*inputs)
    total, unique = _size(used), _size(set(used))
    trainable = _size(param for param in used if param.grad_req != "null")
    return "\n".join(
        [
            "-" * _WIDTH,
            _row("Layer (type)", "Output Shape", "Param #"),
            "=" * _WIDTH,
            *rows,
            "=" * _WIDTH,
            "Parameters in forward computation graph, duplicate included",
            f"   Total params: {total}",
            f"   Trainable params: {trainable}",
            f"   Non-trainable params: {total - trainable}",
            f"Shared params in forward computation graph: {total - unique}",
            f"Unique parameters in model: {unique}",
            "-" * _WIDTH,
        ]
    )
