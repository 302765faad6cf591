"""`torch.export`, refused wherever its graph would not do what the code does.

Export keeps only tensor ops. It drops a custom backward pass and a gradient's hook, and takes a
counter or a number from `random` for a constant. Nor does it show that the backward pass runs a
block under `checkpoint` again. Each would train wrongly without a word.
"""

import io
import logging
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from nbtensor.capture.guards.snapshot import Snapshot
from nbtensor.capture.undo import back_up, global_generators
from nbtensor.graph.errors import CompileError
from nbtensor.pytorch.translation.layouts import Layout, flattened
from nbtensor.pytorch.translation.memory import has_mirror, memory_of

_LOCK = threading.RLock()  # export changes PyTorch's globals while it runs
_REFUSED = {
    "register_hook": "it hooks a gradient",
    "backward": "it calls backward()",
    "grad": "it calls torch.autograd.grad",
}
_SEED = 0x6E6274  # of PyTorch's generator during export. Any other is the code's own.
_READING = ("tolist", "numpy", "__array__")
_WRITING = {f"__{x}__" for x in ("setitem", "iadd", "isub", "imul", "itruediv", "iand", "ior")}
# The norms write to their statistics under a plain name, if this argument is true.
_NORMS = {"batch_norm": "training", "instance_norm": "use_input_stats"}


class Exported(NamedTuple):
    graph: Any  # a torch.fx.GraphModule
    inputs: list[Any]  # its nodes for the arguments
    held: dict[Any, Any]  # by node, the real tensors that it reads besides
    layout: Layout  # of its result
    numbers: list[Any]  # real tensors whose values may be built into it


def export(function: Callable[..., Any], layout: Layout, tensors: Sequence[Any]) -> Exported:
    """The graph of a call with (args, kwargs) in this layout. Raises `CompileError`."""
    call = _Call(function, layout, len(tensors))
    with _LOCK, _undisturbed():
        _refuse_hooks(call)
        program = call.exported(tensors)
        if call.outside:  # only now known. As inputs, none can be taken for a constant.
            _refuse_hooks(call)
            outside = (x.detach().requires_grad_(x.requires_grad) for x in call.outside.values())
            program = call.exported([*tensors, *outside])
    nodes = [node for node in program.graph.nodes if node.op == "placeholder"]
    values = program.state_dict | program.constants
    specs = zip(nodes, program.graph_signature.input_specs, strict=True)
    held = {node: values[spec.target] for node, spec in specs if spec.target is not None}
    inputs = [node for node in nodes if node not in held]
    held.update(zip(inputs[len(tensors) :], call.outside.values(), strict=True))
    numbers = list(call.numbers.values())
    return Exported(program.graph_module, inputs[: len(tensors)], held, call.result, numbers)


class _State(Snapshot):
    """It also knows of an iterator that the code may advance, which could not be undone."""

    _iterator: str | None = None

    def _note_other(self, name: str, value: Any) -> None:
        if issubclass(type(value), Iterator):
            self._iterator = self._iterator or name
        super()._note_other(name, value)

    def advanced_iterator(self) -> str | None:
        names = {name for _, name in self._variables} | self._events
        return None if names.isdisjoint(("next", "__next__", "send")) else self._iterator


def tensor_state(x: Any, with_values: bool) -> tuple[object, ...]:
    """What a graph takes for granted about a tensor that the code reads."""
    place = x.data_ptr() if x.layout is torch.strided else None
    values = repr(x.tolist()) if with_values else None  # as NaN equals nothing
    return x.requires_grad, _is_hooked(x), place, values


def python_state(function: Any, name: str) -> _State:
    """All the Python values that `function` may depend on."""
    for module in function.modules() if isinstance(function, torch.nn.Module) else ():
        if isinstance(module, torch.nn.RNNBase):
            module._update_flat_weights()  # a cache, which its next call would renew
    # As a root itself, a model of PyTorch's would have all of PyTorch searched.
    return _State({name: [function]})


