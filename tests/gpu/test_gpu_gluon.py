"""Gluon's blocks and trainer on a GPU, alone and beside the CPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from nbtensor import mx
from nbtensor.mx import autograd, gluon
from nbtensor.mx.gluon import nn

X = np.cos(np.arange(64.0) ** 2).reshape(4, 1, 4, 4)


def trained(contexts, optimizer, folder):
    mx.random.seed(0)
    net = nn.HybridSequential()
    net.add(nn.Conv2D(2, 2, activation="tanh"), nn.AvgPool2D(), nn.HybridLambda("flatten"))
    net.add(nn.HybridLambda(lambda F, x: x.expand_dims(0)), gluon.rnn.GRU(2), nn.LayerNorm())
    net.initialize(mx.init.Xavier(), contexts)
    net.hybridize(mx.cpu() not in contexts)
    trainer = gluon.Trainer(net.collect_params(), optimizer, {"learning_rate": 0.05})
    for _ in range(2):
        parts = (gluon.utils.split_and_load(x, contexts) for x in (X, [0, 1, 1, 0]))
        with autograd.record():
            losses = [gluon.loss.SoftmaxCELoss()(net(x)[0], y) for x, y in zip(*parts, strict=True)]
        autograd.backward(losses)
        trainer.step(4)
        trainer.save_states(folder / "s"), trainer.load_states(folder / "s")
    net.save_parameters(folder / "p"), net.load_parameters(folder / "p")
    return net[0].weight.list_data()


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "lamb"])
def test_training_equals_the_cpus(gpu, optimizer, tmp_path):
    pytest.importorskip("safetensors")
    (expected,) = trained([mx.cpu()], optimizer, tmp_path)
    for contexts in ([mx.gpu(gpu.index)], [mx.gpu(gpu.index), mx.cpu()]):
        copies = trained(contexts, optimizer, tmp_path)
        assert [x.context for x in copies] == contexts and copies[0]._tensor.device is gpu
        for weights in copies:
            assert_allclose(weights.asnumpy(), expected.asnumpy(), atol=2e-4)
