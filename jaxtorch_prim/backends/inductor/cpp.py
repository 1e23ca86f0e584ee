"""Edits to the C++ that Inductor generates, which make it fit to run inside XLA."""

import re
from typing import Any

from jaxtorch_prim._compat.inductor import Buffer
from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.backends.inductor import products
from jaxtorch_prim.backends.inductor.recipe import CallOut, Layout, Slot
from jaxtorch_prim.ir.trees import leaves, with_leaves

# cuda/compiled.cc declares the same struct, and passes one in place of a proxy executor.
_PRELUDE = """
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/inductor/aoti_torch/c/shim_cpu.h>

struct JaxtorchHooks {
  int32_t (*allocate)(JaxtorchHooks*, int64_t, const int64_t*, const int64_t*, int32_t, int32_t,
                      int32_t, AtenTensorHandle*);
  int32_t (*call_out)(JaxtorchHooks*, int64_t, int64_t, const AtenTensorHandle*, int64_t,
                      AtenTensorHandle*);
};
#define JAXTORCH_HOOK(name, ...) \\
  reinterpret_cast<JaxtorchHooks*>(proxy_executor)->name( \\
      reinterpret_cast<JaxtorchHooks*>(proxy_executor), __VA_ARGS__)

// A fake kernel may be wrong about a real one's layout, and Inductor would read on regardless.
[[maybe_unused]] __attribute__((noinline)) static void jaxtorch_expect(
    AtenTensorHandle tensor, std::initializer_list<std::pair<int64_t, int64_t>> axes) {
  int64_t rank, *sizes, *strides;
  bool fits = !aoti_torch_get_dim(tensor, &rank) && rank == int64_t(axes.size()) &&
              !aoti_torch_get_sizes(tensor, &sizes) && !aoti_torch_get_strides(tensor, &strides);
  for (auto [size, stride] : axes) {
    if (!fits || *sizes != size || (size > 1 && *strides != stride)) throw std::exception();
    ++sizes, ++strides;
  }
  if (!fits) throw std::exception();
}

// XLA may call on the user's own thread, inside autocast or a dispatch mode.
extern "C" bool jaxtorch_prim_in_clean_state(bool (*body)(void*), void* argument) {
  c10::impl::ForceDispatchKeyGuard keys(c10::default_included_set, c10::default_excluded_set);
  try {
    return body(argument);
  } catch (...) {
    return false;
  }
}
"""
_USED = "ModelContainerCreateWithDevice|ModelContainerDelete|ModelContainerRunSingleThreaded"
_UNUSED_ENTRY = re.compile(
    rf'^AOTIRuntimeError\s+AOTInductor(?!(?:{_USED})\().*?(?=^AOTIRuntimeError|^}} // extern "C")',
    re.S | re.M,
)
_RUN = "void AOTInductorModel::run_impl("
_SHARED_LOOP = re.compile(
    r"#pragma omp (?:parallel )?(?:for|simd|single)\b(?:.*collapse\((\d+)\))?"
)
_ATOMIC = re.compile(r"\batomic_add|transpose_mxn<.*true>")
_PLAIN_ADDITION = re.compile(r"\batomic_add(\(|_vec<(?:float|double),)")
_ADDITIONS = """
template <typename T, typename U>
static inline void jaxtorch_add(T* place, U value) { *place += value; }

template <typename T, int NI, int NV, typename Index, typename Values>
static inline void jaxtorch_add_vec(T* base, Index index, Values values, int64_t count = -1) {
  constexpr int size = Index::size();
  int64_t places[size];
  T addends[Values::size()];
  index.store(places), values.store(addends);
  for (int i = 0; i < (count < 0 ? size : count); ++i) base[places[i]] += addends[i];
}
"""


