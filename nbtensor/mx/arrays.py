"""What `nd.NDArray` and `np.ndarray` share: a tensor, and the context that it is said to be in."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from nbtensor import hooks, mx
from nbtensor.arrays import writing
from nbtensor.arrays.creation import asarray, zeros
from nbtensor.core.base import traced_or_self
from nbtensor.core.modes import MODE
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor, assemble
from nbtensor.graph.sizes import Shape
from nbtensor.mx import gradients
from nbtensor.mx.base import FAULTS, MXNetError, MXNetValueError, dtype_of, translated
from nbtensor.mx.context import Context, as_context, context_of, device_of, synchronize
from nbtensor.mx.util import is_np_array

_new = object.__new__


class OneNumber(np.ndarray[Any, Any]):
    """What `asnumpy()` gives for one element: a NumPy array that `float` and `int` still take.

    A sum in `nd` has shape (1,), and programs print it with `"%f" % loss.asnumpy()`. From NumPy 2.4
    on, only an array with no axes converts.
    """

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def _number(self) -> Any:
        return self.item() if self.size == 1 else np.asarray(self)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        plain = np.asarray(array)
        return plain[()] if return_scalar or not plain.ndim else convertible(plain)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()  # a file should open without nbtensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__reduce__()


def convertible(values: NDArray[Any]) -> NDArray[Any]:
    """The same values, which convert to a Python number if there is only one."""
    return values.view(OneNumber) if values.size == 1 and values.ndim else values


class BaseArray:
    """An MXNet array. All its values and its history are those of the tensor inside."""

    __slots__ = ("__weakref__", "_ctx", "_tensor")
    _tensor: Tensor
    _ctx: Context
    _numpy_like: ClassVar[bool]  # whether it belongs to `np`, or else to `nd`

    __array_priority__ = 1000.0  # so that `np.float32(2) * x` comes here
    stype = "default"  # no array is sparse
    writable = True

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("Make an array with array(data), zeros(shape) or the like.")

    @classmethod
    def _wrap(cls, tensor: Tensor, ctx: Context | None = None) -> Self:
        """An array around `tensor`, not a copy. By default its device names the context."""
        array = _new(cls)
        array._tensor = tensor
        array._ctx = ctx or context_of(tensor._storage.device)
        return array

    def _view(self, part: Tensor) -> Self:
        """An array around a part of this one. As in MXNet, only recording links it to the graph."""
        array, mode = self._wrap(part, self._ctx), MODE.get()
        unlinked = part._storage.tracked and not mode.recording and mode.trace is None
        return array.detach() if unlinked and part._data is not None else array

    def __nbtensor__(self) -> Tensor:
        """How cards, graphs and the functions of nbtensor find the tensor."""
        return self._tensor

    # What it is

    @property
    def shape(self) -> Shape:
        data = self._tensor._data
        return self._tensor.shape if data is None else data.shape

    @property
    def dtype(self) -> Any:
        """The class of the elements, such as `np.float32`."""
        return self._tensor.dtype.type

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def context(self) -> Context:
        return self._ctx

    ctx = context

    def __len__(self) -> int:
        return len(self._tensor)

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> Self:
        raise NotImplementedError  # the two interfaces index differently

    def __hash__(self) -> int:
        return id(self) // 16

    def __bool__(self) -> bool:
        if self.size > 1:
            raise ValueError(
                f"An array of shape {self.shape} is neither true nor false. Reduce it first, as "
                "with .max() or .min()."
            )
        return self.size == 1 and bool(self._tensor)

    # Values

    def asnumpy(self) -> np.ndarray[Any, Any]:
        """A copy of the values as a NumPy array."""
        return convertible(self._tensor.numpy())

    def asscalar(self) -> Any:
        """The one element, as a NumPy scalar."""
        if self.size != 1:
            raise ValueError(
                f"The current array is not a scalar: it has shape {self.shape}. Reduce it first, "
                "as with .sum(), or use .asnumpy()."
            )
        return self._tensor.numpy().flat[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("An MXNet array is always copied to NumPy. Leave out copy=False.")
        return np.asarray(self.asnumpy(), dtype)

    def wait_to_read(self) -> None:
        """Wait until the values have been computed. On the CPU they always have."""
        if self._ctx.device_type == "gpu" and self._tensor._data is not None:
            synchronize(self._tensor.device)

    wait_to_write = wait_to_read

    def _repr_mimebundle_(self, **_: object) -> Any:
        return hooks.find("tensor_card")(self)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    def to_dlpack_for_read(self) -> Tensor:
        """What another library's `from_dlpack` takes, to share this memory."""
        return self._tensor

    to_dlpack_for_write = to_dlpack_for_read

    # Copies

    def astype(self, dtype: Any, copy: bool = True) -> Self:
        """The values in another dtype. With `copy=False`, this array if it has that dtype."""
        tensor = self._tensor.astype(dtype_of(dtype), copy=copy)
        return self if tensor is self._tensor else self._wrap(tensor, self._ctx._of_results)

    def copy(self) -> Self:
        """The same values in memory of their own. Gradients flow through."""
        return self._wrap(self._tensor.copy(), self._ctx)

    def copyto(self, other: Any) -> Any:
        """Copy the values into an array of the same shape, or to a new one in a context."""
        if isinstance(other, Context):
            moved = self._tensor.to(device_of(other))
            return self._wrap(moved.copy() if moved is self._tensor else moved, other)
        if not isinstance(other, BaseArray):
            raise TypeError(f"copyto takes an array or a context, not a {type(other).__name__}.")
        if other.shape != self.shape:
            raise MXNetError(f"copyto: shape {self.shape} does not fit in shape {other.shape}.")
        other._write(self._tensor)
        return other

    def as_in_context(self, context: Context) -> Self:
        """This array if it is in `context` already; otherwise a copy there."""
        return self if context is self._ctx else self.copyto(as_context(context))

    as_in_ctx = as_in_context

    def as_nd_ndarray(self) -> Any:
        """The same array, not a copy, as an `nd.NDArray`."""
        return array_kind(False)._wrap(self._tensor, self._ctx)

    def as_np_ndarray(self) -> Any:
        """The same array, not a copy, as an `np.ndarray`."""
        return array_kind(True)._wrap(self._tensor, self._ctx)

    def tostype(self, stype: str) -> Self:
        """A copy, in the one storage type that there is: "default"."""
        refuse_sparse(stype)
        return self.copy()

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _unpickle, (type(self), self.asnumpy(), self._ctx)

    # Writing

    def _check_writable(self) -> None:
        """MXNet's rule: while recording, nothing that is part of the graph may be overwritten."""
        if MODE.get().recording and gradients.is_in_graph(traced_or_self(self._tensor)):
            raise MXNetError(
                "In-place operations (+=, -=, x[:] = ..., out=) on a recorded array are not "
                "supported while recording. Write x = x + y, and so on, to get a new array."
            )

    def _write(self, value: Tensor) -> None:
        """Overwrite the values, with a tensor from any device."""
        self._check_writable()
        target = self._tensor
        try:
            if value._storage.device is not target._storage.device:
                value = value.to(target.device)
            # In MXNet an unrecorded write changes a result's values, not its place in the graph.
            storage = target._storage
            past = storage.node if storage.tracked and not storage.attached else None
            writing.write(target, value)
            if past is not None and storage.node is None:
                storage.become(past)
        except FAULTS as fault:
            raise translated(fault, kind=MXNetValueError) from None

    # Gradients

    def attach_grad(self, grad_req: str = "write", stype: str | None = None) -> None:
        """Have `backward()` leave this array's gradient in `.grad`. Its past is forgotten.

        Args:
            grad_req: "write" overwrites the gradient, "add" adds to it, "null" leaves it alone.
            stype: Has no effect: a gradient is always dense.
        """
        gradients.attach(self._tensor, grad_req)

    @property
    def grad(self) -> Self | None:
        """The buffer that `backward()` writes the gradient to; None before `attach_grad()`."""
        grad = self._tensor.grad
        return None if grad is None else self._wrap(grad, self._ctx)

    @property
    def _fresh_grad(self) -> bool:
        """Whether `backward()` has written the gradient since this was last cleared."""
        return bool(self._tensor._storage.fresh)

    @_fresh_grad.setter
    def _fresh_grad(self, fresh: bool) -> None:
        self._tensor._storage.fresh = bool(fresh)

    def backward(
        self, out_grad: BaseArray | None = None, retain_graph: bool = False, train_mode: bool = True
    ) -> None:
        """Differentiate this recorded array, and fill in `.grad` of the arrays behind it.

        Args:
            out_grad: The gradient of this array itself. By default all ones.
            retain_graph: Keep the graph, so that another pass can follow.
            train_mode: Has no effect: gradients are those of what was recorded.
        """
        head = None if out_grad is None else asarray(out_grad)
        gradients.backward([self._tensor], [head], retain_graph)

    def detach(self) -> Self:
        """The same memory, with no history."""
        tensor = self._tensor
        if tensor._data is None or MODE.get().trace:
            return self._wrap(tensor.detach(), self._ctx)
        tensor._storage.share()  # neither storage sees the other's writes
        storage = Storage(tensor._data)
        storage.device, storage.shared = tensor.device, True
        return self._wrap(assemble(storage, None, tensor._data), self._ctx)


