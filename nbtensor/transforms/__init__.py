"""Functions of functions: gradients, Jacobians, `vmap`, and functions with their own gradient."""
