import atexit
import gc
import signal

import pytest
from hypothesis import HealthCheck, settings
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import nbtensor as nbt
from nbtensor.core import on_cpu

# Property tests draw the same examples on every run.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Eager code is the reference for compiled code, so here it is all NumPy. Notebooks run as users
# have them, and compiler/test_eager_kernels.py switches the kernels on.
on_cpu._has_compiler = lambda: False

# A script's background job ignores Ctrl-C, and the tests that send it would then train for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _seeded():
    nbt.random.seed(0)


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """Spare the collector the millions of objects that pytest and earlier files have made."""
    gc.freeze()


@pytest.fixture
def shell(tmp_path):
    """A new IPython, in this process."""
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path))
    atexit.unregister(shell.atexit_operations)  # it would keep every shell, and clear each at exit
    yield shell
    shell.cleanup()
    InteractiveShell.clear_instance()
