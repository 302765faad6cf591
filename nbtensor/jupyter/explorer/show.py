"""`show_graph` and `%%graph`: run what is asked for, and explore how it was computed."""

import ast
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor.arrays.creation import holds_tensors, tensor
from nbtensor.capture.references import outer_variables
from nbtensor.capture.undo import global_generators, restoring, tensors_and_generators
from nbtensor.core.modes import pause, record
from nbtensor.core.nests import unwrapped
from nbtensor.core.tensor import Tensor
from nbtensor.debug.failed_op import failed_node
from nbtensor.debug.foreign import as_ours, has_pytorch, is_pytorch, pytorch_types
from nbtensor.debug.labels import are_names, label_names
from nbtensor.debug.probe.probing import signature_of
from nbtensor.debug.probe.structures import map_tensors, tensors_in
from nbtensor.display import guard
from nbtensor.display.explorer import Explorer, Name, read_graph
from nbtensor.graph.membership import nearest_member
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.walk import ancestry
from nbtensor.jupyter.explorer.names import TensorNames, existing_node
from nbtensor.jupyter.explorer.view import WHAT, GraphView
from nbtensor.jupyter.shell import variables
from nbtensor.nn.module import Module
from nbtensor.nn.parameter import Parameter
from nbtensor.ops.sources import variable

if TYPE_CHECKING:
    from nbtensor.static.graph import Graph

MOST_RESULTS = 8
_LONGEST_ERROR = 600

_USAGE = "%%graph takes the names of results, --train, --no-loops and --depth=N"


def show_graph(
    subject: "Tensor | Graph | Callable[..., Any] | BaseException",
    /,
    *examples: Any,
    depth: int | None = None,
    loops: bool = True,
    labels: Any = None,
    **keywords: Any,
) -> GraphView:
    """Explore how a tensor was computed, or what a model or function does with example inputs.

    Args:
        subject: A tensor computed inside `record()`, before or after `backward()`; or a model or
            function, which is run once, out of training mode, on copies of `examples`; or an
            error that an operation raised, for the graph up to that operation; or a static
            `Graph`, or one of its nodes, for what that node needs. Tensors, models and
            functions may be PyTorch's; its models run in the mode that they are in.
        examples: The arguments of the model or function.
        depth: How many levels of scopes to open. By default, as many as fit.
        loops: Draw the body of a loop once, with a slider over its steps.
        labels: The names of the classes or the tokens, in order, or as a dict from their numbers.
            With them, even a small model is shown layer by layer.
        keywords: Further arguments of the model or function, which it is given by name.
    """
    is_theirs = isinstance(subject, pytorch_types()[0])
    request, subject = Request(depth, loops), as_ours(subject) if is_theirs else unwrapped(subject)
    if labels is not None:
        if callable(subject) and "labels" in _parameters(subject) and not are_names(labels):
            keywords["labels"] = labels  # a model that computes its own loss
        else:
            request = Request(depth, loops, label_names(labels, "show_graph"))
    caller = sys._getframe(1)
    namespace = {**caller.f_globals, **caller.f_locals}
    if keywords and (isinstance(subject, Tensor) or not callable(subject)):
        raise TypeError(
            f"show_graph: {next(iter(keywords))}= is no option; those are depth=, loops= and "
            "labels=. Other keywords are passed on to a model or function, not to a "
            f"{type(subject).__name__}."
        )
    if not examples and (static := _static_graph(subject)) is not None:
        from nbtensor.jupyter.explorer.static import view_of_graph

        return view_of_graph(*static, TensorNames(namespace).namer(), depth, loops)
    if isinstance(subject, Tensor):
        if examples:
            raise TypeError(
                f"show_graph: got a tensor and {len(examples)} more. Pass one tensor, or a model "
                "or function and then its inputs."
            )
        # PyTorch's backward() may have run after the block, unseen.
        shows = is_theirs and subject._storage.tracked
        return request.of_results([subject], TensorNames(namespace), with_gradients=shows)
    if isinstance(subject, BaseException):
        if view := request.of_error(subject, TensorNames(namespace)):
            return view
        raise TypeError(f"show_graph: no tensor had a part in {subject!r}, so it has no graph.")
    if not callable(subject):
        raise TypeError(
            f"show_graph: a {type(subject).__name__} has no graph. Pass a tensor that was computed "
            "inside `with nbt.record():`, or a model or function and then its inputs."
        )
    return _view_of_call(subject, examples, keywords, namespace, request)


