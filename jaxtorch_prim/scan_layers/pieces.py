"""The wrappers that a scanned model is made of: its stages, and each layer that is traced."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxtorch_prim.calls.wrapped_code import WrappedCode
from jaxtorch_prim.programs.origin import Options
from jaxtorch_prim.scan_layers.layer_lists import layer_list
from jaxtorch_prim.scan_layers.loop import run_loop
from jaxtorch_prim.scan_layers.one_layer import run_layer
from jaxtorch_prim.scan_layers.stages import own_stacks, run_stage


class Pieces:
    """`wrap(code, options)` makes the wrapper that runs one piece."""

    def __init__(
        self, code: WrappedCode, options: Options, wrap: Callable[..., Any], example_args: Any
    ) -> None:
        assert code.module is not None
        self.module, self.name, self.is_parallel = code.module, options.name, options.data_parallel
        self.lists = lists = {path: layer_list(code.module, path) for path in code.scan_layers}
        groups = [group for layers in lists.values() for group in layers.groups]
        # The names that the user sees stacked. In here, a layer like no other is a stack of one.
        self.stacks = {n: rows for x in groups if x.is_stacked for n, rows in x.stacks.items()}
        self.all_stacks = {name: rows for group in groups for name, rows in group.stacks.items()}
        all_rows = frozenset(row for rows in self.all_stacks.values() for row in rows)
        method = "sequential" if options.vmap_method == "sequential" else "auto"

        @functools.cache
        def piece(function: Any, suffix: str, is_parallel: bool, withheld: frozenset[str]) -> Any:
            inner = dataclasses.replace(code, function=function, scan_layers=(), withheld=withheld)
            changes: Any = {"name": options.name + suffix, "data_parallel": is_parallel}
            # A stage takes two arguments of its own before the user's.
            is_given = function is stage and example_args is not None
            changed = dataclasses.replace(options, vmap_method=method, **changes)
            return wrap(
                inner, changed, example_args=(None, (), *example_args) if is_given else None
            )

        def layer(path: str, position: int) -> Any:
            others = all_rows.difference(lists[path].names_in(position).values())
            return piece(run_layer, ".layer", options.data_parallel, others)

        stage = functools.partial(run_stage, code.function, code.scan_layers)
        # Takes whether it is data-parallel, and the weights whose values only the scan has.
        self.stage = functools.partial(piece, stage, "")
        self.layer = layer
        self.own_stacks = piece(own_stacks, ".stack", False, frozenset())
        self.scan = jax.jit(functools.partial(run_loop, layer), static_argnums=0)
