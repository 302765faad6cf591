"""`mx.ndarray` is the long name of `mx.nd`: importing either gives the same module."""

import sys

from nbtensor.mx import nd

sys.modules[__name__] = nd
