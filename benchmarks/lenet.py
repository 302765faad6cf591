"""Train LeNet-5 on Fashion-MNIST, and check that it reaches 88% on the test set.

Usage: python -m benchmarks.lenet FOLDER [--download] [--epochs N] [--seed N] [--workers N]
"""

import argparse
import sys
from functools import partial

import nbtensor as nbt
from nbtensor import data, nn, optim

GOAL = 0.88


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="where Fashion-MNIST's four files are")
    parser.add_argument("--download", action="store_true")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()

    train = data.fashion_mnist(options.folder, download=options.download)
    test = data.fashion_mnist(options.folder, train=False, download=options.download)
    scale = partial(data.normalize, mean=train.X.mean(), std=train.X.std())

    nbt.random.seed(options.seed)
    model = lenet()
    run = nbt.fit(
        model,
        data.Loader(train, 64, transform=scale, workers=options.workers),
        loss=nn.cross_entropy,
        optimizer=optim.Adam(model.parameters(), lr=1e-3),
        epochs=options.epochs,
        validation=data.Loader(test, 500, shuffle=False, transform=scale),
        metrics=["accuracy"],
        live=False,
    )
    accuracies = run.history["val_accuracy"]
    print("Test accuracy by epoch:", " ".join(f"{value:.2%}" for value in accuracies))
    print(f"{accuracies[-1]:.2%} after {run.seconds:.0f} s on the {run.backend} back end")
    if accuracies[-1] < GOAL:
        sys.exit(f"That is below {GOAL:.0%}.")


if __name__ == "__main__":
    main()
