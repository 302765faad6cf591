"""The only module that speaks to llvmlite: from LLVM's language to machine code in memory."""

from functools import cache
from importlib import import_module
from typing import Any

from nbtensor.compiler.backends.llvm import libm
from nbtensor.compiler.machine import Machine
from nbtensor.graph.locks import COMPILING, HELD_DURING_FORK


@cache
def _binding() -> Any:
    with COMPILING:
        llvm = import_module("llvmlite.binding")
        HELD_DURING_FORK.append(llvm.ffi.lib._lock)  # it is also taken to free code, and by Numba
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name, address in libm.addresses().items():
        llvm.add_symbol(libm.PREFIX + name, address)
    return llvm


def is_available() -> bool:
    try:
        _binding()
    except (ImportError, OSError):
        return False
    return True


@cache
def host_machine() -> Machine:
    llvm = _binding()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems do not tell, and the processor's name must do
        features = ""
    return describe(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def describe(triple: str, cpu: str, features: str) -> Machine:
    has = features.split(",").__contains__
    lanes = 16 if has("+avx512f") else 8 if has("+avx") else 4
    registers = 16 if triple.startswith("x86") and lanes < 16 else 32
    return Machine(triple, cpu, features, lanes, registers)


def prepare(text: str, machine: Machine) -> tuple[Any, Any]:
    """The parsed and verified module, and LLVM's own description of the machine."""
    llvm = _binding()
    # Level 1 allocates registers well. The levels above take longer and gain nothing here.
    target = llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu, features=machine.features, opt=1, jit=True
    )
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(target.target_data)
    module.verify()
    return module, target


def load(text: str, machine: Machine) -> Any:
    """An engine that holds the machine code for as long as it is kept."""
    engine = _binding().create_mcjit_compiler(*prepare(text, machine))
    engine.finalize_object()
    return engine
