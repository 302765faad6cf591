"""`import mxnet` gives `nbtensor.mx` when it is asked to, and only then."""

import importlib
import subprocess
import sys
import warnings

import nbformat
import pytest
from nbclient import NotebookClient

from nbtensor import mx
from nbtensor.jupyter import kernel, mxnet_fallback

SUBMODULES = """
autograd base context engine gluon gluon.block gluon.data gluon.data.dataset gluon.data.vision
gluon.data.vision.datasets gluon.data.vision.transforms gluon.loss gluon.nn gluon.nn.basic_layers
gluon.parameter gluon.rnn gluon.utils image image.image initializer io io.io lr_scheduler metric
ndarray ndarray.ndarray ndarray.linalg ndarray.random numpy numpy.linalg numpy.multiarray
numpy.random numpy_extension
numpy_extension.image numpy_extension.random optimizer optimizer.optimizer profiler random runtime
test_utils util
callback contrib contrib.ndarray contrib.onnx contrib.text contrib.text.embedding
gluon.contrib gluon.contrib.nn
gluon.contrib.estimator.event_handler gluon.model_zoo gluon.model_zoo.vision kvstore model module
ndarray.contrib ndarray.sparse operator recordio symbol visualization
"""


@pytest.fixture(autouse=True)
def _nothing_stays_installed():
    yield
    mx.unload_ipython_extension(None)
    mxnet_fallback.unload_ipython_extension(None)
    for name in [name for name in sys.modules if name.partition(".")[0] == "mxnet"]:
        del sys.modules[name]


@pytest.fixture
def installed_mxnet(tmp_path, monkeypatch):
    """Puts a package named mxnet, with this source, on the path."""

    def make(source):
        (tmp_path / "mxnet").mkdir()
        if source is not None:
            (tmp_path / "mxnet" / "__init__.py").write_text(source)
            (tmp_path / "mxnet" / "base.py").write_text("theirs = True")
        monkeypatch.syspath_prepend(tmp_path)

    return make


def test_importing_mx_shadows_nothing(installed_mxnet):
    installed_mxnet("theirs = True")
    assert mx.nd.NDArray and importlib.import_module("mxnet").theirs


def test_every_submodule_is_our_own_object():
    mx.install()
    mx.install()
    assert importlib.import_module("mxnet") is mx
    for name in SUBMODULES.split():
        module = importlib.import_module(f"mxnet.{name}")
        assert module.__spec__.name == module.__name__, name
        assert module is sys.modules[module.__name__], name
        assert module.__name__.startswith("nbtensor.mx."), name


def test_the_usual_import_statements():
    mx.install()
    import mxnet.ndarray as nd
    import mxnet.numpy
    from mxnet import init, np, npx
    from mxnet.gluon import nn
    from mxnet.gluon.data.vision import transforms
    from mxnet.gluon.nn.basic_layers import Dense
    from mxnet.ndarray.ndarray import NDArray

    assert (nd, np, npx, init) == (mx.nd, mx.np, mx.npx, mx.initializer)
    assert mxnet.numpy is mx.np and nn is mx.gluon.nn and Dense is nn.Dense
    assert transforms is mx.gluon.data.vision.transforms
    assert type(nd.ones(1)) is NDArray


@pytest.mark.parametrize("name", ["mxnet.nothing", "mxnet.gluon.nothing", "mxnet.util.os"])
def test_an_unknown_submodule_is_not_found(name):
    mx.install()
    with pytest.raises(ModuleNotFoundError, match=name):
        importlib.import_module(name)


def test_the_extension_goes_before_an_imported_mxnet_until_it_is_unloaded(installed_mxnet):
    installed_mxnet("theirs = True")
    assert importlib.import_module("mxnet.base").theirs
    mx.load_ipython_extension(None)
    assert importlib.import_module("mxnet.base") is mx.base
    mx.unload_ipython_extension(None)
    assert importlib.import_module("mxnet.base").theirs


def test_the_kernel_leaves_a_working_mxnet_alone(installed_mxnet):
    installed_mxnet("from . import base\nimport mxnet as itself")
    mxnet_fallback.load_ipython_extension(None)
    assert importlib.import_module("mxnet.base").theirs
    assert sys.modules["mxnet"].itself is sys.modules["mxnet"] is not mx


@pytest.mark.parametrize("fault", ["import numpy; numpy.PZERO", "import a_missing_dependency"])
def test_the_kernel_stands_in_for_a_broken_mxnet_and_says_so(installed_mxnet, fault):
    installed_mxnet(f"from . import base\n{fault}")
    mxnet_fallback.load_ipython_extension(None)
    with pytest.warns(UserWarning, match="fails to import .*(PZERO|a_missing).*stands in"):
        from mxnet.base import MXNetError
    assert MXNetError is mx.MXNetError and sys.modules["mxnet"] is mx


def test_an_empty_folder_is_no_mxnet(installed_mxnet):
    installed_mxnet(None)
    mxnet_fallback.load_ipython_extension(None)
    with warnings.catch_warnings(action="error"):
        assert importlib.import_module("mxnet") is mx


def test_the_real_kernel_loads_nothing_until_mxnet_is_imported():
    source = (
        "import sys\n"
        "assert 'nbtensor' in get_ipython().extension_manager.loaded\n"
        "assert 'nbtensor.mx' not in sys.modules\n"
        "from mxnet import np\n"
        "print(np.arange(2), np.__name__)"
    )
    cell = nbformat.v4.new_code_cell(source)
    with kernel.offered():
        NotebookClient(nbformat.v4.new_notebook(cells=[cell]), kernel_name="nbtensor").execute()
    assert cell.outputs[0].text == "[0. 1.] nbtensor.mx.np\n"


def run(*arguments, cwd=None):
    command = [sys.executable, "-m", "nbtensor.mx", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=cwd)


def test_a_script_runs_as_under_python_itself(tmp_path):
    (tmp_path / "beside.py").write_text("import mxnet")
    (tmp_path / "train.py").write_text(
        "import sys, beside\nprint(__name__, sys.argv[1:], beside.mxnet.__name__)\nsys.exit(3)"
    )
    done = run(tmp_path / "train.py", "--help", "-m")
    assert (done.returncode, done.stdout) == (3, "__main__ ['--help', '-m'] nbtensor.mx\n")


def test_a_modules_traceback_starts_in_the_module(tmp_path):
    (tmp_path / "train.py").write_text("import mxnet\nraise KeyError(mxnet.__version__)")
    done = run("-m", "train", cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.endswith("KeyError: '1.9.1'\n")
    assert done.stderr.count("File ") == 1


@pytest.mark.parametrize(
    ("arguments", "says"), [([], "usage"), (["-m"], "usage"), (["gone.py"], "no file 'gone.py'")]
)
def test_a_bad_command_line_is_refused(arguments, says, capsys):
    assert importlib.import_module("nbtensor.mx.__main__").main(arguments) == 2
    assert says in capsys.readouterr().err
