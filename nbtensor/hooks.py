"""The one way for a lower layer to reach a view or a cluster.

A tensor must show its card, and `fit` its dashboard, although both sit below the code that draws.
They ask for it here by name, and its module is imported only then.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

_PROVIDERS = {
    # (tensor) -> MIME bundle
    "tensor_card": ("nbtensor.jupyter.card", "tensor_bundle"),
    # (module) -> MIME bundle
    "module_tree": ("nbtensor.jupyter.tree", "module_bundle"),
    # (probe) -> MIME bundle
    "probe_view": ("nbtensor.jupyter.probe", "probe_bundle"),
    # (table) -> MIME bundle
    "table_card": ("nbtensor.display.table_card", "table_bundle"),
    # (graph) -> MIME bundle
    "static_graph": ("nbtensor.jupyter.explorer.static", "graph_bundle"),
    # (run, names, log) -> a matplotlib figure of its history
    "run_figure": ("nbtensor.display.run_figure", "run_figure"),
    # (run) -> the widget of its dashboard, or its text
    "run_dashboard": ("nbtensor.jupyter.dashboard.screens", "dashboard_of"),
    # (run, path) writes its dashboard as an HTML file
    "run_file": ("nbtensor.jupyter.dashboard.file", "save"),
    # (explanation) -> MIME bundle
    "explanation": ("nbtensor.display.explanation", "explanation_bundle"),
    # (client, average_every) -> the Strategy that trains on its workers
    "cluster_training": ("nbtensor.cluster.fitting.stepping", "ClusterStrategy"),
    # (contents, seed, client) -> the Store of a session whose variables live on workers
    "split_store": ("nbtensor.cluster.split.store", "SplitStore"),
    # (results) -> the view of a sweep
    "sweep_view": ("nbtensor.jupyter.sweep", "SweepView"),
    # (live) -> the Watcher that suits this front end, or None
    "watcher": ("nbtensor.jupyter.dashboard.fit", "choose_watcher"),
}


def find(name: str) -> Callable[..., Any]:
    """The function that provides the hook `name`."""
    module, function = _PROVIDERS[name]
    provider: Callable[..., Any] = getattr(import_module(module), function)
    return provider
