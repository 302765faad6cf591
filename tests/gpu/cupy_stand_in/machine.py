"""The state of the make-believe GPUs."""

import threading

COUNT = 2


class Machine(threading.local):
    """As in CUDA, each thread has its own current device and stream."""

    def __init__(self):
        self.current = 0
        self.contexts = {0}  # the devices that have been chosen, each of which takes memory
        self.waits = 0  # calls at which a real host would have waited for the device
        self.launches = 0  # of kernels, or of whole graphs
        self.captured = None  # while a stream is captured, the work that it has been given
        self.linalg = "ignore"

    def queue(self, work):
        if self.captured is not None:
            return self.captured.append(work)
        self.launches += 1
        work()


machine = Machine()


def set_device(number):
    if not 0 <= number < COUNT:
        raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
    machine.current = number
    machine.contexts.add(number)


class Device:
    def __init__(self, device=None):
        self.id = machine.current if device is None else int(device)
        self._before = []

    def __enter__(self):
        self._before.append(machine.current)
        set_device(self.id)
        return self

    def __exit__(self, *_):
        set_device(self._before.pop())


class Stream:
    ptr = 0

    def __init__(self, non_blocking=False):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def begin_capture(self):
        machine.captured = []

    def end_capture(self):
        work, machine.captured = machine.captured, None
        return Graph(work)


class Graph:
    def __init__(self, work):
        self.work, self._device = work, machine.current

    def launch(self):
        assert machine.current == self._device, "a graph belongs to one device"
        machine.queue(lambda: [each() for each in self.work])
