"""The compiler's process. It answers each pickled Job on its input with a Manifest, or an error."""

import functools
import os
import pickle
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.inductor import compile_library
from jaxtorch_prim._compat.torch_tensors import storage_id
from jaxtorch_prim.backends.inductor import products
from jaxtorch_prim.backends.inductor import recipe as recipes
from jaxtorch_prim.backends.inductor.checks import checked
from jaxtorch_prim.backends.inductor.compiler import Job
from jaxtorch_prim.backends.inductor.cpp import Editor
from jaxtorch_prim.backends.inductor.layouts import with_channels_last
from jaxtorch_prim.backends.inductor.recipe import Layout, Manifest, Recipe, Slot, Step
from jaxtorch_prim.programs.operators import leaves, map_leaves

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

_ALLOCATE_THEIR_RESULTS = ("convolution", "attention", recipes.OPAQUE)

# The results of each OPAQUE step of the current job.
_opaque_results: dict[int, list[Layout]] = {}


def main() -> None:
    # Whatever the compilers print goes to the log.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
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
    editor, replay = Editor(torch.ops.jaxtorch_prim.opaque.default), _Replay(job.recipe)
    compile_library(
        lambda *inputs: replay.run(inputs),
        lambda: [layout.empty() for layout in job.recipe.inputs],
        settings,
        editor,
    )
    return Manifest(bool(replay.conditions), editor.call_outs)


class _Replay:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        # The storages that a kernel of libtorch's has allocated.
        self._foreign: set[int] = set()
        self.conditions: list[torch.Tensor] = []

    def run(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """The dense results and then, if there are checks, whether all of them passed."""
        values: list[Any] = list(inputs)
        for step in self._recipe.steps:
            args, kwargs = map_leaves(lambda s: values[s.number], (step.args, step.kwargs), Slot)
            values.append(self._call(Step(step.op, args, kwargs)))
            if any(name in step.op for name in _ALLOCATE_THEIR_RESULTS):
                self._foreign.update(map(storage_id, leaves(values[-1], torch.Tensor)))
        outputs = [self._output(values[slot.number]) for slot in self._recipe.outputs]
        if self.conditions:
            outputs.append(functools.reduce(torch.logical_and, self.conditions).cpu())
        return tuple(outputs)

    def _output(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy that Inductor makes is fused, and goes to XLA's buffer. It drops a `clone`."""
        is_foreign = storage_id(tensor) in self._foreign and tensor.is_floating_point()
        return (tensor * 1 if is_foreign and tensor.element_size() > 1 else tensor).contiguous()

    def _require(self, holds: torch.Tensor) -> None:
        self.conditions.append(holds.all())

    def _call(self, step: Step) -> Any:
        op, args, kwargs = step
        if op == recipes.ITEM:
            return args[0][args[1]]
        if op == recipes.REQUIRE:
            return self._require(args[0])
        if op != recipes.OPAQUE:
            overload = recipes.operator_named(op)
            args = with_channels_last(overload, args)
            result = products.product(overload, args, kwargs)
            if result is None:
                return checked(overload, args, kwargs, self._require)
            if products.is_from_onednn(args):
                self._foreign.add(storage_id(result))
            return result
        number, operands, results = args
        # One without results gets a token for its result, so that it is not dropped.
        _opaque_results[number] = results or [Layout((), (), torch.bool, "cpu")]
        made = torch.ops.jaxtorch_prim.opaque(number, operands)
        return made if results else self._require(made[0])
