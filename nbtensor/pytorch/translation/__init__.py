"""From PyTorch's code to ours: `torch.export` gives a graph, and each op in it has a rule."""
