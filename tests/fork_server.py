"""Starting processes quickly, by forking them from one server that has done the slow imports.

A process has only one such server, so all tests that fork must agree on what it imports.
"""

import multiprocessing

METHOD = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
# The server passes over any that it cannot import.
IMPORTS = [
    *("IPython.core.interactiveshell", "matplotlib.pyplot", "pandas", "sklearn.datasets"),
    *("dask.distributed", "onnx", "nbtensor.static.files", "nbtensor.training.fitting"),
    *("nbtensor.jupyter.extension", "nbtensor.jupyter.explorer.show"),
    "nbtensor.jupyter.dashboard.live",
    *("nbtensor.jupyter.dashboard.fit", "nbtensor.jupyter.widgets", "nbtensor.mx.gluon.nn"),
    *("dask.array", "nbtensor.cluster.fitting.stepping", "nbtensor.cluster.split.store"),
    *("nbtensor.cluster.sweeps.sweeping", "llvmlite.binding", "llvmlite.ir"),
    *("distributed.http.worker.prometheus", "distributed.http.scheduler.prometheus", "pytest"),
]


def context():
    """What `multiprocessing.get_context` gives."""
    found = multiprocessing.get_context(METHOD)
    if METHOD == "forkserver":
        found.set_forkserver_preload(IMPORTS)
    return found
