"""Time the same Gluon training loops on nbtensor.mx and on real MXNet, in turns.

Usage: python -m benchmarks.mxnet PYTHON [--rounds N] [--seconds S] [--cpu-time]

PYTHON is an interpreter that has MXNet 1.9.1. It runs this file too, so this imports only NumPy.
Both get the same cores and threads (BENCHMARK_THREADS), weights and batches, and must agree on the
loss. Each figure is the best round's time for a step, compiling left out.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import time

import numpy as np

BATCHES = 4
WARM_UP = 8  # steps, after which the losses are compared


def mlp(nn):
    return [nn.Dense(256, activation="relu"), nn.Dense(10)]


def small_mlp(nn):
    return [nn.Dense(32, activation="tanh"), nn.Dense(32, activation="tanh"), nn.Dense(10)]


def lenet(nn):
    return [
        *(nn.Conv2D(6, 5, activation="relu"), nn.MaxPool2D(2)),
        *(nn.Conv2D(16, 5, activation="relu"), nn.MaxPool2D(2)),
        *(nn.Dense(120, activation="relu"), nn.Dense(84, activation="relu"), nn.Dense(10)),
    ]


# The layers, the shape of a batch, and the optimizer.
WORKLOADS = {
    "MLP 784-256-10, batch 256": (mlp, (256, 784), "sgd"),
    "MLP 784-256-10, batch 64, Adam": (mlp, (64, 784), "adam"),
    "MLP 20-32-32-10, batch 32": (small_mlp, (32, 20), "sgd"),
    "LeNet, batch 64": (lenet, (64, 1, 28, 28), "sgd"),
    "LeNet, batch 256": (lenet, (256, 1, 28, 28), "sgd"),
}


def training_step(mx, workload, hybridize):
    """A function that takes one step and returns its loss, as a notebook's loop would."""
    layers, shape, optimizer = WORKLOADS[workload]
    nd, gluon, random = mx.nd, mx.gluon, np.random.RandomState(0)
    batches = [
        (nd.array(random.rand(*shape)), nd.array(random.randint(10, size=shape[0])))
        for _ in range(BATCHES)
    ]
    net, loss_of = gluon.nn.HybridSequential(), gluon.loss.SoftmaxCrossEntropyLoss()
    net.add(*layers(gluon.nn))
    net.initialize()
    net(batches[0][0])
    for param in net.collect_params().values():
        param.set_data(nd.array(random.uniform(-0.07, 0.07, param.shape)))
    if hybridize:
        net.hybridize(static_alloc=True, static_shape=True)
    rate = 0.05 if optimizer == "sgd" else 1e-4
    trainer = gluon.Trainer(net.collect_params(), optimizer, {"learning_rate": rate})

    def step(number):
        x, y = batches[number % BATCHES]
        with mx.autograd.record():
            loss = loss_of(net(x), y)
        loss.backward()
        trainer.step(len(x))
        return loss

    return step


def serve(module, clock):
    """Answer each line of the input, a workload to time, with a line of output."""
    mx, started = importlib.import_module(module), {}
    for line in sys.stdin:
        workload, hybridize, seconds = json.loads(line)
        if (workload, hybridize) not in started:
            step = training_step(mx, workload, hybridize)
            losses = [float(step(number).mean().asscalar()) for number in range(WARM_UP)]
            started[workload, hybridize] = step, losses[-1]
        step, loss = started[workload, hybridize]
        mx.nd.waitall()
        count, start = 0, clock()
        while clock() - start < seconds:
            for number in range(BATCHES):
                step(number)
            mx.nd.waitall()  # MXNet's calls only queue the work
            count += BATCHES
        print(json.dumps([(clock() - start) / count, loss]), flush=True)


def start(python, module, cpu_time):
    # Run as a script, this file would be found as `mxnet` itself; -P keeps its folder off the path.
    command = [python, "-P", __file__, module, "--serve", *["--cpu-time"] * cpu_time]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(worker, *request):
    print(json.dumps(request), file=worker.stdin, flush=True)
    if not (answer := worker.stdout.readline()):
        sys.exit(f"{worker.args[0]} could not run the benchmark.")
    return json.loads(answer)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python", help="an interpreter in which `import mxnet` works")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each round")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.python, time.process_time if options.cpu_time else time.perf_counter)

    print(f"Milliseconds a step, on {os.environ.get('OMP_NUM_THREADS', 'all')} thread(s)\n")
    print("| Loop | Hybridized | nbtensor.mx | MXNet | MXNet / ours |\n|---|---|---|---|---|")
    with (
        start(sys.executable, "nbtensor.mx", options.cpu_time) as ours,
        start(options.python, "mxnet", options.cpu_time) as theirs,
    ):
        for workload in WORKLOADS:
            for hybridize in (False, True):
                rounds = [
                    [ask(worker, workload, hybridize, options.seconds) for worker in (ours, theirs)]
                    for _ in range(options.rounds)
                ]
                (a, our_loss), (b, their_loss) = np.min(rounds, 0)
                if not np.isclose(our_loss, their_loss, rtol=1e-3):
                    sys.exit(f"{workload}: our loss is {our_loss}, but MXNet's is {their_loss}.")
                cells = workload, "yes" if hybridize else "no", f"{a * 1e3:.2f}", f"{b * 1e3:.2f}"
                print("|", " | ".join(cells), f"| {b / a:.2f} |", flush=True)


if __name__ == "__main__":
    main()
