"""The engine: `Tensor`, calling an op on it, recording that call, and the backward pass.

Each file imports only from those listed before it.

    nests             lists, tuples and dicts of tensors
    modes             whether ops are being recorded or traced
    retention         the values that stay on a graph after backward(), for its picture
    storage           a buffer, and the node that tells how it was computed
    formulas          an op and its gradients, as functions for the compiler
    on_cpu, on_gpu    when eager code runs those as small programs
    base              TensorBase: a storage, and a path of views into it
    unused_gradients  notices gradients that are overwritten before their use
    operands          the dtype and the device in which operands meet
    shape_warnings    notices shapes that fit, but not as was meant
    recording         gives the result of an op its node
    backward          the backward pass, on nodes
    gradients         starts that pass, and leaves its results in `.grad`
    name_hints        what to write in place of other libraries' names
    methods           x.sum(), x[key] and the like, which call the functions in arrays/
    tensor            `apply`, the operators, and Tensor itself
    higher_order      the backward pass on tensors, so that a gradient is a graph too
    generator         the state of the random generator

To follow `x * y` and `backward()`, read tensor, recording, gradients and backward, in that order.
"""
