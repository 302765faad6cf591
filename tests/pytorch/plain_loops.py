"""Training one model twice: with `fit`, and a copy of it with PyTorch's usual loop."""

import copy

import torch

import nbtensor as nbt


def plain_loop(model, batches, loss, optimizer, scheduler=None):
    losses = []
    for *inputs, target in batches:
        optimizer.zero_grad()
        value = loss(model(*(x.clone() for x in inputs)), target)
        value.backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        losses.append(value.item())
    return losses


def batches_of(data, size, epochs=1):
    return list(zip(*(column.split(size) for column in data), strict=True)) * epochs


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 10)


def assert_trains_alike(model, data, loss, new_optimizer=sgd, *, size=8, epochs=2, **options):
    """The losses, weights, buffers and optimiser's state are PyTorch's. Returns the run."""
    twin = copy.deepcopy(model)
    optimizer, its_optimizer = new_optimizer(model), new_optimizer(twin)
    settings = {"batch_size": size, "epochs": epochs, "shuffle": False, "live": False}
    run = nbt.fit(model, data, loss=loss, optimizer=optimizer, **settings, **options)
    expected = plain_loop(twin, batches_of(data, size, epochs), loss, its_optimizer)
    assert_close(run.history["loss"], expected)
    assert_close(model.state_dict(), twin.state_dict())
    assert_close(optimizer.state_dict()["state"], its_optimizer.state_dict()["state"])
    assert all(x.grad is None for x in model.parameters())
    return run
