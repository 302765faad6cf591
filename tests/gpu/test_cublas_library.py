"""Which cuBLAS is called, when a process has two."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from cupy_stand_in.kernels import COMPILER

from nbtensor.compiler.backends.cuda import cublas

CALLS = "SetStream_v2 SetWorkspace_v2 SgemmStridedBatched DgemmStridedBatched"


def built(path, source, *libraries):
    command = [COMPILER, "-shared", "-fPIC", "-o", path, "-x", "c++", "-", "-x", "none", *libraries]
    subprocess.run(command, input=f'extern "C" {{ {source} }}', text=True, check=True)
    return str(path)


@pytest.mark.skipif(sys.platform != "linux" or not COMPILER, reason="It builds Linux libraries.")
def test_it_is_the_one_that_made_cupys_handle(tmp_path, monkeypatch):
    def version(number):
        calls = (f"int cublas{name}() {{ return {number}; }}" for name in CALLS.split())
        return built(tmp_path / f"libcublas.so.{number}", " ".join(calls))

    pytorchs = SimpleNamespace(abs_path=version(12))
    source = "int cublasSetStream_v2(); int use() { return cublasSetStream_v2(); }"
    extension = SimpleNamespace(__file__=built(tmp_path / "extension.so", source, version(13)))
    finder = SimpleNamespace(load_nvidia_dynamic_lib=lambda name: pytorchs)
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", finder)
    monkeypatch.setitem(sys.modules, "cupy_backends.cuda.libs", SimpleNamespace(cublas=extension))
    assert cublas.library.__wrapped__().cublasSetWorkspace_v2(0, 0, 0) == 13
