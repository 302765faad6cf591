"""`%%graph`: run a cell with its values kept, and explore what it computed."""

import ast
from typing import Any

from nbtensor.core.modes import record
from nbtensor.core.tensor import Tensor
from nbtensor.graph.walk import ancestry
from nbtensor.jupyter.graph import MOST_RESULTS, Request
from nbtensor.jupyter.graph_names import Names
from nbtensor.jupyter.graph_view import GraphView
from nbtensor.jupyter.names import variables

_USAGE = "%%graph takes the names of results, --train, --no-loops and --depth=N"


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
    statements, expression = _compiled(shell, f"%%graph {line}".rstrip(), cell)
    try:
        with record(train="--train" in words, keep=True):
            exec(statements, shell.user_global_ns, namespace)
            last = expression and eval(expression, shell.user_global_ns, namespace)
    except Exception as error:
        if view := request.of_error(error, Names(namespace)):
            display(view)
        raise

    if missing := [name for name in wanted if not isinstance(namespace.get(name), Tensor)]:
        raise UsageError(f"%%graph: {missing[0]} is not a tensor. Name one that the cell computes.")
    results = [namespace[name] for name in wanted]
    if not results and isinstance(last, Tensor) and last._node().inputs:
        results = [last]
    results = results or _ends([x for _, x in variables(namespace, Tensor)], before)
    if not results:
        raise UsageError("%%graph: the cell computed no tensor. Assign one, or end with one.")
    return request.of_results(results, Names(namespace))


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