def _static_graph(subject: Any) -> tuple[Any, Node | None] | None:
    """The `Graph` that `subject` is, or is a node of; and that node."""
    if isinstance(subject, Tensor) and subject._data is None:
        member = nearest_member(node := subject._node())
        if member is not None and (graph := member.graph()) is not None:
            graph._contents.adopt(node)
            return graph, node
    static = sys.modules.get("nbtensor.static.graph")  # if it is not loaded, there is no graph
    return (subject, None) if static and isinstance(subject, static.Graph) else None


@dataclass(frozen=True)
class Request:
    """How a graph is to be shown."""

    depth: int | None = None
    loops: bool = True
    labels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.depth is not None and (type(self.depth) is not int or self.depth < 0):
            raise ValueError(
                f"show_graph: depth is {self.depth!r}. Pass 0, 1, 2, ... or leave it out."
            )

    def of_results(
        self, results: Sequence[Tensor], names: TensorNames, **options: Any
    ) -> GraphView:
        """The gradients are those of the first result."""
        roots = list(dict.fromkeys(x._node() for x in results))
        return self._view(roots, results, names, **options)

    def of_error(self, error: BaseException, names: TensorNames) -> GraphView | None:
        """The graph up to the call that raised `error`; None if no tensor had a part in it."""
        if (found := failed_node(error)) is None:
            return None
        message = f"{type(error).__name__}: {error}"[:_LONGEST_ERROR]
        message = "".join(c if c.isprintable() else " " for c in message)
        return self._view([found[0]], found[1], names, error=message)

    def _view(
        self, roots: list[Node], tensors: Sequence[Tensor], names: TensorNames, **options: Any
    ) -> GraphView:
        def explorer() -> Explorer:
            names.prefer(tensors)
            held = names.held() | {x._node(): x._data for x in tensors if x._data is not None}
            snapshot = read_graph(
                roots,
                held,
                names.namer(),
                models=names.parameters(),
                loops=self.loops,
                as_model=bool(self.labels),
                **options,
            )
            return Explorer(snapshot, self.depth, self.labels)

        if self.labels and "error" not in options:
            _check_labels(len(self.labels), roots)
        return GraphView(guard.attempt(WHAT, explorer), f"Graph of {roots[0]!r}")


def _check_labels(count: int, roots: list[Node]) -> None:
    nodes = ancestry(roots)
    tables = [node.inputs[0].shape[0] for node in nodes if node.op.name == "embedding"]
    ends = [node for node in roots if node.shape] or [node for node in nodes if node.inputs]
    sizes = [size for node in reversed(ends) for size in node.shape[1:][::-1] or node.shape]
    if count not in (*sizes, *tables):
        found = [f"{sizes[0]:,} outputs"] if sizes else []
        found += [f"an embedding of {tables[0]:,} rows"] if tables else []
        raise ValueError(
            f"show_graph: got {count:,} labels, but the model has "
            f"{' and '.join(found) or 'no classes'}. Give one name for each class or token."
        )


