"""The corners of nbt.fft. tests/nn compares its values and gradients with PyTorch's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as nbt
from nbtensor import fft, nn, optim

X = np.random.default_rng(0).normal(size=(64, 2, 9)).astype("float32")


@pytest.mark.parametrize(
    ("dtype", "spectrum"),
    [
        ("bool", "complex64"),
        ("int64", "complex64"),
        ("float16", "complex64"),
        ("float64", "complex128"),
    ],
)
def test_the_precision_is_that_of_the_signal(dtype, spectrum):
    x = nbt.ones(4, dtype)
    assert fft.fft(x).dtype == fft.rfft(x, norm="ortho").dtype == fft.ihfft(x).dtype == spectrum
    assert fft.irfft(x).dtype == fft.hfft(x).dtype == fft.fft(x).real.dtype


@pytest.mark.parametrize("n", [1, 4, 5])
def test_frequencies_and_shifts_are_numpys(n):
    for name in ("fftfreq", "rfftfreq"):
        assert_allclose(getattr(fft, name)(n, 0.1, dtype="float64"), getattr(np.fft, name)(n, 0.1))
    for name in ("fftshift", "ifftshift"):
        assert getattr(fft, name)(range(n)).tolist() == getattr(np.fft, name)(range(n)).tolist()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: fft.rfft([1j]), nbt.DTypeError, "rfft takes a real signal, but got complex64"),
        (lambda: fft.fft(X, 0), nbt.ShapeError, r"\(64, 2, 9\) would have length 0"),
        (lambda: fft.irfft([1]), nbt.ShapeError, "would have length 0"),
        (lambda: fft.fft(1.0), nbt.ShapeError, "no axis -1"),
        (lambda: fft.fft2([1.0]), nbt.ShapeError, "fft2: .* no axis -2"),
        (lambda: fft.hfft(X, norm="unit"), ValueError, "hfft: norm is 'unit'"),
        (lambda: fft.fftn(X, (2, 2), (0,)), nbt.ShapeError, r"s=\(2, 2\) for axes \(0,\)"),
        (lambda: fft.fftn(X, 4), TypeError, "s is 4"),
        (lambda: fft.fftfreq(0), ValueError, "n is 0"),
        (lambda: fft.fftfreq(4, dtype="int64"), nbt.DTypeError, "not int64"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_the_length_may_be_free():
    def filtered(x):
        spectrum = fft.rfft(x) * (fft.rfftfreq(x.shape[0]) < 0.3)
        return fft.fftshift(fft.irfft(spectrum, x.shape[0])) ** 2 + abs(fft.fft(x, 6)).sum()

    with nbt.Graph() as graph:
        x = graph.placeholder("x", (None,))
        fetches = [y := filtered(x), *graph.gradients(y, [x])]
    for signal in (X[0, 0], X[0, 0, :4]):
        value, gradient = nbt.Session(graph, compile=False).run(fetches, {x: signal})
        assert_allclose(value, filtered(nbt.tensor(signal)), 1e-5)
        assert_allclose(gradient, nbt.grad(filtered)(signal), 1e-5, 1e-5)


class FourierLayer(nn.Module):
    def __init__(self):
        self.real, self.imag = (nn.Parameter(nbt.zeros((2, 2, 3))) for _ in range(2))

    def forward(self, x):
        modes = nbt.einsum("bim,iom->bom", fft.rfft(x)[..., :3], self.real + 1j * self.imag)
        return fft.irfft(modes, x.shape[-1])


def test_a_fourier_layer_learns_a_shift_compiled_as_it_does_eagerly():
    smooth = np.fft.irfft(np.fft.rfft(X)[..., :3], 9)
    runs = []
    for compile in (True, False):
        nbt.random.seed(0)
        layer = FourierLayer()
        optimizer = optim.SGD(layer.parameters(), lr=3)
        data = X, np.roll(smooth, 1, -1)
        runs.append(
            nbt.fit(layer, data, loss=nn.mse_loss, optimizer=optimizer, epochs=20, compile=compile)
        )
        learned = (layer.real + 1j * layer.imag)[0, 0]
        assert_allclose(learned, np.exp(-2j * np.pi * np.arange(3) / 9), atol=1e-3)
    assert [run.backend for run in runs] == ["llvm", "eager"]
    assert_allclose(*(run.history["loss"] for run in runs), atol=1e-6)
