"""All the decisions about a program, made before any code is written."""

from dataclasses import dataclass

from nbtensor.compiler.backends.interface import ProgramSpec
from nbtensor.compiler.cores import cores
from nbtensor.compiler.ir import Access, Kernel, buffer_of, each_kernel, with_counts
from nbtensor.compiler.passes import row_major
from nbtensor.compiler.passes.blocking import choose_blocks
from nbtensor.compiler.passes.fuse import fuse, mark_stores
from nbtensor.compiler.passes.lower import HasOp, Shared, lower
from nbtensor.compiler.passes.memory import (
    Arena,
    arrange,
    choose_borrowed,
    choose_steady,
    hasten,
    worth_writing_directly,
)
from nbtensor.compiler.passes.partial_sums import in_stages
from nbtensor.compiler.passes.streams import note_sequences
from nbtensor.compiler.passes.threads import threads_worth_using
from nbtensor.compiler.passes.traffic import reduce_traffic
from nbtensor.compiler.passes.vectors import choose_vectors
from nbtensor.native import Machine

_SELDOM = 0.05  # how often the other graphs, and all set-up, count as running beside the first


@dataclass
class KernelSchedule:
    """One graph as kernels."""

    setup: list[Kernel]  # run once in each call
    body: list[Kernel]  # run at each step
    feeds: list[Access]
    outputs: list[Access]


@dataclass
class Plan:
    schedules: list[KernelSchedule]
    shared: Shared
    arena_size: int
    threads: int
    batched: bool
    keeps_setup: bool  # from one call to the next


def make_plan(spec: ProgramSpec, machine: Machine, has_op: HasOp, threads: int | None = 1) -> Plan:
    """Graphs that share their state, laid out to suit the first. `threads=None` chooses."""
    spec = spec._replace(direct=worth_writing_directly(spec))
    lowered, shared = lower(spec, has_op, machine.lanes)
    schedules = []
    for each in lowered:
        body = reduce_traffic(each.body)
        body = row_major.outputs_apart(body) if spec.eager else body
        schedules.append(KernelSchedule(fuse(each.setup), fuse(body), each.feeds, each.outputs))
    kernels = []
    for schedule in schedules:
        mark_stores(schedule.setup + schedule.body)
        kernels += [(kernel, _SELDOM) for kernel in schedule.setup]
        for kernel, count in with_counts(schedule.body):
            kernels.append((kernel, count * (1 if schedule is schedules[0] else _SELDOM)))
            for target in kernel.stores():
                buffer_of(target).refills = 1 if target.shifts else count
    choose_vectors(kernels, machine, spec.eager)

    arena = Arena(machine)
    for access in (*shared.state.values(), *(place for place, _ in shared.constants)):
        arena.keep(buffer_of(access))
    for schedule in schedules:
        # Only now, so that no layout is chosen that would be slow if they did change.
        choose_steady([schedule.feeds[number] for number in spec.unchanging or ()])
        schedule.setup, schedule.body = arrange(schedule.setup, hasten(schedule.body))
        if spec.eager:
            schedule.body = row_major.transposed_directly(schedule.body)
        schedule.body = in_stages(schedule.body, machine)
        for kernel in each_kernel(schedule.setup + schedule.body):
            choose_blocks(kernel, machine)
        arrays = [*schedule.feeds, *(schedule.outputs[each.output] for each in spec.direct)]
        choose_borrowed(arrays, spec.batched, each_kernel(schedule.setup + schedule.body), machine)
        for output in schedule.outputs:
            arena.keep(buffer_of(output))
        schedule.setup = arena.keep_padded(schedule.setup, schedule.body)
    arena.share_in_turn([([*map(buffer_of, s.feeds)], s.setup + s.body) for s in schedules])
    for kernel in schedules[0].body if spec.eager else ():
        row_major.join_rows(kernel)
    threads = threads or threads_worth_using(schedules[0].body, machine, cores())
    for schedule in schedules if threads == 1 else ():  # a thread would fetch the others' rows too
        note_sequences(schedule.body)
    return Plan(schedules, shared, arena.size, threads, spec.batched, spec.unchanging is not None)
