"""One call of a scanned model: its weights, and the runs of the code around the layers."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtorch_prim.calls import arguments
from jaxtorch_prim.calls.changed_buffers import changed_buffers
from jaxtorch_prim.errors import InvalidValueError
from jaxtorch_prim.exchange.operands import operand
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.weights import BUFFER, PARAMETER
from jaxtorch_prim.primitive.sharding.mesh_types import is_sharded
from jaxtorch_prim.programs.program import without
from jaxtorch_prim.pytrees.skeleton import show, unflatten
from jaxtorch_prim.scan_layers.layer_lists import LayerList
from jaxtorch_prim.scan_layers.loop import Arrays
from jaxtorch_prim.scan_layers.one_layer import boxed
from jaxtorch_prim.scan_layers.pieces import Pieces
from jaxtorch_prim.scan_layers.stages import Report, Segment, Stage


class Needs(NamedTuple):
    """What the code around the layers has turned out to use. Each of these costs memory."""

    every_result: bool = False
    inner_values: bool = False
    # Parameters of the layers, by their own names.
    rows: frozenset[str] = frozenset()


class Fixed(NamedTuple):
    """The tensors that the model's code gives to a segment's layers."""

    arrays: list[Any]
    # Those that have gained a leading axis of size 1, which says that all shards share them.
    shared: tuple[int, ...]
    # The model's other buffers, as they are by then.
    state: Arrays


class StagedCall:
    def __init__(
        self,
        pieces: Pieces,
        needs: Needs,
        params: Mapping[str, Any],
        buffers: Mapping[str, Any],
        rng: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self.pieces, self.needs, self.rng = pieces, needs, rng
        self._arguments, self._given_buffers = (args, kwargs), buffers
        _check_weights(pieces, params, buffers)
        stacks = pieces.all_stacks
        self.outer_params = {name: x for name, x in params.items() if name not in stacks}
        self._outer_buffers = {name: x for name, x in buffers.items() if name not in stacks}
        self._stacked = {
            name: x if name in pieces.stacks else x[None]
            for name, x in (*params.items(), *buffers.items())
            if name in stacks
        }
        # The stacked buffers that the caller gets back, and those of them that have changed.
        self.state_names, self._changed = buffers.keys() & stacks.keys(), set[str]()
        withheld = {row for name in self._stacked for row in stacks[name]} - needs.rows
        self._stage_params = self.outer_params | {
            row: array[i]
            for name, array in self._stacked.items()
            for i, row in enumerate(stacks[name])
            if row in needs.rows
        }
        self._whole = pieces.stage(False, frozenset(withheld))
        self._piece = pieces.stage(pieces.is_parallel, frozenset(withheld))
        self.done: tuple[Segment, ...] = ()
        self._scanned: list[Any] = []

    def stacked_weights(self, layers: LayerList) -> list[Arrays]:
        """Returns the parameters and the buffers of a list. What was not given is the module's."""
        stacks = {name: rows for group in layers.groups for name, rows in group.stacks.items()}
        if missing := {name: rows for name, rows in stacks.items() if name not in self._stacked}:
            own = self.pieces.own_stacks._run({}, {}, None, (boxed((*missing.values(),)),), {})[0]
            self._stacked |= dict(zip(missing, own, strict=True))
        kinds = {slot.name: slot.kind for slot in weights.slots(self.pieces.module)}
        return [
            {name: self._stacked[name] for name, rows in stacks.items() if kinds[rows[0]] == kind}
            for kind in (PARAMETER, BUFFER)
        ]

    def add(self, segment: Segment, results: Any, buffers: Arrays) -> None:
        """Takes what a segment's scan has returned."""
        self.done += (segment,)
        self._scanned.append(results)
        for name in buffers.keys() & self.state_names:
            self._stacked[name] = buffers[name]
            self._changed.add(name)

    def preview(self, stage: Stage, guessed: Sequence[Any] = ()) -> tuple[Report | None, Any]:
        """Returns a stage's report, and the types of its tensors."""

        def run(scanned: Any) -> Any:
            inputs = scanned, self._arguments
            inputs = _mapped(_replicated, inputs) if self.pieces.is_parallel else inputs
            return self._call(self._whole, stage, *inputs).result

        bundle, types = jax.eval_shape(run, [*self._scanned, *filter(None, [guessed])])
        return bundle.report and bundle.report.value, types

    def fixed(self, stage: Stage, guessed: Sequence[Any], types: Sequence[Any]) -> Fixed:
        """Runs a stage for the first fixed tensors, which have these types."""
        if not (guessed or self.pieces.is_parallel):  # The preview's own trace serves for this.
            (_, found), state, _ = self._call(self._whole, stage, self._scanned, self._arguments)
            return Fixed(found.fixed, (), state)
        zeros = [[*map(_zeros, row)] for row in guessed]
        inputs = [*self._scanned, *filter(None, [zeros])], self._arguments
        shared = self._unbatched(stage, inputs, types) if self.pieces.is_parallel else ()
        batched = without(len(types), shared)
        (_, rows), state, _ = self._call(self._piece, stage._replace(only=batched), *inputs)
        arrays = dict(zip(batched, rows, strict=True))
        if shared:
            replicated = _mapped(_replicated, inputs)
            _, wholes = self._call(self._whole, stage._replace(only=shared), *replicated).result
            arrays |= {i: array[None] for i, array in zip(shared, wholes, strict=True)}
        return Fixed([arrays[i] for i in range(len(arrays))], shared, state)

    def finish(self) -> tuple[Any, Arrays]:
        """Returns the model's result and the buffers. One that is unchanged is the very same."""
        piece = self._piece
        (_, result), state, program = self._call(piece, Stage(), self._scanned, self._arguments)
        given = self._stage_params, self._outer_buffers
        changed = {*self._changed, *changed_buffers(program, piece._options, *given, state)}
        for name in self.state_names:
            array = self._stacked[name]
            state[name] = array if name in self.pieces.stacks else array[0]
        kept = {n: x for n, x in self._given_buffers.items() if n not in changed}
        return result, state | {name: x for name, x in kept.items() if isinstance(x, jax.Array)}

    def _call(self, piece: Any, stage: Stage, scanned: Any, given: Any) -> Any:
        args = boxed(stage._replace(done=self.done)), scanned, *given[0]
        return piece._run(self._stage_params, self._outer_buffers, self.rng, args, given[1])

    def _unbatched(self, stage: Stage, inputs: Any, types: Sequence[Any]) -> tuple[int, ...]:
        """Finds the fixed tensors whose shapes stay the same when the batch doubles."""
        sizes = (x.shape[0] for x in _leaves(self._arguments)[1].values() if x.shape)
        size = next((size for size in sizes if size != 1), 1)

        def doubled(x: Any) -> Any:
            x = _replicated(x)
            return jnp.concatenate([x, x]) if x.shape[:1] == (size,) else x

        every = tuple(range(len(types)))
        run = functools.partial(self._call, self._whole, stage._replace(only=every))
        larger = jax.eval_shape(lambda: run(*_mapped(doubled, inputs)).result[1])
        return tuple(i for i in every if larger[i].shape == types[i].shape)


def _check_weights(pieces: Pieces, params: Mapping[str, Any], buffers: Mapping[str, Any]) -> None:
    stacked_as = {row: name for name, rows in pieces.stacks.items() for row in rows}
    for name in stacked_as.keys() & {*params, *buffers}:
        raise InvalidValueError(
            f"'{pieces.name}' scans its layers, so it takes '{stacked_as[name]}' for all of "
            f"them, as f.params() gives it, and not '{name}'. f.load takes either."
        )
    for kind, values in ((PARAMETER, params), (BUFFER, buffers)):
        weights.check_against(pieces.module, kind, values, pieces.name, pieces.stacks)


def _zeros(struct: Any) -> Any:
    """JAX makes no array that is sharded on an Explicit axis outside a mesh."""
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    return jnp.zeros_like(struct) if has_mesh else jnp.zeros(struct.shape, struct.dtype)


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
