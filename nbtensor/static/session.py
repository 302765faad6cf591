"""`Session`: runs parts of a graph, and keeps its variables in between."""

import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from nbtensor import hooks
from nbtensor.compiler.cache import LRU
from nbtensor.compiler.programs import checked_threads
from nbtensor.core.nests import leaves_of, refilled
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.graph.definition import Definition
from nbtensor.graph.devices import CPU, Array, copied, move
from nbtensor.graph.errors import GraphError, ShapeError
from nbtensor.graph.locks import fork_safe
from nbtensor.graph.membership import label
from nbtensor.graph.node import Node
from nbtensor.nn.module import Module
from nbtensor.ops.sources import group
from nbtensor.static.contents import sentence
from nbtensor.static.executor import CompileOptions, Executor
from nbtensor.static.graph import Graph
from nbtensor.static.plans import RunPlan, as_feed, free_sizes
from nbtensor.static.variables import VariableStore

_MOST_RUNS = 32  # kinds of run that are kept ready
_MOST_BYTES = 1 << 30  # in their copies of feeds and results
# Compiling takes as long as hundreds of runs. So a very large graph, or one more shape of feeds
# that keep changing theirs, is compiled only once it has come up several times.
_LARGE, _SEVERAL_SHAPES = 3000, 4


class _Prepared(NamedTuple):
    run: Executor
    feeds: list[int]  # the places, among all feeds, of those that are needed
    results: list[int | None]  # for each fetch, its place among the results; None for a group
    settings: list[tuple[Array, Callable[[], float]]]


def _take_too_much_memory(runs: list[_Prepared]) -> bool:
    return sum(prepared.run.nbytes for prepared in runs) > _MOST_BYTES


