"""From a kernel's description to machine code for this processor, through the user's cache."""

import ctypes
import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from hsr_runtime.arrays import Array
from hsr_runtime.errors import BackendError
from hsr_runtime.kernels.code import Code
from hsr_runtime.system.cache import CacheEntry
from hsr_runtime.system.files import digest

logger = logging.getLogger(__name__)

_ADDRESS, _INT = ctypes.c_void_p, ctypes.c_int64
_ENTRY = ctypes.CFUNCTYPE(None, _ADDRESS, _ADDRESS, _INT, _INT, _ADDRESS)


class Kernel(ABC):
    """Each is a frozen dataclass, whose fields and this package alone decide its code."""

    @abstractmethod
    def write(self, code: Code) -> None: ...


class Compiled(NamedTuple):
    address: int
    call: Callable[[int, int, int, int, int], None]
    """Runs without Python's global lock."""

    def on_arrays(self, arrays: Sequence[Array], sizes: Sequence[int], count: int) -> None:
        """Do `count` units on this thread. The last array is also the scratch."""
        addresses = [array.ctypes.data for array in arrays]
        table = np.array([*addresses, *sizes], np.int64)
        if count:
            self.call(table.ctypes.data, table[len(arrays) :].ctypes.data, 0, count, addresses[-1])


class Registers(NamedTuple):
    lanes: int
    """Floats in one vector."""
    number: int


@cache
def _processor() -> tuple[str, str, str]:
    features = ""
    with suppress(RuntimeError):  # On some Arm systems LLVM knows only the processor's name.
        features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


@cache
def host_registers() -> Registers:
    """AVX-512's, or else AVX2's. Arm's 32 registers of 4 floats work as those, in pairs."""
    return Registers(16, 32) if "+avx512f" in _processor()[2].split(",") else Registers(8, 16)


@cache
def _sources() -> list[str]:
    package = Path(__file__).parent
    files = [*sorted(package.rglob("*.py")), *package.parent.glob("resample.py")]
    return [digest(path.read_bytes()) for path in files]


def cached_code(stem: str, suffix: str, made_from: object, make: Callable[[], bytes]) -> bytes:
    entry = CacheEntry(f"kernels/{stem}", suffix, made_from, _sources(), llvmlite.__version__)
    if (code := entry.read()) is None:
        logger.debug("compiling %s", made_from)
        code = make()
        if _sources():  # A frozen application has none, to tell its versions apart by.
            entry.write(code, complaint=logging.INFO)
    return code


class _Linker:
    """Holds all the process's kernels, which are small and are never unloaded."""

    def __init__(self) -> None:
        try:
            llvm.check_jit_execution()
        except OSError as error:
            raise BackendError(
                "the runtime compiles its kernels, and this system forbids executable memory "
                f"({error.strerror}): allow it for Python"
            ) from error
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
        self._machine = _target_machine()
        """The engine owns the other one. Each takes as long to warm up as a small kernel."""
        self.kernels: dict[Kernel, Compiled] = {}

    def add(self, kernel: Kernel) -> None:
        name = f"hsr_{type(kernel).__name__.lower()}_{digest(repr(kernel).encode())[:16]}"
        made_from = repr(kernel), _processor()
        make = partial(_machine_code, kernel, name, self._machine)
        machine_code = cached_code(type(kernel).__name__.lower(), "o", made_from, make)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        self._engine.finalize_object()
        address = self._engine.get_function_address(name)
        self.kernels[kernel] = Compiled(address, _ENTRY(address))


def _target_machine() -> Any:
    triple, name, features = _processor()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(name, features, opt=1, codemodel="jitdefault", jit=True)


def _machine_code(kernel: Kernel, name: str, machine: Any) -> bytes:
    code = Code(name)
    kernel.write(code)
    module = llvm.parse_assembly(code.finished())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The kernels are already blocked and vectorised: other passes only add to the wait.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


_linker, _linking = cache(_Linker), threading.Lock()
if hasattr(os, "register_at_fork"):  # A child forked in the middle of a compilation would hang.
    os.register_at_fork(
        before=_linking.acquire, after_in_parent=_linking.release, after_in_child=_linking.release
    )


def compiled(kernel: Kernel) -> Compiled:
    with _linking:
        linker = _linker()
        if kernel not in linker.kernels:
            linker.add(kernel)
        return linker.kernels[kernel]
