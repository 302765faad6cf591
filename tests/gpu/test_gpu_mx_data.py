import numpy as np
from numpy.testing import assert_array_equal

from nbtensor import mx
from nbtensor.mx import nd
from nbtensor.mx.gluon.data import ArrayDataset, DataLoader
from nbtensor.mx.gluon.data.vision import transforms as T

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 6, 8, 3), np.uint8)


def test_pictures_on_a_gpu_stay_there_and_give_the_cpus_batches(gpu):
    def batches(ctx):
        X = nd.array(PIXELS, ctx, "uint8")
        steps = [T.Resize(5), T.ToTensor(), T.Normalize(0.5, (1, 2, 4))]
        for first in ([], [T.CenterCrop(4)]):  # a batch at once, and sample by sample
            data = ArrayDataset(X, [0, 1, 2]).transform_first(T.Compose(first + steps))
            yield next(iter(DataLoader(data, 3)))[0]
        yield next(iter(DataLoader(ArrayDataset(X, np.arange(3)).transform_first(steps[1]), 3)))[0]
        yield next(mx.io.NDArrayIter(X, batch_size=4)).data[0]

    ctx = mx.gpu(gpu.index)
    for got, want in zip(batches(ctx), batches(mx.cpu()), strict=True):
        assert got.context == ctx
        assert_array_equal(got.asnumpy(), want.asnumpy(), strict=True)
