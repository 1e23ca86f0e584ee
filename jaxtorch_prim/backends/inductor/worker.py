"""The compiler's process. It answers each pickled Job on its input with a Manifest, or an error."""

import functools
import os
import pickle
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast
from unittest import mock

import torch

from jaxtorch_prim._compat.inductor import compile_library
from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim._compat.torch_tensors import storage_id
from jaxtorch_prim.backends.inductor import cuda_home, products
from jaxtorch_prim.backends.inductor.checks import checked
from jaxtorch_prim.backends.inductor.compiler import Job
from jaxtorch_prim.backends.inductor.cpp import Editor
from jaxtorch_prim.backends.inductor.layouts import with_channels_last
from jaxtorch_prim.backends.inductor.recipe import Layout, Manifest, Opaque
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.interpreter import Interpreter
from jaxtorch_prim.ir.kinds import Function, Require
from jaxtorch_prim.ir.trees import leaves

_SETTINGS = {
    "compile_threads": 1,
    # A cast to a narrower type must round, as it does in PyTorch.
    "emulate_precision_casts": True,
    # These two rewrite arithmetic, and take seconds to set up.
    "pattern_matcher": False,
    "joint_graph_constant_folding": False,
    "assert_indirect_indexing": True,
    "aot_inductor.embed_kernel_binary": True,
}

# The results of each Opaque of the current job.
_opaque_results: dict[int, list[Layout]] = {}


def main() -> None:
    # Whatever the compilers print goes to the log.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    cuda_home.use_wheels_without_a_toolkit()
    torch.library.define("jaxtorch_prim::opaque", "(int number, Tensor[] operands) -> Tensor[]")
    torch.library.register_fake(
        "jaxtorch_prim::opaque", lambda number, _: [r.empty() for r in _opaque_results[number]]
    )
    products.define_operator()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        answer: Manifest | str
        try:
            answer = _compile(pickle.load(sys.stdin.buffer))
        except Exception:
            answer = traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()


def _compile(job: Job) -> Manifest:
    context = job.context
    torch.set_default_dtype(context.default_dtype)
    torch.set_num_threads(context.threads)
    torch.backends.cuda.matmul.allow_tf32 = context.tf32
    torch.use_deterministic_algorithms(context.deterministic)
    backends: Any = torch.backends
    backends.mkldnn.enabled, backends.cudnn.enabled = context.libraries
    settings = _SETTINGS | {"cpp.threads": context.threads, "aot_inductor.output_path": job.library}
    editor, replay = Editor(torch.ops.jaxtorch_prim.opaque.default), _Replay(job.recipe.graph)
    on_cuda, folder = job.recipe.device_type == "cuda", Path(job.library).parent
    linking = {"LIBRARY_PATH": cuda_home.linker_path(folder)} if on_cuda else {}
    with mock.patch.dict(os.environ, linking):
        compile_library(
            lambda *inputs: replay.run_with_checks(inputs, job.recipe.updates),
            lambda: [Layout.of(value).empty() for value in job.recipe.graph.inputs],
            settings,
            editor,
        )
    return Manifest(bool(replay.conditions), editor.call_outs)


class _Replay(Interpreter[torch.Tensor]):
    """Runs a recipe on fake tensors, as the function that Inductor traces and compiles."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        # The storages that a kernel of libtorch's has allocated.
        self._foreign: set[int] = set()
        # Those of the operands that results are written over.
        self._updated: set[int] = set()
        self.conditions: list[torch.Tensor] = []

    def run_with_checks(
        self, inputs: Sequence[torch.Tensor], updates: Sequence[tuple[int, int]]
    ) -> tuple[torch.Tensor, ...]:
        """Returns the dense results and then, if there are checks, whether all of them passed."""
        self._updated = {storage_id(inputs[operand]) for operand, _ in updates}
        outputs = [t.clone() if storage_id(t) in self._updated else t for t in self.run(inputs)]
        for operand, result in updates:
            inputs[operand].copy_(outputs[result])
            outputs[result] = outputs[result].new_empty(0)
        if self.conditions:
            outputs.append(functools.reduce(torch.logical_and, self.conditions).cpu())
        return tuple(outputs)

    def output(self, position: int, value: Value) -> torch.Tensor:
        """A copy that Inductor makes is fused, and goes to XLA's buffer. It drops a `clone`."""
        tensor = self.read(value)
        is_foreign = storage_id(tensor) in self._foreign and tensor.is_floating_point()
        return (tensor * 1 if is_foreign and tensor.element_size() > 1 else tensor).contiguous()

    def call(self, node: Node) -> Any:
        op, (args, kwargs) = node.op, self.arguments(node)
        if isinstance(op, Require):
            return self._require(op.holds(args[0]))
        if isinstance(op, Function):
            # One without results gets a token for its result, so that it is not dropped.
            layouts = [*map(Layout.of, node.results)] or [Layout((), (), torch.bool, "cpu")]
            _opaque_results[cast(Opaque, op.call).number] = layouts
            made = self._from_libtorch(op(*args))
            return made if node.results else self._require(made[0])
        assert isinstance(op, OpOverload)
        if node.name == "clone" and storage_id(args[0]) in self._updated:
            return args[0]  # Inductor would keep the copy, and so not update in place.
        if op in table.RESHAPES:
            return args[0].reshape(args[1])  # Inductor may have chosen a layout that has no view.
        args = with_channels_last(op, args)
        if (result := products.product(op, args, kwargs)) is not None:
            return self._from_libtorch(result) if products.is_from_onednn(args) else result
        result = checked(op, args, kwargs, self._require)
        allocates = op in table.CONVOLUTIONS or op in table.ATTENTION
        return self._from_libtorch(result) if allocates else result

    def _from_libtorch(self, result: Any) -> Any:
        self._foreign.update(map(storage_id, leaves(result, torch.Tensor)))
        return result

    def _require(self, holds: torch.Tensor) -> None:
        self.conditions.append(holds.all())
