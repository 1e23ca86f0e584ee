"""AOTInductor's entry point, hooks into its code generation, and its handles to tensors.

Only the compiler's process calls `compile_library`, which changes Inductor for good. So Inductor
is imported in there, and never into the user's process.

Inductor only buys speed. If a name that it requires is missing, the compilation fails, and the
program runs on the graph backend with a warning. A missing optional patch is left out.
"""

import contextlib
import dataclasses
import functools
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol
from unittest import mock

import torch

from jaxtorch_prim._compat.lookup import optional, required
from jaxtorch_prim._compat.torch_operators import OpOverload

# Each gives up its argument's ownership, or takes it over.
handles_of: Callable[[Sequence[torch.Tensor]], list[object]] = optional(
    "torch._C._aoti:unsafe_alloc_void_ptrs_from_tensors"
)
tensors_of: Callable[[Sequence[object]], list[torch.Tensor]] = optional(
    "torch._C._aoti:alloc_tensors_by_stealing_from_void_ptrs"
)
HAS_HANDLES = None not in (handles_of, tensors_of)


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
    _adjust_toolchain()
    _use_accurate_functions()
    # A Triton kernel that an earlier program has compiled would be left out of this library.
    for cache in ("CudaKernelParamCache", "PyCodeCache"):
        required(f"torch._inductor.codecache:{cache}.cache_clear")()
    build = required("torch._inductor.codecache:AotCodeCompiler.compile")
    lower = optional("torch._inductor.graph:GraphLowering.call_function")
    refusal = optional("torch._inductor.exc:LoweringException")
    call_kernel = optional("torch._inductor.lowering:fallback_handler")
    # Newer versions of torch let a kernel with one result stand for that result.
    result_kinds = tuple(
        required(f"torch._inductor.ir:{n}") for n in ("MultiOutput", "FallbackKernel")
    )

    def lower_or_call(graph: Any, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return lower(graph, op, args, kwargs)
        except refusal:
            # It may refuse arguments that the kernel takes, such as one padding for two axes.
            if not isinstance(op, OpOverload) or op._schema.is_mutable:
                raise
        return call_kernel(op, add_to_fallback_set=False)(*args, **kwargs)

    def build_edited(graph: Any, wrapper: str, kernels: str, *args: Any, **kwargs: Any) -> Any:
        return build(graph, editor.wrapper(wrapper), editor.kernels(kernels), *args, **kwargs)

    def write_call_out(
        wrapper: Any, _name: str, _kernel: str, _text: Any, op: OpOverload, call: Any, outputs: Any
    ) -> None:
        args, kwargs = _with_buffers(call)
        # An operator that writes to its operands lists those, or nothing.
        made = outputs if isinstance(outputs, (list, tuple)) else []
        results = [
            _with_buffers(r) if isinstance(r, result_kinds) and r.has_tensor_output() else None
            for r in made
        ]
        wrapper.writelines(editor.call_out(op, list(args), kwargs, results))

    def write_check(kernel: Any, wrapper: Any) -> None:
        wrapper.writelines(editor.expect(_with_buffers(kernel)))

    def arguments(kernel: Any) -> Any:
        args, kwargs = kernel.unflatten_args(kernel.inputs, kernel.constant_args)
        return args, {**kernel.kwargs, **kwargs}

    patches = {
        "codecache:AotCodeCompiler.compile": build_edited,
        # Torch 2.11 would skip a cast to half precision and back, and so its rounding.
        "codegen.cpp:CppKernel.cache_dtype_convert": lambda *_: None,
        "ir:ExternKernel.codegen_size_asserts": write_check,
        "ir:FallbackKernel.export_extern_kernel_node": arguments,
        "codegen.cpp_wrapper_cpu:CppWrapperCpu.generate_fallback_kernel_with_runtime_lookup": (
            write_call_out
        ),
    }
    if lower and refusal and call_kernel:
        patches["graph:GraphLowering.call_function"] = lower_or_call
    with contextlib.ExitStack() as stack, torch.no_grad():
        stack.enter_context(required("torch._inductor.config:patch")(dict(settings)))
        for name, replacement in patches.items():
            stack.enter_context(_patch(name, replacement))
        fake_mode = required("torch._subclasses.fake_tensor:FakeTensorMode")
        shapes = required("torch.fx.experimental.symbolic_shapes:ShapeEnv")()
        with fake_mode(shape_env=shapes, static_shapes=True, allow_non_fake_inputs=True):
            inputs = make_inputs()
            module = required("torch.fx.experimental.proxy_tensor:make_fx")(run)(*inputs)
        required("torch._inductor.compile_fx:compile_fx_aot")(module, list(inputs))


def _patch(name: str, replacement: Any) -> Any:
    """Replaces a name under `torch._inductor`, which must exist."""
    required(f"torch._inductor.{name}")
    return mock.patch(f"torch._inductor.{name.replace(':', '.')}", replacement)


def _with_buffers(tree: Any) -> Any:
    def described(node: Any) -> Buffer:
        shape, strides = (tuple(map(int, axes)) for axes in (node.get_size(), node.get_stride()))
        return Buffer(node.codegen_reference(), shape, strides, node.get_dtype(), node.get_device())

    map_only = required("torch.utils._pytree:tree_map_only")
    return map_only(required("torch._inductor.ir:IRNode"), described, tree)


@functools.cache
def _use_accurate_functions() -> None:
    """Inductor's vector code has `exp(x) - 1` for `expm1`, and more that cancels or overflows."""

    def expm1(x: Any) -> str:
        return f"{x}.expm1()"

    def atanh(x: Any) -> str:
        return f"{x}.atanh()"

    functions = [expm1, atanh]
    for name in ("acosh", "asinh"):
        scalar = required(f"torch._inductor.codegen.cpp:CppOverrides.{name}")
        functions.append(required("torch._inductor.codegen.cpp:CppVecOverrides._scalarize")(scalar))
        functions[-1].__name__ = name
    for function in functions:
        _patch(f"codegen.cpp:CppVecOverrides.{function.__name__}", staticmethod(function)).start()


@functools.cache
def _adjust_toolchain() -> None:
    # GCC's unique symbols would keep a library loaded for good.
    is_gcc = required("torch._inductor.cpp_builder:is_gcc")()
    more = ["w", "g0", "fsigned-zeros", *(["fno-gnu-unique"] if is_gcc else [])]
    flags = required("torch._inductor.cpp_builder:_get_ffast_math_flags")
    _patch("cpp_builder:_get_ffast_math_flags", lambda: [*flags(), *more]).start()
    compiler = optional("torch._inductor.cpp_builder:get_cpp_compiler")

    def compiler_knows(instructions: Any, _code: str) -> bool:
        command = [compiler(), *instructions.build_arch_flags().split()]
        probe = subprocess.run(
            [*command, "-fsyntax-only", "-xc++", "-"], input=b"", capture_output=True
        )
        return probe.returncode == 0

    # Inductor's own probe builds and loads a library for each instruction set, in half a minute.
    if compiler and optional("torch._inductor.cpu_vec_isa:VecISA.check_build"):
        _patch("cpu_vec_isa:VecISA.check_build", compiler_knows).start()
