"""MXNet's operators as plain functions of tensors, with its argument names and defaults.

`nd` wraps each for arrays. Here a result may be a view of an input, and errors are the core's.
"""
