"""Gluon's parameters: one, a dict of them by name, and their `.params` files."""

from __future__ import annotations

import warnings
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from typing import Any, NamedTuple

import numpy as np

from nbtensor import nn
from nbtensor.arrays.creation import asarray
from nbtensor.core.modes import MODE, pause
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import refusal
from nbtensor.mx import gradients, initializer, nd
from nbtensor.mx.arrays import BaseArray, array_kind, as_array, blank, refuse_sparse
from nbtensor.mx.base import MXNetError, dtype_of, require
from nbtensor.mx.context import CPU_CONTEXT, Context, as_context, current_context, device_of
from nbtensor.mx.util import is_np_shape

Contexts = Context | Sequence[Context] | None


class DeferredInitializationError(MXNetError):
    """A parameter has no values yet, as its shape is known only after the first call."""


class _DeferredInit(NamedTuple):
    """How a parameter will get its values once its shape is known."""

    init: Any
    default_init: Any
    values: Tensor | None = None


def contexts_of(ctx: Contexts) -> list[Context]:
    return [as_context(each) for each in (ctx if isinstance(ctx, list | tuple) else [ctx])]


def fits(wanted: Sequence[int] | None, shape: Sequence[int]) -> bool:
    """Whether `shape` agrees with all the sizes of `wanted` that are known."""
    if wanted is None:
        return True
    pairs = zip(wanted, shape, strict=False)
    return len(wanted) == len(shape) and all(a <= 0 or a == b for a, b in pairs)