class Editor:
    def __init__(self, opaque: OpOverload) -> None:
        self._opaque = opaque
        self.call_outs: list[CallOut] = []

    def call_out(
        self, op: OpOverload, args: list[Any], kwargs: dict[str, Any], results: list[Buffer | None]
    ) -> list[str]:
        operands = [buffer.code for buffer in leaves((args, kwargs), Buffer)]
        if op.name() == products.ONEDNN_LINEAR and results[0]:
            return products.onednn_call(operands, results[0].code)
        slots = map(Slot, range(len(operands)))
        args, kwargs = with_leaves((args, kwargs), slots, Buffer)
        layouts = [
            Layout(r.shape, r.strides, r.dtype, r.device.type) if r else None for r in results
        ]
        call = CallOut(str(op), args, kwargs, layouts)
        number = len(self.call_outs)
        self.call_outs.append(
            call._replace(op=args[0], args=args[1]) if op is self._opaque else call
        )
        names = [result.code for result in results if result]
        # In one expression, since a view among the operands is a temporary.
        given = f"std::array<AtenTensorHandle, {len(operands)}>{{{', '.join(operands)}}}.data()"
        hook = f"call_out, {number}, {len(operands)}, {given}, {len(names)}, made{number}.data()"
        return [
            f"std::array<AtenTensorHandle, {len(names)}> made{number};",
            f"AOTI_TORCH_ERROR_CODE_CHECK(JAXTORCH_HOOK({hook}));",
            *(f"RAIIAtenTensorHandle {n}(made{number}[{i}]);" for i, n in enumerate(names)),
        ]

    def expect(self, result: Buffer) -> list[str]:
        axes = zip(result.shape, result.strides, strict=True)
        pairs = ", ".join(f"{{{size}, {stride}}}" for size, stride in axes)
        return [] if 0 in result.shape else [f"jaxtorch_expect({result.code}, {{{pairs}}});"]

    def wrapper(self, code: str) -> str:
        head, found, run = code.partition(_RUN)
        if not found:
            raise RuntimeError("this version of Inductor generates code of an unknown form")
        # They would take most of the time to compile a small program.
        head = _UNUSED_ENTRY.sub("", head)
        # The user's error comes from PyTorch's own kernels. And a thread-local string would keep
        # the library loaded for as long as XLA's threads live.
        head = re.sub(r'^.*(g_aoti_last_error|std::cerr << "Error: ").*\n', "", head, flags=re.M)
        run = run.replace("aoti_torch_empty_strided(", "JAXTORCH_HOOK(allocate, ")
        return _PRELUDE + head + _RUN + run

    def kernels(self, code: str) -> str:
        # Newer versions note a zero divisor through one pointer for all threads, which race on it.
        lines = [line for line in code.splitlines() if "integer_div_error" not in line]
        return "\n".join(with_errors_carried_out(with_additions_in_order(lines)))


def with_additions_in_order(lines: list[str]) -> list[str]:
    """Gives each loop that scatters sums to one thread, as PyTorch's own kernels do.

    With several, the order of the additions would vary from call to call, and so their rounding.
    One thread also needs no atomic additions, each of which takes as long as ten plain ones.
    """
    lines, is_changed = list(lines), False
    for start, line in enumerate(lines):
        if line.strip().startswith("#pragma omp for"):
            body = range(*_block(lines, start, 1))
            if any(_ATOMIC.search(lines[i]) for i in body):
                lines[start], is_changed = line.partition("#")[0] + "#pragma omp single", True
                for i in body:
                    lines[i] = _PLAIN_ADDITION.sub(r"jaxtorch_add\1", lines[i])
    if is_changed:
        lines.insert(next(i for i, x in enumerate(lines) if x.startswith('extern "C"')), _ADDITIONS)
    return lines


def with_errors_carried_out(lines: list[str]) -> list[str]:
    """An exception that leaves an OpenMP construct ends the process, as a bad index's would.

    So the body of each shared loop catches its own, the rest are skipped, and the kernel throws.
    """
    lines = list(lines)
    for start, line in enumerate(lines):
        if line.startswith('extern "C"') and "(" in line:
            first, last = _block(lines, start, 1)
            body = range(first, last)
            may_throw = any("TORCH_CHECK" in lines[i] for i in body)
            loops = [(i, found) for i in body if (found := _SHARED_LOOP.search(lines[i]))]
            if may_throw and loops:
                for position, found in loops:
                    opening, closing = _block(lines, position, int(found[1] or 1))
                    lines[opening] += " if (!failed.load(std::memory_order_relaxed)) try {"
                    lines[closing] += " catch (...) { failed = true; } }"
                lines[first] += " std::atomic<bool> failed{false};"
                lines[last] = "if (failed) throw std::exception(); }"
    return lines


def _block(lines: list[str], start: int, depth: int) -> tuple[int, int]:
    """The first and last line of the `depth`-th block to open after `start`."""
    openings = (i for i in range(start, len(lines)) if lines[i].strip().startswith("{"))
    opening = [next(openings) for _ in range(depth)][-1]
    closing = lines[opening][: lines[opening].index("{")] + "}"
    return opening, next(i for i in range(opening, len(lines)) if lines[i].startswith(closing))
