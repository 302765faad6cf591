"""`npx`: the neural-network operators and the switches that go with `mx.np`."""

from nbtensor.mx.util import is_np_array, is_np_shape, reset_np, set_np

__all__ = ["is_np_array", "is_np_shape", "reset_np", "set_np"]