def _view_of_call(
    function: Callable[..., Any],
    examples: Sequence[Any],
    keywords: Mapping[str, Any],
    namespace: Mapping[str, object],
    request: Request,
) -> GraphView:
    parameters = _parameters(function)
    owner = getattr(function, "__self__", function)
    unchanged: AbstractContextManager[None] = nullcontext()
    if has_pytorch() and not isinstance(owner, Module):
        from nbtensor.pytorch.seeing import running

        unchanged = running.unchanged(owner)  # a plain function may use its models too
    if not isinstance(owner, Module) and is_pytorch((owner, examples, keywords)):
        arguments, by_name = running.stand_ins((list(examples), dict(keywords)), owner)
    else:
        with pause():
            arguments = [_stand_in(example) for example in examples]
            by_name = {
                key: x if _is_setting(x, parameters.get(key)) else _stand_in(x)
                for key, x in keywords.items()
            }
    labels = _argument_names(parameters, examples, namespace)
    given = {name: x for name, x in zip(labels, arguments, strict=True) if name}
    for key, x in by_name.items():
        given[key if key not in given else f"{key} (keyword)"] = x
    names = TensorNames({**namespace, **outer_variables(function)})
    names.tensors[:0] = TensorNames(given).tensors
    names.theirs[:0] = TensorNames(given).theirs
    if isinstance(owner, Module) or is_pytorch(owner):
        names.add_model("", owner)
    firsts = {existing_node(x): name for name, x in TensorNames(given).tensors}
    for node, name in firsts.items():  # which holds even if the call writes to its input
        if node is not None:
            node.attrs["name"] = name.text
    ours = None if is_pytorch(owner) else function
    state = tensors_and_generators(ours, arguments, by_name, names.models)
    with restoring([*state, *global_generators()]):
        _lend_weights(state)
        try:
            with unchanged, record(train=False, keep=True), np.errstate(all="ignore"):
                returned = as_ours(function(*arguments, **by_name))
        except Exception as error:
            if view := request.of_error(error, names):
                return view
            if isinstance(error, TypeError) and not examples and not keywords:
                error.add_note("show_graph calls it, so pass its inputs too: show_graph(model, x).")
            raise
        if isinstance(owner, Module):  # a Gluon block makes its parameters at its first call
            known = {id(x) for _, x in names.tensors}
            if any(id(x) not in known for _, x in owner.named_parameters()):
                names.models.remove(owner)
                names.add_model("", owner)
        results = tensors_in(returned)[:MOST_RESULTS]
        if not results:
            raise TypeError(
                f"show_graph: the result has type {type(returned).__name__}, and holds no tensor. "
                "Give the call tensors, arrays or floats (2.0, not 2)."
            )
        label = getattr(function, "__name__", "")
        label = label if label.isidentifier() and label != "forward" else "output"
        several = len(results) > 1
        names.tensors += [
            (Name(f"{label}[{i}]" if several else label), x) for i, x in enumerate(results)
        ]
        results.sort(key=lambda x: not x._storage.tracked)
        return request.of_results(results, names, with_gradients=True)


def _lend_weights(state: Sequence[object]) -> None:
    """`keep=True` would copy each weight. This way, only a write to one does."""
    for x in state:
        if isinstance(x, Parameter) and x._step is None and not x._storage.shared:
            node = x._node()
            node.value = x._data if node.value is None else node.value


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    with suppress(TypeError, ValueError):  # not every callable has a signature
        return signature_of(function).parameters
    return {}


def _is_setting(value: Any, parameter: inspect.Parameter | None) -> bool:
    """A plain float such as `scale=0.5` stays one, unless the function cannot do without it."""
    required = parameter is not None and parameter.default is parameter.empty
    return isinstance(value, float) and not required


def _argument_names(
    parameters: Mapping[str, inspect.Parameter],
    examples: Sequence[Any],
    namespace: Mapping[str, object],
) -> list[str | None]:
    """For each example, the variable that holds it, or else the parameter that receives it."""
    own = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if any(p.kind is p.VAR_POSITIONAL for p in parameters.values()):
        spare = range(len(own), len(examples))
        own += [f"input{i}" if len(examples) > 1 else "input" for i in spare]
    held: list[tuple[str, Any]] = [*variables(namespace, Tensor), *variables(namespace, np.ndarray)]
    held += variables(namespace, pytorch_types()[0])
    labels: list[str | None] = []
    for i, example in enumerate(map(unwrapped, examples)):
        choices = [*(name for name, x in held if x is example), *own[i : i + 1]]
        labels.append(next((name for name in choices if name not in labels), None))
    return labels


