"""Functions of functions: gradients, Jacobians, and functions with a gradient of their own."""
