"""`scan_layers=`: calls a model in stages, with a `lax.scan` over its layers between them."""

from collections.abc import Callable
from typing import Any

import jax

from jaxtorch_prim._compat.torch_tensors import gradient_hooks
from jaxtorch_prim.calls.wrapped_code import WrappedCode
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.absent import UsesWithheld
from jaxtorch_prim.modules.weights import PARAMETER
from jaxtorch_prim.programs.origin import Options
from jaxtorch_prim.scan_layers.inner_values import NeedsInnerValues
from jaxtorch_prim.scan_layers.loop import Arrays, Loop
from jaxtorch_prim.scan_layers.pieces import Pieces
from jaxtorch_prim.scan_layers.planning import Planner
from jaxtorch_prim.scan_layers.staged_call import Needs, StagedCall
from jaxtorch_prim.scan_layers.stages import NeedsEveryResult, Stage


class ScannedModel:
    """`wrap(code, options)` makes the wrapper that runs one piece."""

    def __init__(
        self, code: WrappedCode, options: Options, wrap: Callable[..., Any], example_args: Any
    ) -> None:
        self._pieces, self._backend = Pieces(code, options, wrap, example_args), options.backend
        self.stacks = self._pieces.stacks

    def __call__(self, *call: Any) -> tuple[Any, Arrays]:
        """Takes the parameters, the buffers, the key, the arguments and the keywords."""
        return self._run(*call)[0]

    def _run(self, *call: Any) -> tuple[tuple[Any, Arrays], list[Loop]]:
        """Starts again whenever the model turns out to need more from the layers."""
        needs = Needs()
        while True:
            try:
                return _in_stages(StagedCall(self._pieces, needs, *call))
            except (NeedsEveryResult, NeedsInnerValues, UsesWithheld) as error:
                more = self._with_more(needs, error)
                if more == needs:
                    raise
                needs = more

    def _with_more(self, needs: Needs, error: Exception) -> Needs:
        if not isinstance(error, UsesWithheld):
            has_inner = needs.inner_values or isinstance(error, NeedsInnerValues)
            return needs._replace(every_result=True, inner_values=has_inner)
        # The first time, the model gets that layer's parameters. The second time, all layers'.
        layers = [
            {*x.names_in(position).values()}
            for x in self._pieces.lists.values()
            for position in range(len(x.group_numbers))
        ]
        wanted = {row for rows in layers if needs.rows or error.name in rows for row in rows}
        # A gradient hook would run on each of two uses, and not on their sum.
        own = weights.named(self._pieces.module, PARAMETER)
        rows = frozenset(row for row in wanted if row in own and not gradient_hooks(own[row]))
        return needs._replace(rows=rows) if error.name in rows else needs

    def explain(self, *call: Any) -> tuple[str, Any]:
        """Says how each layer runs. Also returns the whole call, lowered."""
        loops: list[Loop] = []

        def whole() -> Any:
            results, found = self._run(*call)
            loops.extend(found)
            return results

        lowered = jax.jit(whole).lower()
        texts = [self._explain(loop) for loop in loops]
        return "\n\n".join(texts) or "The code calls no scanned layer.", lowered

    def _explain(self, loop: Loop) -> str:
        first, period = loop.slots[0].call.value, len(loop.slots)
        count, hows = period * loop.repeats, [self._backend.explain(x.program) for x in loop.slots]
        if count == 1:
            return f"Layer {first.position} of '{first.path}' runs on its own:\n{hows[0]}"
        title = f"A scan over the {count} layers of '{first.path}'"
        title += f" from number {first.position} on" if first.position else ""
        if period == 1:
            return f"{title}. For each layer:\n{hows[0]}"
        parts = (f"For layer {first.position + i} and its like:\n{x}" for i, x in enumerate(hows))
        return "\n\n".join([f"{title}, {period} in each step.", *parts])


def _in_stages(call: StagedCall) -> tuple[tuple[Any, Arrays], list[Loop]]:
    planners = {path: Planner(call, path) for path in call.pieces.lists}
    loops: list[Loop] = []
    while True:
        report, types = call.preview(Stage())
        if report is None:
            return call.finish(), loops
        loops.append(planners[report.path].scan_segment(report, types))
