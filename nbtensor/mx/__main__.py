"""`python -m nbtensor.mx script.py args`: run a program in which `import mxnet` is this."""

import os
import runpy
import sys
from types import TracebackType

from nbtensor.mx.importing import install

_USAGE = """\
usage: python -m nbtensor.mx script.py [arguments]
       python -m nbtensor.mx -m module [arguments]

Runs an MXNet program unchanged: `import mxnet` gives nbtensor.mx."""


def main(arguments: list[str]) -> int:
    """Run the program as Python itself would, and return the exit status."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    as_module = arguments[:1] == ["-m"]
    arguments = arguments[as_module:]
    if not arguments or arguments[0].startswith("-"):
        print(_USAGE, file=sys.stderr)
        return 2
    program = arguments[0]
    if not as_module and not os.path.exists(program):
        print(f"python -m nbtensor.mx: there is no file {program!r}.", file=sys.stderr)
        return 2

    install()
    sys.argv = arguments
    try:
        if as_module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            if not sys.flags.safe_path:  # -m put the working folder first; a script wants its own
                sys.path[0] = os.path.dirname(os.path.realpath(program))
            runpy.run_path(program, run_name="__main__")
    except Exception as error:
        frames = _from_the_program(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _from_the_program(frames: TracebackType | None) -> TracebackType | None:
    """The traceback without the frames that only started the program."""
    while frames and frames.tb_frame.f_globals.get("__file__") in (__file__, runpy.__file__):
        frames = frames.tb_next
    return frames


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
