"""From a Python function on tensors to native code that calls it in a loop.

capture    traces the function, and `guards` checks that the trace tells the whole story
simplify   rewrites the graph in basic ops and merges what is computed twice
lower      turns nodes into statements over loops (`loops`)
fuse       groups the statements into kernels
vectors    chooses the axis along which each kernel's vectors run
memory     lays the buffers out in one arena
llvm       writes and runs the machine code; `replay` runs the graph on NumPy instead
"""
