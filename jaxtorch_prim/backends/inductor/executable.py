"""A graph's compiled library, loaded and ready to call."""

import functools
import logging
import weakref
from collections.abc import Callable, Hashable

import torch

from jaxtorch_prim import _native
from jaxtorch_prim._compat.inductor import HAS_HANDLES, handles_of
from jaxtorch_prim._compat.torch_modes import clean_thread_state
from jaxtorch_prim.backends.inductor import call_outs
from jaxtorch_prim.backends.inductor.cache import library_for
from jaxtorch_prim.backends.inductor.compiler import CompilationFailed
from jaxtorch_prim.backends.inductor.layouts import as_laid_out, in_memory_order
from jaxtorch_prim.backends.inductor.recipe import prepare
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.passes.sharing import without_repeats
from jaxtorch_prim.passes.whole_rows import with_whole_rows
from jaxtorch_prim.passes.workload import is_small
from jaxtorch_prim.runtime.device_copies import on_device
from jaxtorch_prim.runtime.plan import Placement

Run = Callable[..., Tensors]


# For each graph and choice of layouts: its executable, or why it has none.
_known: "weakref.WeakKeyDictionary[Graph, dict[Hashable, Executable | str]]" = (
    weakref.WeakKeyDictionary()
)


def executable_for(
    graph: Graph, placement: Placement, device_type: str, label: str
) -> "Executable":
    """Raises CompilationFailed."""
    if not HAS_HANDLES:
        raise CompilationFailed("this version of torch cannot hand tensors to compiled code")
    known = _known.setdefault(graph, {})
    key = tuple(placement.operand_layouts), tuple(placement.layouts), tuple(placement.aliases)
    if key not in known:
        try:
            with clean_thread_state():
                known[key] = Executable(graph, placement, device_type, label)
        except CompilationFailed as failure:
            known[key] = str(failure)
    if isinstance(found := known[key], str):
        raise CompilationFailed(found)
    return found


class Executable:
    """It holds the graph's constants, but not the graph."""

    def __init__(self, graph: Graph, placement: Placement, device_type: str, label: str) -> None:
        graph = in_memory_order(with_whole_rows(without_repeats(graph)), placement)
        self._placement = placement
        recipe, self._constants, self._opaques = prepare(graph, device_type)
        recipe = recipe._replace(updates=tuple(placement.aliases.items()))
        self._path, self._manifest = library_for(recipe, label, on_one_thread=is_small(graph))
        self._label, self._device_type = label, device_type
        self._operands = [*map(Spec.of, graph.inputs)]
        self._results = [(value.shape, value.dtype) for value in graph.outputs]
        self._result_specs = [*map(Spec.of, graph.outputs)]
        for result in placement.aliases.values():
            self._result_specs[result] = self._result_specs[result]._replace(shape=(0,))
        # Constants on a GPU are copied to each device that runs it, which then has its own library.
        is_portable = device_type == "cpu" or not self._constants
        self.library = self._load(self._constants) if is_portable else None

    @property
    def python_operators(self) -> str:
        """Names the operators that it leaves to Python, if any."""
        return call_outs.describe(self._manifest.call_outs, self._opaques)

    def _load(self, constants: Tensors) -> object:
        on_cuda, has_checks = self._device_type == "cuda", self._manifest.has_checks
        arrays = self._operands, self._result_specs, handles_of(list(constants))
        try:
            return _native.load_compiled(str(self._path), on_cuda, *arrays, has_checks)
        except OSError as error:
            raise CompilationFailed(f"its library does not load: {error}") from None

    def build(self, build_fallback: Callable[[torch.device], Run], device: torch.device) -> Run:
        """Compiled code only tells that a call failed. The fallback runs it again, to say why."""
        library = self.library or self._load(
            [on_device(t, device) if t.device.type == device.type else t for t in self._constants]
        )
        call_out = call_outs.CallOuts(self._manifest.call_outs, self._opaques, device)
        fallback = functools.cache(lambda: build_fallback(device))
        warn = functools.cache(functools.partial(_warn_of_rerun, self._label))
        placement, label = self._placement, self._label
        layouts, index, count = self._results, device.index or 0, len(self._operands)

        def run(*tensors: torch.Tensor) -> Tensors:
            # The operands, and then the results' buffers if the caller has any.
            operands = [operand.contiguous() for operand in tensors[:count]]
            results = tensors[count:] or [
                torch.empty(shape, dtype=dtype, device=device) for shape, dtype in layouts
            ]
            addresses = [t.data_ptr() for t in operands], [t.data_ptr() for t in results]
            try:
                if _native.run_compiled(library, index, *addresses, call_out):
                    return results
            except call_outs.Rerun:
                pass
            for i in placement.operand_layouts:
                operands[i] = as_laid_out(operands[i]).contiguous()
            for i, answer in enumerate(fallback()(*operands)):
                (as_laid_out(results[i]) if i in placement.layouts else results[i]).copy_(answer)
            if placement.aliases:
                raise UnsupportedCodeError(
                    f"The compiled code of '{label}' failed a check after it had begun to update "
                    "an operand in place. backend='graph' gives PyTorch's own result or error."
                )
            warn()
            return results

        return run


def _warn_of_rerun(label: str) -> None:
    logging.getLogger("jaxtorch_prim").warning(
        "jaxtorch_prim: the compiled code of '%s' failed where PyTorch's own kernels did not, so "
        "they ran the call again. The result is right, but backend='graph' would be faster.",
        label,
    )
