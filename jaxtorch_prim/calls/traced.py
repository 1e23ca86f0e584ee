"""From a call to its program. The Python is recorded whenever JAX traces a caller."""

import collections
import warnings
import weakref
from typing import Any, NamedTuple

import jax
import torch

from jaxtorch_prim.calls.arguments import flatten
from jaxtorch_prim.calls.examples import Examples
from jaxtorch_prim.calls.flat_code import FlatCode
from jaxtorch_prim.calls.python_state import Traced, check_on_values, check_python_state
from jaxtorch_prim.calls.siblings import Sibling
from jaxtorch_prim.calls.signatures import MOST_SIGNATURES, Invocation, Signature, with_entry
from jaxtorch_prim.calls.wrapped_code import Snapshots, WrappedCode
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.guard import global_generators
from jaxtorch_prim.programs.call import Call
from jaxtorch_prim.programs.origin import Options, Origin
from jaxtorch_prim.programs.tensor_versions import TensorVersions
from jaxtorch_prim.pytrees.skeleton import Path

# So many graphs that differ in one Python value are a loop variable, not a set of modes.
_CHURN_LIMIT = 16


class _Recorded(NamedTuple):
    traced: Traced
    # For direct calls: an earlier program with the same graph, which is compiled already.
    for_values: Call
    # For each path, how often a change to it has led to another graph.
    changes: collections.Counter[str]
    # The other wrappers whose changes it has been found not to read.
    checked: "weakref.WeakSet[Sibling]"


