"""`explain`: what the compiler made of a step, and where its time goes."""

import math
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor import hooks, native
from nbtensor.compiler.backends.llvm.peak import measure_peak, operations_each
from nbtensor.compiler.backends.llvm.program import NativeProgram, NativeRunner
from nbtensor.compiler.ir import Dims, Form, Kernel
from nbtensor.compiler.passes.memory import worth_writing_directly
from nbtensor.compiler.programs import ProfileInput
from nbtensor.graph.devices import CPU

_ROUNDS = 7
_ROUND_SECONDS = 0.01
_MOST_STEPS = 1000  # in a round
_LISTED = 40


@dataclass(frozen=True)
class Fused:
    """Ops that run as one loop. Like kernels, as of repeated layers, are listed once."""

    ops: tuple[str, ...]
    scope: str  # the module or scope of the first op
    shape: Dims
    folded: Dims  # the axes that a product or a reduction runs over
    vectors: int | None  # the size of the axis along which its vectors run
    native: bool  # False if NumPy computes it
    count: int = 1
    seconds: float = 0.0  # in a step, for all `count` of them
    peak_share: float | None = None  # of a product: its speed over the most that its cores can do

    @property
    def label(self) -> str:
        """The ops, with repeats counted."""
        runs = ((name, len(list(same))) for name, same in groupby(self.ops))
        return ", ".join(name if n == 1 else f"{name} ×{n}" for name, n in runs)


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` returns.

    Attributes:
        backend: What ran the step.
        reason: Why there are no kernels to show, if there are none.
        threads: How many shared the step.
        kernels: In the order in which they run.
        seconds: The time of one step, measured just now. Each kernel has its share of it.
    """

    backend: str
    reason: str | None = None
    threads: int = 1
    kernels: tuple[Fused, ...] = ()
    seconds: float = math.nan

    @property
    def fallbacks(self) -> list[str]:
        """The ops that NumPy computes between the native kernels."""
        return sorted({op for kernel in self.kernels if not kernel.native for op in kernel.ops})

    @property
    def summary(self) -> str:
        if self.reason:
            return f"The back end is {self.backend}: {self.reason}."
        ops = sum(len(kernel.ops) * kernel.count for kernel in self.kernels)
        count = sum(kernel.count for kernel in self.kernels)
        return f"{ops} ops run as {count} kernels; {self._rest}."

    @property
    def _rest(self) -> str:
        return f"NumPy computes {', '.join(self.fallbacks)}" if self.fallbacks else "all are native"

    def __repr__(self) -> str:
        # How ops fall into kernels depends on the processor, and this text must not.
        return self.summary if self.reason else f"The ops are compiled by llvm; {self._rest}."

    def __str__(self) -> str:
        slowest = sorted(self.kernels, key=lambda kernel: -kernel.seconds)[:_LISTED]
        rows = [
            f"{k.seconds / self.seconds:6.1%} {k.seconds * 1e6:9.2f} µs  {k.count:3} × "
            f"{k.shape!s:18} {'' if k.native else '(NumPy) '}{k.label}"
            + ("" if k.peak_share is None else f" ({k.peak_share:.0%} of peak)")
            for k in slowest
        ]
        return "\n".join([self.summary, *rows])

    def _repr_mimebundle_(self, **_: object) -> Any:
        return hooks.find("explanation")(self)


def explain(subject: Any) -> Explanation:
    """Which ops were fused, which fell back to NumPy, and where the time goes.

    `subject` is a run from `fit`, or a function from `jit` that has been called. Its step is timed
    again on a copy of its state, so nothing changes.
    """
    subject = getattr(subject, "_last_compiled", None) or subject  # of a hybridized Gluon block
    if not hasattr(subject, "_profile_input"):
        raise TypeError(
            f"explain takes a run from nbt.fit or a function from nbt.jit, but got "
            f"{type(subject).__name__}. A Gluon block must be hybridized, and have run twice."
        )
    given = subject._profile_input
    if given is None or subject.backend == "eager":
        return Explanation("eager", subject._fallback_reason or "no step has been compiled")
    on_cpu = all(node.device is CPU for node in given.spec.graphs[0].nodes)
    if subject.backend != "llvm" or not on_cpu or not native.is_available():
        return Explanation(subject.backend, "only the kernels of llvm can be timed")

    # Reading the clock would slow a tiny step down, so its whole time is taken without.
    seconds, _ = _measure(NativeProgram(given.spec, threads=given.threads), given)
    program = NativeProgram(given.spec, threads=given.threads, timed=True)
    _, ticks = _measure(program, given)
    peak = cache(partial(measure_peak, native.host_machine()))
    turns = dict(_with_turns(program.plan.schedules[0].body))
    counts, shares = Counter[Fused](), defaultdict[Fused, float](float)
    at_peak: dict[Fused, float] = {}  # the seconds that each product would take
    slowest = ticks.max(axis=0).tolist()  # of each kernel's pieces
    for kernel, spent in zip(program.timed[: len(turns)], slowest, strict=False):
        counts[fused := _described(kernel)] += 1
        shares[fused] += spent
        if (head := kernel.head).is_product and head.target.dtype.kind == "f":
            factors, terms = head.operands[0].dtype, math.prod(head.dims + head.inner)
            work = turns[kernel] * terms * operations_each(factors) / program.threads
            at_peak[fused] = at_peak.get(fused, 0) + work / peak(factors)
    scale = seconds / (sum(shares.values()) or 1)

    def timed(kernel: Fused) -> Fused:
        spent, least = shares[kernel] * scale, at_peak.get(kernel, math.nan)
        share = least / spent if spent and not math.isnan(least) else None
        return replace(kernel, count=counts[kernel], seconds=spent, peak_share=share)

    kernels = map(timed, counts)
    return Explanation("llvm", None, program.threads, tuple(kernels), seconds)


def _with_turns(kernels: list[Kernel], turns: float = 1) -> Iterator[tuple[Kernel, float]]:
    """Each that has no body, and how often it runs in a step. NaN if values decide that."""
    for kernel in kernels:
        if not kernel.bodies:
            yield kernel, turns
        each = kernel.head.detail if kernel.head.form is Form.LOOP else math.nan
        for body in kernel.bodies:
            yield from _with_turns(body, turns * each)


def _measure(program: NativeProgram, given: ProfileInput) -> tuple[float, NDArray[Any]]:
    """The seconds of a step, and the ticks of each piece, each in its quietest of a few rounds."""
    runner, steps = program.runner(), 1
    run = _stepping(runner, given)
    # A thread's own time leaves other processes out, but Windows counts it too coarsely.
    is_alone = program.threads == 1 and not program.hosted and sys.platform != "win32"
    clock = time.thread_time if is_alone else time.perf_counter
    seconds, ticks = [], []
    for _ in range(_ROUNDS):
        runner.load(given.state())
        before, start = np.array(runner.ticks()), clock()
        run(steps)
        seconds.append(max(clock() - start, 1e-9) / steps)
        ticks.append((runner.ticks() - before) / steps)
        steps = min(math.ceil(_ROUND_SECONDS / seconds[-1]), _MOST_STEPS)
    # A slow clock may not tick at all in the first round, which has a single step.
    return min(seconds[1:]), np.min(ticks[1:], axis=0).reshape(program.threads, -1)


def _stepping(runner: NativeRunner, given: ProfileInput) -> Callable[[int], object]:
    """A function that takes so many steps. Large arrays are updated in place, but on copies."""
    if not (direct := worth_writing_directly(given.spec)):
        size = len(given.feeds[0]) if given.feeds and given.spec.batched else 0
        rows = np.arange(size, dtype=np.int64)
        return lambda steps: runner.run(0, given.feeds, np.tile(rows, (steps, 1)))
    feeds = list(given.feeds)
    outputs = [np.zeros(y.shape, y.dtype) for y in given.spec.graphs[0].outputs]
    for output, feed, _ in direct:
        if feed is not None:
            outputs[output] = feeds[feed] = feeds[feed].copy()
    call = runner.prepare_call(feeds, outputs)
    return lambda steps: [call() for _ in range(steps)]


def _described(kernel: Kernel) -> Fused:
    head = kernel.head
    origins = list(dict.fromkeys(s.origin for s in kernel.statements if s.origin is not None))
    ops = [origin.name for origin in origins]
    is_named = any(origin.is_one_op for origin in origins)
    if any(statement.commits for statement in kernel.statements) and not is_named:
        ops.append("update")
    scope = origins[0].parent if origins else None
    axis = kernel.axis if kernel.dot is None else kernel.dot
    return Fused(
        tuple(ops) or ("change of layout" if head.form is Form.TRANSPOSE else "copy",),
        ".".join(scope.path) if scope else "",
        head.target.shape if head.form is Form.HOST else kernel.dims,
        head.inner if head.form is Form.FOLD else (),
        None if axis is None else (kernel.dims + head.inner)[axis],
        head.form is not Form.HOST,
    )
