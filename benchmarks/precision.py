"""LeNet-5's accuracy on Fashion-MNIST, trained in float32 and in bfloat16.

Usage: python -m benchmarks.precision FOLDER [--epochs N] [--seeds N]
"""

import argparse
from statistics import mean
from typing import Any

import numpy as np

import nbtensor as nbt
from benchmarks.lenet import lenet
from nbtensor import data, nn, optim


def accuracy(train: Any, test: Any, precision: Any, epochs: int, seed: int) -> float:
    nbt.random.seed(seed)
    model = lenet()
    optimizer = optim.Adam(model.parameters())
    options = {"loss": nn.cross_entropy, "batch_size": 64, "compile": True, "live": False}
    # A last epoch at a low rate keeps the noise of single steps out of the comparison.
    for lr, count in ((1e-3, epochs - 1), (1e-4, 1)):
        optimizer.lr = lr
        nbt.fit(model, train, optimizer=optimizer, epochs=count, precision=precision, **options)
    return float(np.mean(np.asarray(nbt.jit(model)(test[0])).argmax(1) == test[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="where Fashion-MNIST's four files are")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    parts = (data.fashion_mnist(options.folder, train=train) for train in (True, False))
    train, test = (
        (part.X.reshape(-1, 1, 28, 28) / np.float32(part.X.max()), part.y) for part in parts
    )
    for precision in ("float32", "bfloat16"):
        found = [accuracy(train, test, precision, options.epochs, n) for n in range(options.seeds)]
        print(f"{precision}: {mean(found):.2%} ({', '.join(f'{x:.2%}' for x in found)})")


if __name__ == "__main__":
    main()
