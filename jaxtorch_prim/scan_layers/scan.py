"""`scan_layers=`: calls a model in stages, with a `lax.scan` over one layer between them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtorch_prim.calls import arguments
from jaxtorch_prim.calls.wrapped_code import WrappedCode
from jaxtorch_prim.errors import InvalidValueError, UnsupportedCodeError
from jaxtorch_prim.exchange.operands import operand
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.weights import BUFFER, PARAMETER
from jaxtorch_prim.primitive.sharding.mesh_types import is_sharded
from jaxtorch_prim.programs.origin import Options
from jaxtorch_prim.programs.program import without
from jaxtorch_prim.pytrees.skeleton import StaticValue, show, unflatten
from jaxtorch_prim.scan_layers.layer_lists import LayerList, layer_list
from jaxtorch_prim.scan_layers.one_layer import LayerCall, argument_name, run_layer, taken_apart
from jaxtorch_prim.scan_layers.stages import NeedsEveryResult, Pass, Stage, own_stacks, run_stage

Arrays = dict[str, Any]


def _boxed(value: Any) -> StaticValue:
    return StaticValue(value, ("",))


class _Loop(NamedTuple):
    """All that a scan's code depends on, beside the shapes of its operands."""

    call: StaticValue
    # For each argument of the layer, the result of the layer before that it is, if any.
    sources: tuple[int | None, ...]
    length: int
    is_checkpointed: bool
    keeps_every_result: bool
    # A new one after the module has changed.
    program: Any


class ScannedModel:
    """`wrap(code, options)` makes the wrapper that runs one piece."""

    def __init__(
        self, code: WrappedCode, options: Options, wrap: Callable[..., Any], example_args: Any
    ) -> None:
        assert code.module is not None
        self.module, self.name = code.module, options.name
        self.lists = {path: layer_list(code.module, path) for path in code.scan_layers}
        self.stacks = {n: rows for x in self.lists.values() for n, rows in x.stacks.items()}
        self.is_parallel = options.data_parallel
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

        stage = functools.partial(run_stage, code.function, code.scan_layers)
        # Takes whether it is data-parallel, and the weights whose values only the scan has.
        self.stage = functools.partial(piece, stage, "")
        later_rows = frozenset(row for rows in self.stacks.values() for row in rows[1:])
        self.layer = piece(run_layer, ".layer", self.is_parallel, later_rows)
        self.own_stacks = piece(own_stacks, ".stack", False, frozenset())
        self.scan = jax.jit(functools.partial(_scan, self.layer), static_argnums=0)

    def __call__(self, *call: Any) -> tuple[Any, Arrays]:
        """Takes the parameters, the buffers, the key, the arguments and the keywords."""
        return self._run(*call)[0]

    def _run(self, *call: Any) -> tuple[tuple[Any, Arrays], "_Run"]:
        try:
            return (run := _Run(self, False, *call)).finish(), run
        except NeedsEveryResult:
            return (run := _Run(self, True, *call)).finish(), run

    def explain(self, *call: Any) -> tuple[str, Any]:
        """Says how each layer runs. Also returns the whole call, lowered."""
        loops: list[_Loop] = []

        def whole() -> Any:
            results, run = self._run(*call)
            loops.extend(run.loops)
            return results

        lowered, backend = jax.jit(whole).lower(), self.layer._options.backend
        texts = (
            f"A scan over the {loop.length} layers of '{loop.call.value.path}'. For each layer:\n"
            + backend.explain(loop.program)
            for loop in loops
        )
        return "\n\n".join(texts) or "The code calls no scanned layer.", lowered