class TracedCalls:
    """A wrapper's latest program for each signature.

    A program is used again, with all that was derived from it and compiled, if a new recording
    gives the same graph and stops the same gradients, and nothing within the code's reach has
    changed. A recording alone would not do: it does not show what a custom backward reads.
    """

    def __init__(
        self,
        code: WrappedCode,
        options: Options,
        snapshots: Snapshots,
        out_shapes: Any,
        example_args: Any,
    ) -> None:
        self._example_arrays: dict[Path, Any] = {}
        if example_args is not None:
            flatten(tuple(example_args), "args", self._example_arrays, options.has_side_effect)
        self._code, self._options, self._out_shapes = code, options, out_shapes
        self._snapshots, self.sibling = snapshots, Sibling(code)
        self._cache: dict[Signature, _Recorded] = {}
        self._has_warned = False

    def lookup(self, call: Invocation) -> Traced:
        entry = self._cache.get(call.signature)
        if entry is None or not self._still_holds(entry, call.is_direct):
            entry = self._new_entry(call, entry)
            self._cache = with_entry(self._cache, call.signature, entry)
        if self.sibling.writers() and _has_run_ahead(entry.traced):
            self.sibling.check(entry.traced, entry.checked)
        return entry.traced._replace(program=entry.for_values) if call.is_direct else entry.traced

    def _new_entry(self, call: Invocation, entry: _Recorded | None) -> _Recorded:
        arrays = dict(zip(call.paths, call.operands, strict=True))
        layout, inputs = call.signature.layout, call.signature.inputs
        examples = Examples(self._code.module, layout, inputs, arrays, self._example_arrays)
        try:
            traced = self._trace(call.signature, examples)
        finally:
            examples.forget_arrays()
        if entry is None:
            self._warn_of_new_signatures(call.signature)
            return _Recorded(traced, traced.program, collections.Counter(), weakref.WeakSet())
        if call.is_direct:
            old = entry.for_values
            if not old.origin.versions.change() and old.graph_key() == traced.program.graph_key():
                return entry._replace(traced=traced, checked=weakref.WeakSet())
            self._warn_of_new_graphs(entry)
        return _Recorded(traced, traced.program, entry.changes, weakref.WeakSet())

    def _still_holds(self, entry: _Recorded, is_direct: bool) -> bool:
        if self._options.has_side_effect:  # It reads everything afresh when it runs.
            return True
        traced, program = entry.traced, entry.for_values if is_direct else entry.traced.program
        if traced.code.snapshot.change() or program.origin.versions.change():
            return False
        # A direct call that comes here has asked for compiled code, as a jitted function has.
        return is_direct or traced.program.records_the_same_graph()

    def _trace(self, signature: Signature, examples: Examples) -> Traced:
        snapshot = self._snapshots.current(signature.static_objects())
        snapshot.is_traced = True
        code = FlatCode(self._code, signature, self._options, snapshot, examples, check_on_values)
        given = {*signature.layout.weight_names, *self._code.withheld}
        own = [slot.tensor for name, slot in snapshot.weights.items() if name not in given]
        errors = []
        for device_type in _likely_device_types(own):
            versions = TensorVersions(snapshot.walk, own)
            origin = Origin(self._options, signature.layout, device_type, versions)
            try:
                call = Call(origin, code, signature.inputs, code.declare(self._out_shapes))
                return self._with_state_checked(Traced(call, code))
            except UnsupportedCodeError as error:
                error.args = (f"'{self._options.name}': {error}",)
                raise
            except Exception as error:
                errors.append(error)
        raise errors[0]

    def _with_state_checked(self, new: Traced) -> Traced:
        if not _has_run_ahead(new):
            return new
        trace = new.program.trace()
        is_keyed = trace.facts.impurity in (None, global_generators.IMPURITY)
        if new.code.layout.has_key and not is_keyed:
            raise UnsupportedCodeError(
                f"It was given rng=, but {trace.facts.impurity}, which no key controls. Draw with "
                "torch's random functions, or pass the numbers as an argument."
            )
        # A call at one signature may also leave something that alters a call at another.
        entries = (entry.traced for entry in self._cache.values())
        known = [t for t in entries if t.code.snapshot is new.code.snapshot and _has_run_ahead(t)]
        known = [t for t in known if not t.program.origin.versions.change()]
        changing = [t for t in known if t.program.trace().changed]
        pairs = [(new, earlier) for earlier in changing[-1:]]
        if trace.changed:
            pairs = [(new, new), *pairs, *((later, new) for later in known[-1:])]
        for call, earlier in pairs:
            check_python_state(call, earlier)
        if trace.changed:
            self.sibling.note_change(new)
        return new

    def _warn_of_new_graphs(self, entry: _Recorded) -> None:
        path = entry.traced.code.snapshot.change()
        if path is None:
            return
        entry.changes[path] += 1
        if entry.changes[path] == _CHURN_LIMIT:
            warnings.warn(
                f"'{self._options.name}' keeps being traced and compiled again, because {path} "
                "keeps changing. Pass it as an array argument, or keep it outside the module.",
                stacklevel=8,
            )

    def _warn_of_new_signatures(self, signature: Signature) -> None:
        known = list(self._cache)
        alike = sum(other.inputs == signature.inputs for other in known)
        if self._has_warned or (alike < _CHURN_LIMIT and len(known) < MOST_SIGNATURES):
            return
        self._has_warned = True
        warnings.warn(
            f"'{self._options.name}' keeps being traced and compiled again, because its signature "
            "keeps changing. Pass a Python number that varies as an array, with jnp.asarray, and "
            "pad arrays to a few fixed shapes.",
            stacklevel=8,
        )


def _has_run_ahead(traced: Traced) -> bool:
    """With `out_shapes=`, code that does not trace is never run to its end before a call."""
    trace = traced.program.trace() if traced.program.is_traced else None
    return trace is not None and (trace.outputs is not None or trace.facts.impurity is not None)


def _likely_device_types(own_weights: list[torch.Tensor]) -> list[str]:
    """Returns the device types to try for shapes. Where a call runs is unknown until lowering."""
    for tensor in own_weights:
        if tensor.dim() and not tensor.is_meta:
            return [tensor.device.type]
    has_gpu = jax.default_backend() == "gpu" and torch.cuda.is_available()
    return ["cuda", "cpu"] if has_gpu else ["cpu"]
