"""`mx.np` arrays on a GPU stay there, and say so."""

from numpy.testing import assert_allclose

from nbtensor import mx
from nbtensor.mx import np, npx


def results(ctx):
    x = np.array([[1, 2], [4, 3]], ctx=ctx)
    x[0, [1]] = 5
    x[x > 4] = 6
    return [
        x[np.array([1, 0], ctx=ctx)][:, 1],
        np.maximum(x, 2).max(0) / np.arange(1, 3, ctx=ctx),
        np.where(x > 2, x, 0) @ np.eye(2, ctx=ctx) + np.full((2,), 2, ctx=ctx),
        np.pad(np.insert(x, 1, 7, 0), 1, "edge"),
        np.quantile(np.delete(x, np.array([0], ctx=ctx)), np.array([0.5], ctx=ctx)),
        np.unique(np.ones_like(x)),
        np.linalg.norm(npx.softmax(x)),
        np.random.uniform(3, 3, size=2, ctx=ctx),
        np.random.multinomial(4, np.array([1, 0], ctx=ctx)),
    ]


def test_results_stay_on_the_gpu_and_equal_the_cpus(gpu):
    for there, here in zip(results(mx.gpu(gpu.index)), results(mx.cpu()), strict=True):
        assert there.ctx == mx.gpu(gpu.index) and there._tensor.device is gpu
        assert_allclose(there.asnumpy(), here.asnumpy(), rtol=1e-5)


def test_printing_names_the_gpu(gpu):
    x = np.ones(2, ctx=npx.gpu())
    assert (repr(x), str(x), str(x[0])) == ("array([1., 1.], ctx=gpu(0))", "[1. 1.] @gpu(0)", "1.0")
