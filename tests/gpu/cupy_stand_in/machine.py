"""The state of the make-believe GPUs."""

import threading

COUNT = 2


class Machine(threading.local):
    """As in CUDA, each thread has its own current device."""

    def __init__(self):
        self.current = 0
        self.waits = 0  # calls at which a real host would have waited for the device
        self.linalg = "ignore"


machine = Machine()


def set_device(number):
    if not 0 <= number < COUNT:
        raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
    machine.current = number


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
