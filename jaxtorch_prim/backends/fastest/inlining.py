"""A graph as JAX code, which hands a call to the default backend wherever libtorch would object.

The code computes its results and one flag. That is false if a check or an assumption has failed.
The default backend then runs the call again, and so raises PyTorch's error or takes another path.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax.numpy as jnp
import torch
from jax import lax

from jaxtorch_prim.backends.fastest.faithful import FaithfulTranslator, finiteness_checks, has_pole
from jaxtorch_prim.backends.fastest.subject import Subject
from jaxtorch_prim.backends.outside import Piece
from jaxtorch_prim.backends.replay.backend import DEFAULT, GRAPH
from jaxtorch_prim.backends.stablehlo import nodes
from jaxtorch_prim.backends.stablehlo.arrays import Array
from jaxtorch_prim.backends.stablehlo.fallback import NodeProgram, call_lowered
from jaxtorch_prim.backends.stablehlo.seeded import with_draws_as_constants
from jaxtorch_prim.backends.stablehlo.translator import Check, all_hold, embedded, without_writes
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir.graph import Graph, Node, Value, is_literal
from jaxtorch_prim.ir.kinds import Function, Pure, targets
from jaxtorch_prim.passes.sharing import without_repeats
from jaxtorch_prim.passes.whole_rows import with_whole_rows
from jaxtorch_prim.programs.program import Program, pick
from jaxtorch_prim.tracing.trace import Trace


def inlined(
    program: Program,
    subject: Subject,
    platform: str,
    prefers_libtorch: Callable[[Node], bool],
    *arrays: Array,
) -> list[Array]:
    """Computes the program's results."""
    graph = with_whole_rows(without_repeats(subject.trace.require_graph()))
    may_blow_up = has_pole(graph)
    graph = without_writes(with_draws_as_constants(graph), platform)
    checks: list[Check] = []
    weights = _fetched_weights(program, graph, platform, checks)

    def embed(tensor: torch.Tensor) -> Array:
        return weights[id(tensor)] if id(tensor) in weights else embedded(tensor)

    def in_libtorch(node: Node, operands: list[Array], reason: str) -> Sequence[Array]:
        kernel = program.derive(_kernel_program, _Alike(node))
        *results, has_run = call_lowered(GRAPH.lower, kernel, [all_hold(checks), *operands])
        checks[:] = [Check(has_run, f"{node.op} failed.")]
        return results

    translator = FaithfulTranslator(platform, embed, prefers_libtorch)
    results = translator.run(graph, arrays, checks, in_libtorch)
    if may_blow_up:
        checks += finiteness_checks(pick(results, subject.results))
    if not checks:
        return results

    def again(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        return jnp.array(True), call_lowered(DEFAULT.lower, program, arrays)

    # A loop that runs once or never. XLA would copy every result through a conditional.
    return lax.while_loop(lambda state: ~state[0], again, (all_hold(checks), results))[1]


def _fetched_weights(
    program: Program, graph: Graph, platform: str, checks: list[Check]
) -> dict[int, Array]:
    """Copies the tensors that the graph reads in place, in each call. Returns them by their ids.

    So none is ever stale, and the call that copies them makes the default backend's check of them.
    """
    weights = {value: t for value, t in graph.constants.items() if not is_literal(t)}
    if not weights and not program.origin.versions.tensors:
        return {}
    fetch = program.derive(_fetching_program, _Alike(weights), platform)
    *arrays, has_run = call_lowered(GRAPH.lower, fetch, [])
    checks.append(Check(has_run, "The weights have changed."))
    return dict(zip(map(id, weights.values()), arrays, strict=True))


class _Alike:
    """A node or some constants, as a key that is equal for those that one program can serve."""

    def __init__(self, item: Node | dict[Value, torch.Tensor]) -> None:
        self.item = item
        self._key: Hashable
        if isinstance(item, Node):
            strides = tuple(value.strides for value in item.operands)
            # The kernel of `op(x, x)` reads one operand for both, so it cannot serve `op(x, y)`.
            repeats = tuple(map(item.operands.index, item.operands))
            self._key = nodes.signature(item), strides, repeats
        else:
            self._key = tuple(map(id, item.values()))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Alike) and self._key == other._key


def _flag(device_type: str) -> Value:
    return Value((), (), 0, torch.bool, torch.device(device_type), object())


def _fetching_program(parent: Program, weights: _Alike, device_type: str) -> Program:
    assert isinstance(weights.item, dict)
    flag = _flag(device_type)
    options = {"dtype": flag.dtype, "device": flag.device}
    true = Node(torch.ops.aten.ones.default, ([],), options, flag)
    graph = Graph([], weights.item, [true], [*weights.item, flag])
    program = Piece(parent, Trace(graph), graph)
    program.label = f"{parent.label}/weights"
    return program


def _kernel_program(parent: Program, alike: _Alike) -> Program:
    """Takes a flag and the node's operands. Returns its targets, and whether it has run."""
    node = alike.item
    assert isinstance(node, Node)
    device_type = parent.origin.device_type
    run = Function(functools.partial(_run_if_sound, node), node.op)
    results = [value.row_major() for value in targets(node)] + [_flag(device_type)]
    operands = [dataclasses.replace(value) for value in node.operands]
    return NodeProgram(parent, Node(run, (_flag(device_type), *operands), {}, results))


def _run_if_sound(node: Node, is_sound: torch.Tensor, *operands: torch.Tensor) -> Tensors:
    """After a failed check the operands may be anything, which some kernels do not survive."""
    if is_sound:
        try:
            return [*Pure(node)(*operands), is_sound]
        except torch.OutOfMemoryError:
            raise
        except Exception:
            pass  # The default backend raises it again, unless the code catches it.
    blanks = [is_sound.new_zeros(value.shape, dtype=value.dtype) for value in targets(node)]
    return [*blanks, torch.zeros_like(is_sound)]
