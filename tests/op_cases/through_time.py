import numpy as np

from nbtensor.ops.recurrence import rnn, through_time
from op_cases import between, case, real


def walked_back(g_hs, g_last, hs, last, drive, weight, first):
    g_drive, g_weight, g_h = np.zeros_like(drive), np.zeros_like(weight), g_last
    for t in reversed(range(len(drive))):
        g_drive[t] = (g_h + g_hs[t]) * (1 - hs[t] ** 2)
        g_weight += g_drive[t].T @ (hs[t - 1] if t else first)
        g_h = g_drive[t] @ weight
    return g_drive, g_weight, g_h


CASES = [
    case(
        "through_time",
        lambda *values: through_time(*values, layer=rnn.name, nonlinearity="tanh"),
        walked_back,
        *(real(3, 2, 4), real(2, 4), between(-1, 1, 3, 2, 4), real(2, 4)),
        *(real(3, 2, 4), between(-0.5, 0.5, 4, 4), real(2, 4)),
        smooth=False,
    )
]
