"""`mx.runtime`: which of MXNet's build options hold here."""

from typing import NamedTuple

from nbtensor.graph.devices import gpus

_NAMES = """
CUDA CUDNN NCCL CUDA_RTC TENSORRT CPU_SSE CPU_SSE2 CPU_SSE3 CPU_SSE4_1 CPU_SSE4_2 CPU_SSE4A
CPU_AVX CPU_AVX2 OPENMP SSE F16C JEMALLOC BLAS_OPEN BLAS_ATLAS BLAS_MKL BLAS_APPLE LAPACK
MKLDNN OPENCV CAFFE PROFILER DIST_KVSTORE CXX14 INT64_TENSOR_SIZE SIGNAL_HANDLER DEBUG TVM_OP
"""


class Feature(NamedTuple):
    """One build option, and whether it is on."""

    name: str
    enabled: bool

    def __repr__(self) -> str:
        return f"{'✔' if self.enabled else '✖'} {self.name}"


def feature_list() -> list[Feature]:
    """Every option. Those that describe MXNet's own native code are off."""
    on = {"LAPACK", "INT64_TENSOR_SIZE", *(["CUDA"] if gpus() else [])}
    return [Feature(name, name in on) for name in _NAMES.split()]


class Features(dict[str, Feature]):
    """The options by name."""

    def __init__(self) -> None:
        super().__init__((feature.name, feature) for feature in feature_list())

    def __repr__(self) -> str:
        return repr(list(self.values()))

    def is_enabled(self, feature_name: str) -> bool:
        """Whether this option, in any case of letters, is on."""
        if feature_name.upper() not in self:
            raise RuntimeError(f"There is no feature {feature_name!r}. Use one of {list(self)}.")
        return self[feature_name.upper()].enabled
