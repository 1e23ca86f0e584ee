"""The object that `make_primitive` returns."""

import contextlib
import dataclasses
import functools
import operator
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.sharding import Sharding
from torch import nn

from jaxtorch_prim._compat.jax_internals import is_transforming
from jaxtorch_prim.api import hints, tied_names
from jaxtorch_prim.api.explaining import described, programs_of
from jaxtorch_prim.backends.registry import BACKENDS
from jaxtorch_prim.calls.any_size import call_at_any_size
from jaxtorch_prim.calls.direct import DirectCalls
from jaxtorch_prim.calls.gradient_hooks import HookedParameters, through_hooks
from jaxtorch_prim.calls.results import ResultLayout
from jaxtorch_prim.calls.signatures import CallParser, Invocation
from jaxtorch_prim.calls.traced import TracedCalls
from jaxtorch_prim.calls.wrapped_code import Snapshots, WrappedCode
from jaxtorch_prim.checkpoints.loading import Reading, read_weights, write_weights
from jaxtorch_prim.checkpoints.unread import UnreadBuffers
from jaxtorch_prim.checkpoints.unsaved import compute_unsaved
from jaxtorch_prim.errors import InvalidTypeError, InvalidValueError, UnsupportedCodeError
from jaxtorch_prim.exchange.operands import SymbolicShape
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.weights import BUFFER, PARAMETER
from jaxtorch_prim.primitive.binding import bind
from jaxtorch_prim.primitive.definition import Definition
from jaxtorch_prim.programs.call import Call
from jaxtorch_prim.programs.findings import findings
from jaxtorch_prim.programs.origin import CallLayout, Options
from jaxtorch_prim.programs.tensor_versions import take_outdated_embeddings
from jaxtorch_prim.scan_layers.scan import ScannedModel

Weights = Mapping[str, Any]
Placement = Sharding | Callable[[str, jax.ShapeDtypeStruct], Sharding] | None

_TRAINING = operator.attrgetter("training")


class Outcome(NamedTuple):
    result: Any
    # The new values of the buffers that were passed.
    state: dict[str, jax.Array]
    # None if the call was not traced, or was traced in stages.
    program: Call | None


