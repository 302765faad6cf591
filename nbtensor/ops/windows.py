"""A window that slides over an image: the geometry that convolution and pooling share.

The kernels keep images as (channels, height, width, batch). With the batch last, one place in the
window is a few long runs of memory, which NumPy copies and adds far faster than many short ones.
"""

from itertools import product
from typing import Any, NamedTuple

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.errors import ShapeError, ShapeMismatch
from nbtensor.graph.op import Builder, Spec, Value
from nbtensor.graph.sizes import Shape

Padding = tuple[tuple[Any, Any], ...]  # (before, after) for each axis
NO_PADDING: Padding = ((0, 0), (0, 0))


class Window(NamedTuple):
    """Each field has an entry for each axis. The ops take two axes, and `nn` any number."""

    kernel: Shape
    stride: Shape
    padding: Padding
    dilation: Shape

    def axes(self, part: slice) -> "Window":
        """The window along some of its axes."""
        return Window(self.kernel[part], self.stride[part], self.padding[part], self.dilation[part])

    def as_row(self) -> "Window":
        """A window of one axis, as one of two that slides along each row."""
        return Window(
            (1, *self.kernel), (1, *self.stride), ((0, 0), *self.padding), (1, *self.dilation)
        )

    def as_column(self) -> "Window":
        """A window of one axis, as one of two that slides down each column."""
        return self.as_row().axes(slice(None, None, -1))

    @property
    def span(self) -> Shape:
        """How far the window stretches along each axis, gaps included."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def stops(self, size: Shape) -> Shape:
        """How many times the window fits along each axis of an image of this size."""
        axes = zip(size, self.padding, self.span, self.stride, strict=True)
        return tuple((n + sum(pad) - span) // stride + 1 for n, pad, span, stride in axes)

    def covered(self, stops: Shape) -> Shape:
        """The size that so many stops cover, padding included."""
        axes = zip(stops, self.stride, self.span, strict=True)
        return tuple((n - 1) * stride + span for n, stride, span in axes)

    def checked_stops(self, name: object, size: Shape) -> Shape:
        stops = self.stops(size)
        if any(isinstance(n, int) and n < 1 for n in (*stops, *self.kernel)):
            raise ShapeError(
                f"{name}: a window that spans {self.span} does not fit an input of size {size} "
                f"with padding {self.padding}. Use a smaller kernel, more padding or fewer layers.",
                mismatch=ShapeMismatch("window", str(name), (size, self.span), self.padding),
            )
        return stops

    def onnx_attributes(self) -> dict[str, Any]:
        """The same window in ONNX's words."""
        (top, bottom), (left, right) = self.padding
        pads = (top, left, bottom, right)
        return {
            "kernel_shape": self.kernel,
            "strides": self.stride,
            "pads": pads,
            "dilations": self.dilation,
        }

    def canvas(self, xp: ArrayModule, shape: Shape, dtype: Any, fill: float = 0) -> Array:
        """Room for images of `shape` and their padding."""
        channels, height, width, batch = shape
        padded = (channels, height + sum(self.padding[0]), width + sum(self.padding[1]), batch)
        return xp.full(padded, fill, dtype)

    def inside(self, canvas: Array) -> Array:
        """The canvas without its padding."""
        (top, bottom), (left, right) = self.padding
        return canvas[:, top : canvas.shape[1] - bottom, left : canvas.shape[2] - right]

    def padded(self, xp: ArrayModule, images: Array, fill: float = 0) -> Array:
        """The images on a canvas."""
        if self.padding == NO_PADDING:
            return xp.ascontiguousarray(images)
        canvas = self.canvas(xp, images.shape, images.dtype, fill)
        self.inside(canvas)[...] = images
        return canvas

    def view(self, xp: ArrayModule, canvas: Array) -> Array:
        """Every stop of the window, with no copy: (channels, *kernel, *stops, batch)."""
        channel, row, column, sample = canvas.strides
        stops = self.stops(self.inside(canvas).shape[1:3])
        within = (row * self.dilation[0], column * self.dilation[1])
        between = (row * self.stride[0], column * self.stride[1])
        return xp.lib.stride_tricks.as_strided(
            canvas,
            shape=(canvas.shape[0], *self.kernel, *stops, canvas.shape[3]),
            strides=(channel, *within, *between, sample),
        )

    def add(self, view: Array, values: Array) -> None:
        """view += values, where stops that overlap add up."""
        if all(stride >= span for stride, span in zip(self.stride, self.span, strict=True)):
            view += values
            return
        for i, j in product(*map(range, self.kernel)):
            place = view[:, i, j]
            place += values[:, i, j]


def onnx_padded(builder: Builder, x: Value, padding: Any, fill: float = 0) -> Value:
    """`x` with a border round its last two axes. A negative one crops."""
    (top, bottom), (left, right) = padding
    shape = (*x.shape[:-2], x.shape[-2] + top + bottom, x.shape[-1] + left + right)
    if (top, bottom, left, right) == (0, 0, 0, 0):
        return x
    others = (0,) * (x.ndim - 2)
    pads = (*others, top, left, *others, bottom, right)
    return builder.Pad(x, pads, x.dtype.type(fill), like=Spec(shape, x.dtype))
