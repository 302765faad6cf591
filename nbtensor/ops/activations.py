"""The bends that go between the layers of a network. None of them overflows."""

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.op import OUT, Kind, Op, Spec, Value
from nbtensor.ops.arithmetic import maximum
from nbtensor.ops.elementwise import Elementwise, FloatFunction
from nbtensor.ops.functions import absolute, exp, log, log1p
from nbtensor.ops.logic import where
from nbtensor.ops.reductions import max_, sum_


class Relu(Elementwise):
    """max(x, 0)"""

    takes = "uif"
    checks_itself = False
    reads = ((OUT,),)

    def define(self, x: Value) -> Value:
        return maximum(x, 0)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return where(out > 0, g, 0)


class LeakyRelu(FloatFunction):
    """x where it is positive, slope * x elsewhere."""

    reads = ((0,),)

    def define(self, x: Value, *, slope: float) -> Value:
        return where(x > 0, x, slope * x)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, slope: float) -> Value:
        return where(x > 0, g, slope * g)


class Sigmoid(FloatFunction):
    """1 / (1 + exp(-x))"""

    reads = ((OUT,),)

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return xp.exp(xp.minimum(x, 0)) / (1 + xp.exp(-xp.abs(x)))  # spares a slow `where`

    def define(self, x: Value) -> Value:
        small = exp(-absolute(x))
        return where(x >= 0, 1, small) / (1 + small)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g * (out * (1 - out))


class Softplus(FloatFunction):
    """log(1 + exp(x))"""

    reads = ((0,),)

    def define(self, x: Value) -> Value:
        return maximum(x, 0) + log1p(exp(-absolute(x)))

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g * sigmoid(x)


class AlongAxis(Op):
    """Each result depends on a whole line of the input."""

    kind = Kind.REDUCTION
    floating = True
    reads = ((OUT,),)

    def infer(self, x: Spec, *, axis: int) -> Spec:
        max_.infer(x, axes=(axis,), keepdims=True)
        return Spec(x.shape, x.dtype)


class Softmax(AlongAxis):
    """exp(x), scaled to add up to 1 along `axis`."""

    def define(self, x: Value, *, axis: int) -> Value:
        weights = exp(x - max_(x, axes=(axis,), keepdims=True))
        return weights / sum_(weights, axes=(axis,), keepdims=True)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, axis: int) -> Value:
        return out * (g - sum_(g * out, axes=(axis,), keepdims=True))


class LogSoftmax(AlongAxis):
    """log(softmax(x)), without rounding small probabilities to zero on the way."""

    def define(self, x: Value, *, axis: int) -> Value:
        shifted = x - max_(x, axes=(axis,), keepdims=True)
        return shifted - log(sum_(exp(shifted), axes=(axis,), keepdims=True))

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, axis: int) -> Value:
        return g - exp(out) * sum_(g, axes=(axis,), keepdims=True)


class Dropout(FloatFunction):
    """Zero where the uniform `noise` is below p; the rest is scaled up to keep the mean."""

    reads = ((1,), ())

    def define(self, x: Value, noise: Value, *, p: float) -> Value:
        return where(noise >= p, x * (1 / (1 - p) if p < 1 else 0), 0)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, noise: Value, *, p: float) -> Value:
        return dropout(g, noise, p=p) if wrt == 0 else 0 * g


relu = Relu("relu")
leaky_relu = LeakyRelu("leaky_relu")
sigmoid = Sigmoid("sigmoid")
softplus = Softplus("softplus")
softmax = Softmax("softmax")
log_softmax = LogSoftmax("log_softmax")
dropout = Dropout("dropout")