class Session:
    """Runs parts of a `Graph`. It has variables of its own, which start from their initialisers.

    Args:
        graph: What to run. It may go on growing.
        seed: For the graph's random numbers. By default one is drawn from `nbt.random`.
        compile: "auto" runs native code where it can, True raises if it cannot, and False calls
            NumPy for each node.
        threads: For native code. By default it depends on the shapes.
        cluster: A `dask.distributed.Client`. What `Graph.worker` has placed runs on its workers,
            and the variables that were placed stay there.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        seed: int | None = None,
        compile: bool | Literal["auto"] = "auto",
        threads: int | None = None,
        cluster: Any = None,
    ) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(
                f"Session takes a Graph, not {type(graph).__name__}. For a model, pass "
                "nbt.Graph.from_model(model, example)."
            )
        if compile != "auto" and not isinstance(compile, bool):
            raise ValueError(f"Session: compile is {compile!r}. Pass 'auto', True or False.")
        self.graph = graph
        self.backend: str | None = None  # what did the last run: "llvm", "numpy" or "cupy"
        self._compile, self._threads = compile, checked_threads(threads)
        seed = None if seed is None else operator.index(seed)
        self._store: VariableStore | None = (
            VariableStore(graph._contents, seed)
            if cluster is None
            else hooks.find("split_store")(graph._contents, seed, cluster)
        )
        self._prepared = LRU[_Prepared](_MOST_RUNS, _take_too_much_memory)
        self._lock = fork_safe(threading.RLock())
        try:
            self._variables()
        except BaseException:
            self.close()
            raise

    def run(self, fetches: Any, feed: Mapping[Any, Any] | None = None) -> Any:
        """Compute `fetches`, and nothing that they do not need.

        Every read of a variable sees its value from before the run. The updates that were needed
        take effect together at the end, and not at all if the run fails.

        Args:
            fetches: A node or its name; or a list, tuple or dict of them, nested at will.
            feed: Values by node or name. Any node can be fed; a needed placeholder must be.

        Returns:
            Tensors, arranged as `fetches` is. A group gives None.
        """
        single = isinstance(fetches, Tensor | str)
        wanted = tuple(map(self._node, [fetches] if single else leaves_of(fetches)))
        if feed is not None and type(feed) is not dict and not isinstance(feed, Mapping):
            raise TypeError(f"feed is a dict such as {{x: values}}, not {type(feed).__name__}.")
        fed, arrays = [], []
        for key, value in feed.items() if feed else ():
            fed.append(node := self._node(key))
            array: Array = value._data if type(value) is Tensor else value
            fits = type(array) is np.ndarray and array.dtype is node.dtype and node.device is CPU
            arrays.append(array if fits else as_feed(node, value))
        key = (wanted, tuple(fed), tuple([array.shape for array in arrays]))
        with self._lock:
            if (prepared := self._prepared.get(key)) is None:
                prepared = self._prepare(*key)
            for buffer, read in prepared.settings:
                buffer[()] = read()
            values = prepared.run([arrays[place] for place in prepared.feeds])
            self.backend = prepared.run.backend
        tensors = [wrap(value) for value in values]
        results = [None if place is None else tensors[place] for place in prepared.results]
        return results[0] if single else refilled(fetches, results)

    def state_dict(self, model: Module | None = None) -> dict[str, Tensor]:
        """Copies of the variables, by name.

        Args:
            model: Give only its parameters and buffers, under the names that it has for them, as
                in `model.load_state_dict(session.state_dict(model))`.
        """
        with self._lock:
            store, named = self._variables(), self._named(model)
            values = store.read(named.values())
            return {name: wrap(copied(values[node])) for name, node in named.items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Overwrite the variables with `state`. If any does not fit, nothing changes.

        Args:
            state: Values by name. The state of optimisers and of the generator may be left out.
            strict: Refuse if there are names that only one side has. If no name matches,
                the state is refused anyway.
        """
        own, variables = self._named(None), self.graph._contents.variables
        needed = [n for n in own if variables[own[n]].role in ("own", "parameter", "buffer")]
        values = {own[name]: as_feed(own[name], state[name]) for name in own if name in state}
        strict = strict or bool(own and state and not values)
        faults = [f"{name} is missing" for name in needed if strict and name not in state]
        faults += [f"{name} is not in the graph" for name in state if strict and name not in own]
        faults += [
            f"{name} has shape {values[node].shape} but the graph's has {node.shape}"
            for name, node in own.items()
            if node in values and values[node].shape != node.shape
        ]
        if faults:
            raise ShapeError(
                f"load_state_dict: {'; '.join(faults)}. Nothing was loaded. Build the graph as it "
                "was when the state was saved, or pass strict=False to load a part."
            )
        with self._lock:
            self._variables().write(values)

    def close(self) -> None:
        """Free the variables and the compiled code. Leaving a `with` block does this."""
        with self._lock:
            store, self._store = self._store, None
            self._prepared.clear()
            if store is not None:
                store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{'closed ' * (self._store is None)}Session of {self.graph!r}>"

    def _definition(self) -> Definition:
        """The graph, with the present values of the variables as their first ones."""
        with self._lock:
            store, contents = self._variables(), self.graph._contents
            values = store.read(n for n in contents.variables if n not in contents.settings)
            now = {node: np.array(move(x, CPU)) for node, x in values.items()}
        return self.graph._definition().with_values(now)

    def _node(self, x: Any) -> Node:
        if type(x) is Tensor and x._step is None and x._storage.node in self.graph._contents.names:
            return x._storage.node
        return self.graph._node(x)

    def _variables(self) -> VariableStore:
        if self._store is None:
            raise GraphError("This session is closed, and its variables are gone. Make a new one.")
        self._store.initialize()
        return self._store

    def _named(self, model: Module | None) -> dict[str, Node]:
        contents = self.graph._contents
        own = {contents.names[node]: node for node in contents.variables}
        if model is None:
            return own
        if not isinstance(model, Module):
            raise TypeError(f"state_dict takes a module or nothing, not {type(model).__name__}.")
        # A graph that was loaded has never met the model, so there the names must agree.
        met = self.graph._builder.variable_of
        found = {n: met.get(x._storage, own.get(n)) for n, x in model._named_tensors().items()}
        if missing := [name for name, node in found.items() if node is None]:
            raise GraphError(
                f"The graph has no variable for the model's {', '.join(missing)}. Pass the model "
                "that it was built with, or one whose names are those in graph.variables."
            )
        return {name: node for name, node in found.items() if node is not None}

    def _prepare(self, fetches: Sequence[Node], fed: Sequence[Node], shapes: Any) -> _Prepared:
        contents, store = self.graph._contents, self._variables()
        for place, node in enumerate(fed):
            if node.op is group or node in fed[:place]:
                fault = "has no value, so it cannot be fed" if node.op is group else "is fed twice"
                raise GraphError(f"{sentence(label(node))} {fault}. Take it out of the feed.")
        plan = RunPlan(contents, fetches, fed)
        graph = plan.graph(free_sizes(contents, plan, fed, shapes))
        others = sum(key[0] == fetches for key in self._prepared)
        at_once = len(graph.nodes) <= _LARGE and others < _SEVERAL_SHAPES
        run = store.prepare(plan, graph, CompileOptions(self._compile, at_once, self._threads))
        places = {node: place for place, node in enumerate(plan.results)}
        settings = [node for node in plan.reads if node in contents.settings]
        prepared = _Prepared(
            run,
            [fed.index(node) for node in plan.fed],
            [places.get(node) for node in fetches],
            [(store.buffers[node], contents.settings[node]) for node in settings],
        )
        return self._prepared.put((fetches, fed, shapes), prepared)
