"""The object that `make_primitive` returns."""

import contextlib
import dataclasses
import functools
import operator
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.sharding import Sharding
from torch import nn

from jaxtorch_prim.api.scan import ScannedModel
from jaxtorch_prim.backends.registry import BACKENDS
from jaxtorch_prim.errors import InvalidTypeError
from jaxtorch_prim.frontend import weights
from jaxtorch_prim.frontend.any_size import call_at_any_size
from jaxtorch_prim.frontend.flat_code import WrappedCode
from jaxtorch_prim.frontend.loading import read_weights, write_weights
from jaxtorch_prim.frontend.operands import SymbolicShape
from jaxtorch_prim.frontend.signatures import CallCache, Found
from jaxtorch_prim.frontend.weights import BUFFER, PARAMETER
from jaxtorch_prim.primitive.binding import bind
from jaxtorch_prim.primitive.definition import Definition
from jaxtorch_prim.programs.call import VARYING_RESULT
from jaxtorch_prim.programs.findings import findings
from jaxtorch_prim.programs.origin import Options

Weights = Mapping[str, Any]
Placement = Sharding | Callable[[str, jax.ShapeDtypeStruct], Sharding] | None

_TRAINING = operator.attrgetter("training")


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
        self._calls = CallCache(code, options, out_shapes, example_args)
        self._definition: Definition = sibling._definition if sibling else Definition(options)
        self._modes: dict[bool, TorchPrimitive] = sibling._modes if sibling else {}
        # Listed once, since walking a module's tree costs more than a call.
        mode = {} if isinstance(code.mode, bool) else code.mode
        parts = dict(code.module.named_modules()) if code.module is not None else {}
        parts = {name: part for name, part in parts.items() if hasattr(part, "training")}
        self._parts = [part for name, part in parts.items() if name in mode]
        self._flags = [mode[name] for name in parts if name in mode]
        self._scanned = None
        if code.scan_layers:
            wrap = functools.partial(TorchPrimitive, out_shapes=None)
            self._scanned = ScannedModel(code, options, wrap, example_args)
        self._stacks = self._scanned.stacks if self._scanned else {}
        self.__name__ = self.__qualname__ = options.name

    def __repr__(self) -> str:
        return f"<TorchPrimitive {self._options.name}>"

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

        Raises:
            InvalidValueError: A name is unknown, or a shape is wrong.
            InvalidTypeError: `params` is not a flat dict of arrays, or a dtype is unusable.
        """
        self._module("apply")
        weights.check_mapping(params, PARAMETER, self.__name__)
        return self._call(params, {}, rng, args, kwargs)[0]

    def apply_stateful(
        self, params: Weights, buffers: Weights, /, *args: Any, rng: Any = None, **kwargs: Any
    ) -> tuple[Any, dict[str, jax.Array]]:
        """As `apply`, but returns `(result, buffers)`, with the buffers advanced by one step."""
        self._module("apply_stateful")
        weights.check_mapping(params, PARAMETER, self.__name__)
        weights.check_mapping(buffers, BUFFER, self.__name__)
        result, state = self._call(params, buffers, rng, args, kwargs)
        return result, {name: state[name] for name in buffers}

    def params(
        self, *, checkpoint: str | os.PathLike[str] | None = None, sharding: Placement = None
    ) -> dict[str, jax.Array]:
        """Returns copies of the parameters, under torch's names. A tied weight appears once.

        Args:
            checkpoint: A safetensors file, a shard index, or a folder as `save_pretrained` writes
                it, to read in place of the module's values. Floats are cast to the module's dtype.
            sharding: A `Sharding`, or `(name, ShapeDtypeStruct) -> Sharding`. Without it, the
                arrays are committed to no device.

        Raises:
            InvalidValueError: The checkpoint is damaged, or has other names or shapes.
            InvalidTypeError: A weight is float64, and JAX's x64 mode is off.
        """
        return read_weights(self._module("params"), PARAMETER, self._stacks, checkpoint, sharding)

    def buffers(
        self, *, checkpoint: str | os.PathLike[str] | None = None, sharding: Placement = None
    ) -> dict[str, jax.Array]:
        """As `params`, for the buffers. Those that are not persistent come from the module."""
        return read_weights(self._module("buffers"), BUFFER, self._stacks, checkpoint, sharding)

    def train(self) -> "TorchPrimitive":
        """Returns the wrapper that runs the same module in training mode."""
        return self._in_mode(True)

    def eval(self) -> "TorchPrimitive":
        """Returns the wrapper that runs the same module in evaluation mode."""
        return self._in_mode(False)

    def load(self, params: Weights, buffers: Weights | None = None) -> None:
        """Waits for pending calls, writes these values into the module, and runs its load hooks.

        If a value fails the checks of `apply`, nothing is written.
        """
        given = {PARAMETER: params, BUFFER: {} if buffers is None else buffers}
        write_weights(self._module("load"), self._stacks, given, self.__name__)

    def explain(self, /, *args: Any, rng: Any = None, **kwargs: Any) -> str:
        """Says how a call would run and why, and gives its ATen graph and its StableHLO.

        `f.explain(x)` is about `f(x)`. `f.explain(f.apply, params, x)` is about
        `f.apply(params, x)`, and `f.apply_stateful` works likewise.
        """
        owner = getattr(args[0], "__self__", self) if args else self
        if isinstance(owner, TorchPrimitive) and owner is not self:
            return owner.explain(*args, rng=rng, **kwargs)
        params, buffers, args = self._with_weights_apart(args)
        explain = self._scanned.explain if self._scanned else self._explain
        how, lowered = explain(params, buffers, rng, args, kwargs)
        # Embedded weights would run to gigabytes of text.
        text = lowered.compiler_ir().operation.get_asm(large_elements_limit=64)
        return f"{how}\n\nStableHLO:\n{text}"

    def _explain(self, *inputs: Any) -> tuple[str, Any]:
        program, _, operands, _ = self._calls.lookup(*inputs)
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
        return given[0], given[1], args[1 + len(kinds) :]

    def _call(
        self, params: Weights, buffers: Weights, rng: Any, args: Any, kwargs: Any
    ) -> tuple[Any, dict[str, jax.Array]]:
        self._warn_if_mode_changed()
        return (self._scanned or self._run)(params, buffers, rng, args, kwargs)

    def _run(
        self, params: Weights, buffers: Weights, rng: Any, args: Any, kwargs: Any
    ) -> tuple[Any, dict[str, jax.Array]]:
        try:
            found = self._calls.lookup(params, buffers, rng, args, kwargs)
        except SymbolicShape:
            return _unflattened(*call_at_any_size(self._calls, params, buffers, rng, args, kwargs))
        if not (found.is_concrete and found.program.is_guessed):
            return self._results(found)
        # Outside jit a result may take any shape, as it may in jax.numpy.
        try:
            return self._results(found, waits=True)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if VARYING_RESULT not in str(error):
                raise
        self._calls.forget(found.program)
        return self._results(self._calls.lookup(params, buffers, rng, args, kwargs))

    def _results(self, found: Found, *, waits: bool = False) -> tuple[Any, dict[str, jax.Array]]:
        program, _, operands, is_concrete = found
        if is_concrete and not self._options.data_parallel:
            # Where binding would end up, after a microsecond for each operand.
            arrays = self._definition.compiled(program)(*operands)
        else:
            arrays = bind(self.primitive, program, operands)
        return _unflattened(found, jax.block_until_ready(arrays) if waits else arrays)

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


def _unflattened(found: Found, arrays: Any) -> tuple[Any, dict[str, jax.Array]]:
    outputs = iter(arrays)
    result = found.code.results.unflatten(outputs)
    return result, dict(zip(found.code.layout.buffer_names, outputs, strict=True))
