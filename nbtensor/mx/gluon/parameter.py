"""A Gluon parameter: a name and a shape at first, and later an array in each context."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor import nn
from nbtensor.arrays.creation import asarray
from nbtensor.core.modes import MODE, pause
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import CompileError
from nbtensor.mx import gradients, initializer
from nbtensor.mx.arrays import BaseArray, array_kind, refuse_sparse
from nbtensor.mx.base import MXNetError, dtype_of
from nbtensor.mx.context import CPU_CONTEXT, Context, as_context, current_context, device_of
from nbtensor.mx.gluon.values import as_array, blank, require
from nbtensor.mx.util import is_np_shape

Contexts = Context | Sequence[Context] | None


class DeferredInitializationError(MXNetError):
    """A parameter has no values yet, as its shape is known only after the first call."""


class _Promise(NamedTuple):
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
        self._deferred_init: _Promise | None = None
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
        promise, contexts = _Promise(init or self.init or default, default), contexts_of(ctx)
        if self._has_shape():
            self._hold(self._first_values(promise), contexts)
        elif self._allow_deferred_init:
            self._deferred_init, self._contexts = promise, contexts
        else:
            raise ValueError(
                f"Parameter {self.name!r} cannot be initialized, as its shape is {self.shape}. "
                "Give every size, or pass allow_deferred_init=True."
            )

    def _has_shape(self) -> bool:
        return self._shape is not None and all(size > 0 for size in self._shape)

    def _first_values(self, promise: _Promise) -> Tensor:
        if promise.values is not None:
            return promise.values
        array = blank(self._shape or (), self._dtype, CPU_CONTEXT)
        init, fill = promise.init, promise.default_init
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
            raise CompileError(f"{self.name} has no values yet; call the block on one batch first")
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
            if self._grad_req == "null":
                array._tensor._storage.grad = None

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


def __getattr__(name: str) -> Any:
    if name == "ParameterDict":  # MXNet has it here
        from nbtensor.mx.gluon.parameter_dict import ParameterDict

        return ParameterDict
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
