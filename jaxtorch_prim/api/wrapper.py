"""The object that `make_primitive` returns."""

import contextlib
import dataclasses
import operator
import pkgutil
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import torch
from jax.extend.core import Primitive
from torch import nn

from jaxtorch_prim.backends.registry import BACKENDS
from jaxtorch_prim.errors import InvalidTypeError
from jaxtorch_prim.frontend import weights
from jaxtorch_prim.frontend.flat_code import WrappedCode
from jaxtorch_prim.frontend.signatures import CallCache
from jaxtorch_prim.frontend.weights import BUFFER, PARAMETER
from jaxtorch_prim.primitive.binding import bind
from jaxtorch_prim.primitive.definition import Definition
from jaxtorch_prim.programs.origin import Options
from jaxtorch_prim.runtime.handler import wait_for_pending_calls

Weights = Mapping[str, Any]

_TRAINING = operator.attrgetter("training")


class TorchPrimitive:
    """A torch function or module that JAX can transform. Made by `make_primitive`."""

    # The name that pickles store.
    __module__ = "jaxtorch_prim"

    def __init__(
        self,
        code: WrappedCode,
        options: Options,
        out_shapes: Any,
        sibling: "TorchPrimitive | None" = None,
    ) -> None:
        self._code, self._options, self._out_shapes = code, options, out_shapes
        self._calls = CallCache(code, options, out_shapes)
        self._definition: Definition = sibling._definition if sibling else Definition(options)
        self._modes: dict[bool, TorchPrimitive] = sibling._modes if sibling else {}
        # Listed once, since walking a module's tree costs more than a call.
        mode = {} if isinstance(code.mode, bool) else code.mode
        parts = dict(code.module.named_modules()) if code.module is not None else {}
        parts = {name: part for name, part in parts.items() if hasattr(part, "training")}
        self._parts = [part for name, part in parts.items() if name in mode]
        self._flags = [mode[name] for name in parts if name in mode]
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
        """This function's own JAX primitive."""
        return self._definition.primitive

    def __call__(self, /, *args: Any, rng: Any = None, **kwargs: Any) -> Any:
        """Runs on the module's own weights, which JAX treats as constants."""
        return self._call({}, {}, rng, args, kwargs)[0]

    def apply(self, params: Weights, /, *args: Any, rng: Any = None, **kwargs: Any) -> Any:
        """Runs with these parameters. A name that is left out keeps the module's value."""
        self._module("apply")
        weights.check_mapping(params, PARAMETER, self.__name__)
        return self._call(params, {}, rng, args, kwargs)[0]

    def apply_stateful(
        self, params: Weights, buffers: Weights, /, *args: Any, rng: Any = None, **kwargs: Any
    ) -> tuple[Any, dict[str, jax.Array]]:
        """Returns the result, and these buffers advanced by one step."""
        self._module("apply_stateful")
        weights.check_mapping(params, PARAMETER, self.__name__)
        weights.check_mapping(buffers, BUFFER, self.__name__)
        result, state = self._call(params, buffers, rng, args, kwargs)
        return result, {name: state[name] for name in buffers}

    def params(self) -> dict[str, jax.Array]:
        """Copies of the module's parameters, under torch's names. A tied weight appears once."""
        return weights.copies(self._module("params"), PARAMETER)

    def buffers(self) -> dict[str, jax.Array]:
        """Copies of the module's buffers, the non-persistent ones included."""
        return weights.copies(self._module("buffers"), BUFFER)

    def train(self) -> "TorchPrimitive":
        """The wrapper that runs the same module in training mode."""
        return self._in_mode(True)

    def eval(self) -> "TorchPrimitive":
        """The wrapper that runs the same module in evaluation mode."""
        return self._in_mode(False)

    def load(self, params: Weights, buffers: Weights | None = None) -> None:
        """Waits for pending calls, then writes these values into the module: all, or none."""
        module, updates = self._module("load"), []
        for kind, values in ((PARAMETER, params), (BUFFER, {} if buffers is None else buffers)):
            weights.check_mapping(values, kind, self.__name__)
            weights.check_against(module, kind, values, self.__name__)
            own = weights.named(module, kind)
            updates += [
                (own[name], weights.as_tensor(value, f"The {kind} {name!r}"))
                for name, value in values.items()
            ]
        wait_for_pending_calls()
        with torch.no_grad():
            for tensor, value in updates:
                tensor.copy_(value)
        # Changes no value, but runs the hooks in which a module clears what it has cached.
        module.load_state_dict(module.state_dict(keep_vars=True), strict=False)

    def explain(self, /, *args: Any, rng: Any = None, **kwargs: Any) -> str:
        """The backend that this call would use and why, its ATen graph, and its StableHLO."""
        program, _, operands, _ = self._calls.lookup({}, {}, rng, args, kwargs)
        how = self._options.backend.explain(program)
        call = self._definition.compiled(program)
        if self._options.data_parallel:
            call = jax.jit(lambda *operands: bind(self.primitive, program, operands))
        lowered = call.lower(*operands)
        # Embedded weights would run to gigabytes of text.
        text = lowered.compiler_ir().operation.get_asm(large_elements_limit=64)
        return f"{how}\n\nStableHLO:\n{text}"

    def _call(
        self, params: Weights, buffers: Weights, rng: Any, args: Any, kwargs: Any
    ) -> tuple[Any, dict[str, jax.Array]]:
        self._warn_if_mode_changed()
        program, code, operands, is_concrete = self._calls.lookup(
            params, buffers, rng, args, kwargs
        )
        if is_concrete and not self._options.data_parallel:
            # Where binding would end up, after a microsecond for each operand.
            outputs = iter(self._definition.compiled(program)(*operands))
        else:
            outputs = iter(bind(self.primitive, program, operands))
        result = code.results.unflatten(outputs)
        return result, dict(zip(code.layout.buffer_names, outputs, strict=True))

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
            wrapper = TorchPrimitive(code, self._options, self._out_shapes, self)
            self._modes.setdefault(training, wrapper)
        return self._modes[training]

    def _warn_if_mode_changed(self) -> None:
        if [*map(_TRAINING, self._parts)] != self._flags:
            warnings.warn(
                f"The module's train/eval mode has changed, but '{self.__name__}' keeps the mode "
                "that it was wrapped in. Use f.train() or f.eval() to choose one.",
                stacklevel=4,
            )