def run_cell(shell: Any, line: str, cell: str) -> GraphView:
    """Run `cell` in the user's namespace, inside `record(keep=True)`."""
    from IPython.core.error import UsageError
    from IPython.display import display

    words = line.partition("#")[0].split()
    depths = [word[8:] for word in words if word.startswith("--depth=") and word[8:].isdecimal()]
    wanted = [word for word in words if word.isidentifier()]
    known = {"--train", "--no-loops", *wanted, *(f"--depth={depth}" for depth in depths)}
    if unknown := [word for word in words if word not in known]:
        raise UsageError(f"{_USAGE}, but got {unknown[0]!r}.")
    request = Request(int(depths[-1]) if depths else None, "--no-loops" not in words)

    namespace = shell.user_ns
    before = {x._storage.node for _, x in variables(namespace, Tensor)}
    before |= _pytorch_results(namespace).keys()
    statements, expression = _compiled(shell, f"%%graph {line}".rstrip(), cell)
    try:
        with record(train="--train" in words, keep=True):
            exec(statements, shell.user_global_ns, namespace)
            last = expression and eval(expression, shell.user_global_ns, namespace)
            last = as_ours(last) if isinstance(last, pytorch_types()[0]) else last
    except Exception as error:
        if view := request.of_error(error, TensorNames(namespace)):
            display(view)
        raise

    named = {name: as_ours(namespace.get(name)) for name in wanted}
    if missing := [name for name, x in named.items() if not isinstance(x, Tensor)]:
        raise UsageError(f"%%graph: {missing[0]} is not a tensor. Name one that the cell computes.")
    results = list(named.values())
    if not results and isinstance(last, Tensor) and last._node().inputs:
        results = [last]
    if not results:
        theirs = [x for past, x in _pytorch_results(namespace).items() if past not in before]
        results = _ends([*(x for _, x in variables(namespace, Tensor)), *as_ours(theirs)], before)
    if not results:
        raise UsageError("%%graph: the cell computed no tensor. Assign one, or end with one.")
    return request.of_results(results, TensorNames(namespace))


def _pytorch_results(namespace: Mapping[str, object]) -> dict[Any, Any]:
    """PyTorch's tensors that have a past, each under something that stands for that past."""
    if not (theirs := variables(namespace, pytorch_types()[0])):
        return {}
    from nbtensor.pytorch.seeing.nodes import RECORDED

    pasts = (((x.grad_fn, x.output_nr) if x.grad_fn else RECORDED.known(x), x) for _, x in theirs)
    return {past: x for past, x in pasts if past is not None}


def _compiled(shell: Any, first_line: str, cell: str) -> tuple[Any, Any]:
    """The statements, and the last if it is an expression. Lines keep their numbers in the cell."""
    source = "\n" + shell.transform_cell(cell)
    count = len(shell.history_manager.input_hist_raw) - 1
    file = shell.compile.cache(source, count, raw_code=f"{first_line}\n{cell} ")
    tree = ast.parse(source, file)
    last = None
    if tree.body and isinstance(statement := tree.body[-1], ast.Expr):
        last = compile(ast.Expression(statement.value), file, "eval")
        tree.body.pop()
    return compile(tree, file, "exec"), last


def _ends(tensors: list[Tensor], before: set[Any]) -> list[Tensor]:
    """The new tensors that no other was computed from. One that backward() ran on comes first."""
    made = {x._node(): x for x in tensors if x._storage.node and x._storage.node not in before}
    made = {node: x for node, x in made.items() if node.inputs}
    used = set(ancestry(source for node in made for source in node.inputs))
    ends = [node for node in made if node not in used or node.gradients is not None]
    ends.sort(
        key=lambda node: (node.gradients is not None, node.tracked, node.number), reverse=True
    )
    return [made[node] for node in ends[:MOST_RESULTS]]


def _is_tensor(value: Any) -> bool:
    return isinstance(unwrapped(value), Tensor)


def _stand_in(example: Any) -> Any:
    """Data as a tensor of its own, with no past. Anything else, such as a size, as it is."""
    if (inside := unwrapped(example)) is not example:
        return example._wrap(_stand_in(inside), example.context)
    if type(example) in (tuple, list) and any(map(_is_tensor, example)):
        return type(example)(_stand_in(x) if _is_tensor(x) else x for x in example)
    if isinstance(example, Tensor):
        x = example.detach()
    elif isinstance(example, np.ndarray | np.floating | float):
        # As an operand, a float64 array would not have widened the model either.
        x = tensor(example, np.float32 if np.asarray(example).dtype == np.float64 else None)
    elif isinstance(example, list) and not holds_tensors(example) and _are_floats(example):
        x = tensor(example)
    else:
        return map_tensors(_stand_in, example)  # those in a dict or a dataclass
    if x.dtype.kind == "f" and x._data is not None:
        # It has a gradient but no owner, so it may still be written to.
        attrs = {"shape": x.shape, "dtype": x.dtype, "name": None, "owner": None}
        node = make_node(variable, (), attrs, device=x.device)
        node.tracked, node.value = True, x._data
        x._storage.become(node)
    return x


def _are_floats(values: list[Any]) -> bool:
    with suppress(ValueError):  # ragged
        return bool(np.asarray(values).dtype.kind == "f")
    return False
