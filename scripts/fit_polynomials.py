"""Fit the coefficients in nbtensor/compiler/backends/llvm/functions.py, and print them.

Each fit is weighted least squares on the relative error. The weights grow where the error is
largest (Lawson's method), which leads to the fit whose worst error is smallest.
"""

import math

import numpy as np


def nodes(low, high, count=2000):
    """Points that crowd towards the ends, where a polynomial strays most."""
    return low + (high - low) * (1 - np.cos(np.pi * (np.arange(count) + 0.5) / count)) / 2


def fit_ratio(t, y, start, top, bottom=0):
    """y = (start's terms + `top` further powers of t) / (1 + `bottom` further powers of t)."""
    scale = np.abs(t).max()
    above = np.arange(len(start), len(start) + top)
    below = np.arange(1, 1 + bottom)
    u = t[:, None] / scale
    columns = np.hstack([u**above, -y[:, None] * u**below])
    known = np.polynomial.polynomial.polyval(t, start)
    weights, denominator, best = np.ones_like(t), np.ones_like(t), (math.inf,)
    for _ in range(400):
        rows = np.sqrt(weights) / (y * denominator)
        found = np.linalg.lstsq(columns * rows[:, None], (y - known) * rows)[0]
        denominator = 1 + u**below @ found[top:]
        error = np.abs((known + u**above @ found[:top]) / denominator / y - 1)
        if error.max() < best[0]:
            best = error.max(), found[:top] / scale**above, found[top:] / scale**below
        weights = weights * error / (weights * error).mean() + 1e-12
    return best


def show(name, values):
    print(f"{name} = ({', '.join(str(np.float32(value)) for value in values)})")


def odd_ratio(name, function, slope, end, top, bottom):
    x = nodes(0, end)
    y = np.array([function(value) for value in x]) / x
    error, above, below = fit_ratio(x * x, y, [slope], top, bottom)
    show(f"{name}_TOP", [slope, *above])
    show(f"{name}_BOTTOM", [1, *below])
    return error


def main():
    r = nodes(-math.log(2) / 2, math.log(2) / 2)
    exp_error, powers, _ = fit_ratio(r, np.expm1(r) / r, [1], 5)
    show("EXP", powers)
    s = nodes(0, 3 - 2 * math.sqrt(2))
    log_error, powers, _ = fit_ratio(s * s, 2 * np.arctanh(s) / s, [2], 3)
    show("LOG", powers)
    tanh_error = odd_ratio("TANH", math.tanh, 1, 9, 4, 4)
    erf_error = odd_ratio("ERF", math.erf, 2 / math.sqrt(math.pi), 4, 5, 5)
    errors = (exp_error, log_error, tanh_error, erf_error)
    print("# Worst relative errors before rounding:", ", ".join(f"{e:.0e}" for e in errors))


if __name__ == "__main__":
    main()
