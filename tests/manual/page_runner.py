"""Run a page's examples as the cells of one notebook, in a process of their own.

Examples load extensions, set options and change what `import mxnet` means. A process for each page
undoes all that, and forking them from one server pays for the imports only once.
"""

import os
import sys

import fork_server

PATIENCE = 300  # seconds; only a page that hangs waits this long


def run_page(examples, folder):
    """What went wrong, or None. The examples start in an empty folder under `folder`."""
    process = fork_server.context().Process(target=_run, args=(examples, folder))
    process.start()
    try:
        process.join(PATIENCE)
        status = process.exitcode
    finally:
        process.kill()
        process.join()
    output = (folder / "output.txt").read_text(encoding="utf-8")
    if status != 0 or "DisplayWarning" in output:  # a view that cannot be drawn only warns
        return f"{output[-5000:]}\nThe exit status is {status}."
    return None


def _run(examples, folder):
    log = (folder / "output.txt").open("w", encoding="utf-8", buffering=1)
    sys.stdout = sys.stderr = log
    (folder / "work").mkdir()
    os.chdir(folder / "work")

    import matplotlib
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    matplotlib.use("agg")
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(
        config=config, ipython_dir=str(folder), xmode="Plain", colors="nocolor"
    )
    shell.kernel = None  # so that the views take this for a notebook, and draw themselves
    for line, code in examples:
        if not shell.run_cell(code, store_history=True).success:
            sys.exit(f"The example at line {line} failed.")
