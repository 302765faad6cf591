"""The parts of complex numbers. No gradient flows through those, so there are no rules here."""

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import real_of
from nbtensor.graph.op import Spec
from nbtensor.ops.elementwise import Elementwise


class Part(Elementwise):
    """The real, or the imaginary, part."""

    takes = "c"

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, real_of(x.dtype))

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return getattr(x, self.name).copy()


class Conjugate(Elementwise):
    """The imaginary part negated."""

    takes = "c"


real = Part("real")
imag = Part("imag")
conjugate = Conjugate("conjugate")
