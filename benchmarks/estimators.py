"""`estimators.Classifier` beside scikit-learn's `MLPClassifier`, on the same rows and settings.

Usage: python -m benchmarks.estimators

Each fit is the first in a new process, so the time includes compiling.
"""

import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median

from sklearn.datasets import make_classification
from sklearn.neural_network import MLPClassifier

from nbtensor.estimators import Classifier

ROWS, SEEDS = 50_000, 3
CASES = [((100,), 200, 20), ((64, 32), 32, 10), ((256, 128), 200, 10)]  # layers, batch, epochs


def measure(ours, layers, batch, epochs, seed):
    X, y = make_classification(ROWS + 10_000, 30, n_informative=15, n_classes=5, random_state=0)
    X = ((X - X.mean(0)) / X.std(0)).astype("float32")
    same = {"hidden_layer_sizes": layers, "batch_size": batch, "random_state": seed}
    if ours:
        estimator = Classifier(epochs=epochs, **same)
    else:
        estimator = MLPClassifier(max_iter=epochs, n_iter_no_change=epochs, **same)
    warnings.simplefilter("ignore")  # that it stopped at max_iter
    start = time.perf_counter()
    estimator.fit(X[:ROWS], y[:ROWS])
    return time.perf_counter() - start, estimator.score(X[ROWS:], y[ROWS:])


def in_new_process(*case):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure, *case).result()


def main():
    print("| Layers | Batch | Epochs | `Classifier` | `MLPClassifier` | Faster | Accuracy |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for case in CASES:
        runs = [
            [in_new_process(side, *case, seed) for side in (True, False)] for seed in range(SEEDS)
        ]
        (ours, right), (theirs, also) = (
            map(median, zip(*side, strict=True)) for side in zip(*runs, strict=True)
        )
        cells = (
            f"{ours:.2f} s",
            f"{theirs:.2f} s",
            f"{theirs / ours:.1f}x",
            f"{right:.1%}, {also:.1%}",
        )
        print("|", " | ".join(map(str, (*case, *cells))), "|", flush=True)


if __name__ == "__main__":
    main()
