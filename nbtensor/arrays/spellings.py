"""PyTorch's names that are spelled otherwise here. Asking for one says what to write instead."""

from typing import Any, NoReturn

METHODS = {
    "add_": "x += y",
    "chunk": "nbt.array_split(x, count, axis)",
    "clamp": "x.clip(low, high)",
    "clone": "x.copy()",
    "contiguous": "x itself: every function takes any layout",
    "copy_": "x[...] = y",
    "cpu": "x.to(nbt.cpu())",
    "cuda": "x.to(nbt.gpu(0))",
    "data": "x itself: outside nbt.record(), x -= y and x[...] = y are not recorded",
    "dim": "x.ndim",
    "double": "x.astype(nbt.float64)",
    "expand": "nbt.broadcast_to(x, shape)",
    "fill_": "x.fill(value)",
    "float": "x.astype(nbt.float32)",
    "gather": "nbt.take_along_axis(x, indices, axis=axis)",
    "long": "x.astype(nbt.int64)",
    "masked_fill": "nbt.where(mask, value, x)",
    "mul_": "x *= y",
    "numel": "x.size",
    "permute": "x.transpose(axes)",
    "pow": "x ** y",
    "requires_grad_": "x.attach_grad()",
    "softmax": "nn.softmax(x, axis)",
    "split": "nbt.split(x, count, axis), which takes the number of parts and not their size",
    "unsqueeze": "nbt.expand_dims(x, axis)",
    "view": "x.reshape(shape)",
    "zero_": "x.fill(0)",
}
FUNCTIONS = {
    "array": "nbt.tensor",
    "bmm": "a @ b",
    "cat": "nbt.concat",
    "clamp": "nbt.clip",
    "from_numpy": "nbt.asarray",
    "gather": "nbt.take_along_axis",
    "manual_seed": "nbt.random.seed",
    "no_grad": "nbt.pause(), or nothing: only nbt.record() records",
    "power": "nbt.pow",
    "rand": "nbt.random.uniform(shape=shape)",
    "randint": "nbt.random.randint",
    "randn": "nbt.random.normal(shape=shape)",
    "randperm": "nbt.random.permutation",
    "relu": "nn.relu",
    "rsqrt": "x ** -0.5",
    "sigmoid": "nn.sigmoid",
    "softmax": "nn.softmax",
}


class Absent:
    """Stands where a method is missing. A `__getattr__` would slow down every other attribute."""

    def __init__(self, name: str) -> None:
        self.__doc__ = f"A tensor has no attribute {name!r}. Use {METHODS[name]}."

    def __get__(self, tensor: Any, kind: type | None = None) -> NoReturn:
        raise AttributeError(self.__doc__)

    def __set__(self, tensor: Any, value: Any) -> NoReturn:
        raise AttributeError(self.__doc__)
