"""The nonlinearities that go between the layers of a network. None of them overflows."""

import math

import numpy as np

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.op import LARGE, OUT, Builder, Kind, Mapped, Op, Spec, Value
from nbtensor.ops.arithmetic import maximum, minimum
from nbtensor.ops.elementwise import Elementwise, FloatFunction
from nbtensor.ops.functions import absolute, erf, exp, expm1, log, log1p, tanh
from nbtensor.ops.logic import where
from nbtensor.ops.reductions import max_, sum_

_BITS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}


class Masked(Elementwise):
    """x where the condition holds, 0 elsewhere: how a gradient passes a switch."""

    promoted = slice(1, None)
    checks_itself = False
    reads = ((), (0,))

    def compute(self, xp: ArrayModule, condition: Array, x: Array) -> Array:
        if not x.ndim or (bits := _BITS.get(x.itemsize)) is None:
            return xp.where(condition, x, x.dtype.type(0))
        # `where` is up to 20 times slower, and multiplying the floats would turn inf * 0 into NaN.
        return (x.view(bits) * condition).view(x.dtype)

    def define(self, condition: Value, x: Value) -> Value:
        return where(condition, x, 0)

    def vjp(self, wrt: int, g: Value, out: Value, condition: Value, x: Value) -> Value:
        return masked(condition, g)


class Relu(Elementwise):
    """max(x, 0)"""

    takes = "uif"
    reads = ((OUT,),)
    heavy_from = LARGE

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        if x.dtype.kind != "f":
            self.infer(x)
        return xp.maximum(x, 0)

    def define(self, x: Value) -> Value:
        return maximum(x, 0)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return masked(out > 0, g)

    def onnx(self, builder: Builder, x: Value) -> Value:
        return builder.Relu(x) if x.dtype.kind == "f" else self.define(x)


class LeakyRelu(FloatFunction):
    """x where it is positive, slope * x elsewhere."""

    reads = ((0,),)
    heavy_from = LARGE

    def define(self, x: Value, *, slope: float) -> Value:
        return where(x > 0, x, slope * x)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, slope: float) -> Value:
        return where(x > 0, g, slope * g)

    def onnx(self, builder: Builder, x: Value, *, slope: float) -> Value:
        return builder.LeakyRelu(x, alpha=slope)


class Elu(FloatFunction):
    """x where it is positive, alpha * (exp(x) - 1) elsewhere."""

    reads = ((0,),)
    heavy_from = LARGE

    def define(self, x: Value, *, alpha: float) -> Value:
        return maximum(x, 0) + alpha * expm1(minimum(x, 0))

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, alpha: float) -> Value:
        return g * where(x > 0, 1, alpha * exp(minimum(x, 0)))


class Hardtanh(FloatFunction):
    """x, held between `low` and `high`."""

    reads = ((OUT,),)
    heavy_from = LARGE

    def define(self, x: Value, *, low: float, high: float) -> Value:
        return minimum(maximum(x, low), high)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, *, low: float, high: float) -> Value:
        return masked((out > low) & (out < high), g)

    def onnx(self, builder: Builder, x: Value, *, low: float, high: float) -> Value:
        return builder.Clip(x, x.dtype.type(low), x.dtype.type(high))


class Sigmoid(FloatFunction):
    """1 / (1 + exp(-x))"""

    reads = ((OUT,),)
    heavy_from = LARGE

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        odds = xp.exp(xp.minimum(x, 40 if x.itemsize > 2 else 11))  # beyond, the result rounds to 1
        return odds / (odds + 1)

    def define(self, x: Value) -> Value:
        small = exp(-absolute(x))
        return where(x >= 0, 1, small) / (1 + small)

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g * (out * (1 - out))


class Softplus(FloatFunction):
    """log(1 + exp(x))"""

    reads = ((0,),)
    heavy_from = LARGE

    def define(self, x: Value) -> Value:
        return maximum(x, 0) + log1p(exp(-absolute(x)))

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        return g * sigmoid(x)


