"""ResNet-18 classifying images of 224 px: python -m benchmarks.classifying

The contenders have the same random weights, take turns, and must agree on the scores. PyTorch has
its channels last, and ONNX Runtime runs our export of the model.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
import torch

import nbtensor as nbt
from benchmarks import THREADS
from benchmarks.contenders import clock
from benchmarks.inside_models import resnet_of


def contenders(images: Any) -> dict[str, Callable[[], Any]]:
    torch.manual_seed(0)
    theirs, ours = resnet_of(torch.nn).eval(), resnet_of(nbt.nn).eval()
    ours.load_state_dict({name: x.numpy() for name, x in theirs.state_dict().items()})
    compiled, x = nbt.jit(ours, threads=THREADS, strict=True), nbt.tensor(images)
    theirs.to(memory_format=torch.channels_last).requires_grad_(False)
    last = torch.from_numpy(images).contiguous(memory_format=torch.channels_last)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    with TemporaryDirectory() as folder:
        nbt.export_onnx(ours, path := Path(folder, "model.onnx"), example=x[:1])
        session = onnxruntime.InferenceSession(path, options)
    feeds = {session.get_inputs()[0].name: images}
    return {
        "nbtensor `jit`": lambda: compiled(x).numpy(),
        "PyTorch eager": torch.inference_mode()(lambda: theirs(last).numpy()),
        "ONNX Runtime": lambda: session.run(None, feeds)[0],
    }


def seconds(job: Callable[[], Any], calls: int) -> float:
    start = clock()
    for _ in range(calls):
        job()
    return (clock() - start) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=THREADS, help="for each contender")
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    print("| ResNet-18 | Batch | ms a call | Our lead |\n|---|--:|--:|--:|")
    for batch, calls in ((1, 8), (32, 1)):
        jobs = contenders(np.random.default_rng(0).standard_normal((batch, 3, 224, 224), "f"))
        ours, *others = (job() for job in jobs.values())
        if any(np.abs(ours - scores).max() > 1e-4 * np.abs(scores).max() for scores in others):
            raise SystemExit("The contenders' scores differ.")
        rounds = [[seconds(job, calls) for job in jobs.values()] for _ in range(options.rounds)]
        for n, name in enumerate(jobs):
            lead = f"{median(each[n] / each[0] for each in rounds):.2f}x" if n else ""
            print(f"| {name} | {batch} | {median(each[n] for each in rounds) * 1e3:.1f} | {lead} |")


if __name__ == "__main__":
    main()
