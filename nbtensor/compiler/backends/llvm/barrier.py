"""Where the threads of a step wait for each other.

Each thread counts its arrivals in a cache line of its own. A waiting thread spins for some
microseconds, then offers its core to others, and after that sleeps.
"""

from nbtensor.compiler.backends.llvm import libm
from nbtensor.compiler.backends.llvm.kernels import FLAG
from nbtensor.compiler.machine import Machine
from nbtensor.compiler.passes.memory import LINE

_SPINS, _YIELDS, _NAP_MICROSECONDS = 500, 500, 50


def is_available() -> bool:
    return {"sched_yield", "usleep"} <= libm.addresses().keys()


def barrier(machine: Machine, threads: int, counts: int) -> str:
    """`wait(arena, thread)`, for counts at this offset. It is true if the step has failed."""
    x86 = machine.triple.startswith("x86")
    return f"""
declare i32 @{libm.PREFIX}sched_yield()
declare i32 @{libm.PREFIX}usleep(i32)
{"declare void @llvm.x86.sse2.pause()" if x86 else ""}
define internal i1 @wait(ptr %arena, i64 %thread) nounwind {{
entry:
  %flag = getelementptr i8, ptr %arena, i64 {FLAG}
  %counts = getelementptr i8, ptr %arena, i64 {counts}
  %own = getelementptr [{LINE} x i8], ptr %counts, i64 %thread
  %before = load atomic i64, ptr %own monotonic, align 8
  %goal = add i64 %before, 1
  store atomic i64 %goal, ptr %own release, align 8
  br label %look
look:
  %other = phi i64 [0, %entry], [%next, %arrived], [%other, %again]
  %tries = phi i64 [0, %entry], [%tries, %arrived], [%more, %again]
  %theirs = getelementptr [{LINE} x i8], ptr %counts, i64 %other
  %count = load atomic i64, ptr %theirs acquire, align 8
  %there = icmp uge i64 %count, %goal
  %state = load atomic i8, ptr %flag monotonic, align 1
  %failed = icmp ne i8 %state, 0
  br i1 %failed, label %done, label %sound
sound:
  br i1 %there, label %arrived, label %missing
arrived:
  %next = add i64 %other, 1
  %all = icmp eq i64 %next, {threads}
  br i1 %all, label %done, label %look
missing:
  %more = add i64 %tries, 1
  %early = icmp ult i64 %tries, {_SPINS}
  br i1 %early, label %spin, label %late
spin:
  {"call void @llvm.x86.sse2.pause()" if x86 else ""}
  br label %again
late:
  %hopeful = icmp ult i64 %tries, {_SPINS + _YIELDS}
  br i1 %hopeful, label %yield, label %nap
yield:
  %yielded = call i32 @{libm.PREFIX}sched_yield()
  br label %again
nap:
  %napped = call i32 @{libm.PREFIX}usleep(i32 {_NAP_MICROSECONDS})
  br label %again
again:
  br label %look
done:
  ret i1 %failed
}}"""
