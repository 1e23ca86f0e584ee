"""The entry point, and the checks on its options."""

import operator
import re
from collections.abc import Callable
from typing import Any, Literal, get_args, overload

from torch import nn

from jaxtorch_prim.api.wrapper import TorchPrimitive
from jaxtorch_prim.backends.registry import BACKENDS
from jaxtorch_prim.errors import InvalidTypeError, InvalidValueError
from jaxtorch_prim.frontend.flat_code import WrappedCode, training_flags
from jaxtorch_prim.programs.origin import Options

VmapMethod = Literal["auto", "sequential", "expand_dims", "broadcast_all"]


@overload
def make_primitive(fn: Callable[..., Any], **options: Any) -> TorchPrimitive: ...
@overload
def make_primitive(**options: Any) -> Callable[[Callable[..., Any]], TorchPrimitive]: ...
def make_primitive(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    *,
    method: str | Callable[..., Any] | None = None,
    vmap_method: VmapMethod = "auto",
    backend: str = "auto",
    out_shapes: Any = None,
    has_side_effect: bool = False,
    data_parallel: bool = False,
    widen_ints: bool = True,
    sync_default_stream: bool = False,
    name: str | None = None,
) -> Any:
    """Makes a JAX primitive of a torch function or module. Also a decorator.

    Args:
        fn: An `nn.Module`, a bound method of one, or any function of tensors.
        method: What to run instead of `forward`: a method's name, or a function that takes the
            module and then the arguments.
        vmap_method: `"auto"` vectorises, and loops where that cannot work. The others are as in
            `jax.pure_callback`.
        backend: `"graph"` traces once for each signature, `"eager"` runs the Python on every
            call, and `"auto"` takes the graph wherever the code traces. `"inductor"` has PyTorch
            compile the graph, and `"xla"` inlines it as StableHLO.
        out_shapes: A pytree of `jax.ShapeDtypeStruct`, or a function from the arguments' structs
            to one. Skips shape inference.
        has_side_effect: Runs exactly once a call, and never while tracing. Needs `out_shapes`.
        data_parallel: Declares axis 0 of every array argument and result an independent batch
            axis, so that a call on sharded arrays runs on each shard.
        widen_ints: With x64 off, hands int32 arrays to torch as int64.
        sync_default_stream: On CUDA, runs the call on stream 0, ordered against XLA's.
        name: The name in jaxprs, StableHLO and errors.
    """
    _check_choice("vmap_method", vmap_method, get_args(VmapMethod))
    _check_choice("backend", backend, tuple(BACKENDS))
    if has_side_effect and out_shapes is None:
        raise InvalidValueError(
            "has_side_effect=True needs out_shapes, since the code must not run just to find "
            "them. Pass out_shapes=() if it returns nothing."
        )
    if has_side_effect and BACKENDS[backend].needs_graph:
        raise InvalidValueError(
            f"has_side_effect=True runs the Python on every call. Drop backend={backend!r}."
        )

    def wrap(fn: Callable[..., Any]) -> TorchPrimitive:
        function, module, default_name = _resolve(fn, method)
        mode = {} if module is None else training_flags(module)
        label = re.sub(r"[^\w.]+", "_", name or default_name).strip("_") or "function"
        options = Options(
            label,
            BACKENDS[backend],
            vmap_method,
            has_side_effect,
            sync_default_stream,
            data_parallel,
        )
        wrapper = TorchPrimitive(
            WrappedCode(function, module, widen_ints, mode), options, out_shapes
        )
        if module is None:
            wrapper.__doc__ = fn.__doc__
        return wrapper

    return wrap if fn is None else wrap(fn)


def _check_choice(option: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InvalidValueError(
            f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}."
        )


def _resolve(fn: Any, method: Any) -> tuple[Callable[..., Any] | str, nn.Module | None, str]:
    """Returns the function or the method's name, the module if there is one, and a default name."""
    if isinstance(fn, type) and issubclass(fn, nn.Module):
        raise InvalidTypeError(f"make_primitive needs an instance of {fn.__name__}, not the class.")
    if not callable(fn) or isinstance(fn, TorchPrimitive):
        raise InvalidTypeError(
            f"make_primitive needs a torch function or an nn.Module, not {fn!r}."
        )
    if isinstance(owner := getattr(fn, "__self__", None), nn.Module) and method is None:
        fn, method = owner, fn.__func__
    if not isinstance(fn, nn.Module):
        if method is not None:
            raise InvalidTypeError(
                "method= applies to an nn.Module. Wrap the function that should run."
            )
        return fn, None, getattr(fn, "__name__", type(fn).__name__)
    name = type(fn).__name__
    if method is None:
        return operator.call, fn, name
    if isinstance(method, str) and callable(getattr(fn, method, None)):
        return method, fn, f"{name}.{method}"
    if getattr(method, "__self__", None) is fn:
        method = method.__func__
    if not callable(method):
        raise InvalidValueError(
            f"{name} has no method {method!r}. Pass a method's name, or a function."
        )
    return method, fn, f"{name}.{getattr(method, '__name__', 'method').strip('<>')}"