def array_kind(numpy_like: bool | None = None) -> type[BaseArray]:
    """The array class of `np` or of `nd`; by default, the one that `set_np` has chosen."""
    numpy_like = is_np_array() if numpy_like is None else numpy_like
    return mx.np.ndarray if numpy_like else mx.nd.NDArray


def as_array(values: Any, ctx: Context | None = None) -> BaseArray:
    """An array as it is, and anything else as a new one."""
    if isinstance(values, BaseArray):
        return values
    return (mx.np if is_np_array() else mx.nd).array(values, ctx=ctx)


def blank(shape: Any, dtype: Any, ctx: Context) -> BaseArray:
    """Zeros, as an array of the kind in use."""
    return array_kind()._wrap(zeros(shape, dtype_of(dtype), device=device_of(ctx)), ctx)


def host_array(source: Any, dtype: Any) -> np.ndarray[Any, Any]:
    """Numbers, arrays or nested lists of either as a new NumPy array, converted as C would."""
    with np.errstate(all="ignore"):
        values = np.asarray(source)
        if values.dtype.kind not in "buif":
            return np.array(source, dtype)  # raises for what is not a number
        return values.astype(dtype, order="C")


def _unpickle(kind: type[BaseArray], values: np.ndarray[Any, Any], ctx: Context) -> BaseArray:
    return kind._wrap(asarray(values, device=device_of(ctx), copy=True), ctx)


def refuse_sparse(stype: str | None) -> None:
    """Raise unless a `stype=` argument asks for an ordinary array."""
    if stype not in (None, "default"):
        raise MXNetError(
            f"Sparse arrays (stype={stype!r}) are not supported. Leave out stype for a dense "
            "array, or use scipy.sparse."
        )
