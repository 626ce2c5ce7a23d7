"""numba compilation that runs LLVM once for each kernel. numba's private compiler API is used here.

    numba   helper -> loop body -> loop wrapper -> thread launcher -> kernel
            LLVM optimizes and assembles each of these, with a copy of everything to its left
    here    the same chain only links IR, and LLVM runs on the kernel

The rest of the process, including a host program's own numba functions, compiles as usual.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from numba import types
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys
from numba.core.typed_passes import NoPythonSupportedFeatureValidation
from numba.parfors.parfor import Parfor

_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class _KernelLibrary(JITCodeLibrary):
    """LLVM IR that passes through the optimizer once, instead of three times."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass_manager, pass_builder = self._codegen._module_pass_manager()
        pass_manager.run(self._final_module, pass_builder)


class _LinkedLibrary(_KernelLibrary):
    """LLVM IR for linking into kernels. It becomes machine code only if Python can call it."""

    _is_assembled = False

    def finalize(self) -> None:
        # Linking copies the whole runtime library, which most helpers do not call.
        if not any(f.name.lower().startswith("nrt_") for f in self._final_module.functions):
            libraries = self._linking_libraries
            libraries[:] = [library for library in libraries if library is not rtsys.library]
        super().finalize()

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        if not self._is_assembled and any(f.name == name for f in self.get_defined_functions()):
            self._is_assembled = True
            self._get_module_for_linking()  # copies the IR before the optimizer changes it
            super()._optimize_final_module()
            super()._finalize_final_module()
        return super().get_pointer_to_function(name)


def _set_environment(codegen: Any, name: str, environment: Any) -> None:
    if codegen._engine.is_symbol_defined(name):  # not in a library without machine code
        JITCPUCodegen.set_env(codegen, name, environment)


@contextmanager
def _link_libraries(codegen: Any) -> Iterator[None]:
    """Make `codegen` create `_LinkedLibrary` objects. The caller holds numba's compiler lock."""
    if "_library_class" in vars(codegen):
        yield
        return
    codegen._library_class, codegen.set_env = _LinkedLibrary, partial(_set_environment, codegen)
    try:
        yield
    finally:
        del codegen._library_class, codegen.set_env


def initialize_runtime(context: Any) -> None:
    """Define the symbols that machine code needs, without loading the compiler's registries."""
    with _link_libraries(context.codegen()):
        rtsys.initialize(context)


@register_pass(mutates_CFG=False, analysis_only=False)
class _RemoveLoopEntryPoints(FunctionPass):
    """A prange body would inherit the kernel's flags, and so an entry point that nothing calls."""

    _name = "textsum_remove_loop_entry_points"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for loop in block.find_insts(Parfor):
                loop.flags = loop.flags.copy()
                loop.flags.no_cpython_wrapper = True
        return False


class _KernelCompiler(Compiler):
    def define_pipelines(self) -> list:
        (pipeline,) = super().define_pipelines()
        pipeline.add_pass_after(_RemoveLoopEntryPoints, NoPythonSupportedFeatureValidation)
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Callable) -> Any:
        codegen = self.state.targetctx.codegen()
        self.state.library = _KernelLibrary(codegen, function.__qualname__)
        self.state.library.enable_object_caching()
        with _link_libraries(codegen):
            return super().compile_extra(function)


def create_kernel(function: Callable, parallel: bool = False) -> Any:
    """Return a dispatcher that Python calls. It releases the GIL."""
    options = _OPTIONS | {"nogil": True, "parallel": parallel}
    return CPUDispatcher(function, targetoptions=options, pipeline_class=_KernelCompiler)


class _HelperDispatcher(CPUDispatcher):
    """A function that kernels call. It has no entry point, so Python calls a kernel of its own."""

    @cached_property
    def _kernel(self) -> Any:
        return create_kernel(self.py_func)

    def __call__(self, *arguments: Any) -> Any:
        return self._kernel(*arguments)

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        """Compile once for all constant arguments. LLVM propagates them in the linked kernel."""
        return super().get_call_template(tuple(map(types.unliteral, arguments)), keywords)


def create_helper(function: Callable, inline: bool = False) -> Any:
    """Return a dispatcher that kernels call."""
    options = _OPTIONS | {"no_cpython_wrapper": True, "forceinline": inline}
    return _HelperDispatcher(function, targetoptions=options)
