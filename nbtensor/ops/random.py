"""The one random generator.

It has no memory: a number is a hash of the seed, the number of the draw and the element's position.
So every back end gives the same numbers, in whatever order or layout it computes them.
"""

import math

import numpy as np

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import DType, float16, float32, float64, uint32, uint64
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.op import Builder, Kind, Mapped, Op, Spec, Value
from nbtensor.graph.shapes import broadcast
from nbtensor.graph.sizes import Shape
from nbtensor.ops.batching import TakesStacks, aligned

# A mixer is rounds of x = (x ^ x >> shift) * factor. The constants are those of SplitMix64
# (Steele, Lea and Flood) and of Wellons's lowbias32.
GOLDEN = 0x9E3779B97F4A7C15
MIX64 = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
MIX32 = ((16, 0x7FEB352D), (15, 0x846CA68B))
MOST_ELEMENTS = 2**32


def mix(x: Array, rounds: tuple[tuple[int, int], ...]) -> Array:
    """Scramble an array of unsigned integers in place."""
    for shift, factor in rounds:
        x ^= x >> shift
        x *= factor
    return x


def words(xp: ArrayModule, key: Array, count: int) -> Array:
    """`count` random uint32 for each key, along a new last axis. The high bits are the best."""
    key = key[..., None]
    x = mix(xp.arange(count, dtype=uint32) + key.astype(uint32), MIX32)
    x ^= (key >> 32).astype(uint32)
    return mix(x, MIX32)


class RandomKey(Op):
    """The 64-bit key of one draw."""

    kind = Kind.ELEMENTWISE

    def infer(self, seed: Spec, draw: Spec) -> Spec:
        return Spec(broadcast(self.name, seed.shape, draw.shape), uint64)

    def compute(self, xp: ArrayModule, seed: Array, draw: Array) -> Array:
        # NumPy warns when a scalar wraps round, but not when an array does.
        base = mix(seed[..., None] + GOLDEN, MIX64)
        return mix(base + draw[..., None] * GOLDEN, MIX64)[..., 0]

    def batch(self, mapped: Mapped, *inputs: Value) -> Value:
        return random_key(*aligned(mapped, inputs))

    def onnx(self, builder: Builder, seed: Value, draw: Value) -> Value:
        def mixed(x: Value) -> Value:
            for shift, factor in MIX64:
                x = (
                    x ^ builder.BitShift(x, uint64.type(shift), direction="RIGHT", like=x)
                ) * factor
            return x

        return mixed(mixed(seed + GOLDEN) + draw * GOLDEN)


class Uniform(TakesStacks):
    """Numbers in [0, 1), in `shape` for each key. Wider dtypes add bits to the leading ones."""

    kind = Kind.SOURCE

    def infer(self, key: Spec, *, shape: Shape, dtype: DType) -> Spec:
        if isinstance(count := math.prod(shape), int) and count > MOST_ELEMENTS:
            raise ShapeError(
                f"Shape {shape} has {count:,} elements, but one random draw gives at most "
                f"{MOST_ELEMENTS:,}. Draw it in parts."
            )
        return Spec((*key.shape, *shape), dtype)

    def compute(self, xp: ArrayModule, key: Array, *, shape: Shape, dtype: DType) -> Array:
        count, bits = math.prod(shape), 11 if dtype == float16 else 24
        leading = (words(xp, key, count) >> (32 - bits)).view(np.int32).astype(float32)
        out = (leading * 2.0**-bits).astype(dtype, copy=False)
        if dtype == float64:
            out += (words(xp, ~key, count) >> 3) * 2.0**-53
        return out.reshape((*key.shape, *shape))

    def onnx(self, builder: Builder, key: Value, *, shape: Shape, dtype: DType) -> Value:
        # A model cannot count its draws, so from the key it would give the same numbers for ever.
        zeros = builder.constant(0, (*key.shape, *shape), float32)
        numbers = builder.RandomUniformLike(zeros, like=zeros)
        if dtype == float16:  # rounding to the nearest could give 1
            numbers = builder.Floor(numbers * 2**11, like=zeros) / 2**11
        return builder.cast(numbers, dtype)


random_key = RandomKey("random_key")
uniform = Uniform("uniform")
