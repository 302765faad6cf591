"""Speed comparisons with PyTorch and JAX. Importing this package confines the process to one core.

It happens here because NumPy, PyTorch and XLA size their thread pools as they load.
"""

import os

os.environ.update(
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    MKL_NUM_THREADS="1",
    JAX_PLATFORMS="cpu",
    XLA_FLAGS="--xla_cpu_multi_thread_eigen=false",
)
if hasattr(os, "sched_setaffinity"):  # XLA counts the cores that it may run on
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
