"""Finding what is wrong with a computation: NaN, a false gradient, a suspicious shape."""