class Parameter:
    """An array that a block learns or keeps.

    Args:
        name: What `collect_params()` calls it.
        grad_req: "write" overwrites the gradient, "add" adds to it, and "null" freezes.
        shape: A size that is not known yet is 0.
        dtype: That of its values.
        lr_mult: A factor on the learning rate.
        wd_mult: A factor on the weight decay.
        init: Its own initializer, which wins over the one given to the block.
        allow_deferred_init: Let `initialize` wait until the shape is known.
        differentiable: False makes `grad_req` "null" for good.
        stype: Only "default".
        grad_stype: Has no effect: a gradient is always dense.
    """

    def __init__(
        self,
        name: str,
        grad_req: str = "write",
        shape: int | Sequence[int] | None = None,
        dtype: Any = np.float32,
        lr_mult: float = 1.0,
        wd_mult: float = 1.0,
        init: Any = None,
        allow_deferred_init: bool = False,
        differentiable: bool = True,
        stype: str = "default",
        grad_stype: str = "default",
    ) -> None:
        refuse_sparse(stype)
        self.name, self.lr_mult, self.wd_mult, self.init = name, lr_mult, wd_mult, init
        self._shape = None if shape is None else tuple(map(int, np.atleast_1d(shape)))
        self._dtype = dtype
        self._allow_deferred_init, self._differentiable = allow_deferred_init, differentiable
        self._data: list[BaseArray] | None = None
        self._grads: dict[Context, BaseArray] = {}  # so that `grad()` gives one object each time
        self._contexts: list[Context] = []
        self._deferred_init: _DeferredInit | None = None
        self._grad_req = "null"
        self.grad_req = grad_req

    def __repr__(self) -> str:
        return f"Parameter {self.name} (shape={self.shape}, dtype={self.dtype})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_grads": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._data:  # a copy of an array has no gradient attached
            self._hold(self._data[0]._tensor, self._contexts, type(self._data[0]))

    def _fixed_settings(self) -> dict[str, Any]:
        """All that compiled code takes for granted about it."""
        return {"tensors": tuple(x._tensor for x in self._data or ())}

    # What it is

    @property
    def shape(self) -> Any:
        """Its sizes. One that is unknown is 0, or -1 after `npx.set_np()`."""
        if self._shape is not None and is_np_shape():
            return tuple(size or -1 for size in self._shape)
        return self._shape

    @shape.setter
    def shape(self, shape: Sequence[int]) -> None:
        shape = tuple(map(int, shape))
        require(
            fits(self._shape, shape),
            f"Parameter {self.name!r} has shape {self.shape}, so it cannot take the shape {shape}.",
        )
        self._shape = shape

    @property
    def dtype(self) -> Any:
        return self._dtype

    @dtype.setter
    def dtype(self, dtype: Any) -> None:
        self.cast(dtype)

    @property
    def grad_req(self) -> str:
        """What `backward()` does with its gradient: "write", "add" or "null"."""
        return self._grad_req

    @grad_req.setter
    def grad_req(self, request: str) -> None:
        require(
            request in ("write", "add", "null"),
            f"grad_req is {request!r}. Choose 'write', 'add' or 'null'.",
        )
        if self._differentiable and request != self._grad_req:
            self._grad_req = request
            self._attach()

    # Getting its values

    def initialize(
        self,
        init: Any = None,
        ctx: Contexts = None,
        default_init: Any = None,
        force_reinit: bool = False,
    ) -> None:
        """Give it values: now, or at the first call if its shape is not known.

        Args:
            init: The initializer. By default its own, or else `default_init`.
            ctx: A context, or several, to hold a copy each.
            default_init: By default `init.Uniform()`.
            force_reinit: Replace values that it has already.
        """
        if self._data is not None and not force_reinit:
            warnings.warn(
                f"Parameter {self.name!r} is already initialized, so it stays as it is. Pass "
                "force_reinit=True for new values.",
                stacklevel=2,
            )
            return
        default = initializer.create("uniform" if default_init is None else default_init)
        deferred, contexts = _DeferredInit(init or self.init or default, default), contexts_of(ctx)
        if self._has_shape():
            self._hold(self._first_values(deferred), contexts)
        elif self._allow_deferred_init:
            self._deferred_init, self._contexts = deferred, contexts
        else:
            raise ValueError(
                f"Parameter {self.name!r} cannot be initialized, as its shape is {self.shape}. "
                "Give every size, or pass allow_deferred_init=True."
            )

    def _has_shape(self) -> bool:
        return self._shape is not None and all(size > 0 for size in self._shape)

    def _first_values(self, deferred: _DeferredInit) -> Tensor:
        if deferred.values is not None:
            return deferred.values
        array = blank(self._shape or (), self._dtype, CPU_CONTEXT)
        init, fill = deferred.init, deferred.default_init
        if not isinstance(init, str | initializer.Initializer):  # Mixed and Load choose by name
            init, fill = None, init
        elif not isinstance(fill, initializer.Initializer):
            fill = initializer.create(init)
        with pause():
            fill(initializer.InitDesc(self.name, {"__init__": init}), array)
        return array._tensor

    def _finish_deferred_init(self) -> None:
        if self._deferred_init is None:
            return
        require(
            self._has_shape(),
            f"Parameter {self.name!r} cannot be initialized, as its shape is still {self.shape}. "
            "Give the layer its in_units or in_channels, or define infer_shape.",
        )
        if MODE.get().trace:
            raise refusal(f"{self.name} has no values yet; call the block on one batch first")
        self._hold(self._first_values(self._deferred_init), self._contexts)

    def _hold(
        self, values: Tensor, contexts: list[Context], kind: type[BaseArray] | None = None
    ) -> None:
        """Keep a copy of `values` in each context."""
        kind, arrays = kind or array_kind(), []
        with pause():
            for ctx in contexts:
                there = asarray(values, dtype_of(self._dtype), device=device_of(ctx))
                tensor = nn.Parameter(there, False) if self._differentiable else there.copy()
                tensor._storage.name = self.name
                arrays.append(kind._wrap(tensor, ctx))
        self._data, self._contexts, self._deferred_init = arrays, list(contexts), None
        self._shape = values.shape
        self._attach()

    def _attach(self) -> None:
        self._grads = {}
        for array in self._data or ():
            with pause():
                gradients.attach(array._tensor, self._grad_req)

    def set_data(self, data: Any) -> None:
        """Overwrite its values, in every context."""
        values = asarray(data)
        require(
            self._data or self._deferred_init,
            f"Parameter {self.name!r} has not been initialized. Call initialize() first.",
        )
        self.shape = values.shape
        with pause():
            if self._deferred_init is not None:
                self._deferred_init = self._deferred_init._replace(values=values.copy())
            for array in self._data or ():
                array._write(asarray(values, array._tensor.dtype))

    def reset_ctx(self, ctx: Contexts) -> None:
        """Move it to another context, or to several."""
        if self._data:
            self._hold(self._reduce()._tensor, contexts_of(ctx), type(self._data[0]))
        elif self._deferred_init:
            self._contexts = contexts_of(ctx)
        else:
            raise ValueError(f"Parameter {self.name!r} cannot move before it is initialized.")

    def cast(self, dtype: Any) -> None:
        """Convert its values and its gradient to another dtype."""
        dtype_of(dtype)
        self._dtype = dtype
        if self._data:
            grads = [array._tensor.grad for array in self._data]
            self._hold(self._data[0]._tensor, self._contexts, type(self._data[0]))
            with pause():
                for array, grad in zip(self._data, grads, strict=True):
                    if grad is not None and (buffer := array._tensor.grad) is not None:
                        buffer[...] = grad.astype(buffer.dtype)

    # Reading

    def list_data(self) -> list[Any]:
        """Its array in each context."""
        if self._data is not None:
            return self._data
        if self._deferred_init is not None:
            raise DeferredInitializationError(
                f"Parameter {self.name!r} has no values yet, as its shape, {self.shape}, is known "
                "only after the first call. Pass one batch through the network, or give the layer "
                "its in_units or in_channels."
            )
        raise RuntimeError(
            f"Parameter {self.name!r} has not been initialized. Call net.initialize() first. If "
            "you did, its block may sit in a plain list, where collect_params() does not look."
        )

    def data(self, ctx: Context | None = None) -> Any:
        """Its array, not a copy: the only one, or that in `ctx`."""
        arrays = self._data or self.list_data()
        if ctx is None and len(arrays) == 1:
            return arrays[0]
        wanted = (ctx or current_context())._of_results
        for array in arrays:
            if array._ctx._of_results is wanted:
                return array
        raise RuntimeError(
            f"Parameter {self.name!r} was not initialized on context {wanted}, only on "
            f"{self._contexts}. Move the data with as_in_context, or the block with reset_ctx."
        )

    def grad(self, ctx: Context | None = None) -> Any:
        """The buffer of its gradient: the only one, or that in `ctx`."""
        return self._gradient_of(self.data(ctx))

    def list_grad(self) -> list[Any]:
        """Its gradient in each context."""
        return [self._gradient_of(array) for array in self.list_data()]

    def _gradient_of(self, array: BaseArray) -> Any:
        if self._grad_req == "null":
            raise RuntimeError(f"Parameter {self.name!r} has no gradient, as grad_req is 'null'.")
        kept = self._grads.get(array._ctx)
        if kept is not None and kept._tensor is array._tensor.grad:
            return kept
        if (grad := array.grad) is not None:  # attach_grad() and nbt.fit replace the buffer
            self._grads[array._ctx] = grad
        return grad

    def list_ctx(self) -> list[Context]:
        """The contexts that hold it, or will."""
        if self._deferred_init is None:
            self.list_data()
        return self._contexts

    def zero_grad(self) -> None:
        """Set its gradient to zeros, as is needed between steps when `grad_req` is "add"."""
        with pause():
            for array in self._data or ():
                if (grad := array._tensor.grad) is not None:
                    grad[...] = 0

    def _reduce(self) -> Any:
        """The mean of its copies, on the CPU."""
        first, *others = self.list_data()
        with pause():
            total = sum((x.copyto(CPU_CONTEXT) for x in others), first.copyto(CPU_CONTEXT))
            return total / (1 + len(others)) if others else total

    def var(self) -> Any:
        """Not supported, as there are no symbols."""
        raise NotImplementedError(
            "Symbols are not supported. Use .data(), and nbt.show_graph to draw."
        )


