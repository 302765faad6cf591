"""`nbtensor doctor`: what is installed, what works, and how to get what is missing."""

import os
import platform
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from importlib import import_module, metadata
from pathlib import Path
from typing import NamedTuple

from packaging.markers import Marker

import nbtensor as nbt
from nbtensor import native
from nbtensor.display.explorer.layout import run_dot
from nbtensor.jupyter import assets, kernel

OK, ABSENT, BROKEN = "ok", "--", "FAIL"  # only the last is a fault

_EXTRAS = {"lab": "nbtensor lab and the tutorials", "onnx": "ONNX files", "cluster": "clusters"}


class Check(NamedTuple):
    state: str
    subject: str
    detail: str
    install: str = ""  # the requirement that would fix it


def examine() -> tuple[str, bool]:
    """The report, and whether all that nbtensor needs is there and works."""
    packages = list(_packages())
    sections = {
        "Packages": packages,
        "Devices": list(_devices()),
        "Features": [
            _compiler(expected=any(check.subject == "llvmlite" for check in packages)),
            _tried("graph layout", _graph_layout),
            _tried("widgets", _widgets),
            _kernel(),
        ],
    }
    checks = [check for section in sections.values() for check in section]
    width = max(len(check.subject) for check in checks)
    lines = [
        f"nbtensor {nbt.__version__}, in {Path(nbt.__file__).parent}",
        f"Python {platform.python_version()}, at {sys.executable}",
        platform.platform(),
    ]
    for title, section in sections.items():
        lines += ["", title, *(f"  {x.state:<5}{x.subject:<{width}}  {x.detail}" for x in section)]

    faults = [check.subject for check in checks if check.state == BROKEN]
    lines += ["", f"Not in order: {', '.join(faults)}." if faults else "nbtensor is ready to use."]
    for state, words in ((BROKEN, "To mend it:"), (ABSENT, "To add what is optional:")):
        if wanted := [x.install for x in checks if x.state == state and x.install]:
            lines += [words, f"    {pip_install(*wanted)}"]
    return "\n".join(lines), not faults


def pip_install(*requirements: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements])


def _packages() -> Iterator[Check]:
    try:
        requirements = metadata.requires("nbtensor") or []
    except metadata.PackageNotFoundError:
        yield Check(BROKEN, "nbtensor", "not installed: run pip install . in its folder")
        return
    for requirement in requirements:
        wanted, _, marker = (part.strip() for part in requirement.partition(";"))
        extra = re.search(r"extra == .(\w+)", marker)
        if extra and extra[1] not in _EXTRAS:
            continue
        if marker and not Marker(marker).evaluate({"extra": extra[1] if extra else ""}):
            continue  # it is for another platform
        name, least = re.split(r"[^\w.-]", wanted)[0], re.search(r">=\s*([\d.]+)", wanted)
        lacking, use = (ABSENT, f" (for {_EXTRAS[extra[1]]})") if extra else (BROKEN, "")
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            yield Check(lacking, name, f"not installed{use}", wanted)
            continue
        if least and _release(version) < _release(least[1]):
            yield Check(lacking, name, f"{version}, but {least[1]} is needed{use}", wanted)
        else:
            yield Check(OK, name, version)


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def _devices() -> Iterator[Check]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    yield Check(OK, "cpu", f"{platform.machine()}, {cores} core{'s' * (cores != 1)}")
    try:
        nbt.gpu()
    except nbt.DeviceError as error:
        yield Check(ABSENT, "gpu", str(error))
    for device in nbt.gpus():
        yield _tried(str(device), lambda device=device: _gpu(device))  # type: ignore[misc]


def _tried(subject: str, trial: Callable[[], str]) -> Check:
    try:
        return Check(OK, subject, trial())
    except Exception as error:
        return Check(BROKEN, subject, f"{type(error).__name__}: {' '.join(str(error).split())}")


def _gpu(device: nbt.Device) -> str:
    cupy = import_module("cupy")
    x = nbt.ones((2, 2), device=device)
    (x @ x).sum().item()  # a kernel and cuBLAS, which are installed apart from the driver
    facts = cupy.cuda.runtime.getDeviceProperties(device.index)
    memory = f"{facts['totalGlobalMem'] / 2**30:.0f} GiB"
    return f"{facts['name'].decode()}, {memory}, CuPy {cupy.__version__}"


def _compiler(*, expected: bool) -> Check:
    if expected or native.is_available():
        return _tried("native training", _native_training)
    way = "llvmlite has no wheel for this Python here. For full speed, use Python 3.12 or 3.13."
    return Check(ABSENT, "native training", way)


def _native_training() -> str:
    model = nbt.nn.Linear(2, 1)
    run = nbt.fit(
        model,
        (nbt.ones((4, 2)), nbt.ones((4, 1))),
        loss=nbt.nn.mse_loss,
        optimizer=nbt.optim.SGD(model.parameters(), lr=0.1),
        steps=2,
        compile=True,
        live=False,
    )
    if run.backend != "llvm":
        raise RuntimeError(f"the step ran on {run.backend}, not as native code")
    return f"compiled a step for {import_module('llvmlite.binding').get_host_cpu_name()}"


def _graph_layout() -> str:
    run_dot("digraph { a -> b }")
    return "Graphviz laid out a graph"


def _widgets() -> str:
    import_module("anywidget")
    assets.module("dashboard/index.js")
    return "anywidget and the scripts load"


def _kernel() -> Check:
    try:
        from jupyter_core.paths import jupyter_path
    except ImportError:
        return Check(ABSENT, "kernel", "Jupyter is not installed for this Python")
    for parent in jupyter_path("kernels"):
        for spec in sorted(Path(parent).glob("*/kernel.json")):
            if kernel.python_of(spec.parent) == sys.executable:
                return Check(OK, "kernel", str(spec.parent))
    return Check(ABSENT, "kernel", "not registered for this Python: nbtensor install-kernel")
