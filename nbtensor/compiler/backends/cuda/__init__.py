"""The back end for NVIDIA GPUs: the same statements and fusion, written as CUDA C++.

plan         from a graph to waves of kernels, and the layout of the arena
parallel     long folds in two stages, and scatters whose points need not take turns
products     large sums of products as matrices, for cuBLAS
waves        groups the kernels that do not depend on each other
expressions  the elementwise ops in C++
kernels      one kernel as one function
launches     a wave's functions as one launch, and the queue of a step's launches
cublas       the one call of that library
program      a whole step as a CUDA graph, for `fit` and `jit`
eager        one op, gradient or update as a small program
"""