class Constant(Parameter):
    """A parameter that keeps `value`, and is never trained."""

    def __init__(self, name: str, value: Any) -> None:
        self.value = value = as_array(value)
        init = initializer.Constant(value)
        super().__init__(name, "null", value.shape, value.dtype, init=init, differentiable=False)

    def __repr__(self) -> str:
        return f"Constant {self.name} (shape={self.shape}, dtype={self.dtype})"


class ParameterDict:
    """Parameters by name, as `block.params` and `collect_params()` give them.

    Args:
        prefix: What `get` puts before each name.
        shared: Another such dict, in which `get` looks before it makes a new parameter.
    """

    def __init__(self, prefix: str = "", shared: ParameterDict | None = None) -> None:
        self._prefix, self._shared = prefix, shared
        self._params: dict[str, Parameter] = {}

    def __repr__(self) -> str:
        lines = "\n".join(f"  {param}" for param in self.values())
        return f"{self._prefix}{' ' * bool(self._prefix)}(\n{lines}\n)"

    def __getitem__(self, name: str) -> Parameter:
        return self._params[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def items(self) -> ItemsView[str, Parameter]:
        return self._params.items()

    def keys(self) -> KeysView[str]:
        return self._params.keys()

    def values(self) -> ValuesView[Parameter]:
        return self._params.values()

    @property
    def prefix(self) -> str:
        return self._prefix

    def _find(self, name: str) -> Parameter | None:
        if name not in self._params and self._shared and name in self._shared._params:
            self._params[name] = self._shared[name]
        return self._params.get(name)

    def get(self, name: str, **kwargs: Any) -> Parameter:
        """The parameter called `prefix + name`, which is made if it is not there or shared.

        Args:
            name: Without the prefix.
            kwargs: Those of `Parameter`. They must agree with one that exists.
        """
        name = self._prefix + name
        if (param := self._find(name)) is None:
            param = self._params[name] = Parameter(name, **kwargs)
            return param
        for setting, wanted in kwargs.items():
            present = getattr(param, setting, None)
            if present is None:
                setattr(param, setting, wanted)
                continue
            if setting == "shape" and wanted is not None:
                wanted = tuple(np.atleast_1d(wanted).tolist())
                if len(wanted) == len(present):  # each side fills in what the other does not know
                    pairs = list(zip(wanted, present, strict=True))
                    wanted = tuple(a if a > 0 else b for a, b in pairs)
                    if all(b <= 0 or a <= 0 or a == b for a, b in pairs):
                        param._shape = present = wanted
            elif setting == "dtype":
                wanted, present = np.dtype(wanted), np.dtype(present)
            require(
                wanted is None or wanted == present,
                f"Parameter {name!r} exists with {setting} {present}, but {wanted} is asked for. "
                "Blocks that share a parameter must agree about it.",
            )
        return param

    def get_constant(self, name: str, value: Any = None) -> Parameter:
        """The constant called `prefix + name`, which is made from `value` if it is not there."""
        name = self._prefix + name
        if (param := self._find(name)) is None:
            if value is None:
                raise KeyError(f"There is no constant called {name!r}. Pass its value to make it.")
            param = self._params[name] = Constant(name, value)
        elif value is not None:
            same = isinstance(param, Constant) and np.array_equal(param.value, as_array(value))
            require(same, f"{name!r} exists, and is not a constant with this value. Rename it.")
        return param

    def update(self, other: ParameterDict | Mapping[str, Parameter]) -> None:
        """Add the parameters of `other`."""
        for name, param in other.items():
            require(
                self._params.get(name, param) is param,
                f"Two different parameters are called {name!r}. Give their blocks other prefixes.",
            )
        self._params.update(other.items())

    def initialize(
        self,
        init: Any = None,
        ctx: Contexts = None,
        verbose: bool = False,
        force_reinit: bool = False,
    ) -> None:
        """Initialize each parameter. The arguments are those of `Block.initialize`."""
        init = initializer.create("uniform" if init is None else init)
        if verbose:
            init.set_verbosity(True)
        for param in self.values():
            param.initialize(None, ctx, init, force_reinit)

    def zero_grad(self) -> None:
        """Set every gradient to zeros."""
        for param in self.values():
            param.zero_grad()

    def reset_ctx(self, ctx: Contexts) -> None:
        """Move every parameter to another context, or to several."""
        for param in self.values():
            param.reset_ctx(ctx)

    def list_ctx(self) -> list[Context]:
        """The contexts that hold any of the parameters."""
        return list(dict.fromkeys(ctx for param in self.values() for ctx in param.list_ctx()))

    def setattr(self, name: str, value: Any) -> None:
        """Set an attribute of every parameter, such as "grad_req" or "lr_mult"."""
        for param in self.values():
            setattr(param, name, value)

    def save(self, filename: str, strip_prefix: str = "") -> None:
        """Write a `.params` file with the full names, less `strip_prefix`."""
        if strays := [name for name in self if not name.startswith(strip_prefix)]:
            raise ValueError(
                f"{strays[0]!r} does not begin with {strip_prefix!r}. Make child blocks inside "
                "name_scope(), or use save_parameters."
            )
        save_file(filename, {name.removeprefix(strip_prefix): p for name, p in self.items()})

    def load(
        self,
        filename: str,
        ctx: Contexts = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        restore_prefix: str = "",
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """Read a file of full names, less `restore_prefix`. See `Block.load_parameters`."""
        options = (allow_missing, ignore_extra, restore_prefix, filename, cast_dtype, dtype_source)
        self.load_dict(read_file(filename), ctx, *options)

    def load_dict(
        self,
        param_dict: Mapping[str, Any],
        ctx: Contexts = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        restore_prefix: str = "",
        filename: str | None = None,
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """As `load`, from a dict of arrays."""
        arrays = {restore_prefix + plain_name(name): x for name, x in param_dict.items()}
        source = str(filename or "the dict")
        check_names(self._params, arrays, source, allow_missing, ignore_extra, AssertionError)
        load_values(self._params, arrays, ctx, cast_dtype, dtype_source)


# Files. A load that does not fit changes nothing.

_MOST_NAMED = 8


def save_file(filename: Any, params: Mapping[str, Parameter]) -> None:
    arrays = {name: param._reduce() for name, param in params.items()}
    nd.save(filename, {name: array_kind()._wrap(x._tensor) for name, x in arrays.items()})


def read_file(filename: Any) -> dict[str, Any]:
    arrays = nd.files.load_as(array_kind(), filename)
    if len(arrays) and not isinstance(arrays, dict):
        raise MXNetError(f"{filename} holds a list of arrays with no names. Read it with nd.load.")
    return dict(arrays)


def plain_name(name: str) -> str:
    """Without the mark that MXNet's `export` puts before it."""
    return name[4:] if name.startswith(("arg:", "aux:")) else name


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join([*map(repr, names[:_MOST_NAMED]), *["..."] * (len(names) > _MOST_NAMED)])


def check_names(
    params: Mapping[str, Parameter],
    arrays: Mapping[str, Any],
    source: str,
    allow_missing: bool,
    ignore_extra: bool,
    error_for_extra: type[Exception],
) -> None:
    """Raise unless both sides have the same names. A shared parameter needs only one of its own."""
    served = {param for name, param in params.items() if name in arrays}
    missing = [name for name, param in params.items() if param not in served]
    require(
        allow_missing or not missing,
        f"Parameter {_listed(missing)} is missing in {source}, which holds {_listed(arrays)}. "
        "Build the network as it was when it was saved, or pass allow_missing=True.",
    )
    if not ignore_extra and (extra := [name for name in arrays if name not in params]):
        raise error_for_extra(
            f"Parameter {_listed(extra)} of {source} is not present in the block, which has "
            f"{_listed(params)}. Build it as it was when it was saved, or pass ignore_extra=True."
        )


def load_values(
    params: Mapping[str, Parameter],
    arrays: Mapping[str, Any],
    ctx: Contexts,
    cast_dtype: bool,
    dtype_source: str,
) -> None:
    """Give each parameter the array of its name, if there is one."""
    require(
        dtype_source in ("current", "saved"),
        f"dtype_source is {dtype_source!r}. Choose 'current' or 'saved'.",
    )
    contexts = None if ctx is None else contexts_of(ctx)
    for each in contexts or ():
        device_of(each)
    pairs = [(params[name], asarray(x)) for name, x in arrays.items() if name in params]
    for param, saved in pairs:
        failed = f"Failed loading Parameter {param.name!r}"
        require(
            fits(param._shape, saved.shape),
            f"{failed}: its shape is {param.shape}, but the saved one is {saved.shape}.",
        )
        require(
            cast_dtype or saved.dtype == dtype_of(param.dtype),
            f"{failed}: it is {dtype_of(param.dtype)}, but the saved one is {saved.dtype}. Pass "
            "cast_dtype=True to convert.",
        )
        require(
            not contexts or not param._contexts or set(contexts) == set(param._contexts),
            f"{failed} on {contexts}: it was initialized on {param._contexts}. Leave out ctx, "
            "or call reset_ctx first.",
        )
    for param, saved in pairs:
        if dtype_source == "saved" and saved.dtype != dtype_of(param.dtype):
            param.cast(saved.dtype.type)
        if param._data is None:
            param._hold(saved, param._contexts or contexts or [CPU_CONTEXT])
        else:
            param.set_data(saved)
