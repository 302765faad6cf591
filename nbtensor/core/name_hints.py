"""NumPy's and PyTorch's names that are spelled otherwise here. Each says what to write instead."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

FUNCTIONS = {
    "absolute": "nbt.abs",
    "arccos": "nbt.acos",
    "arcsin": "nbt.asin",
    "arctan": "nbt.atan",
    "arctan2": "nbt.atan2",
    "array": "nbt.tensor",
    "bmm": "a @ b",
    "cat": "nbt.concat",
    "cdouble": "nbt.complex128",
    "cfloat": "nbt.complex64",
    "clamp": "nbt.clip",
    "complex": "real + 1j * imag",
    "cuda": "nbt.gpus() and nbt.gpu(0)",
    "device": "nbt.cpu() or nbt.gpu(0)",
    "float": "nbt.float32",
    "fori_loop": "nbt.scan(step, init, nbt.arange(start, stop))",
    "from_numpy": "nbt.asarray",
    "gather": "nbt.take_along_axis",
    "identity": "nbt.eye",
    "jacfwd": "nbt.jacobian",
    "jacrev": "nbt.jacobian",
    "lax": "nbt itself, as in nbt.scan",
    "long": "nbt.int64",
    "manual_seed": "nbt.random.seed",
    "mm": "a @ b",
    "mod": "nbt.remainder",
    "ndarray": "nbt.Tensor",
    "no_grad": "nbt.pause(), or nothing: only nbt.record() records",
    "norm": "nbt.linalg.norm",
    "percentile": "nbt.quantile, with a share from 0 to 1",
    "power": "nbt.pow",
    "rand": "nbt.random.uniform(shape=shape)",
    "randint": "nbt.random.randint",
    "randn": "nbt.random.normal(shape=shape)",
    "randperm": "nbt.random.permutation",
    "relu": "nn.relu",
    "rsqrt": "x ** -0.5",
    "sigmoid": "nn.sigmoid",
    "softmax": "nn.softmax",
    "stop_gradient": "x.detach()",
    "unique": "nbt.unique_values or nbt.unique_counts",
    "unsqueeze": "nbt.expand_dims",
    "view_as_complex": "x[..., 0] + 1j * x[..., 1]",
    "view_as_real": "nbt.stack([x.real, x.imag], -1)",
}
BY_MODULE = {
    "nbtensor": FUNCTIONS,
    "nbtensor.data": {"DataLoader": "nbt.data.Loader", "TensorDataset": "nbt.data.ArrayDataset"},
    "nbtensor.nn": {
        "functional": "nn itself, as in nn.relu",
        "utils": "optim.clip_grad_norm_ to clip gradients",
    },
    "nbtensor.optim": {
        "lr_scheduler": "a schedule, as in schedule=optim.CosineDecay(steps)",
        "ReduceLROnPlateau": "schedule=optim.PlateauDecay(patience, gamma)",
    },
    "nbtensor.random": {
        "default_rng": "nbt.random.seed: there is one generator",
        "integers": "nbt.random.randint",
        "rand": FUNCTIONS["rand"],
        "randn": FUNCTIONS["randn"],
        "random": FUNCTIONS["rand"],
    },
}
# PyTorch's keywords, each with ours. The error names the first that the function has.
KEYWORDS = {
    "diagonal": ("k",),
    "dim": ("axis", "axes"),
    "dim1": ("axis1",),
    "dim2": ("axis2",),
    "dims": ("axis", "axes"),
    "end_dim": ("end_axis",),
    "factor": ("gamma",),
    "gradient": ("head",),
    "in_dims": ("in_axes",),
    "keepdim": ("keepdims",),
    "out_dims": ("out_axes",),
    "p": ("ord",),
    "mean": ("loc",),
    "size": ("shape",),
    "start_dim": ("start_axis",),
    "std": ("scale",),
}
# These take more than another keyword.
HABITS = {
    "create_graph": "To differentiate a gradient, use nbt.grad, which nests.",
    "dim0": "To exchange two axes, use swapaxes(axis1, axis2).",
    "dtype": "Use x.astype(dtype).",
    "generator": "There is one generator: call nbt.random.seed(number).",
    "largest": "For the smallest, take nbt.topk(-x, k) and negate the values.",
    "randomness": "Each row draws its own numbers. To share them, draw before the call.",
    "requires_grad": "Call x.attach_grad() on the result, or make it an nn.Parameter.",
    "unbiased": "Use correction=1 to divide by n - 1. By default it divides by n.",
}


def refuse_keywords(misspelt: Mapping[str, Any]) -> NoReturn:
    """Raise for the keywords that the calling function has gathered in `**misspelt`.

    Python's own error cannot be added to, and a wrapper that caught it would slow every call.
    """
    code = sys._getframe(1).f_code
    known = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
    ways_out = [
        f"Use {ours} for {theirs}=."
        if (ours := _keyword_for(theirs, known))
        else HABITS.get(theirs)
        for theirs in misspelt
    ]
    name = code.co_qualname.removesuffix(".__init__").rpartition(".")[2]
    words = f"{name}() got an unexpected keyword argument {next(iter(misspelt))!r}."
    raise TypeError(" ".join([words, *filter(None, ways_out)]))


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """What a function accepts, which leaves out its `**misspelt`."""
    found = inspect.signature(function)
    return found.replace(parameters=[p for p in found.parameters.values() if p.name != "misspelt"])


def _keyword_for(theirs: str, known: tuple[str, ...]) -> str | None:
    return next((f"{ours}=" for ours in KEYWORDS.get(theirs, ()) if ours in known), None)


def refuse(module: str, name: str) -> NoReturn:
    """The `__getattr__` of a public module, for a name that it lacks."""
    ours = BY_MODULE[module].get(name)
    way_out = f". Use {ours}." if ours else ""
    raise AttributeError(f"module {module!r} has no attribute {name!r}{way_out}")


class Absent:
    """Stands where a method is missing. A `__getattr__` would slow down every other attribute."""

    def __init__(self, ours: str, *, writes: bool = False) -> None:
        self.ours, self._writes = ours, writes

    def __set_name__(self, owner: type, name: str) -> None:
        self.__doc__ = f"A tensor has no attribute {name!r}. Use {self.ours}."
        if self._writes:
            self.__doc__ += (
                " A state_dict() and x.detach() are copies: to change a model, write to its own "
                "parameters, or hand the changed dict to model.load_state_dict()."
            )

    def __get__(self, tensor: Any, kind: type | None = None) -> NoReturn:
        raise AttributeError(self.__doc__)

    def __set__(self, tensor: Any, value: Any) -> NoReturn:
        raise AttributeError(self.__doc__)


class AbsentMethods:
    """PyTorch's methods that `Tensor` lacks."""

    __slots__ = ()

    add_ = Absent("x += y", writes=True)
    chunk = Absent("nbt.array_split(x, count, axis)")
    clamp = Absent("x.clip(low, high)")
    clone = Absent("x.copy()")
    contiguous = Absent("x itself: every function takes any layout")
    copy_ = Absent("x[...] = y", writes=True)
    cpu = Absent("x.to(nbt.cpu())")
    cuda = Absent("x.to(nbt.gpu(0))")
    data = Absent(
        "x itself: outside nbt.record(), x -= y and x[...] = y are not recorded", writes=True
    )
    dim = Absent("x.ndim")
    double = Absent("x.astype(nbt.float64)")
    expand = Absent("nbt.broadcast_to(x, shape)")
    expand_as = Absent("nbt.broadcast_to(x, y.shape)")
    fill_ = Absent("x.fill(value)", writes=True)
    float = Absent("x.astype(nbt.float32)")
    gather = Absent("nbt.take_along_axis(x, indices, axis=axis)")
    grad_fn = Absent("nbt.show_graph(x)")
    log_softmax = Absent("nn.log_softmax(x, axis)")
    long = Absent("x.astype(nbt.int64)")
    masked_fill = Absent("nbt.where(mask, value, x)")
    matmul = Absent("x @ y")
    mm = Absent("x @ y")
    mul_ = Absent("x *= y", writes=True)
    new_zeros = Absent("nbt.zeros(shape, x.dtype, device=x.device)")
    norm = Absent("nbt.linalg.norm(x, ord, axis)")
    numel = Absent("x.size")
    permute = Absent("x.transpose(axes)")
    pow = Absent("x ** y")
    relu = Absent("nn.relu(x)")
    repeat_interleave = Absent("x.repeat(count, axis)")
    requires_grad_: Any = Absent("x.attach_grad()")  # which a Parameter has
    sigmoid = Absent("nn.sigmoid(x)")
    softmax = Absent("nn.softmax(x, axis)")
    split = Absent("nbt.split(x, count, axis), which takes the number of parts and not their size")
    t = Absent("x.T")
    type_as = Absent("x.astype(y.dtype)")
    unbind = Absent("nbt.unstack(x, axis=axis)")
    unsqueeze = Absent("nbt.expand_dims(x, axis)")
    view = Absent("x.reshape(shape)")
    view_as = Absent("x.reshape(y.shape)")
    zero_ = Absent("x.fill(0)", writes=True)

    def __dir__(self) -> list[str]:
        return [n for n in super().__dir__() if n not in METHODS or hasattr(type(self), n)]


METHODS = {name: x.ours for name, x in vars(AbsentMethods).items() if isinstance(x, Absent)}
