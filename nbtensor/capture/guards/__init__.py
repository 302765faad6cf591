"""Guards tell whether a trace still stands for the function that it was taken from."""
