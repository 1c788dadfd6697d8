"""Turns LLVM's assembly language into machine code in this process, by way of the disk cache."""

import functools
import os
import threading
from typing import Any

from minidl.backend import cache
from minidl.backend.llvm.ir import ENTRY
from minidl.backend.llvm.jobs import Machine

# The sources are vectorised already, so little is left to do, and every pass adds to the wait.
_PASSES = ("sroa", "instruction_combine", "simplify_cfg", "new_gvn")
_lock = threading.Lock()
_addresses: dict[tuple[str, str, str], int] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


@functools.cache
def host() -> Machine | None:
    """This processor, if it is one that the generated code suits: 64-bit Arm, or x86-64 with AVX2."""
    llvm = _llvm()
    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return Machine(triple, llvm.get_host_cpu_name(), "")
    features: Any = llvm.get_host_cpu_features() if triple.startswith("x86_64") else {}
    if not all(features.get(name) for name in ("avx2", "fma", "f16c")):
        return None
    return Machine(triple, llvm.get_host_cpu_name(), features.flatten())


def _new_target(machine: Machine) -> Any:
    target = _llvm().Target.from_triple(machine.triple)
    return target.create_target_machine(machine.processor, machine.features, opt=2, jit=True)


_target = functools.cache(_new_target)


@functools.cache
def _engine(triple: str) -> Any:
    """It is never freed, since the pool's threads run its code for as long as the process lives."""
    llvm = _llvm()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_target(Machine(triple, "", "")))
    engine._dispose = lambda: None
    return engine


def compile_source(source: str, machine: Machine) -> bytes:
    """An object file for any machine."""
    llvm, target = _llvm(), _target(machine._replace(threads=1))
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(target.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        for name in _PASSES:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(2)))
        return target.emit_object(module)


def load(source: str, machine: Machine) -> int:
    """The address of a source's function."""
    key = source, machine.processor, machine.features
    if address := _addresses.get(key):
        return address
    with _lock:
        if key not in _addresses:
            llvm, engine = _llvm(), _engine(machine.triple)
            name = cache.entry_name("o", *key, machine.triple, llvm.llvm_version_info, _PASSES)
            symbol = f"minidl_{name.partition('.')[0]}"
            if (code := cache.read(name)) is None:
                cache.write(name, code := compile_source(source.replace(ENTRY, f"@{symbol}"), machine))
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[key] = engine.get_function_address(symbol)
        return _addresses[key]
