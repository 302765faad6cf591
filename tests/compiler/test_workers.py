"""The threads of a step, when a call is broken off or Python is on its way out."""

import gc
import subprocess
import sys
import threading
import time

import pytest

import nbtensor as nbt
from nbtensor.compiler.backends.llvm import workers

START = """
import faulthandler, random, signal, threading, time
import nbtensor as nbt

faulthandler.dump_traceback_later(100, exit=True)
f = nbt.jit(lambda a, b: nbt.tanh(a @ b) @ b, threads={threads})
a, b = nbt.random.normal(shape=(2, 96, 96))
expected = f(a, b).tolist()
"""

INTERRUPTS = """
def call_until_interrupted():
    # A function, since Python 3.13.0 lets an interrupt at a loop's end escape the `try` around it.
    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
    while signal.getitimer(signal.ITIMER_REAL)[0]:
        f(b, a)
    time.sleep(1)  # ends at once, unless a finaliser has swallowed the interrupt

signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)
for _ in range(400):
    try:
        call_until_interrupted()
    except KeyboardInterrupt:
        assert f(a, b).tolist() == expected and f.backend == "llvm"
print(True)
"""

AFTER_THE_END = """
def late():
    threading.main_thread().join()
    print(f(a, b).tolist() == expected)

threading.Thread(target=late).start()
"""


def check_script(text, threads):
    command = [sys.executable, "-c", START.format(threads=threads) + text]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout == "True\n", done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="It needs an interval timer.")
@pytest.mark.parametrize("threads", [1, 3])
def test_an_interrupt_at_any_moment_leaves_the_function_compiled_and_right(threads):
    check_script(INTERRUPTS, threads)


def test_a_thread_can_go_on_after_the_main_one_has_ended():
    check_script(AFTER_THE_END, 2)


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_step_runs_on_as_many_threads_as_the_system_will_start(monkeypatch, allowed):
    start, started = threading.Thread.start, []

    def start_a_few(thread):
        if len(started) == allowed:
            raise RuntimeError("can't start new thread")
        started.append(start(thread))

    monkeypatch.setattr(threading.Thread, "start", start_a_few)
    monkeypatch.setattr(workers, "usable_processors", lambda: 4)
    f, x = nbt.jit(nbt.matmul, threads=4, strict=True), nbt.ones((128, 128))
    assert (f(x, x) == 128).all()


def test_the_threads_end_with_their_function():
    before = set(threading.enumerate())
    f, x = nbt.jit(nbt.matmul, threads=3), nbt.ones((128, 128))
    f(x, x)
    started = set(threading.enumerate()) - before
    del f
    gc.collect()
    deadline = time.monotonic() + 30
    for thread in started:
        thread.join(deadline - time.monotonic())
    assert not any(thread.is_alive() for thread in started)