class _Call(torch.nn.Module):
    """Takes and gives nothing but tensors, and watches the function as it is exported."""

    def __init__(self, function: Callable[..., Any], layout: Layout, count: int) -> None:
        super().__init__()
        self.function, self.layout, self.count = function, layout, count
        self.outside: dict[int, Any] = {}  # weights that it reaches through a closure or a global
        self.numbers: dict[int, Any] = {}
        self.result = Layout(None)

    def exported(self, tensors: Sequence[Any]) -> Any:
        watch = self.watch = _Watch()
        try:
            program = torch.export.export(self, tuple(tensors), strict=False)
        except Exception as error:
            raise CompileError(watch.refusal or _reason(error)) from error
        finally:
            del self.watch
        if watch.refusal:  # the code caught it
            raise CompileError(watch.refusal)
        self.outside |= watch.outside
        self.numbers = watch.numbers
        self.result = watch.result
        return program

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        watch, printed = self.watch, io.StringIO()
        watch.stand_ins = dict(zip(self.outside, tensors[self.count :], strict=True))
        args, kwargs = self.layout.filled(tensors[: self.count], for_pytorch=True)
        with _disable_current_modes():  # it may read a generator's state, which is a real tensor
            before = python_state(self.function, "")
        if name := before.advanced_iterator():
            watch.refuse(f"it takes values from the iterator {_readable(name)}")
        generators = [back_up(source) for source in global_generators()[1:3]]
        try:
            with watch, redirect_stdout(printed):
                outputs, watch.result = flattened(self.function(*args, **kwargs), torch.Tensor)
        finally:
            with _disable_current_modes():
                name, has_drawn = before.change(), any(x.has_changed() for x in generators)
                for backup in (before, *generators):
                    backup.restore()
        if has_drawn:
            watch.refuse("it draws from Python's or NumPy's random numbers")
        if name:
            watch.refuse(f"it changes {_readable(name)}")
        if printed.getvalue():
            watch.refuse("it prints")
        if names := _custom_gradients(outputs):
            watch.refuse(f"it has a gradient of its own in {', '.join(names)}")
        if watch.has_hidden_mode:
            watch.refuse("it uses weights or no_grad inside an autograd.Function or a checkpoint")
        if name := self._changed_and_read_again(watch):
            watch.refuse(f"it changes {name}, which is in a block that checkpoint runs twice")
        return tuple(outputs)

    def _changed_and_read_again(self, watch: "_Watch") -> str | None:
        both = watch.written & watch.recomputed
        held = (*self.named_buffers(), *self.named_parameters()) if both else ()
        paths = (path for path, x in held if memory_of(x) in both)
        return next((path.removeprefix("function.") for path in paths), None)