class SelfGated(FloatFunction):
    """x * gate(x), for a gate that rises smoothly from 0 to 1."""

    reads = ((0,),)
    far = 1000.0  # Beyond this the gate is flat. Stopping here avoids overflow and inf * 0.
    heavy_from = LARGE

    def gate(self, x: Value) -> Value:
        raise NotImplementedError

    def slope(self, x: Value, gate: Value) -> Value:
        raise NotImplementedError

    def define(self, x: Value) -> Value:
        x = maximum(x, -self.far)
        return x * self.gate(minimum(x, self.far))

    def vjp(self, wrt: int, g: Value, out: Value, x: Value) -> Value:
        x = hardtanh(x, low=-self.far, high=self.far)
        gate = self.gate(x)
        return g * (gate + x * self.slope(x, gate))


class Silu(SelfGated):
    """x * sigmoid(x)"""

    def gate(self, x: Value) -> Value:
        return sigmoid(x)

    def slope(self, x: Value, gate: Value) -> Value:
        return gate * (1 - gate)

    def onnx(self, builder: Builder, x: Value) -> Value:
        return x * sigmoid(x)


class Mish(SelfGated):
    """x * tanh(softplus(x))"""

    def gate(self, x: Value) -> Value:
        return tanh(softplus(x))

    def slope(self, x: Value, gate: Value) -> Value:
        return (1 - gate * gate) * sigmoid(x)


class Gelu(SelfGated):
    """x times the probability that a standard normal number is below x."""

    far = 40.0

    def gate(self, x: Value) -> Value:
        # Far to the left, all that the sum leaves is a rounding error, which x would magnify.
        return masked(x > -9, 0.5 + 0.5 * erf(x * math.sqrt(0.5)))

    def slope(self, x: Value, gate: Value) -> Value:
        return exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


class GeluByTanh(SelfGated):
    """Hendrycks and Gimpel's approximation of gelu."""

    far = 40.0
    scale, cubic = math.sqrt(2 / math.pi), 0.044715

    def gate(self, x: Value) -> Value:
        return 0.5 + 0.5 * tanh(self.scale * x * (1 + self.cubic * x * x))

    def slope(self, x: Value, gate: Value) -> Value:
        return 2 * self.scale * gate * (1 - gate) * (1 + 3 * self.cubic * x * x)

    def onnx(self, builder: Builder, x: Value) -> Value:
        return builder.Gelu(x, approximate="tanh")


class AlongAxis(Op):
    """Each result depends on a whole line of the input."""

    kind = Kind.REDUCTION
    floating = True
    reads = ((OUT,),)
    heavy_from = LARGE

    def infer(self, x: Spec, *, axis: int) -> Spec:
        max_.infer(x, axes=(axis,), keepdims=True)
        return Spec(x.shape, x.dtype)

    def batch(self, mapped: Mapped, x: Value, *, axis: int) -> Value:
        return self(x, axis=axis + 1)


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
    heavy_from = LARGE

    def define(self, x: Value, noise: Value, *, p: float) -> Value:
        return masked(noise >= p, x * (1 / (1 - p) if p < 1 else 0))

    def vjp(self, wrt: int, g: Value, out: Value, x: Value, noise: Value, *, p: float) -> Value:
        return dropout(g, noise, p=p) if wrt == 0 else 0 * g


masked = Masked("masked")
relu = Relu("relu")
leaky_relu = LeakyRelu("leaky_relu")
elu = Elu("elu", onnx="Elu")
hardtanh = Hardtanh("hardtanh")
sigmoid = Sigmoid("sigmoid", onnx="Sigmoid")
softplus = Softplus("softplus", onnx="Softplus")
silu = Silu("silu")
mish = Mish("mish", onnx="Mish")
gelu = Gelu("gelu", onnx="Gelu")
gelu_tanh = GeluByTanh("gelu_tanh")
softmax = Softmax("softmax", onnx="Softmax")
log_softmax = LogSoftmax("log_softmax", onnx="LogSoftmax")
dropout = Dropout("dropout")
