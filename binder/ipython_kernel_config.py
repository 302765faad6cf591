import os

# A session shares its cores, and NumPy's threads would spend their time waiting for each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Loaded by these names, a notebook's own `%load_ext nbtensor` is not told that it comes too late.
get_config().InteractiveShellApp.extensions = [  # noqa: F821
    "nbtensor.jupyter.extension",
    "nbtensor.jupyter.mxnet_fallback",
]