class _Watch(torch.overrides.TorchFunctionMode):
    """Sees each of PyTorch's functions before export does."""

    def __init__(self) -> None:
        super().__init__()
        self.refusal: str | None = None
        self.result = Layout(None)
        self.outside: dict[int, Any] = {}
        self.stand_ins: dict[int, Any] = {}
        self.numbers: dict[int, Any] = {}
        self.written: set[int] = set()  # memory
        self.recomputed: set[int] = set()  # the memory that blocks under `checkpoint` use
        self.has_hidden_mode = False

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason
        raise CompileError(reason)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        args, kwargs = tree_map_only(torch.Tensor, self._known, (args, kwargs or {}))
        operands = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
        for x in filter(_is_real, operands):
            if x.numel() == 1 or name in _READING:  # export makes a Python number of it if asked
                self.numbers[id(x)] = x
        if name in _REFUSED:
            self.refuse(_REFUSED[name])
        if torch.is_inference_mode_enabled():  # export would let gradients through
            self.refuse("it uses inference_mode, where no_grad would compile")
        if torch.initial_seed() != _SEED:
            self.refuse("it seeds PyTorch's generator")
        if name == "__set__":
            self.refuse(f"it sets a tensor's .{func.__self__.__name__}")
        if name == "__get__" and getattr(func.__self__, "__name__", "") == "data":
            return args[0].detach()  # export loses track of .data
        writes = name in _WRITING or (name.endswith("_") and not name.endswith("__"))
        target = args[0] if writes else kwargs.get("out")
        written = list(filter(torch.is_tensor, tree_leaves(target)))
        if any(map(_is_real, written)):
            self.refuse("it writes to a tensor that is not one of its buffers")  # export would
        if name in _NORMS and (kwargs.get(_NORMS[name]) or args[5:6] == (True,)):
            given = [*args[1:5], kwargs.get("running_mean"), kwargs.get("running_var")]
            written = [x for x in given if torch.is_tensor(x) and not x.requires_grad]
        self.written.update(map(memory_of, written))
        self._note_backward(name, operands)
        return func(*args, **kwargs)

    def _note_backward(self, name: str, operands: list[Any]) -> None:
        """What the backward pass will do about this call, other than differentiate it."""
        # In a Function's forward, gradients are off without export's knowing.
        if not torch._C._is_fwd_grad_enabled():
            switches = name == "_set_grad_enabled"
            self.has_hidden_mode |= switches or any(x.requires_grad for x in operands)
        if hooks := torch._C._autograd._top_saved_tensors_default_hooks(True):
            owners = {getattr(hook, "__qualname__", "").partition(".")[0] for hook in hooks}
            if owners == {"_checkpoint_hook"}:
                self.recomputed.update(map(memory_of, operands))
            elif owners != {"save_on_cpu"}:
                self.refuse("it has hooks on the tensors that are saved for a gradient")

    def _known(self, x: Any) -> Any:
        if isinstance(x, FakeTensor) or not (x.requires_grad or has_mirror(x)):
            return x
        if not x.is_leaf:
            self.refuse("it uses a tensor that was computed outside it")
        if id(x) not in self.stand_ins:
            self.outside[id(x)] = x
        return self.stand_ins.get(id(x), x)


def _refuse_hooks(call: _Call) -> None:
    shared = torch.nn.modules.module
    hooked = shared._global_backward_hooks or shared._global_backward_pre_hooks
    hooked = hooked or any(x._backward_hooks or x._backward_pre_hooks for x in call.modules())
    if hooked or any(map(_is_hooked, (*call.parameters(), *call.outside.values()))):
        raise CompileError("it has a hook on a gradient")


def _is_real(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and not isinstance(x, FakeTensor)


def _is_hooked(x: Any) -> bool:
    return bool(x._backward_hooks or x._post_accumulate_grad_hooks)


def _custom_gradients(outputs: Sequence[Any]) -> list[str]:
    """The names of the `autograd.Function`s behind these tensors."""
    waiting, seen = [x.grad_fn for x in outputs], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    custom = (x for x in seen if isinstance(x, torch.autograd.function.BackwardCFunction))
    return sorted({type(node).__name__.removesuffix("Backward") for node in custom})


def _readable(path: str) -> str:
    """The path as the user would write it, without the dicts in which a module keeps things."""
    path = re.sub(r"_(?:modules|buffers|parameters)(?:\['(\w+)'\]|\.(\w+))", r"\1\2", path)
    return path.removeprefix("[0]").lstrip(".")


def _reason(error: Exception) -> str:
    if "DataDependent" in type(error).__name__:
        return "its Python code depends on the values in a tensor"
    first_line = str(error).strip().partition("\n")[0]
    return f"torch.export raised {type(error).__name__}: {first_line[:200].rstrip('.')}"


@contextmanager
def unobserved() -> Iterator[None]:
    """A guard that is tracing our code would refuse much of what export does."""
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(tracer)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Export runs quietly, with gradients on."""
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stderr(io.StringIO()))  # on failure it prints its graph
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(_SEED)
        # nn.Transformer looks at its mask's values only to choose a kernel, which export refuses.
        with suppress(AttributeError):
            home, name = torch.nn.modules.transformer, "_detect_is_causal_mask"
            stack.callback(setattr, home, name, getattr(home, name))
            setattr(home, name, lambda mask, is_causal=None, size=None: is_causal is True)
        yield