class _Run:
    def __init__(
        self,
        model: ScannedModel,
        keeps_every_result: bool,
        params: Mapping[str, Any],
        buffers: Mapping[str, Any],
        rng: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self._model, self._keeps_every_result = model, keeps_every_result
        self._rng, self._arguments = rng, (args, kwargs)
        stacks = model.stacks
        stacked_as = {row: name for name, rows in stacks.items() for row in rows}
        for name in stacked_as.keys() & {*params, *buffers}:
            raise InvalidValueError(
                f"'{model.name}' scans its layers, so it takes '{stacked_as[name]}' for all of "
                f"them, as f.params() gives it, and not '{name}'. f.load takes either."
            )
        for kind, values in ((PARAMETER, params), (BUFFER, buffers)):
            weights.check_against(model.module, kind, values, model.name, stacks)
        self._outer_params = {name: x for name, x in params.items() if name not in stacks}
        self._outer_buffers = {name: x for name, x in buffers.items() if name not in stacks}
        self._stacked_params = {name: x for name, x in params.items() if name in stacks}
        self._stacked_buffers = {name: x for name, x in buffers.items() if name in stacks}
        given = (*self._stacked_params, *self._stacked_buffers)
        withheld = frozenset(row for name in given for row in stacks[name])
        self._whole = model.stage(False, withheld)
        self._piece = model.stage(model.is_parallel, withheld)
        self._stage = Stage(())
        self._scanned: list[Any] = []
        self.loops: list[_Loop] = []

    def finish(self) -> tuple[Any, Arrays]:
        while True:
            report, shapes = self._preview(self._scanned)
            if report.entry is None:
                (_, result), state = self._call(self._piece, self._scanned, self._arguments)
                return result, state | self._stacked_buffers
            self._pass(report.entry, shapes.arguments)

    def _call(self, piece: Any, scanned: Any, given: Any, *, only: Any = None) -> Any:
        args = _boxed(self._stage._replace(only=only)), scanned, *given[0]
        return piece._run(self._outer_params, self._outer_buffers, self._rng, args, given[1])[:2]

    def _preview(self, scanned: Any) -> tuple[Any, Any]:
        """The next stage's report and shapes. Its trace is kept for the call itself."""

        def run(scanned: Any) -> Any:
            inputs = scanned, self._arguments
            inputs = _mapped(_replicated, inputs) if self._model.is_parallel else inputs
            return self._call(self._whole, *inputs)[0]

        return jax.eval_shape(run, scanned)

    def _pass(self, entry: Any, shapes: Any) -> None:
        model, layers = self._model, self._model.lists[entry.path]
        skeleton, leaves = taken_apart(shapes)
        arrays, shared, state = self._layer_arguments([*leaves.values()])
        details = entry.dtypes, shared, entry.autocast, entry.differences, entry.flags
        call = _boxed(LayerCall(entry.path, skeleton, *details))
        common = [{n: x[n] for n in layers.shared if n in x} for x in (self._outer_params, state)]
        stacked = self._stacked(layers)
        count = len(model.module.get_submodule(entry.path))  # type: ignore[arg-type]
        key = None if self._rng is None else jax.random.fold_in(self._rng, len(self._scanned))
        program, report, result = self._preview_layer(layers, call, arrays, common, stacked)
        result_skeleton, results = taken_apart(result)
        done, structs = Pass(result_skeleton, report.dtypes, report.kept), [*results.values()]
        self._stage = self._stage._replace(passes=(*self._stage.passes, done))
        rows = [structs] * (count if self._keeps_every_result else 1)
        wiring = self._preview([*self._scanned, rows])[0].wirings[-1]
        for i, (path, source) in enumerate(zip(leaves, wiring.sources, strict=True)):
            where = f"{argument_name(path)} of the layers of '{entry.path}'"
            if source is None and i in report.written and count > 1:
                raise UnsupportedCodeError(f"{where} is written to by each. Return its new value.")
            if source is not None and _spec(arrays[i]) != _spec(structs[source]):
                raise UnsupportedCodeError(
                    f"{where} goes from {_spec(arrays[i])} to {_spec(structs[source])}, and a "
                    "scan's carry cannot. Convert it before the first layer."
                )
        flags = wiring.is_checkpointed, self._keeps_every_result
        loop = _Loop(call, wiring.sources, count, *flags, program)
        blanks = {i: jnp.zeros_like(x) for i, x in enumerate(structs) if i not in wiring.sources}
        results, buffers = model.scan(loop, common, stacked, key, arrays, blanks)
        self._scanned.append(results)
        self.loops.append(loop)
        for name in layers.stacks.keys() & self._stacked_buffers.keys():
            self._stacked_buffers[name] = buffers[layers.stacks[name][0]]

    def _layer_arguments(self, structs: Sequence[Any]) -> tuple[list[Any], tuple[int, ...], Arrays]:
        """Returns the arrays, those that all shards share, and the buffers as they are by then."""
        model, inputs = self._model, (self._scanned, self._arguments)
        if not model.is_parallel:
            (_, entry), state = self._call(self._whole, *inputs)
            return [*taken_apart(entry.arguments)[1].values()], (), state
        shared = self._unbatched(structs)
        batched = without(len(structs), shared)
        (_, rows), state = self._call(self._piece, *inputs, only=batched)
        arrays = dict(zip(batched, rows, strict=True))
        if shared:
            (_, wholes), _ = self._call(self._whole, *_mapped(_replicated, inputs), only=shared)
            arrays |= {i: array[None] for i, array in zip(shared, wholes, strict=True)}
        return [arrays[i] for i in range(len(arrays))], shared, state

    def _unbatched(self, structs: Sequence[Any]) -> tuple[int, ...]:
        """Finds the arguments of a layer whose shapes stay the same when the batch doubles."""
        inputs = self._scanned, self._arguments
        sizes = (x.shape[0] for x in _leaves(self._arguments)[1].values() if x.shape)
        size = next((size for size in sizes if size != 1), 1)

        def doubled(x: Any) -> Any:
            x = _replicated(x)
            return jnp.concatenate([x, x]) if x.shape[:1] == (size,) else x

        every = tuple(range(len(structs)))
        run = functools.partial(self._call, self._whole, only=every)
        larger = jax.eval_shape(lambda: run(*_mapped(doubled, inputs))[0][1])
        return tuple(i for i in every if larger[i].shape == structs[i].shape)

    def _stacked(self, layers: LayerList) -> list[Arrays]:
        """The parameters and the buffers, under their names in the first layer."""
        given = self._stacked_params | self._stacked_buffers
        if missing := {name: rows for name, rows in layers.stacks.items() if name not in given}:
            own = self._model.own_stacks._run({}, {}, None, (_boxed((*missing.values(),)),), {})[0]
            given |= dict(zip(missing, own, strict=True))
        kinds = {slot.name: slot.kind for slot in weights.slots(self._model.module)}
        firsts = {rows[0]: given[name] for name, rows in layers.stacks.items()}
        return [{n: x for n, x in firsts.items() if kinds[n] == k} for k in (PARAMETER, BUFFER)]

    def _preview_layer(
        self, layers: LayerList, call: StaticValue, arrays: Any, common: Any, stacked: Any
    ) -> tuple[Any, Any, Any]:
        """Returns the layer's program, its report, and the shapes of its result."""
        layer, programs = self._model.layer, [object()]
        state = {rows[0] for name, rows in layers.stacks.items() if name in self._stacked_buffers}
        own = weights.named(self._model.module, BUFFER)

        def preview(rows: Any) -> Any:
            params, buffers = (ours | theirs for ours, theirs in zip(common, rows, strict=True))
            inputs: Any = self._rng, (call, *arrays), {}
            # A scan would drop an update to any other buffer, and this call refuses one.
            passed = {name: x for name, x in buffers.items() if name in state or own[name].is_meta}
            if len(passed) < len(buffers):
                layer._run(params, passed, *inputs)
            result, _, programs[0] = layer._run(params, buffers, *inputs)
            return result

        report, result = jax.eval_shape(lambda: preview(jax.tree.map(lambda x: x[0], stacked)))
        return programs[0], report, result.result


def _scan(
    layer: Any, loop: _Loop, common: Any, stacked: Any, key: Any, arrays: list[Any], blanks: Any
) -> tuple[list[list[Any]], Arrays]:
    """Returns the last layer's results or every layer's, and the new buffers."""

    def step(carry: Any, row: Any) -> Any:
        (params, buffers), key = row
        given = [carry[0].get(i, array) for i, array in enumerate(arrays)]
        both = common[0] | params, common[1] | buffers
        (_, bundle), state, _ = layer._run(*both, key, (loop.call, *given), {})
        results = [*taken_apart(bundle.result)[1].values()]
        carry = {i: results[loop.sources[i]] for i in carry[0]}, {i: results[i] for i in carry[1]}
        return carry, ({n: state[n] for n in buffers}, results if loop.keeps_every_result else [])

    fed = {i: arrays[i] for i, source in enumerate(loop.sources) if source is not None}
    keys = None if key is None else jax.random.split(key, loop.length)
    body = jax.checkpoint(step, prevent_cse=False) if loop.is_checkpointed else step
    (fed, last), (buffers, every) = jax.lax.scan(body, (fed, blanks), (stacked, keys), loop.length)
    if loop.keeps_every_result:
        return [[column[i] for column in every] for i in range(loop.length)], buffers
    last |= {loop.sources[i]: array for i, array in fed.items()}
    return [[last[i] for i in range(len(last))]], buffers


def _spec(array: Any) -> str:
    return str(Spec.of(array))


def _leaves(tree: Any) -> tuple[Any, dict[Any, Any]]:
    leaves: dict[Any, Any] = {}
    return arguments.flatten(tree, "args", leaves, False), leaves


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    skeleton, leaves = _leaves(tree)
    arrays = (operand(x, functools.partial(show, path))[0] for path, x in leaves.items())
    return unflatten(skeleton, map(function, arrays))


def _replicated(array: Any) -> Any:
    """A call that is not data-parallel takes nothing that is sharded on an Explicit axis."""
    aval = jax.typeof(array)
    return jax.reshard(array, aval.sharding.update(spec=jax.P())) if is_sharded(aval) else array
