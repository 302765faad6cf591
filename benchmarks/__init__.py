"""Speed comparisons with PyTorch and JAX. Running one confines the process to one core.

It happens here because NumPy, PyTorch and XLA size their thread pools as they load. Set
BENCHMARK_THREADS, or pass --threads where a benchmark takes it, to give every contender more cores.
"""

import argparse
import os
import sys

THREADS = int(os.environ.get("BENCHMARK_THREADS", "1"))

if sys.argv[0] == "-m":  # as in `python -m benchmarks.name`; a test may import the models too
    _parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    _parser.add_argument("--threads", type=int, default=THREADS)
    THREADS = _parser.parse_known_args()[0].threads
    os.environ.update(
        BENCHMARK_THREADS=str(THREADS),  # for the processes that it starts
        OMP_NUM_THREADS=str(THREADS),
        OPENBLAS_NUM_THREADS=str(THREADS),
        MKL_NUM_THREADS=str(THREADS),
        JAX_PLATFORMS="cpu",
        XLA_FLAGS=f"--xla_cpu_multi_thread_eigen={str(THREADS > 1).lower()}",
    )
    if hasattr(os, "sched_setaffinity"):  # XLA counts the cores that it may run on
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-THREADS:])
