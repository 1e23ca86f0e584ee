"""AOTInductor's entry point, hooks into its code generation, and its handles to tensors.

Only the compiler's process calls `compile_library`, which changes Inductor for good. So Inductor
is imported in there, and never into the user's process.
"""

import dataclasses
import functools
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol
from unittest import mock

import torch

from jaxtorch_prim._compat.torch_internals import OpOverload

_aoti: Any = torch._C._aoti

# Each gives up its argument's ownership, or takes it over.
handles_of: Callable[[Sequence[torch.Tensor]], list[object]] = (
    _aoti.unsafe_alloc_void_ptrs_from_tensors
)
tensors_of: Callable[[Sequence[object]], list[torch.Tensor]] = (
    _aoti.alloc_tensors_by_stealing_from_void_ptrs
)


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A tensor in the generated C++."""

    code: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Editor(Protocol):
    def call_out(
        self, op: OpOverload, args: list[Any], kwargs: dict[str, Any], results: list[Buffer | None]
    ) -> list[str]:
        """The C++ that runs an operator that the C shim lacks. Its tensors are Buffers."""

    def expect(self, result: Buffer) -> list[str]:
        """The C++ that checks that a kernel's result has the layout that Inductor assumes."""

    def wrapper(self, code: str) -> str: ...

    def kernels(self, code: str) -> str: ...


def compile_library(
    run: Callable[..., Sequence[torch.Tensor]],
    make_inputs: Callable[[], list[torch.Tensor]],
    settings: Mapping[str, Any],
    editor: Editor,
) -> None:
    """Traces `run` on fake inputs and compiles it, with these Inductor settings."""
    from torch._inductor import codecache, config, exc, ir, lowering
    from torch._inductor.codegen.cpp import CppKernel
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
    from torch._inductor.compile_fx import compile_fx_aot
    from torch._inductor.graph import GraphLowering
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    _adjust_toolchain()
    _use_accurate_functions()
    build, lower = codecache.AotCodeCompiler.compile, GraphLowering.call_function

    def lower_or_call(graph: Any, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return lower(graph, op, args, kwargs)
        except exc.LoweringException:
            # It may refuse arguments that the kernel takes, such as one padding for two axes.
            if not isinstance(op, OpOverload) or op._schema.is_mutable:
                raise
        return lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)

    def build_edited(graph: Any, wrapper: str, kernels: str, *args: Any, **kwargs: Any) -> Any:
        return build(graph, editor.wrapper(wrapper), editor.kernels(kernels), *args, **kwargs)

    def write_call_out(
        wrapper: Any, _name: str, _kernel: str, _text: Any, op: OpOverload, call: Any, outputs: Any
    ) -> None:
        args, kwargs = _with_buffers(call)
        # An operator that writes to its operands lists those, or nothing.
        made = outputs if isinstance(outputs, (list, tuple)) else []
        results = [_with_buffers(r) if isinstance(r, ir.MultiOutput) else None for r in made]
        wrapper.writelines(editor.call_out(op, list(args), kwargs, results))

    def write_check(kernel: Any, wrapper: Any) -> None:
        wrapper.writelines(editor.expect(_with_buffers(kernel)))

    def arguments(kernel: Any) -> Any:
        args, kwargs = kernel.unflatten_args(kernel.inputs, kernel.constant_args)
        return args, {**kernel.kwargs, **kwargs}

    with (
        config.patch(dict(settings)),
        mock.patch.object(codecache.AotCodeCompiler, "compile", build_edited),
        # Torch 2.11 would skip a cast to half precision and back, and so its rounding.
        mock.patch.object(CppKernel, "cache_dtype_convert", lambda *_: None),
        mock.patch.object(GraphLowering, "call_function", lower_or_call),
        mock.patch.object(ir.ExternKernel, "codegen_size_asserts", write_check),
        mock.patch.object(ir.FallbackKernel, "export_extern_kernel_node", arguments),
        mock.patch.object(
            CppWrapperCpu, "generate_fallback_kernel_with_runtime_lookup", write_call_out
        ),
        torch.no_grad(),
    ):
        with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True):
            inputs = make_inputs()
            module = make_fx(run)(*inputs)
        compile_fx_aot(module, list(inputs))


def _with_buffers(tree: Any) -> Any:
    from torch._inductor import ir
    from torch.utils._pytree import tree_map_only

    def described(node: Any) -> Buffer:
        shape, strides = (tuple(map(int, axes)) for axes in (node.get_size(), node.get_stride()))
        return Buffer(node.codegen_reference(), shape, strides, node.get_dtype(), node.get_device())

    return tree_map_only(ir.IRNode, described, tree)


@functools.cache
def _use_accurate_functions() -> None:
    """Inductor's vector code has `exp(x) - 1` for `expm1`, and more that cancels or overflows."""
    from torch._inductor.codegen.cpp import CppOverrides, CppVecOverrides

    def expm1(x: Any) -> str:
        return f"{x}.expm1()"

    def atanh(x: Any) -> str:
        return f"{x}.atanh()"

    vector: Any = CppVecOverrides
    vector.expm1, vector.atanh = staticmethod(expm1), staticmethod(atanh)
    for name in ("acosh", "asinh"):
        lane_by_lane = vector._scalarize(getattr(CppOverrides, name))
        lane_by_lane.__name__ = name
        setattr(vector, name, staticmethod(lane_by_lane))


@functools.cache
def _adjust_toolchain() -> None:
    from torch._inductor import cpp_builder, cpu_vec_isa

    # GCC's unique symbols would keep a library loaded for good.
    more = ["w", "g0", "fsigned-zeros", *(["fno-gnu-unique"] if cpp_builder.is_gcc() else [])]
    flags = cpp_builder._get_ffast_math_flags
    cpp_builder._get_ffast_math_flags = lambda: [*flags(), *more]

    def compiler_knows(instructions: Any, _code: str) -> bool:
        command = [cpp_builder.get_cpp_compiler(), *instructions.build_arch_flags().split()]
        probe = subprocess.run(
            [*command, "-fsyntax-only", "-xc++", "-"], input=b"", capture_output=True
        )
        return probe.returncode == 0

    # Inductor's own probe builds and loads a library for each instruction set, in half a minute.
    mock.patch.object(cpu_vec_isa.VecISA, "check_build", compiler_knows).start()
