"""`fit` for a model, a loss and an optimiser of PyTorch's.

Each gets a stand-in of ours on the same memory, and then the usual `fit` runs. A compiled step uses
our ops. Any other step, and every evaluation, calls PyTorch's own objects. Both write to the same
weights and the same state, so nothing has to be copied back.
"""
