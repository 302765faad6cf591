"""From a `Subgraph` to native code, and the ways in: `jit`, the loop of `fit`, and eager code.

cache        when to trace and compile again, and when to run eagerly instead
jit          a function; `variants` has it compiled for one kind of arguments
loop         a step together with the loop over batches
eager        one op, or its gradients, for eager code
programs     chooses a back end, and keeps what it has compiled
plan         runs the passes, in this order:
  simplify   rewrites the graph in basic ops and merges what is computed twice
  loops      merges loops that run alike, and drops what they compute in vain
  scalars    takes a loop's tiny arrays apart
  lower      turns nodes into statements over loops (`ir`)
  fuse       groups the statements into kernels
  vectors    chooses the axis along which each kernel's vectors run
  memory     lays the buffers out in one arena
backends     `llvm` and `cuda` write and run machine code; `numpy` evaluates the graph instead
"""
