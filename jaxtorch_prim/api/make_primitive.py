"""The entry point, and the checks on its options."""

import operator
import os
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NoReturn, get_args, overload

from torch import nn
from torch.export import ExportedProgram

from jaxtorch_prim.api.wrapper import TorchPrimitive
from jaxtorch_prim.backends.registry import BACKENDS
from jaxtorch_prim.calls.wrapped_code import WrappedCode
from jaxtorch_prim.errors import InvalidTypeError, InvalidValueError, UnsupportedCodeError
from jaxtorch_prim.modules.weights import training_flags
from jaxtorch_prim.programs.origin import Options
from jaxtorch_prim.scan_layers.layer_lists import checked_paths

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
    example_args: tuple[Any, ...] | list[Any] | None = None,
    has_side_effect: bool = False,
    data_parallel: bool = False,
    widen_ints: bool = True,
    sync_default_stream: bool = False,
    name: str | None = None,
    scan_layers: str | Sequence[str] | None = None,
) -> Any:
    """Makes a JAX primitive of a torch function or module. Also a decorator.

    ```python
    @make_primitive(backend="graph")
    def softer(x, *, beta=1.0):
        return nn.functional.softplus(x, beta=beta)


    assert jax.grad(softer)(0.0, beta=2.0) == 0.5
    ```

    Args:
        fn: An `nn.Module`, a bound method of one, an `ExportedProgram`, or any function of tensors.
        method: What to run instead of `forward`: a method's name, or a function that takes the
            module and then the arguments.
        vmap_method: `"auto"` makes one vectorised call, and loops only where it must.
            `"sequential"` loops in XLA. `"expand_dims"` and `"broadcast_all"` give every array
            argument a leading axis, as in `jax.pure_callback`. Those two leave mapped weights,
            per-example weight gradients, `rng=` and `apply_stateful` to `"auto"`.
        backend: `"graph"` traces once for each signature, `"eager"` runs the Python on every
            call, and `"auto"` takes the graph wherever the code traces. `"inductor"` has PyTorch
            compile the graph, and `"xla"` inlines it as StableHLO. `"fastest"` takes any code that
            `"auto"` does, times those ways for each program, and remembers the quickest.
        out_shapes: A pytree of `jax.ShapeDtypeStruct`, or a function from the arguments' structs
            to one. The code then never runs on made-up arguments.
        example_args: Real positional arguments, for code that reads values and rejects made-up
            ones. They are resized for calls of other shapes, and are never pickled.
        has_side_effect: Runs the Python exactly once a call (once a row under `vmap`), and never
            while tracing. It may write to the module and to captured tensors, and has no
            derivative. Calls are ordered only by their data. Needs `out_shapes`, which may be `()`.
        data_parallel: Promises that axis 0 of every array argument and result is a batch of
            independent rows, so that a call on sharded arrays runs on each shard.
        widen_ints: With x64 off, hands int32 arrays to torch as int64, which labels need.
        sync_default_stream: On CUDA, runs the call on stream 0, ordered against XLA's stream.
        name: The name in jaxprs, profiles and errors. By default, the function's or class's.
        scan_layers: The path of a `ModuleList` or `Sequential` whose layers repeat, or several
            paths. They run as a `lax.scan`, and their weights are stacked on a leading axis.

    Returns:
        A `TorchPrimitive`, or without `fn` a decorator.

    Raises:
        InvalidTypeError: `fn` is none of those, or is a function and has `method`.
        InvalidValueError: An option has an unknown value, or two options conflict.
    """
    _check_choice("vmap_method", vmap_method, get_args(VmapMethod))
    _refuse_device(backend)
    _check_choice("backend", backend, tuple(BACKENDS))
    if example_args is not None and type(example_args) not in (tuple, list):
        raise InvalidTypeError(
            "example_args must be a tuple of positional arguments, and is a "
            f"{type(example_args).__name__}. For one argument, write example_args=(x,)."
        )
    if has_side_effect and out_shapes is None:
        raise InvalidValueError(
            "has_side_effect=True needs out_shapes, since the code must not run just to find "
            "them. Pass out_shapes=() if it returns nothing."
        )
    if has_side_effect and BACKENDS[backend].needs_graph:
        raise InvalidValueError(
            f"has_side_effect=True runs the Python on every call. Drop backend={backend!r}."
        )

    if scan_layers is not None and out_shapes is not None:
        raise InvalidValueError(
            "scan_layers finds each stage's shapes by running it. Drop out_shapes and "
            "has_side_effect, or scan_layers."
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
            WrappedCode(function, module, widen_ints, mode, checked_paths(module, scan_layers)),
            options,
            out_shapes,
            example_args=example_args,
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


def _refuse_device(name: Any) -> None:
    """JAX itself calls a type of device a backend."""
    if name in ("cpu", "cuda", "gpu", "tpu"):
        raise InvalidValueError(
            f"backend says how the code runs, and not where, so it cannot be {name!r}. A call "
            "runs on the device of its arrays. Put the module there too, with module.to(...)."
        )


def _refuse_mode(*_: Any) -> NoReturn:
    raise UnsupportedCodeError(
        "An ExportedProgram keeps the train/eval mode that it was exported in. Call f itself, or "
        "export the module again in the other mode."
    )


def _resolve(fn: Any, method: Any) -> tuple[Callable[..., Any] | str, nn.Module | None, str]:
    """Returns the function or the method's name, the module if there is one, and a default name."""
    if isinstance(fn, type) and issubclass(fn, nn.Module):
        raise InvalidTypeError(f"make_primitive needs an instance of {fn.__name__}, not the class.")
    if isinstance(fn, ExportedProgram):
        fn = fn.module()
        vars(fn).update(train=_refuse_mode, eval=_refuse_mode)
    if not callable(fn) or isinstance(fn, TorchPrimitive):
        found, advice = reprlib.repr(fn), ""
        if isinstance(fn, TorchPrimitive):
            found, advice = repr(fn), " That is wrapped already: call it, or wrap its module again."
        elif isinstance(fn, (Mapping, str, os.PathLike)):
            found = f"a {type(fn).__name__}"
            advice = " A checkpoint holds no code: build the module, and load the weights into it."
        raise InvalidTypeError(
            f"make_primitive needs a torch function or an nn.Module, not {found}.{advice}"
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
