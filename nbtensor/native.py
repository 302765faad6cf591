"""The processor, and the only door to llvmlite: from LLVM's language to machine code in memory."""

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

from nbtensor.graph.locks import COMPILING, HELD_DURING_FORK

_LONG_TEXT = 2**18  # characters, from which on it pays to hand back the memory that compiling took


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class Machine:
    """The facts about a processor that shape the code."""

    triple: str
    cpu: str
    features: str
    lanes: int  # of float32 in a vector register
    registers: int

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def lanes_for(self, size: int) -> int:
        """The vector length for an axis of this size: a short one needs no full register."""
        return min(self.lanes, power_of_two(size))

    def vectors_in(self, size: int) -> int:
        return -(-size // self.lanes)


@cache
def _binding() -> Any:
    with COMPILING:
        llvm = import_module("llvmlite.binding")
        HELD_DURING_FORK.append(llvm.ffi.lib._lock)  # it is also taken to free code, and by Numba
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


def is_available() -> bool:
    try:
        _binding()
    except (ImportError, OSError):
        return False
    return True


@cache
def is_llvm_15() -> bool:
    """As in llvmlite 0.44, which Colab pins. The releases after it have LLVM 20 or newer."""
    return _binding().llvm_version_info[0] == 15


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


# A context frees its modules, so it must outlast them, or they are freed twice. An interrupt can
# leave a module to the garbage collector, and its context then stays here for good.
_open_contexts: dict[int, Any] = {}


@contextmanager
def parsed(text: str, machine: Machine) -> Iterator[tuple[Any, Any]]:
    """The verified module, and LLVM's own description of the machine."""
    llvm = _binding()
    # Level 1 allocates registers well. The levels above take longer and gain nothing here.
    target = llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu, features=machine.features, opt=1, jit=True
    )
    context = _new_context()
    _open_contexts[id(context)] = context
    with llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(target.target_data)
        module.verify()
        yield module, target
    _open_contexts.pop(id(context)).close()


def _new_context() -> Any:
    llvm = _binding()
    if not is_llvm_15():
        return llvm.create_context()
    # True allows the type `ptr`. llvmlite's own switch for that is global, and would affect Numba.
    return llvm.context.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True))


def load(text: str, machine: Machine, symbols: Mapping[str, int] | None = None) -> Any:
    """An engine that holds the machine code for as long as it is kept.

    `symbols` has the address of each outside function that the code may call.
    """
    for name, address in (symbols or {}).items():
        _binding().add_symbol(name, address)
    with parsed(text, machine) as (module, target):
        engine = _binding().create_mcjit_compiler(module, target)
        try:
            engine.finalize_object()
        finally:
            engine.remove_module(module)  # the machine code stays
    if len(text) > _LONG_TEXT:
        return_freed_memory()
    return engine


def return_freed_memory() -> None:
    with suppress(AttributeError, OSError, TypeError):  # only glibc has it, or needs it
        ctypes.CDLL(None).malloc_trim(0)