class TorchPrimitive:
    """A torch function or module that JAX can transform. Made by `make_primitive`.

    It can be pickled if its module or function can. If it wraps a plain function, the methods for
    weights and modes raise `InvalidTypeError`.

    ```python
    f = make_primitive(nn.BatchNorm1d(3))
    params, buffers, x = f.params(), f.buffers(), jnp.eye(3)

    y, buffers = f.train().apply_stateful(params, buffers, x)
    f.load(params, buffers)
    assert (f.eval()(x) == f.eval().apply(params, x)).all()
    print(f.primitive, f.eval().explain(x))
    ```
    """

    # The name that pickles store.
    __module__ = "jaxtorch_prim"

    def __init__(
        self,
        code: WrappedCode,
        options: Options,
        out_shapes: Any,
        sibling: "TorchPrimitive | None" = None,
        *,
        example_args: Any = None,
    ) -> None:
        self._code, self._options, self._out_shapes = code, options, out_shapes
        self._example_args = example_args
        if code.module is not None and sibling is None:
            compute_unsaved(code.module)
        self._parser = CallParser(options)
        snapshots = Snapshots(code, keeps_state=not options.has_side_effect)
        self._traced = TracedCalls(code, options, snapshots, out_shapes, example_args)
        # XLA orders a call's side effects, and checks a data-parallel call's promise by its trace.
        needs_xla = options.has_side_effect or options.data_parallel
        self._direct = None
        if options.backend.runs_directly and not needs_xla:
            self._direct = DirectCalls(code, options, snapshots, self._traced, out_shapes)
        self._definition: Definition = sibling._definition if sibling else Definition(options)
        self._modes: dict[bool, TorchPrimitive] = sibling._modes if sibling else {}
        self._unread: UnreadBuffers = sibling._unread if sibling else UnreadBuffers()
        # Listed once, since walking a module's tree costs more than a call.
        mode = {} if isinstance(code.mode, bool) else code.mode
        parts = dict(code.module.named_modules()) if code.module is not None else {}
        parts = {name: part for name, part in parts.items() if hasattr(part, "training")}
        self._parts = [part for name, part in parts.items() if name in mode]
        self._flags = [mode[name] for name in parts if name in mode]
        self._hook_calls: dict[HookedParameters, TorchPrimitive] = {}
        self._scanned = None
        if code.scan_layers:
            wrap = functools.partial(TorchPrimitive, out_shapes=None)
            self._scanned = ScannedModel(code, options, wrap, example_args)
        self._stacks = self._scanned.stacks if self._scanned else {}
        self.__name__ = self.__qualname__ = options.name

    def __repr__(self) -> str:
        return f"<TorchPrimitive {self._options.name}>"

    if not TYPE_CHECKING:  # A type checker would then accept every name.

        def __getattr__(self, name: str) -> Any:
            code = vars(self).get("_code")
            advice = hints.about_attribute(code and code.module, name)
            message = f"{type(self).__name__!r} object has no attribute {name!r}"
            raise AttributeError(f"{message}. {advice}" if advice else message)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A decorated function's name leads to its wrapper, so that is pickled by the name."""
        module, name = (getattr(self._code.function, n, "") for n in ("__module__", "__qualname__"))
        with contextlib.suppress(AttributeError, KeyError):
            if operator.attrgetter(name)(sys.modules[module]) is self:
                return pkgutil.resolve_name, (f"{module}:{name}",)
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        """Holds plain values and the user's own objects, so that no class here has to stay."""
        options = vars(self._options) | {"backend": self._options.backend.name}
        return {"code": vars(self._code), "options": options, "out_shapes": self._out_shapes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = state["options"] | {"backend": BACKENDS[state["options"]["backend"]]}
        code = WrappedCode(**state["code"])
        TorchPrimitive.__init__(self, code, Options(**options), state["out_shapes"])

    @property
    def primitive(self) -> Primitive:
        """This function's own JAX primitive, named `torch_<name>`."""
        return self._definition.primitive

    def __call__(self, /, *args: Any, rng: Any = None, **kwargs: Any) -> Any:
        """Runs on the module's own weights, which JAX treats as constants.

        `rng` is one JAX key, for code that draws random numbers. Other arguments go to the code.

        Raises:
            UnsupportedCodeError: The code draws without `rng`, or changes weights or Python state.
            TracingError: The code does not trace, and the backend needs a graph.
        """
        return self._call({}, {}, rng, args, kwargs)[0]

    def apply(self, params: Weights, /, *args: Any, rng: Any = None, **kwargs: Any) -> Any:
        """Calls the module with `params`. A name that is left out keeps the module's value.

        `params` may be a whole `state_dict`. The code may then read its buffers but not update
        them, and a tied weight must have one value under all of its names.

        Raises:
            InvalidValueError: A name is unknown, or a shape is wrong.
            InvalidTypeError: `params` is not a flat dict of arrays, or a dtype is unusable.
        """
        module = self._module("apply")
        weights.check_mapping(params, PARAMETER, self.__name__)
        self._unread.check(module, {}, params)
        return self._call(self._each_once(params), {}, rng, args, kwargs)[0]

    def apply_stateful(
        self, params: Weights, buffers: Weights, /, *args: Any, rng: Any = None, **kwargs: Any
    ) -> tuple[Any, dict[str, jax.Array]]:
        """As `apply`, but returns `(result, buffers)`, with the buffers advanced by one step."""
        module = self._module("apply_stateful")
        weights.check_mapping(params, PARAMETER, self.__name__)
        weights.check_mapping(buffers, BUFFER, self.__name__)
        self._unread.check(module, buffers)
        result, state, _ = self._call(self._each_once(params), buffers, rng, args, kwargs)
        return result, {name: state[name] for name in buffers}

    def params(
        self,
        *,
        trainable: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
        sharding: Placement = None,
        strict: bool = True,
    ) -> dict[str, jax.Array]:
        """Returns copies of the parameters, under torch's names. A tied weight appears once.

        Args:
            trainable: Leaves out the parameters whose `requires_grad` is off, so that they stay
                frozen.
            checkpoint: A file from safetensors or `torch.save`, an index of shards, or a model's
                folder, to read in place of the module's values. A transformers or diffusers model
                gets what `from_pretrained` gives, and any other what `load_state_dict` gives.
            sharding: A `Sharding`, or `(name, ShapeDtypeStruct) -> Sharding`. Without it, the
                arrays are committed to no device.
            strict: If False, a name that the checkpoint lacks keeps the module's value, and one
                that the module lacks is skipped. One warning lists both.

        Raises:
            InvalidValueError: The checkpoint is damaged, or has other names or shapes.
            InvalidTypeError: A weight is float64, and JAX's x64 mode is off.
        """
        module, reading = self._module("params"), Reading(checkpoint, sharding, strict)
        return read_weights(module, PARAMETER, self._stacks, reading, self._unread, trainable)

    def buffers(
        self,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        sharding: Placement = None,
        strict: bool = True,
    ) -> dict[str, jax.Array]:
        """As `params`, for the buffers. Those that are not persistent come from the module."""
        reading = Reading(checkpoint, sharding, strict)
        return read_weights(self._module("buffers"), BUFFER, self._stacks, reading, self._unread)

    def train(self, mode: bool = True) -> "TorchPrimitive":
        """Returns the wrapper that runs the same module in training mode, if `mode` is true."""
        return self._in_mode(bool(mode))

    def eval(self) -> "TorchPrimitive":
        """Returns the wrapper that runs the same module in evaluation mode."""
        return self._in_mode(False)

    def load(self, params: Weights, buffers: Weights | None = None) -> None:
        """Waits for pending calls, writes these values into the module, and runs its load hooks.

        `params` alone may be a whole `state_dict`. If a value fails the checks of `apply`, nothing
        is written.
        """
        module = self._module("load")
        weights.check_mapping(params, PARAMETER, self.__name__)
        params = self._each_once(params)
        if buffers is None:
            own = weights.named_with_stacks(module, BUFFER, self._stacks)
            buffers = {name: value for name, value in params.items() if name in own}
            params = {name: value for name, value in params.items() if name not in own}
        given = {PARAMETER: params, BUFFER: buffers}
        write_weights(module, self._stacks, given, self.__name__)
        if take_outdated_embeddings():
            # On "xla" they are constants of a jitted caller, which has to be traced again.
            jax.clear_caches()

    def explain(self, /, *args: Any, rng: Any = None, **kwargs: Any) -> str:
        """Says how a call would run and why, and gives its ATen graph and its StableHLO.

        `f.explain(x)` is about `f(x)`. `f.explain(f.apply, params, x)` is about
        `f.apply(params, x)`, and `f.apply_stateful` works likewise.

        For any JAX function `g` that calls `f`, such as `jax.vmap(jax.grad(f))`, `f.explain(g, x)`
        says of each program that `g(x)` needs what is vectorised, what loops and what runs Python.
        """
        owner = getattr(args[0], "__self__", self) if args else self
        if isinstance(owner, TorchPrimitive) and owner is not self:
            return owner.explain(*args, rng=rng, **kwargs)
        is_own = bool(args) and (
            args[0] is self or (owner is self and hasattr(args[0], "__self__"))
        )
        if args and callable(args[0]) and not is_own and not isinstance(args[0], nn.Module):
            return self._explain_caller(args, rng, kwargs)
        return self._explain_call(args[1:] if args and args[0] is self else args, rng, kwargs)

    def _explain_caller(self, args: tuple[Any, ...], rng: Any, kwargs: Any) -> str:
        try:
            given = kwargs if rng is None else kwargs | {"rng": rng}
            if programs := programs_of(args[0], args[1:], given):
                return "\n\n".join(map(described, programs))
            raise InvalidValueError(
                f"explain was given a function that makes no call of '{self.__name__}', or uses no "
                "result of one. Pass the JAX function that you run, and then its arguments."
            )
        except Exception:
            # The function may be the first argument of the torch code itself.
            with contextlib.suppress(Exception):
                return self._explain_call(args, rng, kwargs)
            raise

    def _explain_call(self, args: tuple[Any, ...], rng: Any, kwargs: Any) -> str:
        params, buffers, args = self._with_weights_apart(args)
        explain = self._scanned.explain if self._scanned else self._explain
        how, lowered = explain(params, buffers, rng, args, kwargs)
        # Embedded weights would run to gigabytes of text.
        text = lowered.compiler_ir().operation.get_asm(large_elements_limit=64)
        return f"{how}\n\nStableHLO:\n{text}"

    def _explain(self, *inputs: Any) -> tuple[str, Any]:
        invocation = self._parser.parse(*inputs)
        program, operands = self._traced.lookup(invocation).program, invocation.operands
        reason, _, details = self._options.backend.explain(program).partition("\n\n")
        how = "\n\n".join([reason, *findings(program), details])
        call = self._definition.compiled(program)
        if self._options.data_parallel:
            call = jax.jit(lambda *operands: bind(self.primitive, program, operands))
        return how, call.lower(*operands)

    def _with_weights_apart(self, args: tuple[Any, ...]) -> tuple[Weights, Weights, Any]:
        """Takes `explain`'s arguments, which may start with a method and its weights."""
        if not args or getattr(args[0], "__self__", None) is not self:
            return {}, {}, args
        kinds = {"apply": [PARAMETER], "apply_stateful": [PARAMETER, BUFFER]}.get(
            args[0].__name__, []
        )
        given: list[Any] = [*args[1:], None, None][: len(kinds)]
        for values, kind in zip(given, kinds, strict=True):
            self._module(args[0].__name__)
            weights.check_mapping(values, kind, self.__name__)
        given += {}, {}
        return self._each_once(given[0]), given[1], args[1 + len(kinds) :]

    @functools.cached_property
    def _tied_names(self) -> frozenset[str]:
        module = self._code.module
        return frozenset(() if module is None else tied_names.other_names(module))

    def _each_once(self, params: Weights) -> Weights:
        """Drops the further names that a state dict has for a tied weight."""
        if not self._tied_names or params.keys().isdisjoint(self._tied_names):
            return params
        can_raise = not self._options.backend.is_inlined
        return tied_names.with_each_weight_once(self._module("apply"), params, can_raise=can_raise)

    def _call(self, *call: Any) -> Outcome:
        self._warn_if_mode_changed()
        try:
            return Outcome(*self._scanned(*call), None) if self._scanned else self._run(*call)
        except Exception as error:
            # A hint is a guess, and must never take the place of the error.
            with contextlib.suppress(Exception):
                for hint in self._hints(error, *call[-2:]):
                    hints.add(error, hint)
            raise

    def _hints(self, error: Exception, args: Any, kwargs: Any) -> Iterator[str]:
        yield from hints.about_wrapper_use(error, self._code, args, kwargs)
        yield from hints.about_arguments(error, self._code, args, kwargs)

    def _run(self, params: Weights, buffers: Weights, rng: Any, args: Any, kwargs: Any) -> Outcome:
        if params and is_transforming() and not isinstance(self._code.function, HookedParameters):
            params = self._through_hooks(params, buffers, rng)
        call = params, buffers, rng, args, kwargs
        try:
            invocation = self._parser.parse(*call)
        except SymbolicShape:
            traced, arrays = call_at_any_size(self._parser, self._traced, *call)
            return _outcome(traced.code.results, traced.code.layout, arrays, traced.program)
        try:
            return self._invoke(invocation)
        except UnsupportedCodeError:
            # The run may have shown that an empty object is one that the code fills and returns.
            again = self._parser.parse(*call)
            if again.signature == invocation.signature:
                raise
        return self._invoke(again)

    def _through_hooks(self, params: Weights, buffers: Weights, rng: Any) -> Weights:
        def run(function: HookedParameters, given: Weights, key: Any) -> Weights:
            if function not in self._hook_calls:
                code = dataclasses.replace(self._code, function=function, scan_layers=())
                options = dataclasses.replace(
                    self._options, data_parallel=False, vmap_method="auto"
                )
                self._hook_calls[function] = TorchPrimitive(code, options, None)
            return self._hook_calls[function]._run(given, buffers, key, (), {}).result

        if self._options.has_side_effect:
            return params
        return through_hooks(self._module("apply"), params, buffers, rng, run)

    def _invoke(self, call: Invocation) -> Outcome:
        layout = call.signature.layout
        if call.is_direct and self._direct and (done := self._direct(call)):
            return _outcome(done[0], layout, done[1], None)
        program, code = self._traced.lookup(call)
        if call.is_direct and not self._options.data_parallel:
            # Where binding would end up, after a microsecond for each operand.
            arrays = self._definition.compiled(program)(*call.operands)
        else:
            program.origin.versions.is_embedded = self._options.backend.is_inlined
            arrays = bind(self.primitive, program, call.operands)
        return _outcome(code.results, layout, arrays, program)

    def _module(self, member: str) -> nn.Module:
        if self._code.module is None:
            raise InvalidTypeError(
                f"'{self.__name__}' is a plain function, so it has no {member}(). Wrap the "
                "nn.Module itself, with method= if need be, or pass weights as arguments."
            )
        return self._code.module

    def _in_mode(self, training: bool) -> "TorchPrimitive":
        self._module("train" if training else "eval")
        if training not in self._modes:
            code = dataclasses.replace(self._code, mode=training)
            wrapper = TorchPrimitive(
                code, self._options, self._out_shapes, self, example_args=self._example_args
            )
            self._modes.setdefault(training, wrapper)
        return self._modes[training]

    def _warn_if_mode_changed(self) -> None:
        if [*map(_TRAINING, self._parts)] != self._flags:
            warnings.warn(
                f"The module's train/eval mode has changed, but '{self.__name__}' keeps the mode "
                "that it was wrapped in. Use f.train() or f.eval() to choose one.",
                stacklevel=4,
            )


def _outcome(
    results: ResultLayout, layout: CallLayout, arrays: Any, program: Call | None
) -> Outcome:
    outputs = iter(arrays)
    result = results.unflatten(outputs)
    return Outcome(result, dict(zip(layout.buffer_names, outputs, strict=True)), program)
